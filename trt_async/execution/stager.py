"""Copies pageable inputs into the pinned pool, while their requests wait behind a full batch.

One thread cannot copy as fast as a GPU computes. So under load, workers copy the waiting requests
in their order of arrival. This is only a head start. Whatever has not been copied when its batch
begins, the batch copies for itself.

Each time that a worker needs the GIL, it costs every thread about as much as a small copy does. So
a worker takes many requests at once, and rows that are too large for that are left to their batch.

A call is ``waiting``, or is ``copying``, or is no concern of this file's.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async._worker import Worker
from trt_async.execution.pool import Pool
from trt_async.tensors.call import Call, CallPart

#: Bytes. A smaller request is copied with the rest of its batch, for less than a block would cost.
WORTH_STAGING = 32 << 10
#: Bytes that may be copied for a job by the thread that decided on it. Under load, to hand the job
#: to a worker and back takes as long as that does, because each step has to win the GIL.
CALLER_COPIES = 4 << 20

_GROUP = 4 << 20  # Bytes that a worker takes at a time.
_LARGEST_ROW = 1 << 20
_AHEAD = 128 << 20  # The most bytes of inputs in the pool before the workers pause.
_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 6)
_PADDING = np.zeros(16, np.uint8)  # Kernels move 16 bytes at a time from an address that allows it.


class Stager:
    def __init__(self, pool: Pool, new_worker: Callable[[str], Worker]) -> None:
        self._pool = pool
        self._new_worker = new_worker
        self._waiting: dict[Call, None] = {}
        self._copying: dict[Call, threading.Lock] = {}  # Each lock is held until its group is done.
        self._workers: list[Worker] = []
        self._asleep: list[Worker] = []
        self._unclaimed = 0  # What has arrived since a worker was last woken.
        self._closed = False
        self._lock = threading.Lock()  # Nothing under it waits.

    @property
    def is_busy(self) -> bool:
        return len(self._asleep) < len(self._workers)

    def arrive(self, call: Call) -> None:
        """Take a call, unless even a full batch of its like is quick to copy as it starts."""
        size, capacity = call.form.nbytes, call.group.capacity
        if not (
            WORTH_STAGING <= size <= min(_GROUP, _LARGEST_ROW * call.rows)
            and size * capacity > CALLER_COPIES * call.rows
            and call.rows <= capacity
            and np.ndarray in map(type, call.tensors)
        ):
            return
        call.pageable = False
        with self._lock:
            self._waiting[call] = None
            self._unclaimed += size
            if self._unclaimed >= _GROUP or not self.is_busy:
                self._wake()

    def forget(self, call: Call) -> None:
        if self._waiting:
            with self._lock:
                self._waiting.pop(call, None)

    def resume(self) -> None:
        """Call this when blocks may have come back to the pool."""
        if self._waiting and self._asleep:
            with self._lock:
                self._wake()

    def has_any(self, parts: Iterable[CallPart]) -> bool:
        """Whether some of a batch's calls have yet to be copied."""
        waiting, copying = self._waiting, self._copying
        return bool(waiting or copying) and any(c in waiting or c in copying for c, _, _ in parts)

    def finish(self, parts: Iterable[CallPart]) -> None:
        """On a worker: help to copy a batch's calls, and wait for the rest of them."""
        while self._copy_group(call for call, _, _ in parts if call in self._waiting):
            pass
        for call, _, _ in parts:
            if (copied := self._copying.get(call)) is not None:
                with copied:
                    pass

    def trim(self) -> None:
        """End the workers that have nothing to do."""
        with self._lock:
            idle = [self._asleep.pop() for _ in range(len(self._asleep))]
            self._workers = [worker for worker in self._workers if worker not in idle]
        for worker in idle:
            worker.join()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._waiting.clear()
        for worker in self._workers:
            worker.join()

    def _wake(self) -> None:
        self._unclaimed = 0
        if not (self._asleep or self._closed) and len(self._workers) < _THREADS:
            with contextlib.suppress(RuntimeError):  # The process may have no more threads.
                self._workers.append(worker := self._new_worker("copier"))
                self._asleep.append(worker)
        if self._asleep:
            worker = self._asleep.pop()
            worker.submit(lambda: self._work(worker))

    def _work(self, worker: Worker) -> None:
        most = min(_AHEAD, self._pool.limit // 4)
        while self._pool.leased("inputs") < most and self._copy_group(self._waiting):
            pass
        self._asleep.append(worker)

    def _copy_group(self, candidates: Iterable[Call]) -> bool:
        """Copy the first few candidates, and say whether there were any."""
        calls, size, copied = list[Call](), 0, threading.Lock()
        with copied:
            with self._lock:
                for call in candidates:
                    if (size := size + call.form.nbytes) > _GROUP:
                        break
                    calls.append(call)
                for call in calls:  # In this order, since ``has_any`` looks with no lock.
                    self._copying[call] = copied
                    del self._waiting[call]
            # If this fails, so does the batch's own copy, and the error is then the request's.
            with contextlib.suppress(Exception):
                self._copy(calls)
            for call in calls:
                del self._copying[call]
        return bool(calls)

    def _copy(self, calls: list[Call]) -> None:
        """Copy into one block, and give each call its tensors there."""
        pieces: list[NDArray[Any]] = []
        places, size = [], 0
        for call in calls:
            for index, tensor in enumerate(tensors := call.tensors):
                if type(tensor) is np.ndarray and tensor.size:
                    if gap := -size % _PADDING.size:
                        pieces.append(_PADDING[:gap])
                    pieces.append(tensor)
                    places.append((tensors, index, tensor, size := size + gap))
                    size += tensor.nbytes
        if not size:
            return
        # Groups come in any size, and the pool should not keep blocks of every one.
        joining = len(calls) > 1
        wanted = 1 << (size - 1).bit_length() if joining else size
        lease = self._pool.lease(wanted, "inputs", may_pin=True, joining=joining)
        if lease is None:
            return
        lease.write(0, pieces, size, on_worker=True)
        for tensors, index, tensor, offset in places:
            tensors[index] = lease.tensor(tensor.dtype, tensor.shape, offset, tensor.nbytes)
