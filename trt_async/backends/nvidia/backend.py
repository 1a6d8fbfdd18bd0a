"""The ``tensorrt`` backend."""

import ctypes
import mmap
import os
from typing import Any

import numpy as np

from trt_async.backends.base import LoadOptions
from trt_async.backends.files import ModelFile
from trt_async.backends.nvidia.building import build_plan
from trt_async.backends.nvidia.driver import Device, PinnedMemory
from trt_async.backends.nvidia.library import Library, find_library
from trt_async.backends.nvidia.model import TensorRTModel
from trt_async.backends.nvidia.pool import Pool
from trt_async.backends.nvidia.streams import CudaStream
from trt_async.errors import InvalidInput
from trt_async.events import RunStarted
from trt_async.owners import AllocatorOwner, ErrorOwner, LoggerOwner

_DLPACK_CUDA = 2


class TensorRTBackend:
    def __init__(self, ordinal: int, library: Library | None = None) -> None:
        self._device = Device(ordinal)
        self.library = library or find_library()
        self.memory = Pool(self._device)
        self.dlpack_device = self.import_device = (_DLPACK_CUDA, ordinal)
        self.header = RunStarted(
            "tensorrt", self.library.line, self.library.version, self._device.name, pid=os.getpid()
        )

    def attach(self, allocator: AllocatorOwner, logger: LoggerOwner) -> None:
        self._journal = allocator.journal
        self._logger = logger
        self._allocator = self.library.shims.async_allocator(allocator)
        allocator.require_attach()
        logger.require_attach(self.library.logger_socket(logger))

    def enter_thread(self) -> None:
        self._device.adopt_thread()
        self.library.work_for(self._logger)

    def stream(self) -> CudaStream:
        return CudaStream()

    def pin(self, size: int) -> PinnedMemory:
        return PinnedMemory(size)

    def load(self, file: ModelFile, options: LoadOptions) -> TensorRTModel:
        self.library.load_plugins(options.plugins)
        if file.is_onnx:
            plan = build_plan(self.library, self._journal, file, options)
        elif options.shapes or options.select:
            raise InvalidInput(f"{file.path} is a plan: its shapes and tactics are already fixed")
        else:
            plan = file.read_plan()
        model = TensorRTModel(self.library, self.memory, ErrorOwner(self._journal))
        try:
            model.deserialize(str(file.path), plan, self._allocator, options)
        except BaseException:
            model.close()
            raise
        finally:
            _discard(plan)
        return model


def _discard(plan: Any) -> None:
    """Give a plan's pages back now, with the GIL released. Its destructor would hold the GIL."""
    data = np.frombuffer(plan, np.uint8)
    skipped = -data.ctypes.data % mmap.PAGESIZE
    pages = max(data.size - skipped, 0) // mmap.PAGESIZE
    start, size = (
        ctypes.c_void_p(data.ctypes.data + skipped),
        ctypes.c_size_t(pages * mmap.PAGESIZE),
    )
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
