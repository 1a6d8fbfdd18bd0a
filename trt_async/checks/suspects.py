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

ROUNDS = 24  # At worst a tie survives a round half of the time.

#: The rounds in which a difference must come back only for ids that have another answer there.
_FRESH = 4
_GROSS = 8  # With no tie to tip, rounding never comes to this many tolerances.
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


class _Suspect(NamedTuple):
    """For one output. The rounds change its arrays in place."""

    places: NDArray[np.bool_]  # Those at which the difference has always come back.
    fewest: int  # With fewer such places it does not count.
    owed: NDArray[np.int8]  # At each place, how many of the ``_FRESH`` rounds are still to come.

    def stands(self, rounds_left: int) -> bool:
        return bool((self.places & (self.owed <= rounds_left)).sum() >= self.fewest)


class _Return(NamedTuple):
    places: NDArray[np.bool_]  # Those at which the two ways still differ.
    unmoved: NDArray[np.bool_]  # Those of them at which the change has left the answer as it was.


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
        values = {name: inputs[name] for name in own if _may_change(name, inputs[name])}
        suspects = {
            name: self._suspect(name, expected[name], gap, values.values())
            for name, gap in gaps.items()
        }
        for left in range(ROUNDS, 0, -1):
            if not (suspects := {n: it for n, it in suspects.items() if it.stands(left)}):
                return None
            for way, first in zip(ways, answers, strict=True):
                again = way(inputs)
                for name, (places, _, _) in suspects.items():
                    same_shape = again[name].shape == places.shape
                    noise = distance(first[name], again[name]) if same_shape else np.inf
                    places &= differences(expected[name], found[name]) > 4 * noise
            half = {name: self._random.random(x.shape) < 0.5 for name, x in values.items()}
            one, other = (
                self._come_back(inputs, chosen, ways, expected, suspects)
                for chosen in (half, {name: ~places for name, places in half.items()})
            )
            for name, (places, _, owed) in suspects.items():
                places &= one[name].places | other[name].places
                owed -= ~(one[name].unmoved | other[name].unmoved)
        return next(((name, gaps[name]) for name, it in suspects.items() if it.stands(0)), None)

    def _suspect(
        self, name: str, expected: NDArray[Any], gap: Gap, values: Collection[NDArray[Any]]
    ) -> _Suspect:
        """An accident that depends on a single value survives every round, since one half always
        has that value as it was. So more is asked of any difference that could be one."""
        places, fewest, owed = np.array(gap.places), 1, _FRESH
        ids = sum(np.count_nonzero(x > 0) for x in values if not _is_amount(x))
        amounts = sum(x.size for x in values if _is_amount(x))
        if not is_float(expected):
            fewest = 2 if places.size > 1 or ids + amounts < 2 else 1
        is_gross = self._scales.get(name, Scale()).smooth and gap.share > _GROSS
        # A nudge is not meant to move an answer, and a lone label is often the same for any text.
        if is_gross or (amounts and not ids) or (not is_float(expected) and places.size == 1):
            owed = 0
        return _Suspect(places, fewest, np.full(places.shape, owed, np.int8))

    def _come_back(
        self,
        inputs: Arrays,
        chosen: Mapping[str, NDArray[np.bool_]],
        ways: tuple[Way, Way],
        original: Arrays,
        outputs: Collection[str],
    ) -> dict[str, _Return]:
        """Run both ways with the chosen values changed."""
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
                back[name] = _Return(*[np.zeros(before.shape, bool)] * 2)
                continue
            moved = differences(before, one)
            if has_other_ids:  # That is another request, and shows what a real change is.
                change = signal(unmasked(before), unmasked(one))
                places = self._gap(name, one, other, change).places
            else:  # Whatever a nudge can move as far, rounding can too.
                is_still = differences(one, other) > 2 * moved if is_float(one) else moved == 0
                places = self._gap(name, one, other).places & is_still
            back[name] = _Return(places, places & (moved == 0))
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


def _may_change(name: str, x: NDArray[Any]) -> bool:
    """Masks and lengths say what the other inputs mean."""
    return x.dtype != bool and not is_named_mask(name) and "len" not in name.lower()
