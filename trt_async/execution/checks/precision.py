"""Shows, by running both on the same inputs, how far a converted model is from its original."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trt_async.backends.base import Precision
from trt_async.errors import InferenceError, InvalidInput, InvalidModel, OutOfMemory
from trt_async.events import Converted
from trt_async.execution.checks.probing import Probe, wide
from trt_async.execution.checks.samples import Arrays, split_extents
from trt_async.owners import Trace

#: The relative error past which the event is a warning. Sound models stay well below it.
_LARGE_ERROR = {"fp16": 0.01, "bf16": 0.05}
_REMEDIES = {
    "fp16": "Try precision='bf16', which has the range of fp32, or load without precision.",
    "bf16": "Load without precision.",
}
_ROWS = 4  # The most rows in made-up inputs for a batching engine, whose opt batch may be huge.


class OutputError(Struct, frozen=True):
    """How far one output is from the original's. Both figures are finite."""

    output: str
    precision: Precision
    largest: float
    relative: float

    def event(self, engine: int) -> Converted:
        figures = (self.output, self.largest, self.relative)
        is_large = self.relative > _LARGE_ERROR[self.precision]
        return Converted(engine, self.precision, *figures, level="warning" if is_large else "info")


class OtherBuilds(Protocol):
    """The other builds of a converted model's file. Each holds device memory only while in use."""

    def original(self) -> AbstractContextManager[Probe]: ...

    def trace(self, inputs: Arrays) -> Trace:
        """Run a debug build of the converted model."""


def check_precision(
    probe: Probe, others: OtherBuilds, precision: Precision, *, batched: bool
) -> tuple[OutputError, ...]:
    """Refuse a conversion that breaks the model, and measure the error of any other."""
    try:
        with others.original() as original:
            inputs, expected = _reference(original, batched)
    except OutOfMemory as error:
        error.args = (f"to check precision, the fp32 model has to fit beside its copy: {error}",)
        raise
    source, remedy = probe.samples.source, _REMEDIES[precision]
    if probe.example is None:
        remedy += " If real inputs would not do this, give some as load(example=...)."

    def refusal(what: str) -> InvalidModel:
        return InvalidModel(f"in {precision}, on {source}, {what}. {remedy}")

    try:
        outputs = probe.run(inputs)
    except InferenceError as error:
        raise refusal(f"the model fails where the original does not ({error})") from error
    for name, y in outputs.items():
        if y.shape != expected[name].shape and -1 not in probe.output_shapes(inputs)[name]:
            raise refusal(f"output {name!r} is {y.shape} and not {expected[name].shape}")

    pairs = {name: _aligned(y, expected[name]) for name, y in outputs.items()}
    if spoiled := [name for name, pair in pairs.items() if _is_spoiled(*pair)]:
        origin = _origin(others.trace, inputs, spoiled)
        raise refusal(f"output {spoiled[0]!r} has NaN or Inf where the original has none. {origin}")
    return tuple(OutputError(name, precision, *_errors(*pair)) for name, pair in pairs.items())


def _reference(probe: Probe, batched: bool) -> tuple[Arrays, Arrays]:
    """Inputs that the original takes, and its outputs for them."""
    for inputs in _candidates(probe, batched):
        try:
            outputs = probe.run(inputs)
        except (InferenceError, InvalidInput) as error:
            reason = f"the original fails ({error})"
            continue
        sizes = {name: np.isfinite(wide(y)).sum() for name, y in outputs.items() if y.size}
        if sizes and all(sizes.values()):
            return inputs, outputs
        blank = [name for name, size in sizes.items() if not size]
        reason = f"output {blank[0]!r} has no finite value" if blank else "every output is empty"
    raise probe.cannot_check("precision", reason)


def _candidates(probe: Probe, batched: bool) -> Iterator[Arrays]:
    if probe.example is not None:
        yield probe.example
        return
    ranges = probe.signature.profiles[0]
    shapes, values = split_extents(probe.signature.inputs, {n: r[1] for n, r in ranges.items()})
    for name, (low, best, _) in ranges.items():
        if batched and shapes.get(name):
            shapes[name] = (max(low[0], min(best[0], _ROWS)), *best[1:])
    for inputs in probe.samples.typical(shapes):
        yield inputs | values


def _aligned(ours: NDArray[Any], theirs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bring two outputs to one shape. If their shapes differ, missing elements count as zeros."""
    a, b = wide(ours), wide(theirs)
    if a.shape == b.shape:
        return a, b
    shape = np.maximum(a.shape, b.shape)
    a, b = (np.pad(x, [(0, more) for more in shape - x.shape]) for x in (a, b))
    return a, b


def _is_spoiled(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    return bool((np.isnan(ours) & ~np.isnan(theirs) | np.isinf(ours) & np.isfinite(theirs)).any())


def _errors(ours: NDArray[Any], theirs: NDArray[Any]) -> tuple[float, float]:
    """The largest and the relative error, where the original is finite."""
    finite = np.isfinite(theirs)
    gaps = np.abs(ours[finite] - theirs[finite])
    gap, size = float(np.linalg.norm(gaps)), float(np.linalg.norm(theirs[finite]))
    return float(gaps.max(initial=0)), gap / size if size else float(gap > 0)


def _origin(trace_twin: Callable[[Arrays], Trace], inputs: Arrays, spoiled: list[str]) -> str:
    try:
        trace = trace_twin(inputs)
    except (InferenceError, InvalidModel, OutOfMemory) as error:
        return f"The layer is unknown, because a debug build failed ({error})"
    trace.outputs = {name: trace.outputs[name] for name in spoiled}
    if (bad := trace.first_bad) is None:
        return "The layer is unknown, because a debug build does not show it"
    return (
        f"It starts in the layer {bad.layer or bad.tensor!r}, which writes {bad.nans:,} NaN and "
        f"{bad.infs:,} Inf"
    )
