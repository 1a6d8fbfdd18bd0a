"""Inputs for the checks at load, which span what a model can be sent.

Made-up inputs are always among them, and the caller's example adds to those. They are seeded, so
a model that passes once passes every time.
"""

import math
import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.events import Shape
from trt_async.models.signature import TensorSpec

Arrays = dict[str, NDArray[Any]]

_LOUD = 10_000  # It is within the range of fp16.
_SMALL_INTEGERS = 4  # An integer of unknown use may be an index, so it stays below this.
_EXAMPLE_ROWS = 8  # The most rows of an example that are tried.


class Kind(NamedTuple):
    """One kind of made-up input."""

    name: str
    floats: tuple[float, float]  # The range of its floats.
    integers: Literal["flags", "any", "least", "most"]
    #: Whether real inputs could be like it. On the others a model may round wildly, so its answers
    #: for them are compared only between runs of the same kernels.
    plausible: bool


KINDS = (
    Kind("made-up inputs", (0, 1), "flags", plausible=True),
    Kind("made-up inputs", (-2, 2), "any", plausible=True),
    Kind("made-up negative inputs", (-8, -0.5), "any", plausible=True),
    Kind("silence", (0, 0), "least", plausible=False),
    Kind("very small inputs", (0, 1e-5), "any", plausible=False),
    Kind("very large inputs", (0, _LOUD), "most", plausible=False),
    Kind("very large negative inputs", (-_LOUD, 0), "any", plausible=False),
)


class Sample(NamedTuple):
    name: str  # What a message calls it.
    plausible: bool
    candidates: Iterator[Arrays]  # Inputs to try in turn, until the model takes one.


def is_named_mask(name: str) -> bool:
    return bool(re.search("mask(?!ed)", name.lower()))


def is_float(array: NDArray[Any] | TensorSpec) -> bool:
    return array.dtype.kind not in "biu"  # bf16 is not of NumPy's kind "f".


def shapes_of(arrays: Arrays) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}


def split_extents(
    specs: Mapping[str, TensorSpec], extents: Mapping[str, Shape]
) -> tuple[dict[str, Shape], Arrays]:
    """Return the shapes of the ordinary inputs, and the shape tensors as arrays.

    A shape tensor's extent is its values, so there is nothing to make up for it.
    """
    shapes, shape_tensors = {}, {}
    for name, extent in extents.items():
        if (spec := specs[name]).is_shape_tensor:
            shape_tensors[name] = np.array(extent, spec.dtype).reshape(spec.shape)
        else:
            shapes[name] = extent
    return shapes, shape_tensors


