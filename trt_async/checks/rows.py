"""Shows, by running a model, that a row's answer does not depend on the batch that it is in.

Shapes cannot show that: a running sum over the rows has the same shapes as a doubling. So a few
rows, which between them span what the model can be sent, are each run in three ways:

1. alone, which gives the right answer;
2. at every place of a batch of each size, among copies of itself;
3. in those batches again, among the other rows.

The second differs from the first if the size of the batch or the row's place matters, and the third
from the second if its neighbours do.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.checks.comparison import Comparison, Difference
from trt_async.checks.longest import full_lengths
from trt_async.checks.probe import Probe, Unproven, Unsound, responds
from trt_async.checks.samples import Arrays, shapes_of
from trt_async.checks.settings import each_setting, setting_names
from trt_async.errors import InferenceError, InvalidInput, InvalidModel, OutOfMemory
from trt_async.events import Shape
from trt_async.models.signature import Profile, Signature
from trt_async.tensors.forms import batch_sizes
from trt_async.tensors.padding import resized

_MIXTURES = 4  # The fewest batches of rows that are chosen at random.


class Batching(NamedTuple):
    """What has been shown to be safe."""

    rows: int  # In a batch. It is less than was asked for only if memory ran out.
    splittable: bool  # Any of a request's rows can be run without the others.


def check_rows(probe: Probe, max_batch: int, affordable: int | None = None) -> Batching:
    """Refuse a model unless requests can be joined and padded along its first axis.

    A batch of more than ``affordable`` rows is slow to try, and so gets the fewest trials.
    """
    ranges = _widest_profile(probe.signature, max_batch)
    shown = []

    def check(probe: Probe) -> None:
        lengths = full_lengths(probe)
        probe = replace(probe, samples=replace(probe.samples, full_lengths=lengths))
        for index, shapes in enumerate(_row_shapes(probe)):
            # The example shows that the model can be checked. It need not take other shapes too.
            with contextlib.suppress(*((Unproven, InvalidInput) if index else ())):
                rows = _check_shape(probe, shapes, max_batch, affordable or max_batch)
                shown.append(Batching(rows, not lengths))

    each_setting(probe, ranges, check)
    return Batching(min(each.rows for each in shown), shown[0].splittable)


def _row_shapes(probe: Probe) -> list[dict[str, Shape]]:
    """The shapes of one row of the example, and of one row at the model's opt shapes."""
    ranges = max(probe.signature.profiles, key=_reach)
    wholes = [{name: best for name, (_, best, _) in ranges.items()}]
    if probe.example is not None:
        wholes.insert(0, {name: x.shape for name, x in probe.example.items()})
    first, *rest = ({name: resized(s, 0, 1) for name, s in each.items()} for each in wholes)
    return [first, *(shapes for shapes in rest if shapes != first)]


def _check_shape(probe: Probe, shapes: dict[str, Shape], max_batch: int, affordable: int) -> int:
    """Check rows of one shape, and return the most of them that may share a batch."""
    sizes = batch_sizes(probe.signature, frozenset(shapes), shapes, max_batch)
    if not sizes:
        raise InvalidInput(f"no profile takes the shapes {shapes} with these settings")
    rows = _Rows(probe, shapes, sizes[0])
    if sizes == [1]:
        return max_batch
    # One size gets every trial. The others have kernels of their own, and so get a few.
    fitting = [size for size in sizes if size > 1]
    for size in reversed(fitting.copy()):
        thorough = size == max((each for each in fitting if each <= affordable), default=size)
        try:
            rows.check(size, thorough=thorough)
        except OutOfMemory:
            if size != fitting[-1] or size == sizes[0]:
                raise
            fitting.pop()
        except Unproven:  # The requests of a batch that fails are run alone.
            if thorough:
                raise
    if not responds(rows.trials):
        raise probe.cannot_check("max_batch", "its outputs never change")
    return max_batch if sizes[-1] in fitting else max(fitting, default=1)


