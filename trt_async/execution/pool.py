"""The pinned pool: blocks of host memory that the GPU reads and writes where they are.

A block has one owner at a time, a ``Lease``, and comes back when the last reference to that goes.
Every job refers to the leases that it uses until the GPU is done with them. So a block cannot be
used again too early, whoever drops it and on whichever thread.

Pinning is slow, and holds up graph launches. So blocks come in a few sizes, several to a slab, and
stay pinned until the pool is trimmed or needs the room.
"""

import mmap
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trt_async._worker import janitor
from trt_async.backends.base import Backend, HostMemory
from trt_async.events import Leased, LeaseEnded, Pinned, Shape, Unpinned
from trt_async.execution import forks
from trt_async.owners import AllocatorOwner
from trt_async.tensors.dlpack import Borrowed

Purpose = Literal["lane", "output", "array", "shared", "weights"]
Kind = tuple[int, bool]  # The size of a block, and whether its pages are striped.

_SLAB = 4 << 20  # Bytes, unless one block is larger.
_MOST_IN_A_SLAB = 16
_SHARES = {"output": 1 / 2, "weights": 3 / 4, "shared": 3 / 4}  # Of the limit.


@dataclass(slots=True, eq=False)
class _Slab:
    pages: HostMemory
    kind: Kind
    ids: tuple[int, ...]
    leased: int = 0


@dataclass(slots=True, eq=False)
class _Block:
    id: int
    size: int
    slab: _Slab = field(repr=False)
    offset: int

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self.slab.pages.array[self.offset :][: self.size]


class Lease:
    """Owns a block for as long as anything refers to it."""

    __slots__ = ("_block", "_pool", "_purpose", "address", "host", "id", "size")

    def __init__(self, pool: "Pool", block: _Block, purpose: Purpose) -> None:
        self._pool, self._block, self._purpose = pool, block, purpose
        self.id, self.size = block.id, block.size
        self.address = block.slab.pages.on_device + block.offset
        self.host = block.slab.pages.address + block.offset

    def __del__(self) -> None:
        self.end()

    def end(self) -> None:
        """A finalizer calls this, so it takes no lock. A second call does nothing."""
        if self.size:
            self.size = 0
            forks.arrays.pop(self._block, None)
            self._pool.emit(LeaseEnded(self.id))
            if self._purpose != "shared":
                self._pool.returned.append((self._block, self._purpose))
            elif self._pool in forks.pools:  # Not in a forked child.
                janitor().submit(partial(self._pool.unshare, self._block.slab))

    @property
    def bytes(self) -> NDArray[np.uint8]:
        """A view that does not keep the lease."""
        return self._block.bytes

    @property
    def pages(self) -> HostMemory:
        """A lane's block has these to itself, so its offsets are theirs."""
        assert not self._block.offset
        return self._block.slab.pages

    def tensor(self, dtype: np.dtype[Any], shape: Shape, offset: int, size: int) -> Borrowed:
        """A part of the block, which keeps the lease."""
        assert offset + size <= self.size
        where = (self.address + offset, self, self.id, (), self.host + offset, self._pool, size)
        return Borrowed(dtype, shape, None, *where)

    def array(self, dtype: np.dtype[Any], shape: Shape, size: int) -> NDArray[Any]:
        """An ordinary array for the caller, which keeps the lease."""
        forks.arrays[self._block] = self.bytes
        return np.asarray(self.tensor(dtype, shape, 0, size)).view(dtype)