@dataclass(frozen=True)
class Samples:
    specs: Mapping[str, TensorSpec]
    example: Arrays | None = None
    #: For an integer input whose use is known, the value below which it is safe.
    limits: Mapping[str, float] = field(default_factory=dict)
    fill: Mapping[str, float] = field(default_factory=dict)  # What each input is padded with.
    indices: Set[str] = frozenset()  # The inputs that may be cast to an index or a size.
    length: int | None = None  # That of the padded axis, in the trials of a length bucket.
    #: The inputs that give each row's length, where that must be the whole of another input's axis.
    full_lengths: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def source(self) -> str:
        return "made-up inputs" if self.example is None else "the example"

    @property
    def remedy(self) -> str:
        if self.example is None:
            return "Give it real inputs, as load(example=...) or with --inputs or --example."
        return "Give an example that the model takes, and whose rows differ from each other."

    def typical(self, shapes: Mapping[str, Shape]) -> Iterator[Arrays]:
        """Yield the inputs that the model is likeliest to take, to be tried in turn."""
        if self.example is not None:
            yield from self._from_example(shapes, 0)
        else:
            yield (drawn := self._draw(KINDS[0], shapes, narrow=True))
            yield {name: x if is_float(x) else np.ones_like(x) for name, x in drawn.items()}

    def spanning(self, shapes: Mapping[str, Shape], *, by_row: bool) -> Iterator[Sample]:
        """Yield the example, whole or row by row, and then each kind of made-up input."""
        if self.example is not None:
            rows = min(len(self.example[name]) for name in shapes) if by_row else 1
            for row in range(min(rows, _EXAMPLE_ROWS)):
                yield Sample("the example", True, self._from_example(shapes, row))
            if rows == 1:
                yield Sample("a variation on the example", True, self._near_example(shapes))
        for kind in KINDS:
            yield Sample(kind.name, kind.plausible, self._made_up(kind, shapes))

    def nudged(self, inputs: Arrays, share: float) -> Arrays | None:
        """The same inputs with each float changed by about this share of itself, and each pixel by
        this share of half its range. None means that there is nothing to change."""
        changed = {}
        for name, x in inputs.items():
            if (is_float(x) or self.is_pixels(name)) and not self._is_mask(name) and x.any():
                noise = share * self.random.standard_normal(x.shape, np.float32)
                if is_float(x):
                    changed[name] = _as(x * (1 + noise), x.dtype)
                else:
                    ends = np.iinfo(x.dtype)
                    changed[name] = _as(np.round(x + 128 * noise).clip(ends.min, ends.max), x.dtype)
        return inputs | changed if changed else None

    def is_pixels(self, name: str) -> bool:
        """Whether it holds 8-bit amounts, such as pixels or quantised values."""
        is_other = name in self.indices or self._is_mask(name)
        return self.specs[name].dtype in (np.uint8, np.int8) and not is_other

    def redrawn(self, inputs: Arrays) -> Arrays:
        """The same inputs with a tenth of their ids replaced, and at least one."""
        redrawn = dict(inputs)
        for name, x in inputs.items():
            is_known = name in self.limits or x.size > max(x.shape[:1], default=1)
            if is_known and x.size and not (is_float(x) or self._is_mask(name)):
                places = self.random.choice(x.size, math.ceil(x.size / 10), replace=False)
                redrawn[name] = x.copy()
                redrawn[name].flat[places] = self._integers(name, x.shape, "any").flat[places]
        return redrawn

    def _made_up(self, kind: Kind, shapes: Mapping[str, Shape]) -> Iterator[Arrays]:
        """If the model refuses made-up integers, it may take smaller ones, or the example's."""
        yield (drawn := self._draw(kind, shapes))
        if masks := [name for name in drawn if self._is_mask(name) and name not in self.fill]:
            # Some masks mark what to leave out.
            yield drawn | {name: _as(drawn[name] == 0, drawn[name].dtype) for name in masks}
        if not all(map(is_float, drawn.values())):
            floats = {name: x for name, x in drawn.items() if is_float(x)}
            yield self._draw(kind, shapes, narrow=True) | floats
            for inputs in self.typical(shapes) if floats else ():
                yield inputs | floats

    def _draw(self, kind: Kind, shapes: Mapping[str, Shape], *, narrow: bool = False) -> Arrays:
        drawn: Arrays = {}
        for name, shape in shapes.items():
            spec, (low, high) = self.specs[name], kind.floats
            if self._is_mask(name):
                x = self._mask(name, shape, kind)
            elif is_float(spec):
                x = self.random.random(shape, np.float32) * (high - low) + low
                if name in self.indices:
                    x = np.abs(x) % _SMALL_INTEGERS
            elif self._is_length(name, shape) and kind.integers == "any" and not narrow:
                x = np.full(shape, self.length)
            else:
                x = self._integers(name, shape, kind.integers, narrow=narrow)
            drawn[name] = _as(x, spec.dtype)
        return drawn | self._lengths(shapes)

    def _is_mask(self, name: str) -> bool:
        is_padded_flags = name in self.fill and self.specs[name].dtype == bool
        return is_padded_flags or is_named_mask(name)

    def _is_length(self, name: str, shape: Shape) -> bool:
        """Whether it seems to give each row's length, and any value of it is safe."""
        is_named = "len" in name.lower() and math.prod(shape[1:]) == 1 and name not in self.fill
        return is_named and self.length is not None and self.limits.get(name) == math.inf

    def _mask(self, name: str, shape: Shape, kind: Kind) -> NDArray[Any]:
        """Its real positions come first, and hold whatever its padding does not."""
        size = shape[-1] if shape else 1
        if kind.integers == "least":
            length = 0
        else:
            length = size if kind.plausible else int(self.random.integers(min(1, size), size + 1))
        padding = self.fill.get(name, 0)
        row = np.where(np.arange(size) < length, not padding, padding)
        return np.broadcast_to(row if shape else row[0], shape)

    def _integers(self, name: str, shape: Shape, which: str, narrow: bool = False) -> NDArray[Any]:
        dtype, limit = self.specs[name].dtype, self.limits.get(name, 0)
        is_table, low = 0 < limit < math.inf and not narrow, 0
        if is_table:
            high = min(int(limit), np.iinfo(dtype).max + 1)
        elif self.is_pixels(name) and not narrow:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
        elif narrow or which == "flags" or dtype.kind == "b":
            high = 2
        else:
            high = _LOUD if limit == math.inf and which == "most" else _SMALL_INTEGERS
        if which in ("least", "most"):
            return np.full(shape, 0 if which == "least" else high - 1)
        x = np.asarray(self.random.integers(low, high, shape))
        padding = self.fill.get(name)
        if high > 2 and padding is not None:  # A model may take the fill for the end of its row.
            x[x == padding] = padding + 1 if padding + 1 < high else low
        if high <= _SMALL_INTEGERS and not is_table:
            # It may be a mask or a length under another name, and neither may be empty.
            x[(..., slice(1)) if x.ndim > 1 else ...] = padding != 1
        return x

    def _from_example(self, shapes: Mapping[str, Shape], row: int) -> Iterator[Arrays]:
        """The example from this row on, repeated or cropped to these shapes."""
        example = self.example or {}
        fitted = {name: _tiled(example[name], shape, row) for name, shape in shapes.items()}
        resized = {
            old: new
            for name, shape in shapes.items()
            for old, new in zip(example[name].shape[1:], shape[1:], strict=True)
            if old != new
        }
        lengths = {
            name: _as(np.ceil(fitted[name] * ratio), fitted[name].dtype)
            for name in shapes
            if not 0 < self.limits.get(name, 0) < math.inf
            and (ratio := _length_ratio(example[name], resized))
        }
        yield fitted | lengths | self._lengths(shapes)
        if lengths:
            yield fitted | self._lengths(shapes)

    def _near_example(self, shapes: Mapping[str, Shape]) -> Iterator[Arrays]:
        """Inputs unlike the example, for a model that may take no made-up ones."""
        inputs = next(self._from_example(shapes, 0))
        free = {n: x for n, x in inputs.items() if not (self._is_mask(n) or n in self.full_lengths)}
        if floats := {n: _as(x / 2, x.dtype) for n, x in free.items() if is_float(x)}:
            yield inputs | floats
        else:  # An index below one that is valid is valid too, unless it is negative.
            yield inputs | {n: _as(x - (x > 1).astype(int), x.dtype) for n, x in free.items()}

    def _lengths(self, shapes: Mapping[str, Shape]) -> Arrays:
        return {
            name: np.full(shapes[name], shapes[other][axis], self.specs[name].dtype)
            for name, (other, axis) in self.full_lengths.items()
        }


def may_be_lengths(x: NDArray[Any]) -> bool:
    """Whether it has one positive integer for each row."""
    return x.dtype.kind == "i" and x.shape[:1] == (x.size,) and bool(x.size) and x.max() > 0


def _length_ratio(x: NDArray[Any], resized: Mapping[int, int]) -> float | None:
    """By how much to scale what may be lengths, when axes change from these sizes to those.

    They may be indices after all, so they grow only if the longest fills its axis.
    """
    if not may_be_lengths(x):
        return None
    if (longest := int(x.max())) in resized:
        return resized[longest] / longest
    return min((new / old for old, new in resized.items() if new < longest < old), default=None)


def _tiled(x: NDArray[Any], shape: Shape, row: int) -> NDArray[Any]:
    if not x.size:
        return np.zeros(shape, x.dtype)
    for axis, size in enumerate(shape):
        x = np.take(x, np.arange(size) + (0 if axis else row), axis, mode="wrap")
    return x


def _as(x: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.array(x, order="C").astype(dtype, copy=False)
