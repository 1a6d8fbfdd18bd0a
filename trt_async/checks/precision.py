"""Shows, by running both on the same inputs, how far a converted model is from its original."""

from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trt_async.checks.comparison import differences, masked, replaced, tolerance, wide
from trt_async.checks.probe import Probe
from trt_async.checks.samples import Arrays, is_float, split_extents
from trt_async.errors import InferenceError, InvalidInput, InvalidModel, OutOfMemory
from trt_async.events import Converted
from trt_async.models.options import Precision
from trt_async.owners import Trace

#: The relative error past which the event is a warning. Sound models stay well below it.
_LARGE_ERROR = {"fp16": 0.01, "bf16": 0.05}
#: The default for ``max_error``. It is some four times the worst of ordinary models in fp16.
_MAX_ERROR = {"fp16": 0.05, "bf16": 0.25}
_EPSILON = {"fp16": 2.0**-11, "bf16": 2.0**-8}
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
    probe: Probe,
    others: OtherBuilds,
    precision: Precision,
    max_error: float | None,
    discontinuous: Set[str],
    *,
    batched: bool,
) -> tuple[OutputError, ...]:
    """Refuse a conversion that breaks the model, and measure the error of any other.

    The ``discontinuous`` tensors follow a choice, which rounding may tip where it is nearly a tie.
    """
    try:
        with others.original() as original:
            inputs, expected = _reference(original, batched)
            again = original.run(inputs)  # It differs if the model is random.
            may_tip = {name: y for name, y in expected.items() if name in discontinuous}
            ties = _ties(original, inputs, may_tip, precision)
    except OutOfMemory as error:
        error.args = (f"to check precision, the fp32 model has to fit beside its copy: {error}",)
        raise

    def refusal(what: str, *more: str) -> InvalidModel:
        remedies = [_REMEDIES[precision], *more]
        if probe.example is None:
            remedies.append("If real inputs would not do this, give some as load(example=...).")
        source = probe.samples.source
        return InvalidModel(f"in {precision}, on {source}, {what}. {' '.join(remedies)}")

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

    limit = max_error or _MAX_ERROR[precision]
    for name, y in outputs.items():
        are_labels = name in discontinuous and not is_float(y)
        relative, noise = (
            _firm_error(*_aligned(each, expected[name]), ties.get(name), are_labels=are_labels)
            for each in (y, again[name])
        )
        if relative > limit + 2 * noise:
            raise refusal(
                f"output {name!r} has a relative error of {relative:.3g}, and max_error is "
                f"{limit:.3g}",
                "If that error is acceptable, raise max_error.",
            )
    return tuple(OutputError(name, precision, *_errors(*pair)) for name, pair in pairs.items())


def _firm_error(
    ours: NDArray[Any], theirs: NDArray[Any], ties: NDArray[np.bool_] | None, *, are_labels: bool
) -> float:
    """The relative error at the places that are not ties."""
    firm = np.ones(ours.shape, bool) if ties is None else _aligned(~ties, ours)[0] > 0
    if not (are_labels and firm.any()):
        return _errors(ours[firm], theirs[firm])[1]
    # They may be amounts after all, such as pixels, of which many are out by one.
    mean = theirs[firm].mean()
    as_amounts = _errors(ours[firm] - mean, theirs[firm] - mean)[1]
    return min(float(replaced(theirs, ours)[firm].mean()), as_amounts)


def _ties(
    original: Probe, inputs: Arrays, outputs: Arrays, precision: Precision
) -> dict[str, NDArray[np.bool_]]:
    """The places at which the original's outputs jump, if its inputs move by a few roundings."""
    ties: dict[str, NDArray[np.bool_]] = {}
    epsilon = _EPSILON[precision]
    nudged = (original.samples.nudged(inputs, 8 * epsilon) for _ in range(8 if outputs else 0))
    for _, moved in original.runs(filter(None, nudged)):
        for name, y in outputs.items():
            gaps = differences(*_aligned(moved[name], y))[tuple(map(slice, y.shape))]
            ties[name] = ties.get(name, False) | (gaps > tolerance(y, 0, 16 * epsilon))
    return ties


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
    usual = next(probe.samples.spanning(shapes, by_row=False))
    for inputs in chain(usual.candidates, probe.samples.typical(shapes)):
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
    """The largest and the relative error, where the original is finite and not both are masked."""
    finite = np.isfinite(theirs) & ~masked(theirs, ours)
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
