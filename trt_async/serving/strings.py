"""A tensor of the protocol's type BYTES."""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from anyio.lowlevel import checkpoint
from numpy.typing import NDArray

from trt_async.errors import InvalidInput
from trt_async.events import Shape

BYTES = np.dtype(object)
PREFIX = 4  # The bytes of an element's length.

_LENGTH = struct.Struct("<I")
_TURN = 1 << 13  # Elements checked in one turn of the loop.


@dataclass(frozen=True, slots=True, eq=False)
class Strings:
    """It stays in the protocol's binary form until a Python model reads it.

    An array of objects would take many times the memory, and could not lie in shared memory.
    Whoever makes one has checked that ``data`` holds exactly as many elements as ``shape`` does.
    """

    shape: Shape
    data: NDArray[np.uint8]  # Each element follows its length, in four little-endian bytes.

    dtype: ClassVar[np.dtype[Any]] = BYTES

    @classmethod
    def of(cls, elements: Iterable[bytes | memoryview], shape: Shape) -> Self:
        extend(data := bytearray(), elements)
        return cls.over(data, shape)

    @classmethod
    def over(cls, data: bytearray | memoryview, shape: Shape) -> Self:
        """A view of data that is in the binary form already."""
        if not data:  # This raises ValueError for vast axes, as a model's array would.
            np.empty(shape, BYTES)
        return cls(shape, np.frombuffer(data, np.uint8))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.data.size

    def reshape(self, shape: Shape) -> Self:
        assert math.prod(shape) == self.size
        return type(self)(shape, self.data)

    def elements(self) -> Iterator[bytes]:
        return map(bytes, self.views())

    def views(self) -> Iterator[memoryview]:
        view, end = self.data.data, 0
        while end < len(view):
            start = end + PREFIX
            end = start + _LENGTH.unpack_from(view, end)[0]
            yield view[start:end]


def prefix(length: int) -> bytes:
    if length >> 8 * PREFIX:
        raise InvalidInput(f"an element of BYTES must be under 4 GiB, got {length:,} bytes")
    return _LENGTH.pack(length)


def extend(data: bytearray, elements: Iterable[bytes | memoryview]) -> None:
    for element in elements:
        data += prefix(len(element))
        data += element


async def checked(data: memoryview, shape: Shape) -> Strings:
    """A view of a client's bytes. Other tasks run meanwhile, if there are many elements."""
    count, end, length_at = math.prod(shape), 0, _LENGTH.unpack_from
    try:
        for done in range(0, count, _TURN):
            if done:
                await checkpoint()
            for _ in range(min(count - done, _TURN)):
                end += PREFIX + length_at(data, end)[0]
    except struct.error:  # The data has run out.
        end = -1
    if end != len(data):
        raise InvalidInput(
            f"its {len(data):,} bytes are not the {count:,} elements of the shape {list(shape)}, "
            "each after its length in four little-endian bytes"
        )
    return Strings.over(data, shape)
