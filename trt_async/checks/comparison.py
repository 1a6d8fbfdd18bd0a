"""Tells a wrong answer from rounding, when the same inputs have been run in two ways.

Other kernels round in other ways. That moves every value a little, which a tolerance allows for.
It can also tip a near tie, as in an argmax or a list that is sorted by score, and so move a few
values a long way. But a tie is an accident of one input. So a difference counts only if it comes
back at the same places for inputs that are nearly the same, and if those places hold still when
only the inputs change.

The same kernels round in the same way, so between two runs of those any difference counts, unless
the model is random.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trt_async.checks.probe import Probe, Scale, Trial
from trt_async.checks.samples import Arrays, is_float
from trt_async.errors import InferenceError

#: Runs inputs in both ways. The second answer may have many rows for one row of the first.
BothWays = Callable[[Arrays], tuple[Arrays, Arrays]]
Places = dict[str, NDArray[np.bool_]]  # The elements of each output that are in question.

_REPEATS = 3  # Identical runs, which show how random a model is.
_EXACT_REPEATS = 16  # Where nothing else excuses a difference, even a coin has to show as random.
_VARIATIONS = 8  # Nearly identical runs, in which a difference has to come back.
_MASKED = -1000  # No masked score is higher than this.


class Difference(NamedTuple):
    output: str
    size: float


class Comparison:
    """Judges the answers for one trial's inputs. The other trials give the scale."""

    def __init__(self, probe: Probe, trial: Trial, trials: Iterable[Trial]) -> None:
        self._probe = probe
        self._trial = trial
        self._others = [other.outputs for other in trials if other.plausible]
        self._noise = dict.fromkeys(trial.outputs, 0.0)  # How far identical runs may differ.
        for name, y in trial.outputs.items() if trial.plausible else ():
            scale = probe.scales.get(name, Scale())
            if is_float(y) and not scale.signal:
                probe.scales[name] = scale._replace(signal=self._signal(name))

    def exact_fault(
        self, expected: Arrays, found: Arrays, both_ways: BothWays
    ) -> Difference | None:
        """A difference between two runs of the same kernels that chance does not explain."""
        suspects = {name: _apart(y, found[name]) for name, y in expected.items()}
        self._drop_noise(suspects, expected, found, both_ways, _EXACT_REPEATS)
        return _first(suspects, expected, found)

    def fault(self, expected: Arrays, found: Arrays, both_ways: BothWays) -> Difference | None:
        """A difference between two answers that neither rounding nor chance explains."""
        suspects = {name: self._wrong(name, y, found[name]) for name, y in expected.items()}
        for name, y in expected.items():
            if is_float(y) and not suspects[name].any():  # It is all rounding.
                self._note_noise(name, 4 * signal(unmasked(y), unmasked(found[name])))
        self._drop_noise(suspects, expected, found, both_ways, _REPEATS)
        if suspects:
            self._drop_ties(suspects, expected, both_ways)
        return _first(suspects, expected, found)

    def _drop_noise(
        self, suspects: Places, expected: Arrays, found: Arrays, both_ways: BothWays, repeats: int
    ) -> None:
        """Clear the places that differ by no more than identical runs do."""
        for left in reversed(range(repeats + 1)):
            for name, places in list(suspects.items()):
                if places.any():
                    places &= differences(expected[name], found[name]) > self._noise[name]
                if not places.any():
                    del suspects[name]
            if not (suspects and left):
                return
            for first, again in zip((expected, found), both_ways(self._trial.inputs), strict=True):
                for name in suspects:
                    noise = 4 * distance(first[name], again[name])
                    self._noise[name] = max(self._noise[name], noise)
                    self._note_noise(name, noise)

    def _note_noise(self, name: str, noise: float) -> None:
        scale = self._probe.scales.get(name, Scale())
        if self._trial.plausible and scale.noise < noise < np.inf:
            self._probe.scales[name] = scale._replace(noise=noise)

    def _drop_ties(self, suspects: Places, expected: Arrays, both_ways: BothWays) -> None:
        """Clear the places at which a difference does not survive a small change of the inputs.

        Ids cannot be nudged. Some of them are redrawn instead, which may take a real fault away, so
        then the difference has to come back only half of the time.
        """
        samples, inputs = self._probe.samples, self._trial.inputs
        epsilon = self._probe.epsilon
        if any(map(samples.is_pixels, inputs)):  # They cannot be nudged by less than this.
            epsilon = max(epsilon, 2.0**-8)
        still = {n: max(self._noise[n], self._tolerance(n, epsilon)) for n in suspects}
        votes = {name: np.zeros(places.shape, np.int8) for name, places in suspects.items()}
        for _ in range(_VARIATIONS):
            nudged = samples.nudged(inputs, epsilon**0.5 / 4)
            with contextlib.suppress(InferenceError):
                one, other = both_ways(nudged or samples.redrawn(inputs))
                for name, places in suspects.items():
                    wrong = self._wrong(name, one[name], other[name])
                    votes[name] += np.where(wrong, np.int8(1), np.int8(-1))
                    if nudged:
                        places &= wrong & (differences(expected[name], one[name]) <= still[name])
            if not any(places.any() for places in suspects.values()):
                break
        for name, places in suspects.items():
            places &= votes[name] >= 0

    def _tolerance(self, name: str, epsilon: float) -> float:
        return tolerance(unmasked(self._trial.outputs[name]), self._signal(name), epsilon)

    def _signal(self, name: str) -> float:
        y = unmasked(self._trial.outputs[name])
        others = (unmasked(each[name]) for each in self._others if each[name].shape == y.shape)
        return min(filter(None, (signal(y, each) for each in others)), default=0)

    def _wrong(self, name: str, expected: NDArray[Any], found: NDArray[Any]) -> NDArray[np.bool_]:
        """The places at which an output is out by more than rounding or known noise explains."""
        epsilon, places = self._probe.epsilon, _apart(expected, found)
        if places.any():
            allowed = max(self._noise[name], self._tolerance(name, epsilon))
            places &= (differences(expected, found) > allowed) & ~masked(expected, found)
        if places.any() and not is_float(expected):
            places &= _largest_share_replaced(expected, found) > epsilon**0.5
        return places


