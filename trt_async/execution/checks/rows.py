"""Shows, by running a model, that a row's answer does not depend on the batch that it is in.

Shapes cannot show that: a running sum over the rows has the same shapes as a doubling. So one
batch is run several times at the same shape, with some rows kept and the others changed. The
kernels are the same each time, so a kept row may differ by no more than two identical runs do.
"""

import contextlib
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.signature import Profile, Signature
from trt_async.errors import InferenceError, InvalidInput, InvalidModel, OutOfMemory
from trt_async.events import Shape
from trt_async.execution.checks.longest import keeping_longest
from trt_async.execution.checks.probing import Probe, Unproven, differences, distance, signal
from trt_async.execution.checks.samples import Arrays
from trt_async.execution.checks.settings import (
    other_settings,
    setting_names,
    usual_settings,
    with_settings,
)
from trt_async.tensors.padding import resized

_ROWS = 4  # Most of the runs have this many rows. A few have max_batch.


def check_rows(probe: Probe, max_batch: int, most_rows: int | None = None) -> bool:
    """Refuse a model unless requests can be joined and padded along its first axis.

    Return whether they can be split as well. ``most_rows`` bounds the largest trials.
    """
    signature = probe.signature
    ranges = _widest_profile(signature, max_batch)
    if most_rows is not None:
        max_batch = min(max_batch, max(most_rows, _ROWS))
    usual = usual_settings(probe, ranges)
    as_usual = with_settings(probe, usual)
    _check_rows(guarded := keeping_longest(as_usual), max_batch)
    for settings in other_settings(signature, ranges, usual):
        try:
            _check_rows(keeping_longest(with_settings(probe, settings)), min(max_batch, _ROWS))
        except (Unproven, InferenceError, InvalidInput):
            continue  # Requests with values that the model does not take fail by themselves.
        except InvalidModel as error:
            values = ", ".join(
                f"{n!r} is {np.array2string(x, threshold=8)}" for n, x in settings.items()
            )
            raise InvalidModel(f"when {values}, {error}") from error
    return guarded is as_usual


def _check_rows(probe: Probe, max_batch: int) -> None:
    """Check a model that has no settings, so that every input has rows."""
    if probe.example is None:
        ranges = max(probe.signature.profiles, key=_reach)
        shapes = {name: best for name, (_, best, _) in ranges.items()}
    else:
        shapes = {name: x.shape for name, x in probe.example.items()}
        ranges = _profile_for(probe.signature, shapes)
    fewest, most = max(1, *(low[0] for low, _, _ in ranges.values())), _reach(ranges)

    batch = _Batch(probe, shapes, min(max(_ROWS, fewest), most))
    for rows in dict.fromkeys([batch.rows, min(fewest, batch.rows)]):
        batch.check_shapes(
            probe.output_shapes({n: x[:rows] for n, x in batch.inputs.items()}), rows
        )
    if batch.rows > 1:
        batch.check_neighbours()
        batch.check_place()
    if fewest < batch.rows:
        batch.check_size(fewest)
    if (full := min(max_batch, most)) > batch.rows:
        # A batch that does not fit in memory is never run either: it is split.
        with contextlib.suppress(OutOfMemory):
            large = _Batch(probe, shapes, full)
            batch.check_shapes(_shapes(large.outputs), full)
            large.check_far_neighbours()


