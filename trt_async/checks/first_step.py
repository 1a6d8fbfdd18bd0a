"""Runs a sequence's first step, before anything is known of its state or its mask."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.checks.probe import Probe
from trt_async.checks.samples import Arrays, split_extents
from trt_async.errors import InferenceError, InvalidInput, InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Profile, Range
from trt_async.sequences.state import Carried, step_signature
from trt_async.tensors.inputs import extents_of
from trt_async.tensors.padding import resized
from trt_async.tensors.settings import row_inputs


@dataclass(frozen=True)
class FirstStep:
    ranges: Profile
    step: dict[str, Shape]  # The shapes of the caller's inputs, or a shape tensor's values.
    inputs: Arrays
    outputs: Arrays


def span(bounds: Range, axis: int) -> tuple[int, int]:
    return bounds[0][axis], bounds[2][axis]


def positions_from(like: NDArray[Any], first: Any) -> NDArray[Any]:
    """Position ids in the shape of ``like``. Within a row, they count up from ``first``."""
    offsets = np.arange(like.shape[-1]) if like.ndim > 1 else 0
    return np.broadcast_to(first + offsets, like.shape).astype(like.dtype)


class FirstSteps:
    def __init__(
        self,
        probe: Probe,
        pairs: Mapping[str, str],
        mask: str | None,
        constants: Collection[str],
        max_batch: int | None,
    ) -> None:
        """In trials the constants are inputs of each step, and so have values of all kinds."""
        self.probe = probe
        self.pairs = pairs
        self.mask = mask
        self.constants = constants
        self.signature = step = step_signature(probe.signature, pairs, mask)
        self.joined = row_inputs(step.inputs, step.profiles) if max_batch else frozenset()
        self.failure = "no length of the mask is in its range"  # Why the last trial did not run.
        self.short_of_memory = False  # With more, a trial might have found out more.
        self._max_batch = max_batch or 1

    def dynamic_axes(self, name: str) -> list[int]:
        """The axes of an input that have more than one size, in one profile or across them."""
        bounds = [bound for ranges in self.probe.signature.profiles for bound in ranges[name]]
        return [axis for axis, sizes in enumerate(zip(*bounds, strict=True)) if len({*sizes}) > 1]

    def _batch(self, ranges: Profile) -> tuple[int, int]:
        return span(ranges[min(self.joined)], 0) if self.joined else (1, 1)

    def carried(self, ranges: Profile, name: str) -> Carried:
        """Describe a state input or the mask, at the smallest shape that is not empty."""
        low, _, high = bounds = ranges[name]
        shape = tuple(min(max(least, 1), most) for least, most in zip(low, high, strict=True))
        batch, axis = self._batch(ranges), None
        if batch[1] > 1:
            like = [each for each in range(len(shape)) if span(bounds, each) == batch]
            wide = [
                each for each in range(len(shape)) if low[each] <= max(batch[0], 1) < high[each]
            ]
            axis = next(iter(like + wide), None)
            if axis is None or high[axis] < min(self._max_batch, batch[1]):
                raise InvalidModel(
                    f"input {name!r} ranges from {low} to {high}, so it has no axis for a batch of "
                    f"{self._max_batch}. Give it one, or load without max_batch."
                )
        return Carried(name, self.pairs.get(name, ""), "fixed", shape, axis)

    def shapes(self, ranges: Profile, *, short: bool) -> dict[str, Shape]:
        """A step's shapes: the example's or the opt ones, clamped to the profile.

        ``short`` shapes leave room in the state's range for further steps.
        """
        given = extents_of(self.signature, self.probe.example or {})
        shapes = {}
        for name, spec in self.signature.inputs.items():
            low, best, high = ranges[name]
            wanted = given.get(name, best)
            if not spec.is_shape_tensor:
                if short:
                    wanted = tuple(min(size, 2) for size in given.get(name, (2,) * len(low)))
                if wanted and (name in self.joined or name not in given):
                    wanted = resized(wanted, 0, 1)
            sizes = zip(low, wanted, high, strict=True)
            shapes[name] = tuple(min(max(least, size), most) for least, size, most in sizes)
        return shapes

    def run(
        self,
        ranges: Profile,
        step: dict[str, Shape],
        instead: Arrays | None = None,
        lengths: Mapping[Carried, int] | None = None,
    ) -> FirstStep | None:
        """Run one step from a state of zeros, and return None if the model refuses it.

        ``instead`` may give other values for the state, and the first position for a position
        input. ``lengths`` may give growing state another past than the shortest that is not empty.
        """
        probe, specs, rows = self.probe, self.probe.signature.inputs, max(self._batch(ranges)[0], 1)
        shapes, given = split_extents(specs, step)
        state = {n: self.carried(ranges, n).shape_for(rows, 0) for n in self.pairs}
        pasts = {shape[axis] for name, shape in state.items() for axis in self.dynamic_axes(name)}
        if lengths:
            state |= {tensor.input: tensor.shape_for(rows, n) for tensor, n in lengths.items()}
            pasts = {max(lengths.values())}
        shapes |= state
        for name, value in (dict.fromkeys(state, np.zeros(())) | (instead or {})).items():
            x = np.full(shapes[name], value, specs[name].dtype)
            given[name] = x if name in state else positions_from(x, value)
        for drawn in probe.samples.typical({n: s for n, s in shapes.items() if n not in state}):
            for mask in self._masks(ranges, rows, step, pasts):
                try:
                    inputs = drawn | given | mask
                    return FirstStep(ranges, step, inputs, probe.run(inputs))
                except (InferenceError, InvalidInput) as error:
                    self.failure = f"it fails ({error})"
        return None

    def _masks(
        self, ranges: Profile, rows: int, step: dict[str, Shape], pasts: Collection[int]
    ) -> Iterator[Arrays]:
        """The mask covers the past and the step. Their axes are unknown, so each sum is tried."""
        if self.mask is None:
            yield {}
            return
        steps = {
            1,
            *(size for n, shape in step.items() if n not in self.constants for size in shape),
        }
        least, most = span(ranges[self.mask], -1)
        sums = sorted({past + added for past in pasts for added in steps}, reverse=True)
        shape = self.carried(ranges, self.mask).shape_for(rows, 0)[:-1]
        dtype = self.probe.signature.inputs[self.mask].dtype
        for size in [most] if least == most else sums:
            if least <= size <= most:
                yield {self.mask: np.ones((*shape, size), dtype)}
