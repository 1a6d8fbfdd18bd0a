"""The rules by which requests are padded and joined, and which models can bear it."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from trt_async.backends.signature import Signature
from trt_async.errors import InvalidInput, InvalidModel
from trt_async.events import Shape
from trt_async.runtime.arguments import check_count, listed
from trt_async.runtime.layout import find_profile

#: Gives the output shapes for input shapes, with -1 where an axis depends on the data.
ShapeOracle = Callable[[dict[str, Shape]], dict[str, Shape]]


@dataclass(frozen=True)
class LengthBuckets:
    """Pad ``axis`` to the next of ``sizes``, so that any length batches and reuses a graph.

    ``fill`` names the inputs to pad and the value to pad each with. ``cut`` names the outputs to
    cut back on the same axis. Only you know that the padding does not change the answer.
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


def round_up(size: int, buckets: Sequence[int]) -> int:
    """The first bucket that holds ``size``, or ``size`` itself if none does."""
    index = bisect.bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else size


def row_buckets(max_batch: int) -> tuple[int, ...]:
    return (*(2**k for k in range(int(max_batch - 1).bit_length())), max_batch)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def check_batchable(signature: Signature, max_batch: int, oracle: ShapeOracle) -> None:
    """Refuse a model unless each of its outputs has one row for each row that goes in."""
    for spec in signature.inputs.values():
        if spec.is_shape_tensor or not spec.shape or (spec.shape[0] != -1 and max_batch > 1):
            raise InvalidModel(
                f"max_batch needs a dynamic first axis on every input, which {spec.name!r} lacks"
            )
    reach = [min(high[0] for _, _, high in ranges.values()) for ranges in signature.profiles]
    if max(reach) < max_batch:
        raise InvalidInput(f"max_batch is {max_batch}, but the model takes {max(reach)} rows")
    ranges = signature.profiles[reach.index(max(reach))]
    fewest = max(1, *(low[0] for low, _, _ in ranges.values()))
    seen: dict[str, Shape] = {}
    for rows in sorted({min(rows, max(reach)) for rows in (fewest, fewest + 1, fewest + 2)}):
        given = {name: resized(best, 0, rows) for name, (_, best, _) in ranges.items()}
        for name, shape in oracle(given).items():
            if shape[:1] != (rows,) or -1 in shape or seen.setdefault(name, shape[1:]) != shape[1:]:
                raise InvalidModel(
                    f"output {name!r} cannot be split by row: for {rows} rows in, its shape is "
                    f"{shape}. Load without max_batch, or export it with the batch as its first "
                    "axis and the others fixed."
                )


def check_lengths(signature: Signature, lengths: LengthBuckets, oracle: ShapeOracle) -> None:
    axis = lengths.axis
    for names, specs in ((lengths.fill, signature.inputs), (lengths.cut, signature.outputs)):
        if strangers := [name for name in names if name not in specs]:
            raise InvalidInput(f"the length buckets name {strangers}, expected some of {[*specs]}")
    for name, value in lengths.fill.items():
        spec = signature.inputs[name]
        if spec.is_shape_tensor or spec.shape[axis : axis + 1] != (-1,):
            raise InvalidInput(f"axis {axis} of input {name!r} is not dynamic: {spec.shape}")
        if not _fits(value, spec.dtype):
            raise InvalidInput(f"the fill value {value} does not fit {name!r}, a {spec.dtype}")
    if any(spec.is_shape_tensor for spec in signature.inputs.values()):
        raise InvalidModel("length buckets cannot be used on a model with a shape tensor")
    for size in lengths.sizes:
        candidates = (
            {n: resized(r[0], axis, size) if n in lengths.fill else r[0] for n, r in ranges.items()}
            for ranges in signature.profiles
        )
        given = next((c for c in candidates if find_profile(signature, c) is not None), None)
        if given is None:
            raise InvalidInput(f"the length bucket {size} is outside the model's range")
        if size in (lengths.sizes[0], lengths.sizes[-1]):
            shapes = oracle(given)
            for name in lengths.cut:
                if shapes[name][axis : axis + 1] != (size,):
                    raise InvalidInput(
                        f"output {name!r} cannot be cut back on axis {axis}: for a length of "
                        f"{size} its shape is {shapes[name]}"
                    )


def _fits(value: float, dtype: np.dtype[Any]) -> bool:
    """A float may be rounded, but not to infinity: a mask of that makes NaNs."""
    try:
        with np.errstate(all="ignore"):
            stored = np.array(value).astype(dtype)
    except OverflowError:
        return False
    return bool(stored == value if dtype.kind in "biu" else np.isinf(stored) == math.isinf(value))
