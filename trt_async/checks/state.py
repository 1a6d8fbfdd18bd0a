"""Finds out, by running a model, what kind each piece of its state is, and how long it can get.

A plan has neither axis names nor operators to go by. So one step shows which state grows, steps at
two positions show where a cache is written, and steps of other shapes show which axis says how many
positions are added.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, islice

import numpy as np
from msgspec.structs import replace as changed

from trt_async.checks.first_step import FirstStep, FirstSteps, positions_from, span
from trt_async.checks.samples import Arrays, is_float
from trt_async.checks.sliding import check_windows, find_windows, shortest_step
from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Profile, Signature
from trt_async.sequences.state import Carried, State
from trt_async.tensors.padding import resized

_UNWRITTEN = 0.375  # What a cache holds in a trial, so that a write of zeros shows too.
_MOST_TRIALS = 64  # The most longer steps to try. TensorRT refuses most of them before it compiles.


def find_state(steps: FirstSteps, max_batch: int | None) -> tuple[State, Signature, int]:
    """Return the state, a step's signature, and the shortest past that the signature allows.

    The signature has one profile, whose opt shapes are the ones to use in trials.
    """
    probe, pairs, mask = steps.probe, steps.pairs, steps.mask
    ranges = max(probe.signature.profiles, key=lambda r: sum(math.prod(r[n][2]) for n in pairs))
    tensors = [steps.carried(ranges, name) for name in pairs]
    in_place = {
        name for output, name in probe.signature.aliases.items() if pairs.get(name) == output
    }
    may_grow = any({*steps.dynamic_axes(t.input)} - {t.batch_axis} for t in tensors)
    has_length = bool(mask or in_place or may_grow)
    runs = (steps.run(ranges, steps.shapes(ranges, short=s)) for s in (has_length, not has_length))
    if (first := next(filter(None, runs), None)) is None:
        raise probe.cannot_check("state", steps.failure)

    kinds = tuple(_classified(steps, t, first, t.input in in_place) for t in tensors)
    state, past = State(kinds, _mask(steps, first)), 0
    if state.grows:
        state = _with_growth(steps, state, first)
        past = max(ranges[t.input][0][t.length_axis] for t in kinds if t.length_axis is not None)
    elif mask or in_place:
        state = _with_position(steps, state, first)
    if in_place and (state.grows or not state.longest) and (max_batch or 1) > 1:
        raise InvalidModel(
            f"state {min(in_place)!r} is written in place, and a step past its end would harm the "
            "others in its batch. But no input could be found that says where it is written. Give "
            "the model one that counts from 0, or load without max_batch."
        )
    own = {name: (ranges[name][0], shape, ranges[name][2]) for name, shape in first.step.items()}
    return state, replace(steps.signature, profiles=(own,)), past


def _mask(steps: FirstSteps, first: FirstStep) -> Carried | None:
    if steps.mask is None:
        return None
    mask = steps.carried(first.ranges, steps.mask)
    mask = changed(mask, kind="mask", length_axis=len(mask.shape) - 1)
    if math.prod((*mask.shape_for(1, 1), *first.ranges[mask.input][2][1:-1])) != 1:
        raise InvalidModel(f"mask {mask.input!r} must be [batch, positions]")
    return mask


def _classified(steps: FirstSteps, tensor: Carried, first: FirstStep, in_place: bool) -> Carried:
    before, after = first.inputs[tensor.input].shape, first.outputs[tensor.output].shape
    if before == after:
        return changed(tensor, kind="in place") if in_place else tensor
    axis, *more = (i for i in range(len(before)) if before[i] != after[i])
    if more or after[axis] < before[axis] or axis == tensor.batch_axis:
        raise InvalidModel(
            f"state {tensor.input!r} went in as {before}, and {tensor.output!r} came out as "
            f"{after}. State keeps its shape, or grows on one axis that is not the batch."
        )
    if axis not in steps.dynamic_axes(tensor.input):
        raise InvalidModel(
            f"state {tensor.input!r} grows on axis {axis}, but that has only the size "
            f"{before[axis]}. Give it a range."
        )
    return changed(tensor, kind="growing", length_axis=axis)


def _with_growth(steps: FirstSteps, state: State, first: FirstStep) -> State:
    state = find_windows(steps, state, first)
    growing = [(t, t.length_axis) for t in state.tensors if t.length_axis is not None]
    slides = any(tensor.window for tensor in state.tensors)
    if slides and not state.mask:  # A mask's length shows what a step adds.
        first = shortest_step(steps, state, first)

    def growth(run: FirstStep) -> int | None:
        """It is None if every window is full, and may have dropped some of the step."""
        lengths = {
            (run.inputs[t.input].shape[axis], total)
            for t, axis in growing
            if (total := run.outputs[t.output].shape[axis]) != t.window or not t.window
        }
        if len(lengths) > 1:
            raise InvalidModel(f"growing state must keep one length, but it went {sorted(lengths)}")
        if not lengths:
            past = max(run.inputs[t.input].shape[axis] for t, axis in growing)
            return run.inputs[state.mask.input].shape[-1] - past if state.mask else None
        ((past, total),) = lengths
        if state.mask and run.inputs[state.mask.input].shape[-1] != total:
            raise InvalidModel(
                f"mask {state.mask.input!r} must cover the past and the step together, and so "
                "needs a range that does"
            )
        return int(total - past)

    runs = _shapes_tried(steps, first, {})
    state, ends, starts = changed(state, added=_added(steps, runs, growth) or state.window), [], []
    for ranges in steps.probe.signature.profiles:
        spans = [span(ranges[tensor.input], axis) for tensor, axis in growing]
        least = max(state.added_by({name: bounds[0] for name, bounds in ranges.items()}), 1)
        limits = [most for (t, _), (_, most) in zip(growing, spans, strict=True) if not t.window]
        end = min(limits) + least if limits else sys.maxsize if state.mask else state.window
        ends.append(min(end, span(ranges[state.mask.input], -1)[1]) if state.mask else end)
        starts.append(max(low for low, _ in spans))
    state = changed(
        state, longest=min(max(ends), state.longest or sys.maxsize), shortest=min(starts)
    )
    if slides:
        check_windows(steps, state, runs)
    return state


def _with_position(steps: FirstSteps, state: State, first: FirstStep) -> State:
    """Find where a step writes in a cache of a fixed length, and how many positions it adds."""
    size = state.mask and first.inputs[state.mask.input].shape[-1]
    caches = [t for t in state.tensors if (size in t.shape if size else t.kind == "in place")]
    for cache in caches[:1]:
        start = {cache.input: np.array(_UNWRITTEN * is_float(first.inputs[cache.input]))}
        for position, axis in _places(steps, state, cache, first):
            if size in (None, cache.shape[axis]):
                start |= {position: np.array(0)} if position else {}
                runs = _shapes_tried(steps, first, start)
                added = _added(steps, runs, _counting_writes(cache, axis))
                return changed(state, longest=cache.shape[axis], added=added, position=position)
    if state.mask:
        raise InvalidModel(
            f"mask {state.mask.input!r} cannot be supplied: no state grows, and none of its "
            "length is written at a position. Load without mask, and give it with each step."
        )
    return state


def _places(
    steps: FirstSteps, state: State, cache: Carried, first: FirstStep
) -> Iterator[tuple[str | None, int]]:
    """Yield each input that moves a write along the cache, with the axis that it moves on.

    The input is None if the model has none, and each step writes just after the one before.
    """
    probe, inputs = steps.probe, dict(first.inputs)
    if is_float(inputs[cache.input]):
        inputs[cache.input] = np.full_like(inputs[cache.input], _UNWRITTEN)
    movers = [
        name
        for name, spec in steps.signature.inputs.items()
        if spec.dtype.kind in "iu" and not spec.is_shape_tensor and inputs[name].size
        if name not in steps.constants
    ]
    for name in (*movers, None):
        at_start = inputs | ({name: positions_from(inputs[name], 0)} if name else {})
        for _, outputs in probe.runs([at_start]):
            one = _written(cache, at_start, outputs)
            axes = [a for a, w in enumerate(one) if w == [*range(len(w))] and w]
            if not (axes := [a for a in axes if 2 * len(one[a]) <= at_start[cache.input].shape[a]]):
                continue
            if name:
                following = at_start | {name: positions_from(inputs[name], 1)}
            else:
                following = at_start | {t.input: outputs[t.output] for t in state.tensors}
            for run in probe.runs([following]):
                other = _written(cache, *run)
                for axis in axes:
                    if other[axis] == [i + (1 if name else len(one[axis])) for i in one[axis]]:
                        yield name, axis


def _counting_writes(cache: Carried, axis: int) -> Callable[[FirstStep], int]:
    return lambda run: len(_written(cache, run.inputs, run.outputs)[axis])


def _step_axes(steps: FirstSteps) -> list[tuple[str, int]]:
    return [
        (name, axis)
        for name, spec in steps.signature.inputs.items()
        for axis in ([] if spec.is_shape_tensor else steps.dynamic_axes(name))
        if (axis or name not in steps.joined) and name not in steps.constants
    ]


def _shapes_tried(steps: FirstSteps, first: FirstStep, start: Arrays) -> list[FirstStep]:
    axes = _step_axes(steps)
    for_start = steps.run(first.ranges, first.step, start) if start else first
    return [for_start or first, *(_other_shapes(steps, first, axes, start) if axes else ())]


def _added(
    steps: FirstSteps, runs: list[FirstStep], measure: Callable[[FirstStep], int | None]
) -> tuple[str, int] | int:
    """The axis of a step that says how many positions it adds, unless that is constant."""
    seen = [(run.step, added) for run in runs if (added := measure(run)) is not None]
    if not seen:
        return 0
    following = [(n, a) for n, a in _step_axes(steps) if all(s[n][a] == added for s, added in seen)]
    # Prefer an axis to a constant: the model may just have refused the axis's other sizes.
    if following:
        return following[0]
    if len(amounts := {added for _, added in seen}) > 1:
        raise InvalidModel(
            "the positions that a step adds must be constant, or the size of one of its axes, but "
            + " and ".join(f"{step} added {added}" for step, added in seen[:3])
        )
    return amounts.pop()


def _other_shapes(
    steps: FirstSteps, first: FirstStep, axes: list[tuple[str, int]], start: Arrays
) -> Iterator[FirstStep]:
    """Run steps of other shapes in each profile, changing as few axes at once as possible."""
    for ranges in steps.probe.signature.profiles:
        base = first.step if ranges is first.ranges else steps.shapes(ranges, short=True)
        if ranges is not first.ranges and (run := steps.run(ranges, base, start)):
            yield run
        free = [(n, a) for n, a in axes if ranges[n][0][a] < ranges[n][2][a]]
        sets = (each for count in range(len(free)) for each in combinations(free, count + 1))
        tried: set[tuple[str, int]] = set()
        for together in islice(filter(tried.isdisjoint, sets), _MOST_TRIALS):
            others = (steps.run(ranges, step, start) for step in _resizings(ranges, base, together))
            if run := next(filter(None, others), None):
                tried.update(together)
                yield run


def _resizings(
    ranges: Profile, base: dict[str, Shape], axes: tuple[tuple[str, int], ...]
) -> Iterator[dict[str, Shape]]:
    """Yield these axes changed by one, and then doubled, in case positions come in groups."""
    nudged, doubled = dict(base), dict(base)
    for name, axis in axes:
        size, most = base[name][axis], ranges[name][2][axis]
        nudged[name] = resized(nudged[name], axis, size + 1 if size < most else size - 1)
        doubled[name] = resized(doubled[name], axis, min(2 * size, most))
    if all(nudged[name][axis] for name, axis in axes):
        yield nudged
    if doubled not in (base, nudged):
        yield doubled


def _written(cache: Carried, inputs: Arrays, outputs: Arrays) -> list[list[int]]:
    """For each axis, the indices at which a step has changed the cache."""
    differs = inputs[cache.input] != outputs[cache.output]
    axes = set(range(differs.ndim))
    return [np.flatnonzero(differs.any(tuple(axes - {a}))).tolist() for a in sorted(axes)]
