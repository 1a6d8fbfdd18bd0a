"""Tells a wrong answer from rounding, ties and chance, for a real request.

A false alarm stops an engine from batching, and there are millions of chances to raise one. So a
difference past the tolerance is only a suspect. It counts if it survives every one of many rounds:

1. Both ways are run again. If either gives another answer than it did, the model is random.
2. The inputs are split at random into two halves, and both ways are run with each half changed.
   Rounding and ties are accidents of all the values, and so do not come back. A fault does, at
   least while the half that brings it out is left as it was.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trt_async.checks.comparison import (
    differences,
    distance,
    masked,
    replaced,
    signal,
    tolerance,
    unmasked,
)
from trt_async.checks.probe import Scale
from trt_async.checks.samples import Arrays, is_float, is_named_mask

ROUNDS = 16  # At worst a tie survives a round half of the time.

_OWN_ROUNDING = 8  # A value may also be out by so many of its own last bits.

Way = Callable[[Arrays], Arrays]  # Runs a request's inputs, and gives its outputs.


class Gap(NamedTuple):
    """How two answers for one output differ."""

    places: NDArray[np.bool_]  # Those that are out by more than is allowed.
    size: float  # The largest difference, by its share of what is allowed there.
    allowed: float  # It is 0 for labels.

    @property
    def share(self) -> float:
        return self.size / self.allowed if self.allowed else 0.0


class Judge:
    def __init__(self, epsilon: float, scales: Mapping[str, Scale]) -> None:
        self._epsilon = epsilon
        self._scales = scales
        self._random = np.random.default_rng(0)

    def gaps(self, expected: Arrays, found: Arrays) -> dict[str, Gap]:
        """For the outputs that differ at all. A shape that depends on the data may be a tie's."""
        return {
            name: self._gap(name, y, found[name])
            for name, y in expected.items()
            if y.shape == found[name].shape and y.tobytes() != found[name].tobytes()
        }

    def _gap(
        self, name: str, expected: NDArray[Any], found: NDArray[Any], change: float = 0
    ) -> Gap:
        scale, gaps = self._scales.get(name, Scale()), differences(expected, found)
        if not is_float(expected):
            places = replaced(expected, found) & (gaps > scale.noise)
            return Gap(places, float(gaps.max(initial=0)), 0)
        gaps = np.where(masked(expected, found), 0, gaps)
        usual = tolerance(unmasked(expected), max(scale.signal, change), self._epsilon)
        sizes = np.nan_to_num(np.abs(expected.astype(np.float32)), posinf=0)
        least = max(usual, scale.noise, float(np.finfo(np.float32).tiny))
        with np.errstate(over="ignore", invalid="ignore"):
            allowed = np.asarray(least + _OWN_ROUNDING * self._epsilon * sizes)
            worst = np.argmax(gaps / allowed)
        return Gap(np.asarray(gaps > allowed), float(gaps.flat[worst]), float(allowed.flat[worst]))

    def confirm(
        self,
        inputs: Arrays,
        own: Collection[str],
        ways: tuple[Way, Way],
        answers: tuple[Arrays, Arrays],
    ) -> tuple[str, Gap] | None:
        """The output that is really wrong, if any is. Only the ``own`` inputs may be changed."""
        expected, found = answers
        gaps = self.gaps(expected, found)
        suspects = {name: np.array(gap.places) for name, gap in gaps.items()}
        names = [name for name in own if _may_change(name, inputs[name])]
        values = sum([_changeable(inputs[name]) for name in names])

        def are_left() -> bool:
            for name, places in list(suspects.items()):
                # A label may depend on a single value, and then its tie survives every round.
                labels = not is_float(expected[name])
                if places.sum() < (min(places.size, 2) if labels else 1) or (labels and values < 2):
                    del suspects[name]
            return bool(suspects)

        for _ in range(ROUNDS):
            if not are_left():
                return None
            for way, first in zip(ways, answers, strict=True):
                again = way(inputs)
                for name, places in suspects.items():
                    same_shape = again[name].shape == places.shape
                    noise = distance(first[name], again[name]) if same_shape else np.inf
                    places &= differences(expected[name], found[name]) > 4 * noise
            if not are_left():
                return None
            half = {name: self._random.random(inputs[name].shape) < 0.5 for name in names}
            one = self._come_back(inputs, half, ways, expected, suspects)
            other = self._come_back(
                inputs, {n: ~h for n, h in half.items()}, ways, expected, suspects
            )
            for name, places in suspects.items():
                places &= one[name] | other[name]
        return next(((name, gaps[name]) for name in suspects), None) if are_left() else None

    def _come_back(
        self,
        inputs: Arrays,
        chosen: Mapping[str, NDArray[np.bool_]],
        ways: tuple[Way, Way],
        original: Arrays,
        outputs: Collection[str],
    ) -> dict[str, NDArray[np.bool_]]:
        """The places at which the two ways still differ, with the chosen values changed."""
        changed = inputs | {
            name: np.where(places, self._changed(inputs[name]), inputs[name])
            for name, places in chosen.items()
        }
        has_other_ids = any(
            not _is_amount(inputs[name]) and (changed[name] != inputs[name]).any()
            for name in chosen
        )
        (expected, found), back = (way(changed) for way in ways), {}
        for name in outputs:
            before, one, other = original[name], expected[name], found[name]
            if not before.shape == one.shape == other.shape:
                back[name] = np.zeros(before.shape, bool)
            elif has_other_ids:  # That is another request, and shows what a real change is.
                change = signal(unmasked(before), unmasked(one))
                back[name] = self._gap(name, one, other, change).places
            else:  # Whatever a nudge can move as far, rounding can too.
                moved = differences(before, one)
                is_still = differences(one, other) > 2 * moved if is_float(one) else moved == 0
                back[name] = self._gap(name, one, other).places & is_still
        return back

    def _changed(self, x: NDArray[Any]) -> NDArray[Any]:
        """Amounts move a little, and ids become other ids. All but the small ones move towards
        zero, so that a value which is used as an index stays in its range."""
        chance = self._random.random(x.shape, np.float32)
        if is_float(x):
            own = float(ml_dtypes.finfo(x.dtype).eps)  # type: ignore[no-untyped-call]
            nudge = chance * max(self._epsilon, own) ** 0.5
            sizes = np.nan_to_num(np.abs(x.astype(np.float32)), posinf=0)
            usual = (np.median(sizes) if x.size else 0) or 1
            changed = np.where(sizes < usual, x + nudge * usual, x * (1 - nudge))
        elif _is_amount(x):
            changed = np.where(
                x == 0, 1, x - np.sign(x) * np.minimum(np.abs(x / 1), 1 + 3 * chance)
            )
        else:
            changed = np.where(x > 0, np.minimum(x * chance, x - 1), x)
        return np.asarray(changed, x.dtype)


def _is_amount(x: NDArray[Any]) -> bool:
    return is_float(x) or x.dtype in (np.uint8, np.int8)


def _changeable(x: NDArray[Any]) -> int:
    return int(x.size if _is_amount(x) else np.count_nonzero(x > 0))


def _may_change(name: str, x: NDArray[Any]) -> bool:
    """Masks and lengths say what the other inputs mean."""
    return x.dtype != bool and not is_named_mask(name) and "len" not in name.lower()
