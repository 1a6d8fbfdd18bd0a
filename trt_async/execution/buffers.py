"""A lane's memory, which its engines share, and which grows to fit their requests."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from trt_async.execution.pool import Lease
from trt_async.owners.allocator import Block

T = TypeVar("T", Block, Lease)

_SMALLEST = 4096


class Shared(Generic[T]):
    """A lane's buffers for one purpose. Each is freed when its last user gives it back.

    A lane runs one job at a time, so its engines can all use the same buffer.
    """

    def __init__(self, make: Callable[[int], T], free: Callable[[T], None]) -> None:
        self._make: Callable[[int], T] = make
        self._free: Callable[[T], None] = free
        self._users: dict[T, int] = {}
        self._lock = threading.Lock()  # An engine is loaded and closed beside the others' jobs.

    def has(self, size: int) -> bool:
        return any(buffer.size >= size for buffer in self._users.copy())

    def take(self, size: int) -> T:
        with self._lock:
            fitting = [buffer for buffer in self._users if buffer.size >= size]
            buffer = min(fitting, key=lambda each: each.size) if fitting else self._make(size)
            self._users[buffer] = self._users.get(buffer, 0) + 1
        return buffer

    def give_back(self, buffer: T) -> None:
        with self._lock:
            self._users[buffer] -= 1
            if not self._users[buffer]:
                del self._users[buffer]
                self._free(buffer)


class Growing(Generic[T]):
    """One engine's current buffer for a purpose, and the outgrown ones that its graphs point to."""

    def __init__(self, shared: Shared[T]) -> None:
        self._shared: Shared[T] = shared
        self.current: T | None = None
        self._baked: dict[T, None] = {}  # An ordered set.
        self.size = 0

    def reserve(self, size: int, *, bake: bool = False) -> T:
        """The lane must be idle. With ``bake``, the buffer stays where it is until ``close``."""
        if self.current is None or size > self.size:
            old, self.current = self.current, None
            if old is not None and old not in self._baked:
                self._shared.give_back(old)
            elif old is not None:  # Doubling keeps the outgrown ones smaller than the current one.
                size = max(size, 2 * self.size)
            self.size = 0
            self.current = self._shared.take(max(size, _SMALLEST))
            self.size = self.current.size
            if self.current in self._baked:  # After a refusal, it can be one that is held already.
                self._shared.give_back(self.current)
        if bake:
            self._baked[self.current] = None
        return self.current

    def close(self) -> None:
        if self.current is not None and self.current not in self._baked:
            self._shared.give_back(self.current)
        self.current, self.size = None, 0
        while self._baked:
            self._shared.give_back(self._baked.popitem()[0])
