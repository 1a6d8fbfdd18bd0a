"""A lane's pinned memory for large inputs, and the thread that fills it ahead of a batch's turn.

To copy a large batch takes the host longer than the GPU takes to compute it. So there are two
buffers. One belongs to the lane's present job, and the next batch is staged in the other.
"""

import contextlib
import threading
from collections.abc import Callable

from trt_async._worker import Worker
from trt_async.backends.base import HostMemory
from trt_async.execution.buffers import Growing
from trt_async.execution.device import Device

Buffer = Growing[HostMemory]


class Staged:
    """A batch's inputs, on their way into a buffer."""

    def __init__(self) -> None:
        self.host: HostMemory | None = None  # It is set once they are all there.
        self.filling = threading.Lock()
        self.filling.acquire()

    def wait(self) -> HostMemory | None:
        """None if that failed. The job is then staged again, and the error is its own."""
        with self.filling:
            return self.host


class Stager:
    def __init__(self, device: Device, new_buffer: Callable[[], Buffer]) -> None:
        self.buffer, self._spare = new_buffer(), new_buffer()
        self._device = device
        self._worker: Worker | None = None
        self._next: Staged | None = None

    def prepare(self, size: int) -> None:
        """On the lane's worker, before any batch of this size is staged ahead."""
        if self._worker is not None:
            self._worker.flush()  # It may be busy with a batch that has gone back to the queue.
        self.buffer.reserve(size)
        self._spare.reserve(size)
        self._worker = self._worker or self._device.new_worker("stager")

    # These two are called in the scheduler's order, and do not wait.

    def begin(self, fill: Callable[[Buffer], HostMemory]) -> None:
        spare, staged = self._spare, Staged()

        def stage() -> None:
            with contextlib.suppress(Exception):
                staged.host = fill(spare)
            staged.filling.release()

        assert self._worker is not None
        self._worker.submit(stage)
        self._next = staged

    def advance(self) -> Staged | None:
        """The batch that was begun last is now the lane's job."""
        self.buffer, self._spare = self._spare, self.buffer
        return self._next

    def close(self) -> None:
        worker, self._worker, self._next = self._worker, None, None
        if worker is not None:
            worker.join()
        self.buffer.close()
        self._spare.close()
