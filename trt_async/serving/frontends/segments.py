"""A segment of a front end's shared memory, as the engine's process has it."""

import asyncio
import contextlib
import mmap
import os
from collections import Counter
from functools import partial

from trt_async.errors import Error
from trt_async.execution.pool import Lease, Pool

PINNED_AFTER = 2  # Uses. Pinning holds up launches, and a rare size of request would not repay it.
_RETRIED_AFTER = 1000  # Further uses, if the pool had no room.


class SharedSegment:
    """Its pages last until nothing refers to them, so also while the GPU writes for a front end
    that has died."""

    def __init__(self, file: int, size: int) -> None:
        self.memory = mmap.mmap(file, size)
        self._file = file
        self._leases: dict[Pool, Lease | None] = {}
        self._uses: Counter[Pool] = Counter()

    def pinned_in(self, pool: Pool) -> Lease | None:
        """None until it is pinned for that pool's GPU, which happens in the background."""
        if pool in self._leases:
            return self._leases[pool]
        self._uses[pool] += 1
        if self._uses[pool] % _RETRIED_AFTER == PINNED_AFTER:
            with contextlib.suppress(OSError, RuntimeError):  # No descriptor or thread is left.
                pin = partial(_pin, pool, os.dup(self._file), len(self.memory))
                pinning = asyncio.get_running_loop().run_in_executor(None, pin)
                pinning.add_done_callback(partial(self._pinned, pool))
                self._leases[pool] = None
        return None

    def _pinned(self, pool: Pool, pinning: asyncio.Future[Lease | None]) -> None:
        if pool in self._leases:  # Or else it has been closed.
            del self._leases[pool]
            if not pinning.cancelled() and (lease := pinning.result()):
                self._leases[pool] = lease

    def close(self) -> None:
        self._leases.clear()
        os.close(self._file)


def _pin(pool: Pool, file: int, size: int) -> Lease | None:
    try:
        return pool.share(file, size)
    except (Error, OSError):  # Its requests are copied instead.
        return None
    finally:
        os.close(file)