def _first(suspects: Places, expected: Arrays, found: Arrays) -> Difference | None:
    for name, places in suspects.items():
        if places.any():
            return Difference(name, float(differences(expected[name], found[name])[places].max()))
    return None


def _apart(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """The places that differ by more than their own last bits."""
    places = np.asarray(first != second)
    if is_float(first) and places.any():
        sizes = np.nan_to_num(np.abs(first.astype(np.float32)), posinf=0)
        places &= differences(first, second) > 4 * _epsilon(first) * sizes
    return places


def _largest_share_replaced(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Among a row's many labels, some are always nearly tied. Its background does not count, or
    else the few things that a detector finds would be lost in it."""
    shares = [0.0]
    for a, b in zip(*np.atleast_1d(*np.broadcast_arrays(first, second)), strict=True):
        if count := replaced(a, b).sum():
            labels, counts = np.unique(a, return_counts=True)
            background = labels[counts.argmax()]
            shares.append(count / ((a != background) | (b != background)).sum())
    return max(shares)


def replaced(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """The places at which the second has another label.

    If no label repeats along the last axis, that is a ranking. Ties shuffle it a little, so a label
    counts only if it is new, or has moved past a quarter of the others.
    """
    places = np.asarray(first != second)
    if first.ndim and np.diff(np.sort(wide(first))).all():
        size = first.shape[-1]
        for row in map(tuple, np.argwhere(places.any(-1))):
            order = np.argsort(first[row])
            ranks = order[np.searchsorted(first[row], second[row], sorter=order) % size]
            has_moved = np.abs(ranks - np.arange(size)) > max(size // 4, 1)
            places[row] = has_moved | (first[row][ranks] != second[row])
    return places


def masked(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """The scores that both rule out, with a value such as -1e9 that dwarfs all the first's others.

    Their size says nothing about how far apart the others may be.
    """
    values = wide(first)
    places = np.asarray(values <= _MASKED)
    if places.any():
        rest = np.abs(_finite(values[~places])).max(initial=0)
        places = places & (0 < 100 * rest < -values[places].max()) & (wide(second) <= _MASKED)
    return places


def unmasked(output: NDArray[Any]) -> NDArray[Any]:
    if is_float(output) and (places := masked(output, output)).any():
        return np.where(places, np.array(-np.inf, output.dtype), output)
    return output


def tolerance(output: NDArray[Any], signal: float, epsilon: float) -> float:
    """How far apart two right answers may be, when different kernels have computed them.

    Errors add up over the layers, so only half of the significant bits need to agree. They are
    measured against ``signal``, the change that other inputs make, and not against the values
    themselves, where a large offset would hide a wrong answer.
    """
    if not is_float(output):
        return 0
    finite = _finite(wide(output))
    share = max(_epsilon(output), epsilon) ** 0.5
    last_bits = 4 * _epsilon(output) * np.abs(finite).max(initial=0)
    return float(share * max(signal, finite.std() if finite.size else 0) + last_bits)


def _epsilon(output: NDArray[Any]) -> float:
    return float(ml_dtypes.finfo(output.dtype).eps)  # type: ignore[no-untyped-call]


def wide(array: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def _finite(values: NDArray[Any]) -> NDArray[Any]:
    return np.extract(np.isfinite(values), values)


def differences(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Two NaNs are equal, and a NaN is infinitely far from any number."""
    kind: Any = np.float32 if is_float(first) else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = first.astype(kind, copy=False), second.astype(kind, copy=False)
        gaps = np.abs(a - b)
    if np.isnan(gaps).any():
        equal = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(equal, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))
    return np.asarray(gaps)


def distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    return float(differences(first, second).max(initial=0))


def signal(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The largest finite change between two answers."""
    return float(_finite(differences(first, second)).max(initial=0))
