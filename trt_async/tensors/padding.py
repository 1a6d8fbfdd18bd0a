"""The rules by which requests are padded and joined."""

import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

from trt_async._arguments import check_count, listed
from trt_async.errors import InvalidInput
from trt_async.events import Shape


@dataclass(frozen=True)
class LengthBuckets:
    """Pad ``axis`` to the next of ``sizes``, so that any length batches and reuses a graph.

    ``fill`` names the inputs to pad and the value to pad each with. Outputs that grow with the
    padding are cut back, and the load fails unless those named in ``cut`` are among them.
    """

    axis: int
    sizes: Sequence[int]
    fill: Mapping[str, float]
    cut: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_count("axis", self.axis, 1)  # It comes after the batch axis.
        sizes = sorted(set(map(int, listed("sizes", self.sizes, Integral))))
        if not sizes or sizes[0] < 1:
            raise InvalidInput(f"length buckets need positive sizes, got {sizes}")
        if not isinstance(self.fill, Mapping) or not self.fill:
            raise InvalidInput("fill is {input: value}, with an entry for each input to pad")
        listed("fill's values", list(self.fill.values()), Real)
        object.__setattr__(self, "sizes", tuple(sizes))
        object.__setattr__(self, "cut", listed("cut", self.cut, str))


class Stride(NamedTuple):
    """How an axis of an output follows the length: it grows by ``step`` at each length that is
    ``offset`` more than a multiple of ``every``."""

    axis: int
    every: int = 1
    offset: int = 0
    step: int = 1


def cut(shape: Shape, strides: Sequence[Stride], length: int, padded: int) -> Shape:
    """The shape of an output for this length, given its shape for the padded one."""
    for axis, every, offset, step in strides:
        steps = (padded - offset) // every - (length - offset) // every
        shape = resized(shape, axis, max(shape[axis] - step * steps, 0))
    return shape


@dataclass(frozen=True)
class Padding:
    """Length buckets that have been shown to be safe for a model."""

    axis: int
    sizes: tuple[int, ...]
    fill: dict[str, float]
    strides: dict[str, tuple[Stride, ...]]  # For each output that grows with the length.

    def cut(self, output: str, shape: Shape, length: int, padding: int) -> Shape:
        """An output's shape without the padding."""
        return cut(shape, self.strides.get(output, ()), length, length + padding)


def round_up(size: int, buckets: Sequence[int]) -> int:
    """The first bucket that holds ``size``, or ``size`` itself if none does."""
    index = bisect.bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else size


def row_buckets(max_batch: int) -> tuple[int, ...]:
    return (*(2**k for k in range(int(max_batch - 1).bit_length())), max_batch)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def with_rows(shapes: Mapping[str, Shape], joined: Collection[str], rows: int) -> dict[str, Shape]:
    return {n: resized(shape, 0, rows) if n in joined else shape for n, shape in shapes.items()}
