"""The ``tensorrt`` backend."""

import functools
import os
import platform
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trt_async.backends.base import Compute, Stream
from trt_async.backends.intake import Intake
from trt_async.backends.nvidia.caching import with_plan
from trt_async.backends.nvidia.capture import CudaGraph, capture
from trt_async.backends.nvidia.compatibility import check_driver
from trt_async.backends.nvidia.driver import Device, PinnedMemory
from trt_async.backends.nvidia.leaks import may_capture_apart
from trt_async.backends.nvidia.library import Library, find_library
from trt_async.backends.nvidia.model import TensorRTModel
from trt_async.backends.nvidia.pool import open_memory
from trt_async.backends.nvidia.streams import CudaStream, Mark, is_idle
from trt_async.backends.nvidia.virtual import VirtualMemory
from trt_async.errors import InvalidInput, InvalidModel
from trt_async.events import Line, RunStarted
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions
from trt_async.models.ranges import given_profiles
from trt_async.owners import AllocatorOwner, ErrorOwner, LoggerOwner

_DLPACK_CUDA = 2


@functools.cache
def _intake(ordinal: int) -> Intake:
    """It is never closed, since a caller may be handing out one of its streams at any time."""
    device = Device(ordinal)

    def new_stream() -> CudaStream:
        with device.current():
            return CudaStream(device)

    return Intake(new_stream)


class TensorRTBackend:
    def __init__(self, ordinal: int, library: Library | None = None) -> None:
        self._device = Device(ordinal)
        self.library = library or find_library()
        check_driver(self.library.trt)
        self.memory = open_memory(self._device)
        self.virtual_memory = self._device.why_no_paging() or VirtualMemory(self.memory)
        self.dlpack_device = self.import_device = (_DLPACK_CUDA, ordinal)
        self.header = RunStarted(
            "tensorrt", self.library.line, self.library.version, self._device.name, pid=os.getpid()
        )

    @functools.cached_property
    def machine(self) -> tuple[str, ...]:
        library, tf32 = self.library, os.environ.get("NVIDIA_TF32_OVERRIDE", "")
        return library.trt.__name__, library.version, self._device.name, platform.machine(), tf32

    def attach(self, allocator: AllocatorOwner, logger: LoggerOwner) -> None:
        self._journal = allocator.journal
        self._logger = logger
        self._allocator = self.library.shims.async_allocator(allocator)
        allocator.require_attach()
        logger.require_attach(self.library.logger_socket(logger))

    def enter_thread(self) -> None:
        self._device.adopt_thread()
        self.library.work_for(self._logger)

    def stream(self, *, urgent: bool = False) -> CudaStream:
        stream = CudaStream(self._device, urgent=urgent)
        self.memory.adopt(stream.handle)
        return stream

    def intake(self) -> int:
        return _intake(self._device.ordinal).idle()

    def close(self) -> None:
        """There is nothing that does not last as the process does."""

    def mark(self, handle: int) -> Mark | None:
        if self._device.is_current():  # Each context has a default stream of its own.
            return None if is_idle(handle) else Mark(self._device, handle)
        with self._device.current():
            return None if is_idle(handle) else Mark(self._device, handle)

    def capture(self, submit: Callable[[Stream], None]) -> CudaGraph:
        apart = self.library.line is not Line.RTX or may_capture_apart()
        return capture(self._device, submit, apart=apart)

    def pin(self, size: int, *, striped: bool = False, file: int | None = None) -> PinnedMemory:
        return PinnedMemory(self._device, size, striped=striped, file=file)

    def find_pinned(self, address: int, size: int) -> int:
        return self._device.find_pinned(address, size)

    def load(self, file: ModelFile, options: LoadOptions) -> TensorRTModel:
        self.library.load_plugins(options.plugins)
        if file.is_onnx or options.precision:  # The conversion refuses a plan.
            use = functools.partial(self._deserialize, file, options)
            return with_plan(self.library, self._journal, file, options, use)
        if options.shapes or options.axes or options.select:
            raise InvalidInput(f"{file.path} is a plan: its shapes and tactics are already fixed")
        return self._deserialize(file, options, file.read_plan())

    def reference(self, file: ModelFile, options: LoadOptions) -> Compute | None:
        try:
            from trt_async.backends.dry_run.reference import open_reference

            return open_reference(file, options) if file.is_onnx else None
        except (ImportError, InvalidModel):  # It is optional, and lacks TensorRT's plugins.
            return None

    def _deserialize(self, file: ModelFile, options: LoadOptions, plan: Any) -> TensorRTModel:
        return options.with_room(functools.partial(self._try_to_deserialize, file, options, plan))

    def _try_to_deserialize(
        self, file: ModelFile, options: LoadOptions, plan: Any
    ) -> TensorRTModel:
        model = TensorRTModel(self.library, self.memory, ErrorOwner(self._journal))
        try:
            model.deserialize(str(file.path), plan, self._allocator, options)
        except BaseException:
            model.close()
            raise
        if file.is_onnx:  # Any profiles past those that were asked for are the build's own.
            asked, built = len(given_profiles(options.shapes)), model.signature.profiles
            model.signature = replace(
                model.signature, profiles=built[:asked], small_batches=built[asked:]
            )
        return model
