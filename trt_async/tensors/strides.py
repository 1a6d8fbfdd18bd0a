"""How to copy part of one dense tensor into another, with CUDA's two-dimensional copies."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from trt_async.events import Shape


class Rows(NamedTuple):
    """One copy. Everything but ``height`` is in bytes."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int


def corner(target: Shape, source: Shape, box: Shape, itemsize: int) -> Iterator[Rows]:
    """The copies that move the leading corner ``box`` of one tensor to that of another."""
    if 0 in box:
        return
    # An axis on which the box fills both tensors merges with the one before it.
    uneven = [0, *(a for a in range(1, len(box)) if not target[a] == source[a] == box[a])]
    inner = uneven.pop()
    outer = uneven[-1] if uneven else 0
    into, out_of = (
        [math.prod(shape[axis:]) * itemsize for axis in range(len(shape) + 1)]
        for shape in (target, source)
    )
    width, height = math.prod(box[inner:]) * itemsize, math.prod(box[outer:inner])
    for index in itertools.product(*map(range, box[:outer])):
        to, at = (sum(i * size[a + 1] for a, i in enumerate(index)) for size in (into, out_of))
        yield Rows(to, into[inner], at, out_of[inner], width, height)
