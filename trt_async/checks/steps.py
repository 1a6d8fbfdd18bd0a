"""Shows that a model's steps can be joined, and its past padded, without changing an answer.

Made-up state might be none that the model can reach. So every trial is of a sequence's first two
steps, and the other checks see those as one run of a model that has no state.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.checks.comparison import Difference, distance, signal, tolerance
from trt_async.checks.first_step import positions_from
from trt_async.checks.probe import Probe
from trt_async.checks.rows import dependent
from trt_async.checks.samples import Arrays, is_float, split_extents
from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Signature, TensorSpec
from trt_async.sequences.state import Carried, State
from trt_async.tensors.padding import resized
from trt_async.tensors.settings import row_inputs

_PADDING = 61  # The positions of padding in a trial, if the range has room for them.
_SUMS = 4096  # A row of state is compared as at most this many sums.


@dataclass(frozen=True)
class Stepper:
    """Takes steps on the host, with the state in plain arrays."""

    probe: Probe
    state: State
    step: Signature
    past: int  # The shortest past that the profile of these steps takes.

    def as_probe(self) -> Probe:
        sums = {t.output: TensorSpec(t.output, np.dtype("f"), (-1, -1)) for t in self.state.tensors}
        signature, probe = replace(self.step, outputs=self.step.outputs | sums), self.probe

        def shapes(step: Arrays) -> dict[str, tuple[int, ...]]:
            found = {name: y.shape for name, y in self._run(step).items()}
            declared = probe.output_shapes(self.inputs(step, None))
            return found | {name: declared[name] for name in self.step.outputs}

        samples = replace(probe.samples, example=self._example())
        return Probe(signature, probe.epsilon, self._run, shapes, samples)

    def _example(self) -> Arrays | None:
        """The example at the trials' shapes."""
        if (example := self.probe.example) is None:
            return None
        ranges, specs = self.step.profiles[0], self.step.inputs
        shapes = {name: ranges[name][1] for name in specs if not specs[name].is_shape_tensor}
        return example | next(self.probe.samples.typical(shapes))

    def inputs(self, step: Arrays, last: Arrays | None, padding: int = 0) -> Arrays:
        """All the inputs of a first step or, given its outputs as ``last``, of the second."""
        state, inputs = self.state, dict(step)
        batched = any(tensor.batch_axis is not None for tensor in state.tensors)
        rows = len(step[min(row_inputs(self.step.inputs, self.step.profiles))]) if batched else 1
        added = state.added_by({name: x.shape for name, x in step.items()})
        past, start = self.past, np.full((rows, 1), 0 if last is None else added)
        for tensor in state.tensors:
            dtype, axis = self.probe.signature.inputs[tensor.input].dtype, tensor.length_axis
            x = (
                np.zeros(tensor.shape_for(rows, past), dtype)
                if last is None
                else last[tensor.output]
            )
            if axis is not None and padding:
                more = tensor.kept_of(x.shape[axis] + padding) - x.shape[axis]
                x = np.pad(x, [(more * (each == axis), 0) for each in range(x.ndim)])
            inputs[tensor.input] = x
        if name := state.position:
            x = step[name]
            first = x[..., :1] if x.ndim > 1 else x
            first = np.clip(first, 0, max(state.longest - 2 * added, 0)) + start[0, 0]
            inputs[name], start = positions_from(x, first), np.reshape(first, (-1, 1))
        if mask := state.mask:
            if state.grows:
                length = padding + past + start[0, 0]
                length = min(length, state.window or length)
                real = np.arange(length + added) >= length - start[0, 0]
            else:
                real = np.arange(state.longest) < start + added
            real = np.broadcast_to(real, (rows, real.shape[-1]))
            shape = mask.shape_for(rows, real.shape[-1])
            inputs[mask.input] = real.reshape(shape).astype(
                self.probe.signature.inputs[mask.input].dtype
            )
        return inputs

    def _room(self, step: Arrays) -> float:
        """The positions that are left after two such steps."""
        added = self.state.added_by({name: x.shape for name, x in step.items()})
        if window := self.state.window:
            return math.inf if not self.state.mask or window + added <= self.state.longest else -1
        return (self.state.longest or math.inf) - self.past - 2 * added

    def _run(self, step: Arrays) -> Arrays:
        outputs = self.probe.run(self.inputs(step, None))
        if self._room(step) >= 0:
            outputs = self.probe.run(self.inputs(step, outputs))
        return self._summed(outputs)

    def _summed(self, outputs: Arrays) -> Arrays:
        return {name: outputs[name] for name in self.step.outputs} | {
            tensor.output: _sums(tensor, outputs[tensor.output]) for tensor in self.state.tensors
        }

    def check(self) -> None:
        """Refuse growing state that is more than appended to, a mask that hides nothing, and rows
        that cannot be at different steps."""
        state, probe, specs = self.state, self.as_probe(), self.step.inputs
        ranges = self.step.profiles[0]
        best, values = split_extents(specs, {name: bounds[1] for name, bounds in ranges.items()})
        probe = replace(probe, run=lambda step: self._run(step | values))
        if state.grows or state.mask:
            typical, _ = probe.typical("state", best)
            if self._room(typical) < bool(state.grows and state.mask):
                raise probe.cannot_check("state", "two steps leave no room in the past's range")
            runs = self._first_steps([step | values for step in plausible(probe, best)])
            # Each trial continues from another's state. Otherwise its past would look just like its
            # new positions.
            trials = [self._try(step, runs[i - 1][1]) for i, (step, _) in enumerate(runs)]
            if state.mask:
                self._compare(trials)
        batched = any(tensor.batch_axis is not None for tensor in state.tensors)
        if batched and (state.mask or not state.grows):
            for name in row_inputs(specs, self.step.profiles):
                best[name] = resized(best[name], 0, min(max(best[name][0], 4), ranges[name][2][0]))
            for step in plausible(probe, best)[:2]:
                self._check_mixed(step | values)

    def _check_mixed(self, step: Arrays) -> None:
        """Check that rows get the same answers when first and second steps share a batch.

        The shapes are the same, so the answers may differ by no more than two identical runs do.
        """
        state, run = self.state, self.probe.run
        if self._room(step) < 0:
            return
        added = state.added_by({name: x.shape for name, x in step.items()})
        new = self.inputs(step, None, added if state.grows else 0)
        old = self.inputs(step, run(self.inputs(step, None)))
        of_new, of_old, again = (self._summed(run(inputs)) for inputs in (new, old, old))
        axes = dict.fromkeys(row_inputs(self.step.inputs, self.step.profiles), 0)
        axes |= {tensor.input: tensor.batch_axis or 0 for tensor in state.supplied}
        for parity in (0, 1):
            mixed = old | {
                name: _mixed(new[name], old[name], a, parity) for name, a in axes.items()
            }
            for name, y in self._summed(run(mixed)).items():
                if y.shape == of_new[name].shape == of_old[name].shape and y.ndim:
                    gap = distance(y, _mixed(of_new[name], of_old[name], 0, parity))
                    if gap > 4 * signal(of_old[name], again[name]):
                        cause = "how far the other sequences have got"
                        raise dependent(Difference(name, gap), cause)

    def _first_steps(self, steps: list[Arrays]) -> list[tuple[Arrays, Arrays]]:
        runs = [(s, y) for s in steps for _, y in self.probe.runs([self.inputs(s, None)])]
        if not runs:
            raise self.probe.cannot_check("state", "it fails on other inputs")
        return runs

    def _try(self, step: Arrays, first: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        """Return the outputs of the first step, of the second, and of the second with padding or
        junk that the mask should hide."""
        state, inputs = self.state, self.inputs(step, first)
        second = other = self.probe.run(inputs)
        added = state.added_by({name: x.shape for name, x in step.items()})
        for tensor in state.tensors:
            # A window is copied whole, so unless it holds padding the model may do as it likes.
            if (axis := tensor.length_axis) is not None and (state.mask or not tensor.window):
                count = max(second[tensor.output].shape[axis] - added, 0)
                past = np.take(inputs[tensor.input], range(-count, 0), axis)
                kept = np.take(second[tensor.output], range(count), axis)
                if distance(kept, past) > tolerance(past, 0, self.probe.epsilon):
                    raise InvalidModel(
                        f"output {tensor.output!r} does not begin with input {tensor.input!r}. "
                        "Growing state may only be appended to."
                    )
        if state.mask and 0 < state.window <= self.past + added:  # Only a first step has padding.
            second, other = (self.probe.run(self.inputs(step, None, n)) for n in (0, _PADDING))
        elif state.mask and state.grows:
            other = self.probe.run(self.inputs(step, first, int(min(_PADDING, self._room(step)))))
        elif state.mask:
            other = self.probe.run(self._with_litter(inputs))
        return self._newest(first), self._newest(second), self._newest(other)

    def _with_litter(self, inputs: Arrays) -> Arrays:
        """The same inputs, with junk in each position of a cache that the mask should hide."""
        assert self.state.mask is not None
        longest, littered = self.state.longest, dict(inputs)
        hidden = ~inputs[self.state.mask.input].reshape(-1, longest).any(0)
        for tensor in self.state.tensors:
            if tensor.shape.count(longest) == 1 and is_float(x := inputs[tensor.input].copy()):
                np.moveaxis(x, tensor.shape.index(longest), 0)[hidden] = 3
                littered[tensor.input] = x
        return littered

    def _newest(self, outputs: Arrays) -> Arrays:
        """What the caller gets, and the last position of growing state."""
        return {name: outputs[name] for name in self.step.outputs} | {
            t.output: outputs[t.output]
            if t.length_axis is None
            else np.take(outputs[t.output], -1, t.length_axis)
            for t in self.state.tensors
            if self.state.grows
        }

    def _compare(self, trials: list[tuple[Arrays, Arrays, Arrays]]) -> None:
        """Rounding can break a near tie, so an output is blamed only if it is mostly wrong."""
        assert self.state.mask is not None
        for name, y in trials[0][1].items():
            if any(other[name].shape != y.shape for _, _, other in trials):
                why = "its shape depends on the padding"
            else:
                others = [each[name] for trial in trials for each in trial[:2]]
                change = max(signal(y, each) for each in others if each.shape == y.shape)
                gaps = [distance(second[name], other[name]) for _, second, other in trials]
                allowed = tolerance(y, change, self.probe.epsilon)
                if 2 * sum(gap > allowed for gap in gaps) <= len(gaps):
                    continue
                why = f"it changed by {max(gaps):.3g} in a trial"
            raise InvalidModel(
                f"mask {self.state.mask.input!r} does not hide padding from output {name!r}: "
                f"{why}. A model does that if it takes its positions from the length of the past, "
                "or if its mask is not 1 for real positions. Export it with position_ids."
            )


def plausible(probe: Probe, shapes: dict[str, Shape]) -> list[Arrays]:
    samples = (each for each in probe.samples.spanning(shapes, by_row=False) if each.plausible)
    return [trial.inputs for trial in probe.trials("state", samples)]


def _mixed(some: NDArray[Any], others: NDArray[Any], axis: int, parity: int) -> NDArray[Any]:
    mixed = others.copy()
    np.moveaxis(mixed, axis, 0)[parity::2] = np.moveaxis(some, axis, 0)[parity::2]
    return mixed


def _sums(tensor: Carried, state: NDArray[Any]) -> NDArray[np.float32]:
    """A few numbers for each row, which change if the row does. A cache is too large to compare."""
    rows = state[None] if tensor.batch_axis is None else np.moveaxis(state, tensor.batch_axis, 0)
    size = math.prod(rows.shape[1:])
    count = size if size <= _SUMS else math.gcd(size, _SUMS)
    with np.errstate(invalid="ignore", over="ignore"):
        terms = rows.astype(np.float32).reshape(len(rows), size // max(count, 1), count)
        return terms.sum(1)  # type: ignore[no-any-return]
