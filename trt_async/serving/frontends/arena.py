"""A front end's shared memory, in which the GPU reads requests and writes their answers.

It is made of segments, each a file with no name that is cut into blocks of one size. Such a file
does not count against /dev/shm, and ends with the last process that has it. The front end alone
allocates. A segment stays for as long as it is used, because the engine's process has to pin it.
"""

import mmap
import os
import tempfile
from collections.abc import Callable, MutableSequence
from itertools import chain, count

from trt_async.serving import clock
from trt_async.serving.budget import Budget

KEPT = 5.0  # Seconds for which an empty segment is kept, unless the budget needs its room.

_SMALLEST_BLOCK = 1 << 10
_SMALLEST_SEGMENT = 64 << 10
_LARGEST_SEGMENT = 4 << 20  # Unless one block is larger.


def new_file(purpose: str, size: int) -> int:
    """The descriptor of a file that is in no folder."""
    try:
        descriptor = os.memfd_create(f"trt-async-{purpose}")
    except (AttributeError, OSError):
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


class Segment:
    def __init__(self, number: int, memory: mmap.mmap, block: int) -> None:
        self.number = number
        self.memory = memory
        self.block = block
        self.blocks = len(memory) // block
        self.free = list(range(0, len(memory), block))[::-1]  # Their offsets.
        self.emptied = 0.0
        self.is_usable = True


class Arena:
    """``share`` is told of each segment with its file, and ``unshare`` of its end.

    ``spare`` has the bytes of each front end's empty segments, and ours are at ``own``.
    """

    def __init__(
        self,
        share: Callable[[Segment, int], None],
        unshare: Callable[[Segment], None],
        budget: Budget,
        spare: MutableSequence[int],
        own: int,
    ) -> None:
        self._share = share
        self._unshare = unshare
        self._budget = budget
        self._spare = spare
        self._own = own
        self._numbers = count()
        self._segments: dict[int, list[Segment]] = {}  # By the size of a block, oldest first.
        self._empty: dict[Segment, None] = {}  # The one that was emptied longest ago is first.

    def take(self, block: int) -> tuple[Segment, int]:
        """Return a segment and an offset, for a ``block_size``. It can raise ``OSError``."""
        for segment in self._segments.get(block, ()):
            if segment.free and segment.is_usable:
                break
        else:
            segment = self._grow(block)
        if segment in self._empty:
            del self._empty[segment]
            self._spare[self._own] -= len(segment.memory)
        return segment, segment.free.pop()

    def give_back(self, segment: Segment, offset: int) -> None:
        segment.free.append(offset)
        if len(segment.free) == segment.blocks:
            segment.emptied, self._empty[segment] = clock.now(), None
            self._spare[self._own] += len(segment.memory)

    def avoid(self, number: int) -> None:
        for segments in self._segments.values():
            for segment in segments:
                segment.is_usable &= segment.number != number

    def trim(self) -> None:
        """Give up the empty segments that are old, or that leave no room for what is in use.

        The last quarter of the budget is left for the freed bodies that malloc has not given back.
        """
        for segment in list(self._empty):
            crowded = self._budget.is_past(3 / 4, sum(self._spare))
            if not crowded and clock.now() < segment.emptied + KEPT:
                break
            del self._empty[segment]
            self._spare[self._own] -= len(segment.memory)
            self._segments[segment.block].remove(segment)
            self._unshare(segment)

    def _grow(self, block: int) -> Segment:
        """A new segment is as large as those of its kind together, within bounds.

        One block that is in use keeps all of its segment. So segments of several blocks get only a
        quarter of the budget, beyond which each is as small as it can be.
        """
        self.trim()
        segments = self._segments.setdefault(block, [])
        everything = chain.from_iterable(self._segments.values())
        divided = sum([len(each.memory) for each in everything if each.blocks > 1])
        room = self._budget.limit // (4 * len(self._spare)) - divided
        wanted = min(sum([len(segment.memory) for segment in segments]), room)
        size = max(min(max(wanted, _SMALLEST_SEGMENT), _LARGEST_SEGMENT) // block, 1) * block
        file = new_file("segment", size)
        try:
            self._share(segment := Segment(next(self._numbers), mmap.mmap(file, size), block), file)
        finally:
            os.close(file)
        segments.append(segment)
        return segment


def block_size(nbytes: int) -> int:
    """There are four sizes to each power of two, so that requests of many shapes share segments."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), _SMALLEST_BLOCK)
    return max(nbytes + -nbytes % step, step)
