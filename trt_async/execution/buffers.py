"""A lane's memory, which grows to fit its requests."""

from collections.abc import Callable
from typing import Generic, TypeVar

from trt_async.backends.base import HostMemory
from trt_async.execution.device import Device
from trt_async.owners.allocator import Block
from trt_async.tensors.layout import ALIGNMENT

T = TypeVar("T")

_SMALLEST = 4096


class Growing(Generic[T]):
    """The one current buffer for a purpose, and the outgrown ones that graphs still point to."""

    def __init__(self, make: Callable[[int], T], free: Callable[[T], None]) -> None:
        self._make = make
        self._free = free
        self._current: T | None = None
        self._baked: list[T] = []
        self.size = 0

    def reserve(self, size: int, *, bake: bool = False) -> T:
        """The lane must be idle. With ``bake``, the buffer stays where it is until ``close``."""
        if self._current is None or size > self.size:
            old, self._current = self._current, None
            if old is not None and not self._is_baked(old):
                self._free(old)
            elif old is not None:  # Doubling keeps the outgrown ones smaller than the current one.
                size = max(size, 2 * self.size)
            size, self.size = max(size, _SMALLEST), 0
            self._current, self.size = self._make(size), size
        if bake and not self._is_baked(self._current):
            self._baked.append(self._current)
        return self._current

    def _is_baked(self, buffer: T) -> bool:
        return bool(self._baked) and self._baked[-1] is buffer

    def close(self) -> None:
        if self._current is not None and not self._is_baked(self._current):
            self._free(self._current)
        self._current, self.size = None, 0
        while self._baked:
            self._free(self._baked.pop())


def pinned(device: Device, *, joining: bool = False) -> Growing[HostMemory]:
    def pin(size: int) -> HostMemory:
        with device.allocator.waiting.timing():
            return device.backend.pin(size, joining=joining)

    return Growing(pin, lambda memory: memory.close())


def on_device(device: Device, purpose: str, stream: int) -> Growing[Block]:
    allocator = device.allocator
    return Growing(
        lambda size: allocator.take(size, stream, purpose, ALIGNMENT),
        lambda block: allocator.give_back(block, stream),
    )
