"""What the checks at load share: running a model on samples, and comparing its answers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trt_async.backends.signature import Signature
from trt_async.errors import InferenceError, InvalidModel
from trt_async.events import Shape
from trt_async.execution.checks.samples import Arrays, FromExample, MadeUp, Samples, is_float


class Unproven(InvalidModel):
    """A check has shown nothing, because the model does not take the inputs that it was given."""


@dataclass
class Probe:
    """A model that runs exactly what it is given, with no padding."""

    signature: Signature
    epsilon: float  # The relative rounding error of the coarsest arithmetic inside it.
    run: Callable[[Arrays], Arrays]
    output_shapes: Callable[[Arrays], dict[str, Shape]]  # -1 where an axis depends on the data.
    example: Arrays | None

    def __post_init__(self) -> None:
        self.samples: Samples = (
            MadeUp(self.signature.inputs) if self.example is None else FromExample(self.example)
        )

    def typical(self, option: str, shapes: Mapping[str, Shape]) -> tuple[Arrays, Arrays]:
        """Inputs of these shapes that the model takes, and its outputs for them."""
        for inputs in self.samples.typical(shapes):
            try:
                outputs = self.run(inputs)
            except InferenceError as error:
                reason = f"it fails ({error})"
                continue
            blank = [name for name, y in outputs.items() if y.size and np.isnan(wide(y)).all()]
            if not blank:
                return inputs, outputs
            reason = f"output {blank[0]!r} is all NaN"
        raise self.cannot_check(option, reason)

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

    def tolerance(self, output: NDArray[Any], signal: float) -> float:
        """How far apart two right answers may be, when different kernels have computed them.

        Errors add up over the layers, so only half of the significant bits need to agree. They
        are measured against ``signal``, the change that other inputs make, and not against the
        values themselves, where a large offset would hide a wrong answer.
        """
        if not is_float(output):
            return 0
        epsilon = float(ml_dtypes.finfo(output.dtype).eps)  # type: ignore[no-untyped-call]
        finite = finite_values(output)
        spread, largest = (finite.std(), np.abs(finite).max()) if finite.size else (0, 0)
        share = max(epsilon, self.epsilon) ** 0.5
        return float(share * max(signal, spread) + 4 * epsilon * largest)


def wide(array: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def finite_values(array: NDArray[Any]) -> NDArray[np.float64]:
    values = wide(array)
    return values[np.isfinite(values)]


def differences(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    """Two NaNs are equal, and a NaN is infinitely far from any number."""
    a, b = wide(first), wide(second)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gaps)


def distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    return float(differences(first, second).max(initial=0))


def signal(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The largest finite change between the answers for two inputs."""
    return float(finite_values(differences(first, second)).max(initial=0))