class _Rows:
    """The rows that the model takes, and their answers when each is as alone as it can be."""

    def __init__(self, probe: Probe, shapes: dict[str, Shape], fewest: int) -> None:
        self._probe = probe
        self._fewest = fewest
        self._row_shapes: dict[str, Shape] = {}  # Those of the outputs, without their first axis.
        self._random = np.random.default_rng(0)
        samples = probe.samples.spanning(shapes, by_row=True)
        padded = replace(probe, run=lambda row: probe.run(_copies(row, fewest)))
        trials = padded.trials("max_batch", samples)
        self._check_shapes(probe.output_shapes(_copies(trials[0].inputs, fewest)), fewest)
        for trial in trials:
            self._check_shapes(shapes_of(trial.outputs), fewest)
        self.trials = [trial._replace(outputs=_taken(trial.outputs, slice(1))) for trial in trials]
        self._comparisons = [Comparison(probe, trial, self.trials) for trial in self.trials]

    def check(self, size: int, *, thorough: bool) -> None:
        """Unless it is thorough, this tries only two of the rows, and mixes them once."""
        uniform, mixed = self._uniform(size, None if thorough else 2), 0
        for choice in islice(self._mixtures(list(uniform), size), None if thorough else 1):
            with contextlib.suppress(InferenceError):
                self._check_neighbours(choice, uniform)
                mixed += 1
        if not mixed:
            raise self._probe.cannot_check("max_batch", "it fails whenever its rows differ")
        self._check_places(size, uniform)

    def _uniform(self, size: int, count: int | None) -> dict[int, Arrays]:
        """For the first few rows, the answers of a batch of copies, by the row's number."""
        answers, failure = {}, None
        for index, trial in enumerate(self.trials[:count]):
            try:
                outputs = self._run(_copies(trial.inputs, size))
                answers[index] = {name: _compact(y) for name, y in outputs.items()}
            except InferenceError as error:
                failure = failure or error
        if not answers:
            raise self._probe.cannot_check("max_batch", f"it fails for {size} rows ({failure})")
        return answers

    def _mixtures(self, rows: list[int], size: int) -> Iterator[NDArray[np.intp]]:
        """Yield choices of a row for each place.

        In the first few, which count the places in base ``len(rows)``, any two places differ at
        least once. The rest are random, and enough for each row to meet each other one.
        """
        options, places = np.array(rows), np.arange(size)
        while places.any() and len(rows) > 1:
            yield options[places % len(rows)]
            places //= len(rows)
        for _ in range(max(_MIXTURES, math.ceil(2 * len(rows) ** 2 / size))):
            yield self._random.choice(options, size)

    def _check_neighbours(self, choice: NDArray[np.intp], uniform: dict[int, Arrays]) -> None:
        rows = [trial.inputs for trial in self.trials]
        mixed = self._run(_stacked(rows, choice))

        def both_ways(index: int, row: Arrays) -> tuple[Arrays, Arrays]:
            among_others = _stacked([*rows[:index], row, *rows[index + 1 :]], choice)
            runs = self._run(_copies(row, len(choice))), self._run(among_others)
            return _taken(runs[0], choice == index), _taken(runs[1], choice == index)

        for index in np.unique(choice).tolist():
            answers = (_taken(each, choice == index) for each in (uniform[index], mixed))
            fault = self._comparisons[index].exact_fault(
                *answers, both_ways=partial(both_ways, index)
            )
            if fault:
                raise self._dependent(fault, "the other rows of its batch", index)

    def _check_places(self, size: int, uniform: dict[int, Arrays]) -> None:
        def by_place(row: Arrays) -> tuple[Arrays, Arrays]:
            outputs = self._run(_copies(row, size))
            return _taken(outputs, slice(1)), outputs

        def by_size(row: Arrays) -> tuple[Arrays, Arrays]:
            return self._alone(row), _taken(self._run(_copies(row, size)), slice(1))

        for index, outputs in uniform.items():
            trial, comparison = self.trials[index], self._comparisons[index]
            first = _taken(outputs, slice(1))
            if fault := comparison.fault(first, outputs, by_place):
                raise self._dependent(fault, "its place in the batch", index)
            if trial.plausible and (fault := comparison.fault(trial.outputs, first, by_size)):
                raise self._dependent(fault, "the number of rows in the batch", index)

    def _dependent(self, fault: Difference, cause: str, index: int) -> Unsound:
        return dependent(fault, cause, f"a trial on {self.trials[index].name}")

    def _alone(self, row: Arrays) -> Arrays:
        return _taken(self._run(_copies(row, self._fewest)), slice(1))

    def _run(self, inputs: Arrays) -> Arrays:
        outputs = self._probe.run(inputs)
        self._check_shapes(shapes_of(outputs), len(inputs[min(inputs)]))
        return outputs

    def _check_shapes(self, shapes: dict[str, Shape], rows: int) -> None:
        for name, shape in shapes.items():
            if -1 in shape or shape != (rows, *self._row_shapes.setdefault(name, shape[1:])):
                raise InvalidModel(
                    f"output {name!r} cannot be split by row: for {rows} rows in, its shape is "
                    f"{shape}. Load without max_batch, or export it with the batch as its first "
                    "axis and the others fixed."
                )


def _copies(row: Arrays, size: int) -> Arrays:
    return {name: np.broadcast_to(x, resized(x.shape, 0, size)) for name, x in row.items()}


def _stacked(rows: list[Arrays], choice: NDArray[np.intp]) -> Arrays:
    return {name: np.concatenate([row[name] for row in rows])[choice] for name in rows[0]}


def _taken(arrays: Arrays, rows: slice | NDArray[np.bool_]) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _compact(y: NDArray[Any]) -> NDArray[Any]:
    """The same values, in the memory of one row if all the rows are equal."""
    bits = np.ascontiguousarray(y).view(f"u{y.itemsize}")
    return np.broadcast_to(y[:1].copy(), y.shape) if (bits == bits[:1]).all() else y


def dependent(fault: Difference, cause: str, trial: str = "a trial") -> Unsound:
    return Unsound(
        f"output {fault.output!r} cannot be batched: a row's answer depends on {cause}, and "
        f"changed by {fault.size:.3g} in {trial}",
        "A sum over the rows does that, and so do dynamic quantisation and a loop over the rows "
        "that was traced at one batch size. Load without max_batch, or export a model that treats "
        "each row alone.",
    )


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
