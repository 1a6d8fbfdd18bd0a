"""The shared memory in which one end of a channel writes its large messages."""

import mmap
import os
from itertools import count
from time import monotonic

KEPT = 5.0  # Seconds for which a block that is not in use is kept.
_MOST_KEPT = 64 << 20  # Bytes of such blocks.


class Block:
    """A file with no name, which ends with the last process that has it."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.released = 0.0
        self.file: int | None = os.memfd_create("trt-async-block")  # Until the other end has it.
        try:
            os.ftruncate(self.file, size)
            self.memory = mmap.mmap(self.file, size)
        except BaseException:
            self.close_file()
            raise

    def close_file(self) -> None:
        if self.file is not None:
            os.close(self.file)
            self.file = None


class Blocks:
    """Each holds one message, from ``take`` until the other end has released it.

    Any thread may use this, and so may a finalizer or a signal handler that has interrupted one.
    That rules out a lock. A free block belongs to whoever pops it.
    """

    def __init__(self) -> None:
        self._numbers = count(1)
        self._taken: dict[int, Block] = {}
        self._free: dict[int, Block] = {}  # The one that was released longest ago is first.

    @property
    def is_empty(self) -> bool:
        return not self._free

    def take(self, size: int) -> Block:
        size = 1 << (size - 1).bit_length()
        fitting = (
            each for each in reversed(self._free.copy().values()) if len(each.memory) == size
        )
        block = next(filter(self._pop, fitting), None) or Block(next(self._numbers), size)
        self._taken[block.number] = block
        return block

    def release(self, number: int) -> None:
        block = self._taken.pop(number)
        block.released = monotonic()
        self._free[number] = block

    def drop(self, number: int) -> None:
        self._taken.pop(number).close_file()

    def trim(self) -> list[int]:
        """Give up the free blocks that are old or too many, and return their numbers."""
        dropped, free, oldest = [], self._free.copy().values(), monotonic() - KEPT
        excess = sum([len(block.memory) for block in free]) - _MOST_KEPT
        for block in free:
            if (excess > 0 or block.released < oldest) and self._pop(block):
                excess -= len(block.memory)
                dropped.append(block.number)
        return dropped

    def close(self) -> None:
        while self._taken:
            self._taken.popitem()[1].close_file()
        self._free.clear()

    def _pop(self, block: Block) -> bool:
        return self._free.pop(block.number, None) is not None