class _Batch:
    def __init__(self, probe: Probe, shapes: dict[str, Shape], rows: int) -> None:
        self.rows = rows
        self._probe = probe
        shapes = {name: resized(shape, 0, rows) for name, shape in shapes.items()}
        self.inputs, self.outputs = probe.typical("max_batch", shapes)
        self._noise: dict[str, float] | None = None
        self._signal = dict.fromkeys(self.outputs, 0.0)
        self._responded = False

    def check_shapes(self, shapes: dict[str, Shape], rows: int) -> None:
        for name, shape in shapes.items():
            if shape != (rows, *self.outputs[name].shape[1:]):
                raise InvalidModel(
                    f"output {name!r} cannot be split by row: for {rows} rows in, its shape is "
                    f"{shape}. Load without max_batch, or export it with the batch as its first "
                    "axis and the others fixed."
                )

    def check_neighbours(self) -> None:
        """Between them, these four choices keep each row while they change each other one."""
        place = np.arange(self.rows)
        for kept in (place < self.rows // 2, place >= self.rows // 2):
            self._keep(kept, tries=None)
        for kept in (place % 2 == 0, place % 2 == 1) if self.rows > 2 else ():
            self._keep(kept, tries=1)
        if not self._responded and self._probe.example is None:
            raise self._probe.cannot_check("max_batch", "its outputs never change")

    def check_far_neighbours(self) -> None:
        for row in (0, self.rows - 1):
            self._keep(np.arange(self.rows) == row, tries=1)

    def check_place(self) -> None:
        def gaps(inputs: Arrays, outputs: Arrays) -> dict[str, float]:
            moved = self._probe.run({name: np.roll(x, 1, axis=0) for name, x in inputs.items()})
            self.check_shapes(_shapes(moved), self.rows)
            return {n: distance(np.roll(y, 1, axis=0), moved[n]) for n, y in outputs.items()}

        self._check_close(gaps, "its place in the batch")

    def check_size(self, rows: int) -> None:
        def gaps(inputs: Arrays, outputs: Arrays) -> dict[str, float]:
            few = self._probe.run({name: x[:rows] for name, x in inputs.items()})
            self.check_shapes(_shapes(few), rows)
            return {name: _unordered_gap(y[:rows], few[name]) for name, y in outputs.items()}

        self._check_close(gaps, "the number of rows in the batch")

    def _keep(self, kept: NDArray[np.bool_], tries: int | None) -> None:
        ran = 0
        for _, outputs in islice(self._probe.runs(self._changed(kept)), tries):
            self.check_shapes(_shapes(outputs), self.rows)
            for name, y in self.outputs.items():
                gap = distance(y[kept], outputs[name][kept])
                if gap and gap > 4 * self._noise_in(name):
                    raise dependent(name, "the other rows of its batch", gap)
                self._responded |= distance(y, outputs[name]) > 0
                if not ran:  # Later changes are far larger than real inputs would make.
                    self._signal[name] = max(self._signal[name], signal(y, outputs[name]))
            ran += 1
        if not ran:
            raise self._probe.cannot_check("max_batch", "it fails whenever some rows are changed")

    def _changed(self, kept: NDArray[np.bool_]) -> Iterable[Arrays]:
        for others in self._probe.samples.unlike(self.inputs):
            mixed = {name: x.copy() for name, x in others.items()}
            for name, x in self.inputs.items():
                mixed[name][kept] = x[kept]
            if not all(np.array_equal(mixed[name], x) for name, x in self.inputs.items()):
                yield mixed

    def _noise_in(self, name: str) -> float:
        """How much identical runs differ, as they may where a kernel adds with atomics."""
        if self._noise is None:
            runs = [self._probe.run(self.inputs) for _ in range(3)]
            for outputs in runs:
                self.check_shapes(_shapes(outputs), self.rows)
            self._noise = {
                n: max(signal(y, run[n]) for run in runs) for n, y in self.outputs.items()
            }
        return self._noise[name]

    def _check_close(self, gaps: Callable[[Arrays, Arrays], dict[str, float]], cause: str) -> None:
        """Compare runs whose rounding may differ.

        Rounding can also break a near tie, as in an argmax, so an output is blamed only if it is
        wrong for other inputs too.
        """
        suspects = self._beyond_rounding(gaps(self.inputs, self.outputs))
        if suspects:
            others = self._probe.runs(self._probe.samples.varied(self.inputs, {}))
            again = [self._beyond_rounding(gaps(*run)) for run in others]
            for name, gap in suspects.items():
                if 2 * sum(name in found for found in again) >= len(again):
                    raise dependent(name, cause, gap)

    def _beyond_rounding(self, gaps: dict[str, float]) -> dict[str, float]:
        return {
            name: gap
            for name, gap in gaps.items()
            if gap > self._probe.tolerance(self.outputs[name], self._signal[name])
            and gap > 4 * self._noise_in(name)
        }


def _unordered_gap(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Another batch size has other kernels, and their rounding reorders a list that is sorted by
    score, as a detector's is. So this compares the values in any order, and ignores a few."""
    gaps = differences(np.sort(first.astype("f8"), None), np.sort(second.astype("f8"), None))
    return float(np.quantile(gaps, 0.9, method="higher")) if gaps.size else 0


def dependent(name: str, cause: str, gap: float) -> InvalidModel:
    return InvalidModel(
        f"output {name!r} cannot be batched: a row's answer depends on {cause}, and changed by "
        f"{gap:.3g} in a trial. A sum over the rows does that, and so does dynamic quantisation. "
        "Load without max_batch, or export a model that treats each row alone."
    )


def _shapes(arrays: Arrays) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}


def _reach(ranges: Profile) -> int:
    return min(high[0] for _, _, high in ranges.values())


def _widest_profile(signature: Signature, max_batch: int) -> Profile:
    if not signature.inputs:
        raise InvalidModel("max_batch needs a model that has an input")
    settings = setting_names(signature)
    joined = [spec for name, spec in signature.inputs.items() if name not in settings]
    if not joined or (max_batch > 1 and any(spec.shape[0] != -1 for spec in joined)):
        shapes = {name: spec.shape for name, spec in signature.inputs.items()}
        raise InvalidModel(
            f"max_batch needs an input with a dynamic first axis, but the shapes are {shapes}. "
            "Load without max_batch, or export the model with a dynamic batch."
        )
    for name in settings:
        sizes = {bound for ranges in signature.profiles for bound in ranges[name]}
        if len(sizes) > 1 and not signature.inputs[name].is_shape_tensor:
            raise InvalidModel(
                f"input {name!r} varies from {min(sizes)} to {max(sizes)}, but not on its first "
                "axis. With max_batch, an input has the batch first, or else is a setting of one "
                "shape. Load without max_batch, or give that input one shape."
            )

    def reach(ranges: Profile) -> int:
        return _reach({spec.name: ranges[spec.name] for spec in joined})

    ranges = max(signature.profiles, key=reach)
    if reach(ranges) < max_batch:
        raise InvalidInput(f"max_batch is {max_batch}, but the model takes {reach(ranges)} rows")
    return ranges


def _profile_for(signature: Signature, shapes: dict[str, Shape]) -> Profile:
    """The profile that takes the most rows like these."""
    fitting = [
        ranges
        for ranges in signature.profiles
        if all(
            low <= size <= high
            for name, (lows, _, highs) in ranges.items()
            for low, size, high in zip(lows[1:], shapes[name][1:], highs[1:], strict=True)
        )
    ]
    if not fitting:
        raise InvalidInput(f"no profile takes the shapes {shapes} with these settings")
    return max(fitting, key=_reach)
