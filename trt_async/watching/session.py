"""One process's watched run: its record and its allocators."""

import contextlib
import ctypes
import os
import time
from typing import Any

from trt_async.backends.nvidia.library import Library
from trt_async.errors import Error, Unavailable
from trt_async.events import Inferred, Interface, MemorySampled, RunStarted, Status
from trt_async.events.writer import LogTarget
from trt_async.owners import AllocatorOwner, Memory
from trt_async.recording.recording import Recording
from trt_async.runtime.waiters import ThreadWaiters
from trt_async.watching.allocators import AttributingAllocator, Pools, TheirMemory

_EVERY_INFERENCE = 256  # Memory is sampled after each of the first ones, so that short runs count.
_SAMPLE_INTERVAL = 0.05


class Session:
    def __init__(self, library: Library, log: LogTarget | None, logger: Any) -> None:
        self.pid = os.getpid()
        self.library = library
        self.pools = Pools()
        try:
            gpu = self.pools.current().device.name
        except Unavailable:  # The program will hear of that from TensorRT, or needs no GPU.
            gpu = ""
        self.has_gpu = bool(gpu)
        header = RunStarted("tensorrt", library.line, library.version, gpu, "watch", self.pid)
        with contextlib.ExitStack() as stack:
            self.recording = Recording(ThreadWaiters(), header, log, logger)
            stack.callback(self.recording.close)
            stack.callback(self._sample)
            self.close = stack.pop_all().close
        self.journal = self.recording.journal
        self._shims: dict[int, Any] = {}
        self._owners: list[AllocatorOwner] = []
        self._inferences = 0
        self._next_sample = 0.0

    def allocator_for(self, theirs: Any) -> Any:
        """A recording allocator: around the program's own or, for None, on our pool."""
        if id(theirs) not in self._shims:
            trt, interface = self.library.trt, Interface.GPU_ASYNC_ALLOCATOR
            memory: Memory = self.pools
            if theirs is not None:
                if not isinstance(theirs, trt.IGpuAsyncAllocator):
                    interface = Interface.GPU_ALLOCATOR
                memory = TheirMemory(theirs, self.library.shims)
            owner = AttributingAllocator(self.journal, memory, settle=theirs is None)
            owner.attach(interface=interface)
            self._owners.append(owner)
            self._shims[id(theirs)] = immortal(self.library.shims.of(owner, interface))
        return self._shims[id(theirs)]

    def count_inference(self, engine: int, seconds: float, succeeded: bool) -> None:
        status = Status.OK if succeeded else Status.RUNTIME_ERROR
        self.journal.emit(Inferred(engine, 0, "enqueue", (), (), int(seconds * 1e6), status=status))
        self._inferences += 1
        if self._inferences <= _EVERY_INFERENCE or time.monotonic() > self._next_sample:
            self._sample()

    def _sample(self) -> None:
        self._next_sample = time.monotonic() + _SAMPLE_INTERVAL
        live = sum(owner.live_bytes for owner in self._owners)
        theirs = sum(owner.live_bytes for owner in self._owners if owner.memory is not self.pools)
        with contextlib.suppress(Error):
            if usage := self.pools.usage():
                used, reserved, outside = zip(*usage, strict=True)
                unattributed = None if None in outside else max(sum(outside) - theirs, 0)
                self.journal.emit(MemorySampled(live, sum(used), sum(reserved), unattributed))


def immortal(shim: Any) -> Any:
    """TensorRT calls an allocator for as long as any engine lives, which may be past the
    interpreter's last collection."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shim))
    return shim
