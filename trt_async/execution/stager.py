"""Copies large pageable inputs into the pinned pool, in the background, from when they arrive.

One thread cannot copy as fast as a GPU computes, and the thread that would is needed for the other
requests. So the C library's threads do it (``backends/writes.py``), and none of them needs the GIL.

A call is given its tensors in the pool as its copy begins, and ``call.staging`` then has the writes
that its batch must wait for. If there is no block for it, the call waits here, in order of arrival.
That is only a head start: a batch takes its calls back, and copies for itself what has not begun.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from trt_async._worker import Worker, janitor
from trt_async.backends import writes
from trt_async.errors import Error, InferenceError
from trt_async.execution.pool import Lease, Pool
from trt_async.tensors.call import Call, CallPart

#: Bytes. A smaller request is copied with the rest of its batch, for less than a block would cost.
WORTH_STAGING = 128 << 10
#: Bytes that may be copied for a job by the thread that decided on it. Under load, to hand the job
#: to a worker and back takes as long as that does, because each step has to win the GIL.
CALLER_COPIES = 4 << 20

_AHEAD = 128 << 20  # The most bytes of inputs in the pool.
_ALIGNMENT = 16  # Kernels move so many bytes at a time from an address that allows it.


class Stager:
    def __init__(self, pool: Pool, new_worker: Callable[[str], Worker]) -> None:
        self._pool = pool
        self._most = min(_AHEAD, pool.limit // 4) if writes.is_available() else 0
        self._new_worker = new_worker
        self._waiting: dict[Call, None] = {}
        self._pinner: Worker | None = None  # To pin takes too long for a caller.
        self._is_pinning = False
        self._lock = threading.Lock()  # No long copy is made under it.

    def arrive(self, call: Call) -> None:
        """Take a call, if it has enough to copy. This comes before it is submitted."""
        if (
            call.form.nbytes >= WORTH_STAGING
            and WORTH_STAGING <= _size(call) <= self._most // 4
            and call.rows <= call.group.capacity
        ):
            call.pageable = False
            with self._lock:
                self._waiting[call] = None
                self._start_copies()

    def resume(self) -> None:
        """Call this when blocks may have come back to the pool."""
        if self._waiting:
            with self._lock:
                self._start_copies()

    def is_copying(self, parts: Iterable[CallPart]) -> bool:
        """Take back a batch's calls, and say whether ``finish`` would wait or raise."""
        copying = False
        for call, _, _ in parts:
            if not call.pageable:
                self.take_back(call)
                if call.staging and not copying:
                    copying = not all(
                        write.is_done() and not write.failed for write in call.staging
                    )
        return copying

    def finish(self, parts: Sequence[CallPart]) -> None:
        """On a worker: take back a batch's calls, and wait for their copies."""
        for call, _, _ in parts:
            self.take_back(call)
            _wait(call.staging)
        if any(write.failed for call, _, _ in parts for write in call.staging):
            raise InferenceError("an input could not be read. Has its memory been unmapped?")

    def forget(self, call: Call) -> None:
        """For a call that may never have a batch. Its copies let go of its inputs once seen."""
        self.take_back(call)
        if not all(write.is_done() for write in call.staging):
            janitor().submit(partial(_wait, call.staging))

    def trim(self) -> None:
        """End the worker, once it has pinned what it was asked to."""
        with self._lock:
            pinner, self._pinner = self._pinner, None
        if pinner:
            pinner.join()

    def close(self) -> None:
        with self._lock:
            self._most = 0
            self._waiting.clear()
        self.trim()

    def take_back(self, call: Call) -> None:
        """Its tensors and its ``staging`` then stay as they are."""
        # No lock is needed to look, since a call leaves ``_waiting`` only after those have changed.
        if call in self._waiting:
            with self._lock:
                self._waiting.pop(call, None)

    def _pin(self, size: int) -> None:
        """Each size of block has slabs of its own, and each of those holds two descriptors."""
        self._pool.trim_files(self._most // 2)
        pinned = False
        with contextlib.suppress(Error, OSError):  # Each batch then copies for itself.
            pinned = self._pool.lease(size, "inputs", may_pin=True, joining=True) is not None
        with self._lock:
            self._is_pinning = False
            if pinned:
                self._start_copies()

    # Under the lock

    def _start_copies(self) -> None:
        pool, waiting = self._pool, self._waiting
        while waiting:
            size = _size(call := next(iter(waiting)))
            if pool.leased("inputs") + size > self._most:
                return
            if (lease := pool.lease(size, "inputs", may_pin=False, joining=True)) is None:
                self._ask_for_block(size)
                return
            # If this fails, so does the batch's own copy, and the error is then the request's.
            with contextlib.suppress(Exception):
                _copy(call, lease)
            del waiting[call]

    def _ask_for_block(self, size: int) -> None:
        if not self._is_pinning:
            with contextlib.suppress(RuntimeError):  # The process may have no more threads.
                self._pinner = self._pinner or self._new_worker("pinner")
                self._pinner.submit(partial(self._pin, size))
                self._is_pinning = True


def _is_staged(tensor: object) -> bool:
    return type(tensor) is np.ndarray and tensor.flags.c_contiguous


def _size(call: Call) -> int:
    return sum([x.nbytes + -x.nbytes % _ALIGNMENT for x in call.tensors if _is_staged(x)])


def _copy(call: Call, lease: Lease) -> None:
    offset = 0
    for index, tensor in enumerate(tensors := call.tensors):
        if _is_staged(tensor) and (size := tensor.nbytes):
            if write := lease.start_write(offset, tensor):
                call.staging += (write,)
            tensors[index] = lease.tensor(tensor.dtype, tensor.shape, offset, size)
            offset += size + -size % _ALIGNMENT


def _wait(staging: Iterable[writes.Write]) -> None:
    for write in staging:
        write.wait()
