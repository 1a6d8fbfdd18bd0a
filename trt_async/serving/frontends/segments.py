"""A segment of a front end's shared memory, as the engine's process has it."""

import asyncio
import contextlib
import mmap
import os
from collections import Counter
from functools import lru_cache, partial

from trt_async._worker import janitor
from trt_async.errors import Error
from trt_async.execution.pool import Lease, Pool
from trt_async.serving.complaints import complain
from trt_async.serving.frontends.channel import call_soon

PINNED_AFTER = 2  # Uses. Pinning holds up launches, and a rare size of request would not repay it.
_RETRIED_AFTER = 1000  # Further uses, if the pool had no room.


class SharedSegment:
    """Its pages last until nothing refers to them, so also while the GPU writes for a front end
    that has died."""

    def __init__(self, file: int, size: int) -> None:
        self.memory = mmap.mmap(file, size)
        self.view = memoryview(self.memory)
        self._file = file
        self._leases: dict[Pool, Lease | None] = {}
        self._uses: Counter[Pool] = Counter()

    def pinned_in(self, pool: Pool) -> Lease | None:
        """None until it is pinned for that pool's GPU, which happens in the background."""
        if pool in self._leases:
            return self._leases[pool]
        self._uses[pool] += 1
        if self._uses[pool] % _RETRIED_AFTER == PINNED_AFTER:
            with contextlib.suppress(OSError):  # No descriptor is left.
                file, loop = os.dup(self._file), asyncio.get_running_loop()
                self._leases[pool] = None
                janitor().submit(partial(self._pin, pool, file, loop))
        return None

    def _pin(self, pool: Pool, file: int, loop: asyncio.AbstractEventLoop) -> None:
        lease = None
        try:
            lease = pool.share(file, len(self.memory))
        except (Error, OSError) as error:
            _warn_once(str(error))
        finally:
            os.close(file)
        call_soon(loop, partial(self._pinned, pool, lease))

    def _pinned(self, pool: Pool, lease: Lease | None) -> None:
        if pool in self._leases:  # Or else it has been closed.
            del self._leases[pool]
            if lease:
                self._leases[pool] = lease

    def close(self) -> None:
        self._leases.clear()
        os.close(self._file)


@lru_cache(16)
def _warn_once(reason: str) -> None:
    """Its requests are copied instead, which is slower."""
    complain("warning", "trt.shared_memory_not_pinned", reason=reason)
