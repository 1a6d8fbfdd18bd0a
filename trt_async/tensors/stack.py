"""One tensor of each of several like requests, with no array for each."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trt_async.events import Shape


class Stack(Struct, frozen=True, gc=False):
    """It has the type and the shape of one request's tensor, and so can be checked as that is."""

    dtype: np.dtype[Any]
    shape: Shape
    #: The bytes of each request: a list of buffers or, if they lie together, an array's rows.
    parts: Any

    @classmethod
    def over(cls, data: NDArray[Any], dtype: np.dtype[Any], shape: Shape, count: int) -> Self:
        """A view of tensors of one size, which follow each other in a contiguous array."""
        return cls(dtype, shape, np.ndarray((count, data.nbytes // count), np.uint8, data))

    @classmethod
    def cut_from(cls, array: NDArray[Any], count: int) -> Self:
        """The reverse of ``concatenated``. The tensor of a lone request need have no axis."""
        shape = (len(array) // count, *array.shape[1:]) if count > 1 else array.shape
        return cls.over(array, array.dtype, shape, count)

    @property
    def nbytes(self) -> int:
        """Of the largest part. Only texts differ in size."""
        parts = self.parts
        return max(map(len, parts)) if type(parts) is list else int(parts.shape[1])

    def reshape(self, shape: Shape) -> Self:
        return type(self)(self.dtype, shape, self.parts)

    def select(self, positions: Sequence[int]) -> Self:
        if type(positions) is range:
            return type(self)(self.dtype, self.shape, self.parts[positions.start : positions.stop])
        return type(self)(self.dtype, self.shape, [self.parts[each] for each in positions])

    def bytes(self) -> NDArray[np.uint8]:
        """All the parts in a row. Those of a list are copied, since their memory is only lent."""
        if type(self.parts) is list:
            return np.frombuffer(bytearray().join(self.parts), np.uint8)
        return np.ravel(self.parts)

    def concatenated(self) -> NDArray[Any]:
        """The tensors, joined along their first axis."""
        shape = (len(self.parts) * self.shape[0], *self.shape[1:])
        return np.ndarray(shape, self.dtype, self.bytes())
