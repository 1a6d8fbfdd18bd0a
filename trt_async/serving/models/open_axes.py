"""The ranges of axes that a configuration leaves open, which follow the requests. No I/O.

A range begins as the first size that is seen, and nothing else. Many such axes only ever have one
size, and TensorRT refuses a range that the model cannot span. After that, an end moves out to a
power of two, so an axis can cause no more rebuilds than its limit has bits, and one.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.models.ranges import Span
from trt_async.models.signature import Profile, Range

_Place = tuple[str, int]  # An input, and one of its axes.


@dataclass(frozen=True)
class OpenInput:
    spans: tuple[Span | None, ...]  # For each axis. None is an open one.
    axis_names: tuple[str, ...]
    itemsize: int


@dataclass(frozen=True)
class OpenAxes:
    """Its methods take and give the ranges of ``inputs``, which are empty until a build."""

    inputs: Mapping[str, OpenInput]
    max_axis: int = 8192
    max_range_bytes: int = 256 << 20  # Of these inputs together, at the ends of their ranges.

    def widest(self) -> Profile:
        return self._ranges(dict.fromkeys(self._places(), (1, self.max_axis, self.max_axis)))

    def widened(self, ranges: Profile, shapes: Mapping[str, Shape]) -> Profile:
        """Ranges that take these shapes too. They equal ``ranges`` if those already do."""
        self._check_ranks(shapes)
        sizes = {(name, axis): shapes[name][axis] for name, axis in self._places()}
        spans = {}
        for (name, axis), size in sizes.items():
            if size > self.max_axis:
                raise InvalidInput(
                    f"axis {axis} of input {name!r} has the size {size:,}, and the most is "
                    f"{self.max_axis:,}. The model's parameter 'max-axis' sets that."
                )
            low, best, high = (bound[axis] for bound in ranges[name]) if ranges else (size,) * 3
            if size < low:
                low = 1 << size.bit_length() >> 1
            if size > high:
                best = high = min(1 << (size - 1).bit_length(), self.max_axis)
            spans[name, axis] = (low, best, high)
        for place in list(self._wrongly_tied(spans, sizes)):
            spans[place] = (spans[place][0], sizes[place], spans[place][2])
        wider = self._ranges(spans)
        self._check_bytes(wider)
        return wider

    def _places(self) -> list[_Place]:
        inputs = self.inputs.items()
        return [(name, i) for name, each in inputs for i, s in enumerate(each.spans) if s is None]

    def _ranges(self, spans: Mapping[_Place, Span]) -> Profile:
        def of(name: str) -> Range:
            own = [span or spans[name, i] for i, span in enumerate(self.inputs[name].spans)]
            low, best, high = zip(*own, strict=True)
            return low, best, high

        return {name: of(name) for name in self.inputs}

    def _wrongly_tied(
        self, spans: Mapping[_Place, Span], sizes: Mapping[_Place, int]
    ) -> Iterator[_Place]:
        """An engine holds the axes of one name equal, unless their opt sizes differ."""
        by_name: dict[str, list[_Place]] = {}
        for name, axis in spans:
            if axis_name := self.inputs[name].axis_names[axis]:
                by_name.setdefault(axis_name, []).append((name, axis))
        for places in by_name.values():
            if len({spans[p][1] for p in places}) == 1 and len({sizes[p] for p in places}) > 1:
                yield from places

    def _check_ranks(self, shapes: Mapping[str, Shape]) -> None:
        for name, each in self.inputs.items():
            if len(shape := shapes.get(name, ())) != len(each.spans):
                raise InvalidInput(
                    f"input {name!r} has the shape {list(shape)}, expected {len(each.spans)} axes"
                )

    def _check_bytes(self, ranges: Profile) -> None:
        largest = {name: list(high) for name, (_, _, high) in ranges.items()}
        size = sum(math.prod(high) * self.inputs[name].itemsize for name, high in largest.items())
        if size > self.max_range_bytes:
            raise InvalidInput(
                f"this request needs ranges up to {largest}, which is {size:,} bytes, and the most "
                f"is {self.max_range_bytes:,}. The model's parameter 'max-range-bytes' sets that."
            )
