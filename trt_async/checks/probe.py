"""Runs a model on samples, for the checks at load."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trt_async.checks.samples import Arrays, Sample, Samples, is_float
from trt_async.errors import InferenceError, InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Signature


class Unproven(InvalidModel):
    """A check has shown nothing, because the model does not take the inputs that it was given."""


class Unsound(InvalidModel):
    """Batching or padding changed an answer. Its arguments are what was seen, and what to do."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class Trial(NamedTuple):
    """A sample that the model took, and its answer."""

    name: str
    plausible: bool
    inputs: Arrays
    outputs: Arrays


class Scale(NamedTuple):
    """What the trials have measured of one output. The audit's tolerance rests on it."""

    signal: float = 0.0  # The change that other inputs make to it.
    noise: float = 0.0  # How far right answers may differ, going by how far they were seen to.
    smooth: bool = False  # It is known to follow no choice that rounding could tip.


@dataclass(frozen=True)
class Probe:
    """A model that runs exactly what it is given, with no padding."""

    signature: Signature
    epsilon: float  # The relative rounding error of the coarsest arithmetic inside it.
    run: Callable[[Arrays], Arrays]
    output_shapes: Callable[[Arrays], dict[str, Shape]]  # -1 where an axis depends on the data.
    samples: Samples
    scales: dict[str, Scale] = field(default_factory=dict)  # Comparisons fill this in.

    @property
    def example(self) -> Arrays | None:
        return self.samples.example

    def typical(self, option: str, shapes: Mapping[str, Shape]) -> tuple[Arrays, Arrays]:
        """Inputs of these shapes that the model takes, and its outputs for them."""
        (trial,) = self.trials(option, [Sample("", True, self.samples.typical(shapes))])
        return trial.inputs, trial.outputs

    def trials(self, option: str, samples: Iterable[Sample]) -> list[Trial]:
        """Run the samples that the model takes. At least one of those must be plausible.

        A request that the model refuses fails by itself, so there is nothing to show for it.
        """
        trials, reasons = [], []
        for name, plausible, candidates in samples:
            for inputs in candidates:
                try:
                    outputs = self.run(inputs)
                except InferenceError as error:
                    reasons.append(f"it fails ({error})")
                    continue
                blank = [n for n, y in outputs.items() if y.size and is_float(y) and (y != y).all()]
                if not (blank and plausible):
                    trials.append(Trial(name, plausible, inputs, outputs))
                    break
                reasons.append(f"output {blank[0]!r} is all NaN")
        if not any(trial.plausible for trial in trials):
            raise self.cannot_check(option, reasons[0])
        return trials

    def runs(self, candidates: Iterable[Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield each candidate that the model accepts, with its outputs."""
        for inputs in candidates:
            with contextlib.suppress(InferenceError):
                yield inputs, self.run(inputs)

    def cannot_check(self, option: str, reason: str) -> Unproven:
        return Unproven(
            f"{option} cannot be shown to be safe for this model: on {self.samples.source}, "
            f"{reason}. {self.samples.remedy}"
        )


def responds(trials: list[Trial]) -> bool:
    """Whether any output changes with the inputs. If none does, the trials have shown nothing."""
    first = trials[0].outputs
    return any(
        y.shape != first[name].shape or np.any((y != first[name]) & (y == y))
        for trial in trials[1:]
        for name, y in trial.outputs.items()
    )