class Pool:
    """Safe from any thread. A lane's own buffers count towards the limit, but are never refused."""

    def __init__(
        self,
        backend: Backend,
        allocator: AllocatorOwner,
        limit: int,
        occupying_driver: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.limit = limit
        self.size = 0  # Bytes that are pinned, or about to be.
        self.emit = allocator.journal.emit
        self.returned: deque[tuple[_Block, Purpose]] = deque()
        self._backend = backend
        self._occupying_driver = occupying_driver
        self._waiting = allocator.waiting
        self._ids = allocator.journal.counter("allocation")
        self._slabs: list[_Slab] = []
        self._free: dict[Kind, list[_Block]] = {}
        self._leased: Counter[Purpose] = Counter()  # In bytes.
        self._closed = False
        self._lock = threading.Lock()  # It is never held while pinning or unpinning.
        forks.pools.add(self)

    def leased(self, purpose: Purpose | None = None) -> int:
        with self._lock:
            self._take_back()
            return self._leased[purpose] if purpose else self._leased.total()

    def lease(
        self, size: int, purpose: Purpose, *, may_pin: bool, striped: bool = False
    ) -> Lease | None:
        """None if the limit allows no such block, or if one would have to be pinned.

        Outputs get only half of the limit, so that a caller who keeps them leaves room for other
        uses. Copies of weights get three quarters.
        """
        step = max(1 << max(size.bit_length() - 3, 0), mmap.PAGESIZE)
        kind = (max(size + -size % step, step), striped)
        with self._lock:
            if self.returned:
                self._take_back()
            if (
                purpose in _SHARES
                and self._leased[purpose] + kind[0] > _SHARES[purpose] * self.limit
            ):
                return None
            if self._free.get(kind):
                return self._lease(kind, purpose)
        return self._grow(kind, purpose) if may_pin else None

    def share(self, file: int, size: int) -> Lease | None:
        """Pin another process's memory as one block, until its lease ends.

        None if the limit does not allow that. Such blocks get three quarters of it.
        """
        if self.leased("shared") + size > _SHARES["shared"] * self.limit:
            return None
        with self._occupying_driver():
            return self._grow((size, False), "shared", file)

    def unshare(self, slab: _Slab) -> None:
        """Unpin shared memory whose lease has ended. It never gets a second owner."""
        with self._lock:
            self._leased["shared"] -= slab.kind[0]
            if self._closed:
                return
            self._remove(slab)
        with self._occupying_driver():
            slab.pages.close()

    def trim(self, wanted: float = float("inf"), *, only_striped: bool = False) -> None:
        """Unpin the slabs that nobody is using, until that has freed ``wanted`` bytes."""
        idle = []
        with self._lock:
            self._take_back()
            for slab in [slab for slab in self._slabs if not slab.leased]:
                if wanted > 0 and (slab.kind[1] or not only_striped):
                    wanted -= self._remove(slab)
                    idle.append(slab)
        for slab in idle:
            slab.pages.close()

    def close(self) -> None:
        """Call this once the GPU is idle. Callers' arrays go on as ordinary memory."""
        with self._lock:
            self._closed, slabs = True, self._slabs.copy()
            for slab in slabs:
                self._remove(slab)
        for slab in slabs:
            slab.pages.close()

    def _grow(self, kind: Kind, purpose: Purpose, file: int | None = None) -> Lease | None:
        size, striped = kind
        if striped:  # Those that lanes have outgrown would each keep several descriptors.
            self.trim(only_striped=True)
        self.trim(self.size + size - self.limit)
        with self._lock:
            room = (self.limit - self.size) // size
            most = 1 if purpose in ("shared", "weights") else _MOST_IN_A_SLAB
            count = 1 if purpose == "lane" else min(max(_SLAB // size, 1), most, room)
            if count < 1 or self._closed:
                return None
            self.size += count * size
        try:
            with self._waiting.timing():
                pages = self._backend.pin(count * size, striped=striped, file=file)
        except BaseException:
            with self._lock:
                self.size -= count * size
            raise
        with self._lock:
            if not self._closed:
                ids = tuple(islice(self._ids, count))
                return self._add(_Slab(pages, kind, ids), purpose)
            self.size -= count * size
        pages.close()
        return None

    # Under the lock

    def _add(self, slab: _Slab, purpose: Purpose) -> Lease:
        size = slab.kind[0]
        self._slabs.append(slab)
        self.emit(Pinned(slab.ids, size))
        blocks = (_Block(number, size, slab, i * size) for i, number in enumerate(slab.ids))
        self._free.setdefault(slab.kind, []).extend(blocks)
        return self._lease(slab.kind, purpose)

    def _remove(self, slab: _Slab) -> int:
        self._slabs.remove(slab)
        self._free[slab.kind] = [block for block in self._free[slab.kind] if block.slab is not slab]
        self.size -= (size := slab.kind[0] * len(slab.ids))
        self.emit(Unpinned(slab.ids))
        return size

    def _lease(self, kind: Kind, purpose: Purpose) -> Lease:
        block = self._free[kind].pop()
        block.slab.leased += 1
        self._leased[purpose] += block.size
        self.emit(Leased(block.id, purpose))
        return Lease(self, block, purpose)

    def _take_back(self) -> None:
        count = len(self.returned)  # First, since any that is returned later may be in a new fork.
        for _ in range(0 if forks.under_way else count):
            block, purpose = self.returned.popleft()
            block.slab.leased -= 1
            self._leased[purpose] -= block.size
            if not self._closed:
                self._free[block.slab.kind].append(block)
