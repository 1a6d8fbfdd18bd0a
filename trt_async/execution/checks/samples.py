"""Inputs for the checks at load: made up, or derived from the caller's example.

They are seeded, so a model that passes once passes every time.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.signature import TensorSpec
from trt_async.events import Shape

Arrays = dict[str, NDArray[Any]]

_LARGE = 1000  # Enough to move a quantisation scale or a threshold, and within the range of fp16.


def is_float(array: NDArray[Any]) -> bool:
    return array.dtype.kind not in "biu"  # bf16 is not of NumPy's kind "f".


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


class MadeUp:
    """Floats are from 0 to 1 and integers are 0 or 1, which suits masks and indices alike."""

    source = "made-up inputs"
    remedy = "Give it real inputs, as load(example=...) or with --inputs or --example."

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self._specs = specs
        self._random = np.random.default_rng(0)

    def typical(self, shapes: Mapping[str, Shape]) -> Iterator[Arrays]:
        """Yield inputs to try in turn. In the second set, every integer is 1."""
        drawn = self._draw(shapes)
        yield drawn
        yield {name: x if is_float(x) else np.ones_like(x) for name, x in drawn.items()}

    def unlike(self, inputs: Arrays) -> Iterator[Arrays]:
        """Other inputs of the same shapes. The model need not take them all."""
        fresh = self._draw({name: x.shape for name, x in inputs.items()})
        yield {name: fresh[name] if is_float(x) else _flipped(x) for name, x in inputs.items()}
        yield {name: _enlarged(x, 1) for name, x in fresh.items()}
        yield {name: _enlarged(x, -1) for name, x in fresh.items()}
        yield {name: np.zeros_like(x) for name, x in inputs.items()}

    def varied(self, inputs: Arrays, fill: Mapping[str, float]) -> Iterator[Arrays]:
        """Yield several plausible inputs, because a fill has to be harmless beside any of them."""
        masks = {  # A mask's real positions hold whatever its padding does not.
            name: np.full_like(x, not fill.get(name, 0))
            for name, x in inputs.items()
            if "mask" in name.lower() or (name in fill and x.dtype == bool)
        }
        for low, high in ((0, 1), (-2, 0), (-2, 2)):
            fresh = self._draw({name: x.shape for name, x in inputs.items()}, low, high)
            has_zeros = {name for name, x in inputs.items() if not x.all()}
            yield {
                name: masks.get(name, fresh[name] if is_float(x) or name in has_zeros else x)
                for name, x in inputs.items()
            }

    def _draw(self, shapes: Mapping[str, Shape], low: int = 0, high: int = 1) -> Arrays:
        drawn = {}
        for name, shape in shapes.items():
            dtype = self._specs[name].dtype
            x: NDArray[Any]
            if dtype.kind not in "biu":
                x = np.asarray(self._random.random(shape, np.float32) * (high - low) + low)
            elif dtype.kind != "b" and dtype.itemsize == 1:  # Pixels, or quantised values.
                x = np.asarray(self._random.integers(0, 128, shape, np.uint8))
            else:
                x = np.asarray(self._random.integers(0, 2, shape, np.uint8))
                # The first of each row is 1, so that no mask is empty and no length is 0.
                x[(..., slice(1)) if x.ndim > 1 else ...] = 1
            drawn[name] = x.astype(dtype)
        return drawn


class FromExample:
    """The example's values, repeated or cropped to a shape, and variations on them."""

    source = "the example"
    remedy = "Give an example that the model takes, and whose rows differ from each other."

    def __init__(self, example: Arrays) -> None:
        self._example = example
        self._random = np.random.default_rng(0)

    def typical(self, shapes: Mapping[str, Shape]) -> Iterator[Arrays]:
        yield {name: _tiled(self._example[name], shape) for name, shape in shapes.items()}

    def unlike(self, inputs: Arrays) -> Iterator[Arrays]:
        yield {name: np.roll(x, 1, axis=0) for name, x in inputs.items()}
        yield {name: self._shuffled(x) for name, x in inputs.items()}
        for factor in (0.5, _LARGE, -_LARGE):
            yield {name: _scaled(x, factor) if is_float(x) else x for name, x in inputs.items()}
        for step in (-1, 1):
            yield {name: x if is_float(x) else _stepped(x, step) for name, x in inputs.items()}

    def varied(self, inputs: Arrays, fill: Mapping[str, float]) -> Iterator[Arrays]:
        yield inputs
        masks = {name for name, x in inputs.items() if ((x == 0) | (x == 1)).all()}
        yield {
            name: x if name in masks else _scaled(x, 0.5) if is_float(x) else np.flip(x)
            for name, x in inputs.items()
        }

    def _shuffled(self, x: NDArray[Any]) -> NDArray[Any]:
        return x.reshape(-1)[self._random.permutation(x.size)].reshape(x.shape)


def _tiled(x: NDArray[Any], shape: Shape) -> NDArray[Any]:
    if not x.size:
        return np.zeros(shape, x.dtype)
    for axis, size in enumerate(shape):
        x = np.take(x, np.arange(size), axis, mode="wrap")
    return x


def _flipped(x: NDArray[Any]) -> NDArray[Any]:
    return x ^ x.dtype.type(1 if x.itemsize > 1 or x.dtype == bool else 0x7F)  # type: ignore[no-any-return]


def _scaled(x: NDArray[Any], factor: float) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.asarray(x.astype(np.float32) * factor).astype(x.dtype)


def _stepped(x: NDArray[Any], step: int) -> NDArray[Any]:
    """Add ``step`` to each integer, but never make an index of 0 negative."""
    if x.dtype == bool:
        return ~x
    return np.where(x == 0, max(step, 0), x.astype(np.int64) + step).astype(x.dtype)


def _enlarged(x: NDArray[Any], sign: int) -> NDArray[Any]:
    if is_float(x):
        return _scaled(x, sign * _LARGE)
    if x.dtype == bool:
        return np.ones_like(x) if sign > 0 else x
    if x.itemsize == 1:
        return np.full_like(x, np.iinfo(x.dtype).max if sign > 0 else np.iinfo(x.dtype).min)
    return x + 2 if sign > 0 else x  # These may be indices, so they stay small.


Samples = MadeUp | FromExample
