"""The ``dry-run`` backend."""

import os
import platform
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial

import onnxruntime

from trt_async.backends.base import Compute, Stream
from trt_async.backends.dry_run.device import DryRunDevice, DryRunGraph, DryRunPages, DryRunStream
from trt_async.backends.dry_run.model import DryRunModel
from trt_async.backends.intake import Intake
from trt_async.backends.plug import attached
from trt_async.errors import Closed, InvalidModel, Unavailable
from trt_async.events import Line, RunStarted
from trt_async.models.conversion import converted
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions
from trt_async.owners import AllocatorOwner, LoggerOwner, ProgressOwner
from trt_async.owners.scope import current_scope

_DLPACK_CPU = 1
_DLPACK_EXTENSION = 12


class DryRunBackend:
    """It calls the owners as TensorRT-RTX does, that being the line that it is checked against."""

    dlpack_device = (_DLPACK_CPU, 0)  # So that NumPy can stand in for a consumer.
    import_device = (_DLPACK_EXTENSION, 0)

    def __init__(self) -> None:
        self.virtual_memory = self.memory = DryRunDevice()
        self.header = RunStarted("dry-run", Line.RTX, pid=os.getpid())
        self.machine: tuple[str, ...] = ("dry-run", platform.machine(), onnxruntime.__version__)
        self._intake = Intake(self.stream)

    def attach(self, allocator: AllocatorOwner, logger: LoggerOwner) -> None:
        self._allocator = allocator
        allocator.require_attach()
        logger.require_attach()

    def enter_thread(self) -> None:
        """There is no context to make current."""

    def stream(self, *, urgent: bool = False) -> DryRunStream:
        return DryRunStream(self.memory)

    def intake(self) -> int:
        return self._intake.idle()

    def close(self) -> None:
        self._intake.close()

    def mark(self, handle: int) -> threading.Event | None:
        stream = self.memory.streams.get(handle)  # The default stream does its work at once.
        return stream.mark() if stream and stream.busy else None

    def capture(self, submit: Callable[[Stream], None]) -> DryRunGraph:
        with closing(self.stream()) as stream:
            return stream.capture(submit)

    def pin(self, size: int, *, striped: bool = False, file: int | None = None) -> DryRunPages:
        return DryRunPages(self.memory, size, striped=striped, file=file)

    def find_pinned(self, address: int, size: int) -> int:
        ranges = self.memory.pinned.copy().items()
        return address * any(0 <= address - at <= pages.size - size for at, pages in ranges)

    def load(self, file: ModelFile, options: LoadOptions) -> DryRunModel:
        if not file.is_onnx:
            raise InvalidModel(
                f"{file.path} is not an ONNX file, which the dry-run backend needs. "
                "A plan runs only on the tensorrt backend."
            )
        if options.select is not None:
            raise Unavailable("the dry-run backend has no algorithm selector; line 10 has one")
        progress = ProgressOwner(self._allocator.journal, current_scope().engine, options.cancel)
        with converted(file, options, for_cpu=True) as source, attached(progress):
            progress.deliver("phase_start", "Loading with ONNX Runtime", None, 1)
            model = DryRunModel(self.memory, source, options)
            go_on = progress.deliver("step_complete", "Loading with ONNX Runtime", 0)
            progress.deliver("phase_finish", "Loading with ONNX Runtime")
        if not go_on:
            raise Closed("the build was cancelled")
        if options.precision:  # It may have no 16-bit weight by which to tell.
            model.epsilon = max(model.epsilon, 2.0**-8)
        options.with_room(partial(model.allocate_weights, self._allocator))
        return model

    def reference(self, file: ModelFile, options: LoadOptions) -> Compute | None:
        """It is ONNX Runtime itself."""
        return None
