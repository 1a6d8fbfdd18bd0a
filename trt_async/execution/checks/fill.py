"""Shows, by running a model padded and unpadded, that length buckets do not change its answers.

The same runs show which axes of the outputs grow with the padding, and so are to be cut back.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from trt_async.backends.signature import Signature
from trt_async.errors import InferenceError, InvalidInput, InvalidModel
from trt_async.events import Shape
from trt_async.execution.checks.probing import Probe, distance, signal
from trt_async.execution.checks.samples import Arrays, is_float
from trt_async.execution.checks.settings import other_settings, setting_names
from trt_async.tensors.layout import find_profile
from trt_async.tensors.padding import LengthBuckets, Padding, resized, round_up, without_padding
from trt_async.tensors.settings import row_inputs

_SHORT = 3  # This length leaves most of a bucket to the fill, but is not a special case as 1 is.


def check_fill(probe: Probe, lengths: LengthBuckets, *, batched: bool) -> Padding:
    _check_options(probe.signature, lengths)
    cuts: dict[str, tuple[int, ...]] = {}
    flips: Counter[str] = Counter()
    for shapes, length, size in _trials(probe, lengths, batched):
        typical = probe.typical("lengths", shapes)
        runs = list(probe.runs(probe.samples.varied(typical[0], lengths.fill))) or [typical]
        if batched:
            signature = probe.signature
            usual = {name: typical[0][name] for name in setting_names(signature)}
            changed = other_settings(signature, signature.profiles[0], usual)
            runs += probe.runs(runs[0][0] | settings for settings in changed)
        for inputs, outputs in runs:
            try:
                padded = probe.run(_padded(inputs, lengths, size))
            except InferenceError as error:
                raise InvalidModel(
                    f"the model fails on the fill {lengths.fill}: {error}"
                ) from error
            for name, y in outputs.items():
                axes = _grown_axes(name, y.shape, padded[name].shape, length, size)
                if cuts.setdefault(name, axes) != axes:
                    raise _uncuttable(name, y.shape, padded[name].shape, length, size)
                others = [run[name] for _, run in runs if run[name].shape == y.shape]
                tolerance = probe.tolerance(y, max(signal(y, other) for other in others))
                gap = distance(y, without_padding(padded[name], axes, size - length))
                flips[name] += gap > tolerance
                # Rounding can break a near tie, so an integer has to be wrong twice.
                if flips[name] > (0 if is_float(y) or len(runs) == 1 else 1):
                    raise InvalidModel(
                        f"the fill changes output {name!r}: by {gap:.3g}, on "
                        f"{probe.samples.source} padded from a length of {length} to {size}. "
                        "Pad the model's mask too, choose a fill that it ignores, or load without "
                        "lengths. If it is safe for real inputs, give some as load(example=...)."
                    )
    for name in lengths.cut:
        if cuts and lengths.axis not in cuts[name]:
            raise InvalidInput(
                f"output {name!r} cannot be cut back on axis {lengths.axis}, which does not follow "
                "the length"
            )
    cuts = {name: axes for name, axes in cuts.items() if axes}
    return Padding(lengths.axis, tuple(lengths.sizes), dict(lengths.fill), cuts)


def _trials(
    probe: Probe, lengths: LengthBuckets, batched: bool
) -> list[tuple[dict[str, Shape], int, int]]:
    """Shapes to try, each with its length and its bucket. There are none if nothing is padded."""
    if probe.example is not None:
        # Another input may state the example's length, so no other length is tried.
        shapes = {name: x.shape for name, x in probe.example.items()}
        length = shapes[next(iter(lengths.fill))][lengths.axis]
        size = round_up(length + 1, lengths.sizes)
        fits = find_profile(probe.signature, _at_length(shapes, lengths, size)) is not None
        if size in lengths.sizes and fits:
            return [(shapes, length, size)]
    trials = list(_shortest_in_each_bucket(probe, lengths, batched))
    return trials[:1] + trials[1:][-1:]


def _shortest_in_each_bucket(
    probe: Probe, lengths: LengthBuckets, batched: bool
) -> Iterator[tuple[dict[str, Shape], int, int]]:
    signature = probe.signature
    joined = row_inputs(signature.inputs, signature.profiles) if batched else ()
    for smaller, size in zip((0, *lengths.sizes), lengths.sizes, strict=False):
        for ranges in signature.profiles:
            shapes = {
                name: resized(best, 0, max(low[0], 1)) if name in joined else best
                for name, (low, best, _) in ranges.items()
            }
            if probe.example is not None:
                shapes = {name: x.shape for name, x in probe.example.items()}
            least = max(ranges[name][0][lengths.axis] for name in lengths.fill)
            length = max(least, smaller + 1, min(_SHORT, size - 2))
            both = [_at_length(shapes, lengths, n) for n in (length, size)]
            if length < size and None not in (find_profile(signature, s) for s in both):
                yield both[0], length, size
                break


def _at_length(shapes: dict[str, Shape], lengths: LengthBuckets, size: int) -> dict[str, Shape]:
    return {
        n: resized(s, lengths.axis, size) if n in lengths.fill else s for n, s in shapes.items()
    }


def _padded(inputs: Arrays, lengths: LengthBuckets, size: int) -> Arrays:
    padded = dict(inputs)
    for name, value in lengths.fill.items():
        x = inputs[name]
        padded[name] = np.full(resized(x.shape, lengths.axis, size), value, x.dtype)
        padded[name][tuple(map(slice, x.shape))] = x
    return padded


def _grown_axes(name: str, plain: Shape, padded: Shape, length: int, size: int) -> tuple[int, ...]:
    growth = [after - before for before, after in zip(plain, padded, strict=False)]
    if len(plain) != len(padded) or not set(growth) <= {0, size - length}:
        raise _uncuttable(name, plain, padded, length, size)
    return tuple(axis for axis, grown in enumerate(growth) if grown)


def _uncuttable(name: str, plain: Shape, padded: Shape, length: int, size: int) -> InvalidModel:
    return InvalidModel(
        f"the padding cannot be cut from output {name!r}: its shape is {plain} for a length of "
        f"{length}, and {padded} once that is padded to {size}. Load without lengths."
    )


def _check_options(signature: Signature, lengths: LengthBuckets) -> None:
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
    smallest = [{name: low for name, (low, _, _) in r.items()} for r in signature.profiles]
    for size in lengths.sizes:
        if all(find_profile(signature, _at_length(s, lengths, size)) is None for s in smallest):
            raise InvalidInput(f"the length bucket {size} is outside the model's range")


def _fits(value: float, dtype: np.dtype[Any]) -> bool:
    """A float may be rounded, but not to infinity: a mask of that makes NaNs."""
    try:
        with np.errstate(all="ignore"):
            stored = np.array(value).astype(dtype)
    except OverflowError:
        return False
    return bool(stored == value if dtype.kind in "biu" else np.isinf(stored) == math.isinf(value))
