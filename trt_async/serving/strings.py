"""A tensor of the protocol's type BYTES."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from trt_async.events import Shape

BYTES = np.dtype(object)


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
    def of(cls, elements: Iterable[bytes], shape: Shape) -> Self:
        data = b"".join([len(element).to_bytes(4, "little") + element for element in elements])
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
        view, end = self.data.data, 0
        while end < len(view):
            start = end + 4
            end = start + int.from_bytes(view[end:start], "little")
            yield bytes(view[start:end])
