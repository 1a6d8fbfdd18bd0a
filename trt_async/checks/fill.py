"""Shows, by running a model padded and unpadded, that length buckets do not change its answers.

Each bucket is tried with as much padding as it can add, and with as little. A strided output
is also tried at a length at which it has just grown, where its last window reaches furthest.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trt_async.checks.comparison import Comparison
from trt_async.checks.probe import Probe, Trial, Unproven, Unsound, responds
from trt_async.checks.samples import Arrays, shapes_of
from trt_async.checks.settings import each_setting
from trt_async.checks.strides import find_strides
from trt_async.errors import InferenceError, InvalidInput, InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Profile, Signature
from trt_async.tensors.layout import find_profile
from trt_async.tensors.padding import LengthBuckets, Stride, cut, resized

Strides = dict[str, tuple[Stride, ...]]

_SHORT = 3  # This length leaves most of a bucket to the fill, but is not a special case as 1 is.


def check_fill(probe: Probe, lengths: LengthBuckets, *, batched: bool) -> Strides:
    """Refuse a model that padding would harm. Return how each output follows the length."""
    found: list[Strides] = []

    def check(probe: Probe) -> None:
        if (strides := _Fill(probe, lengths, batched).check()) is not None:
            found.append(strides)
            if strides != found[0]:
                raise InvalidModel("the outputs follow the length in another way than is usual")

    if batched:
        each_setting(probe, probe.signature.profiles[0], check)
    else:
        check(probe)
    for name in lengths.cut if found else ():
        if all(stride.axis != lengths.axis for stride in found[0].get(name, ())):
            raise InvalidInput(
                f"output {name!r} cannot be cut back on axis {lengths.axis}, which does not follow "
                "the length"
            )
    return found[0] if found else {}


class _Fill:
    def __init__(self, probe: Probe, lengths: LengthBuckets, batched: bool) -> None:
        self._probe = probe
        self._lengths = lengths
        self._batched = batched

    def check(self) -> Strides | None:
        """None means that no length is ever padded."""
        lengths, tried = self._lengths, {}
        for smaller, size in zip((0, *lengths.sizes), lengths.sizes, strict=False):
            shortest = max(smaller + 1, self._least, min(_SHORT, size - 2))
            steps = [2**power for power in range(max(size - shortest, 0).bit_length())]
            ends = ([shortest, *(shortest - 1 + s for s in steps[1:])], [size - s for s in steps])
            for length, trials in self._trials(ends, size):
                tried[length, size] = trials
        if not tried:
            return None
        if not any(map(responds, tried.values())):
            raise self._probe.cannot_check("lengths", "its outputs never change")

        padded = {
            key: [self._padded(t.inputs, key[1]) for t in each] for key, each in tried.items()
        }
        seen = []
        for (length, size), trials in tried.items():
            for trial, outputs in zip(trials, padded[length, size], strict=True):
                seen.append((length, shapes_of(trial.outputs), size, shapes_of(outputs)))
        usual = shapes_of(next(iter(tried.values()))[0].inputs)
        strides = find_strides(seen, partial(self._output_shapes, usual), self._least)
        self._check_other_axes(strides, *next(iter(tried)), usual)
        for (length, size), trials in tried.items():
            for trial, outputs in zip(trials, padded[length, size], strict=True):
                self._compare(Comparison(self._probe, trial, trials), trial, outputs, strides, size)
        for size, trials in self._at_steps(strides, list(tried)):
            for trial in trials:
                outputs = self._padded(trial.inputs, size)
                self._compare(Comparison(self._probe, trial, trials), trial, outputs, strides, size)
        return strides

    def _at_steps(
        self, strides: Strides, tried: list[tuple[int, int]]
    ) -> Iterator[tuple[int, list[Trial]]]:
        """Yield a bucket and trials for it, at a step of each stride that has had none."""
        lengths = {length for length, _ in tried}
        for _, every, offset, _ in sorted({s for each in strides.values() for s in each}):
            for size in sorted({size for _, size in tried}):
                if any(length % every == offset for length in lengths):
                    break
                step = size - 1 - (size - 1 - offset) % every
                with contextlib.suppress(Unproven, InvalidInput):
                    for length, trials in self._trials([[step]] if step > 0 else [], size):
                        lengths.add(length)
                        yield size, trials

    def _trials(self, ends: Iterable[list[int]], size: int) -> Iterator[tuple[int, list[Trial]]]:
        """Yield the first length in each list that the model takes. Some take only multiples."""
        done: set[int] = set()
        failure = None
        for lengths in ends:
            for length in lengths:
                if length in done:
                    break
                if length >= size or (shapes := self._input_shapes(length, size)) is None:
                    continue
                maker = replace(self._probe.samples, length=length)
                samples = maker.spanning(shapes, by_row=self._batched)
                try:
                    trials = self._probe.trials("lengths", (s for s in samples if s.plausible))
                except (Unproven, InvalidInput) as error:
                    failure = failure or error
                    continue
                done.add(length)
                yield length, trials
                break
        if failure and not done:
            raise failure

    def _compare(
        self, comparison: Comparison, trial: Trial, padded: Arrays, strides: Strides, size: int
    ) -> None:
        length = trial.inputs[next(iter(self._lengths.fill))].shape[self._lengths.axis]

        def without_padding(outputs: Arrays) -> Arrays:
            return {
                name: y[tuple(map(slice, cut(y.shape, strides.get(name, ()), length, size)))]
                for name, y in outputs.items()
            }

        def both_ways(inputs: Arrays) -> tuple[Arrays, Arrays]:
            plain, other = self._probe.run(inputs), without_padding(self._padded(inputs, size))
            if not shapes_of(plain) == shapes_of(other) == shapes_of(trial.outputs):
                raise InferenceError("the shapes depend on the data")
            return plain, other

        if fault := comparison.fault(trial.outputs, without_padding(padded), both_ways):
            name = fault.output
            repeats = (
                f", or else the padding cannot be cut from output {name!r}, because it is not all "
                f"at the end of its {padded[name].shape}"
                if any(stride.step > 1 for stride in strides.get(name, ()))
                else ""
            )
            raise Unsound(
                f"the fill changes output {name!r}: by {fault.size:.3g}, on {trial.name} padded "
                f"from a length of {length} to {size}{repeats}",
                "Pad the model's mask too, choose a fill that it ignores whatever the inputs are, "
                "or load without lengths.",
            )

    def _check_other_axes(
        self, strides: Strides, length: int, size: int, usual: dict[str, Shape]
    ) -> None:
        """An output may follow the length in a way that another dynamic axis changes."""
        for ranges in self._probe.signature.profiles:
            for end in (0, 2):
                shapes = self._at_length(self._one_row(ranges, end), length)
                if shapes == usual or not strides:
                    continue
                short, long = (self._output_shapes(shapes, each) for each in (length, size))
                if short is None or long is None:
                    continue
                for name in short:
                    if cut(long[name], strides.get(name, ()), length, size) != short[name]:
                        raise InvalidModel(
                            f"the padding cannot be cut from output {name!r}: how much it grows "
                            "depends on another dynamic axis. Load without lengths."
                        )

    def _padded(self, inputs: Arrays, size: int) -> Arrays:
        padded, lengths = dict(inputs), self._lengths
        for name, value in lengths.fill.items():
            x = inputs[name]
            padded[name] = np.full(resized(x.shape, lengths.axis, size), value, x.dtype)
            padded[name][tuple(map(slice, x.shape))] = x
        try:
            return self._probe.run(padded)
        except InferenceError as error:
            raise InvalidModel(f"the model fails on the fill {lengths.fill}: {error}") from error

    def _output_shapes(self, shapes: dict[str, Shape], length: int) -> dict[str, Shape] | None:
        """None if the model does not take this length."""
        for inputs in self._probe.samples.typical(self._at_length(shapes, length)):
            try:
                return self._probe.output_shapes(inputs)
            except (InferenceError, InvalidInput):
                continue
        return None

    @property
    def _least(self) -> int:
        axis, names = self._lengths.axis, self._lengths.fill
        profiles = self._probe.signature.profiles
        return min(max(1, *(ranges[name][0][axis] for name in names)) for ranges in profiles)

    def _input_shapes(self, length: int, size: int) -> dict[str, Shape] | None:
        """Shapes of this length, which the ranges allow both as they are and padded."""
        signature, example = self._probe.signature, self._probe.example
        for ranges in signature.profiles:
            choices = [self._one_row(ranges, 1)]
            if example is not None:
                rows = {n: s[:1] if self._batched else () for n, s in choices[0].items()}
                choices.insert(
                    0, {n: rows[n] + x.shape[len(rows[n]) :] for n, x in example.items()}
                )
            for shapes in choices:
                both = [self._at_length(shapes, each) for each in (length, size)]
                if None not in (find_profile(signature, each) for each in both):
                    return both[0]
        return None

    def _one_row(self, ranges: Profile, bound: int) -> dict[str, Shape]:
        """The shapes at a profile's min, opt or max, with as few rows as it takes."""
        return {
            name: resized(each[bound], 0, max(each[0][0], 1)) if self._batched else each[bound]
            for name, each in ranges.items()
        }

    def _at_length(self, shapes: dict[str, Shape], size: int) -> dict[str, Shape]:
        return _at_length(shapes, self._lengths, size)


def _at_length(shapes: dict[str, Shape], lengths: LengthBuckets, size: int) -> dict[str, Shape]:
    return {
        n: resized(s, lengths.axis, size) if n in lengths.fill else s for n, s in shapes.items()
    }


def check_buckets(signature: Signature, lengths: LengthBuckets) -> None:
    """Refuse length buckets that do not suit the model's inputs and outputs."""
    axis = lengths.axis
    for names, specs in ((lengths.fill, signature.inputs), (lengths.cut, signature.outputs)):
        if unknown := [name for name in names if name not in specs]:
            raise InvalidInput(f"the length buckets name {unknown}, expected some of {[*specs]}")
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
