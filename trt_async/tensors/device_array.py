"""An output that stays on the GPU."""

import functools
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async._worker import Worker
from trt_async.events import Shape, Submitted, Synchronized
from trt_async.owners import AllocatorOwner
from trt_async.owners.allocator import Block
from trt_async.tensors import dlpack

_DEFAULT_STREAMS = (0, 1)  # As DLPack spells CUDA's legacy default stream.


#: Frees for finalizers, which run wherever the collector does, and must not call CUDA. There is
#: one for each process id, since a forked child has none of its parent's threads.
_janitors: dict[int, Worker] = {}


def _janitor() -> Worker:
    pid = os.getpid()
    if pid not in _janitors and _janitors.setdefault(pid, new := Worker("janitor")) is not new:
        new.stop()  # Another thread got there first.
    return _janitors[pid]


def finish_releases() -> None:
    """Block until the outputs that have been dropped so far are freed."""
    if janitor := _janitors.get(os.getpid()):
        janitor.flush()


class DeviceArray:
    """The caller's to keep, also after the harness has closed. It is complete when it arrives.

    ``torch.from_dlpack`` and ``cupy.from_dlpack`` share its memory, and ``infer`` copies it on the
    device. It is freed when the last of them lets go, and after their work on the stream that
    they took it on.
    """

    def __init__(
        self,
        allocator: AllocatorOwner,
        block: Block,
        dtype: np.dtype[Any],
        shape: Shape,
        device: tuple[int, int],
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self._allocator = allocator
        self._block = block
        self._device = device
        self._consumers: set[int] = set()  # The streams on which it has been taken.
        allocator.hand_over(block)
        free = functools.partial(_free, allocator, block, self._consumers)
        weakref.finalize(self, _janitor().submit, free).atexit = False

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)}, allocation {self._block.id}>"

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. This blocks."""
        tensor = self._borrow()
        data = self._allocator.memory.read(tensor.address, tensor.nbytes, 0)
        self._allocator.journal.emit(Synchronized(0))
        return data.view(self.dtype).reshape(self.shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self._device):
            raise BufferError("a DeviceArray is only shared in place; for a copy, use numpy()")
        stream = 0 if stream is None or stream in _DEFAULT_STREAMS else stream
        self._consumers.add(stream)
        journal = self._allocator.journal
        journal.emit(Submitted(journal.stream_id(stream), "consumer", (self._block.id,)))
        return dlpack.lend(self._borrow(), self._device)

    def _borrow(self) -> dlpack.Borrowed:
        block = self._block
        return dlpack.Borrowed(
            self.dtype, self.shape, None, block.address, self, block.id, tuple(self._consumers)
        )


def _free(allocator: AllocatorOwner, block: Block, consumers: set[int]) -> None:
    # A consumer's own stream may have been destroyed by now. Then it cannot be named, and the
    # only safe order is after everything.
    allocator.deallocate(block.address, None if any(consumers) else 0)
