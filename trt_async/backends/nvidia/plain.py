"""Plain allocations, for a GPU that has no memory pools, as some virtual GPUs do not.

``cuMemFree`` takes no stream, and waits for the whole device. So ``free`` only records an event on
the stream, and a thread of our own waits for that. The block is then spare: the next allocation of
its size gets it, and it goes back to the driver once there are too many.

A finalizer may call ``free`` anywhere, so there is no lock. Each table is changed by single
operations, and whoever pops a spare block owns it.
"""

import contextlib
import weakref
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from trt_async._worker import Worker
from trt_async.backends.nvidia.driver import Device, check
from trt_async.backends.nvidia.memory import RETENTION, GpuMemory
from trt_async.backends.nvidia.streams import SLEEPING
from trt_async.errors import DeviceFault, OutOfMemory

MOST_SPARE = 256  # Blocks, since an allocation looks through them all.

_NATURAL_ALIGNMENT = 256


class PlainMemory(GpuMemory):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._blocks: dict[int, tuple[int, int]] = {}  # The true start of each, and its size.
        self._reserve = reserve = _Reserve()
        self._reaper = reaper = Worker("reaper")
        reaper.submit(device.adopt_thread)
        weakref.finalize(self, _destroy, reserve, reaper).atexit = False

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        padding = alignment if alignment > _NATURAL_ALIGNMENT else 0
        with self.device.current():
            try:
                start = self._reserve.take(size + padding)
            except OutOfMemory:  # To wait for what has been freed is better than to fail.
                self.trim()
                start = self._reserve.take(size + padding)
        address = start + -start % alignment if padding else start
        self._blocks[address] = (start, size)
        return address

    def free(self, address: int, stream: int | None) -> None:
        start, _ = self._blocks.pop(address)
        # After a fault there is nothing left to free.
        with contextlib.suppress(DeviceFault), self.device.current():
            if stream is None:
                self.drain()
            event = check(cu.cuEventCreate(SLEEPING))
            check(cu.cuEventRecord(event, stream or 0))
            self._reaper.submit(partial(self._reserve.put_back, start, event))

    def trim(self) -> None:
        self._reaper.submit(self._reserve.empty)
        self._reaper.flush()

    def _used_and_reserved(self) -> tuple[int, int]:
        used = sum(size for _, size in self._blocks.copy().values())
        return used, sum(self._reserve.sizes.copy().values())


class _Reserve:
    """Every block that the driver has given. All but ``take`` runs on the reaper's thread."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self._spare: dict[int, int] = {}  # The sizes of those that no work uses, oldest first.

    def take(self, size: int) -> int:
        for start, found in self._spare.copy().items():
            if found == size and (claimed := self._spare.pop(start, None)):
                if claimed == size:
                    return start
                self._spare[start] = claimed  # The address has come to be another block's.
        start = int(check(cu.cuMemAlloc(size)))
        self.sizes[start] = size
        return start

    def put_back(self, start: int, event: Any) -> None:
        (failed,) = cu.cuEventSynchronize(event)
        cu.cuEventDestroy(event)
        if failed:  # Its work is not known to be over, so it is never used again.
            return
        if self.sizes[start] > RETENTION:
            self._release(start)
        else:
            self._spare[start] = self.sizes[start]
            self._shrink(RETENTION)

    def empty(self) -> None:
        self._shrink(0)

    def _shrink(self, keep: int) -> None:
        spare = self._spare.copy()
        total, count = sum(spare.values()), len(spare)
        for start, size in spare.items():
            if total <= keep and count <= MOST_SPARE:
                return
            total, count = total - size, count - 1
            if self._spare.pop(start, None):
                self._release(start)

    def _release(self, start: int) -> None:
        del self.sizes[start]  # First, for the driver may give the address out again at once.
        cu.cuMemFree(start)


def _destroy(reserve: _Reserve, reaper: Worker) -> None:
    reaper.submit(reserve.empty)
    reaper.stop()
