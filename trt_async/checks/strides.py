"""Works out how the axes of a model's outputs follow the length of its inputs.

Strided convolutions, pooling and upsampling, in any order, give an axis that grows by the same
amount at regular steps of the length. The model is asked where two of its steps are, and the result
must then explain the shortest length, every length that has been tried, and both sides of the other
steps. An axis never shrinks as the length grows, so that settles the lengths in between.
"""

import bisect
import functools
import math
from collections.abc import Callable
from itertools import zip_longest

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.tensors.padding import Stride, cut

Shapes = dict[str, Shape]
#: A length and the outputs' shapes for it, and then the same once it is padded.
Seen = tuple[int, Shapes, int, Shapes]

_UNKNOWN = -1  # The size of an axis that depends on the data, until the model has run.
_MOST_STEPS = 8  # In a bucket that has more, those that are looked at are spread over it.


def find_strides(
    seen: list[Seen], shapes_at: Callable[[int], Shapes | None], least: int
) -> dict[str, tuple[Stride, ...]]:
    """``shapes_at`` gives the outputs' shapes for any length that the model takes, of which none is
    below ``least``."""
    shapes_at = functools.cache(shapes_at)
    tried, _, size, padded = seen[0]
    if not shapes_at(least):
        least = bisect.bisect_left(range(tried), True, least, key=lambda n: bool(shapes_at(n)))
    if least < tried and (plain := shapes_at(least)):
        seen = [(least, plain, size, padded), *seen]
    found = {}
    for name, shape in seen[0][1].items():
        for each in seen:
            if not len(shape) == len(each[1][name]) == len(each[3][name]):
                raise _uncuttable(name, each)
        axes = (_stride(name, axis, seen, shapes_at) for axis in range(len(shape)))
        strides = tuple(stride for stride in axes if stride)
        for each in [*seen, *_near_steps(strides, seen, shapes_at)]:
            length, plain, size, padded = each
            sizes = zip_longest(cut(padded[name], strides, length, size), plain[name])
            if any(real not in (ours, _UNKNOWN) for ours, real in sizes):
                raise _uncuttable(name, each)
        if strides:
            found[name] = strides
    return found


def _stride(
    name: str, axis: int, seen: list[Seen], shapes_at: Callable[[int], Shapes | None]
) -> Stride | None:
    seen = [each for each in seen if each[1][name][axis] != _UNKNOWN]
    growth = [(size - length, b[name][axis] - a[name][axis]) for length, a, size, b in seen]
    if all(grown == padding for padding, grown in growth):
        return Stride(axis)
    if len({shapes[name][axis] for _, a, _, b in seen for shapes in (a, b)}) == 1:
        return None

    def size_at(length: int) -> int:
        shapes = shapes_at(length)
        return shapes[name][axis] if shapes else -1

    longest = max(size for _, _, size, _ in seen)
    first = _next_step(size_at, seen[0][0], longest)
    if first is None:
        return None
    second = _next_step(size_at, first, longest)
    every = second - first if second else longest  # There may be only one step in the range.
    return Stride(axis, every, first % every, size_at(first) - size_at(seen[0][0]))


def _next_step(size_at: Callable[[int], int], start: int, longest: int) -> int | None:
    """The first length after ``start`` at which the axis is larger."""
    low, high, base = start, min(start + 1, longest), size_at(start)
    while size_at(high) <= base:
        if high == longest:
            return None
        low, high = high, min(2 * high - start, longest)
    return bisect.bisect_right(range(high), base, low + 1, key=size_at)


def _near_steps(
    strides: tuple[Stride, ...], seen: list[Seen], shapes_at: Callable[[int], Shapes | None]
) -> list[Seen]:
    """The shapes on both sides of the steps in each bucket, where an error would show."""
    near, start = [], seen[0][0]
    for size, padded in {size: padded for _, _, size, padded in seen}.items():
        for stride in (each for each in strides if each.every > 1 or each.step > 1):
            steps = range(size - (size - stride.offset) % stride.every, start, -stride.every)
            spread = steps[:: max(math.ceil(len(steps) / _MOST_STEPS), 1)]
            for length in (step - before for step in (*steps[:3], *spread) for before in (0, 1)):
                if plain := shapes_at(length):
                    near.append((length, plain, size, padded))
        start = size
    return near


def _uncuttable(name: str, seen: Seen) -> InvalidModel:
    length, plain, size, padded = seen
    return InvalidModel(
        f"the padding cannot be cut from output {name!r}, which does not grow in regular steps: "
        f"its shape is {plain[name]} for a length of {length}, and {padded[name]} once that is "
        f"padded to {size}. Load without lengths, or with a range in which it does."
    )
