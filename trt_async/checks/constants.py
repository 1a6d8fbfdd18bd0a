"""Describes a model's constants, and finds out whether those of different lengths can be padded."""

import math
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as changed

from trt_async.checks.comparison import distance, signal, tolerance
from trt_async.checks.first_step import FirstSteps
from trt_async.checks.probe import Probe
from trt_async.checks.samples import Arrays, is_float, split_extents
from trt_async.checks.steps import plausible
from trt_async.errors import InferenceError, InvalidInput, InvalidModel
from trt_async.models.signature import Profile
from trt_async.sequences.state import Carried, Constants
from trt_async.tensors.padding import resized

_JUNK = 3  # What padding holds in a trial, so that a mask which hides nothing shows.
_PADDING = 61  # The positions of padding in a trial, if the range has room for them.


def find_constants(steps: FirstSteps) -> Constants:
    profiles = steps.probe.signature.profiles
    widest = max(profiles, key=lambda r: sum(math.prod(r[name][2]) for name in steps.constants))
    tensors = tuple(_constant(steps, widest, name) for name in steps.constants)
    spans = {
        each.input: (
            min(ranges[each.input][0][each.length_axis] for ranges in profiles),
            max(ranges[each.input][2][each.length_axis] for ranges in profiles),
        )
        for each in tensors
        if each.length_axis is not None
    }
    if len(set(spans.values())) > 1:
        raise InvalidModel(f"constants must have one range of lengths, but they have {spans}")
    return Constants(tensors, *next(iter(spans.values()), (0, 0)))


def _constant(steps: FirstSteps, ranges: Profile, name: str) -> Carried:
    tensor = changed(steps.carried(ranges, name), kind="constant")
    if tensor.batch_axis:
        raise InvalidModel(f"constant {name!r} must have the batch as its first axis")
    # Without batching, a first axis that the step's inputs have too is still the batch.
    own = [bound[:1] for bound in ranges[name]]
    others = [n for n in steps.signature.inputs if n not in steps.constants]
    has_batch = tensor.batch_axis == 0 or any([b[:1] for b in ranges[n]] == own for n in others)
    axes = [axis for axis in steps.dynamic_axes(name) if axis or not has_batch]
    if axes[1:]:
        raise InvalidModel(
            f"constant {name!r} has a range on the axes {axes}, but only one may differ between "
            "sequences. Give each of the others a single size."
        )
    return changed(tensor, length_axis=axes[0]) if axes else tensor


def can_be_padded(probe: Probe, constants: Constants) -> bool:
    """Whether one constant is a mask, whose zeros hide the padding of the others.

    ``probe`` takes a step's inputs and the constants.
    """
    axes = {t.input: t.length_axis for t in constants.tensors if t.length_axis is not None}
    length = max(constants.shortest, min(2, constants.longest - 1), 1)
    if len(axes) < 2 or length >= constants.longest:
        return False
    ranges, more = probe.signature.profiles[0], min(_PADDING, constants.longest - length)
    shapes, values = split_extents(probe.signature.inputs, {n: r[1] for n, r in ranges.items()})
    shapes |= {name: resized(shapes[name], axis, length) for name, axis in axes.items()}
    whole = probe.run
    probe = replace(probe, run=lambda step: whole(step | values))
    masks = [t.input for t in constants.tensors if t.input in axes and _is_flat(t)]
    steps = plausible(probe, shapes) if masks else []
    try:
        return any(_hides(probe, mask, steps, axes, more) for mask in masks)
    except (InferenceError, InvalidInput):
        return False


def _is_flat(tensor: Carried) -> bool:
    return math.prod(tensor.shape_for(1, 1)) == 1


def _hides(probe: Probe, mask: str, steps: list[Arrays], axes: dict[str, int], more: int) -> bool:
    """The same trials must show that the padding would matter, if the mask did not hide it."""

    def padded(step: Arrays, junk: int, flag: int) -> Arrays:
        wider = dict(step)
        for name, axis in axes.items():
            x = step[name]
            fill = flag if name == mask else junk if is_float(x) else min(junk, 1)
            widths = [(0, more * (each == axis)) for each in range(x.ndim)]
            wider[name] = np.pad(x, widths, constant_values=fill)
        return probe.run(wider)

    shown, hidden = [], []
    for step in steps:
        real = step | {mask: np.ones_like(step[mask])}
        shown.append((answer := probe.run(real), padded(real, _JUNK, 1)))
        # It may be no mask after all, and so is also tried with the values of any other input.
        hidden += [(answer, padded(real, _JUNK, 0)), (probe.run(step), padded(step, 0, 0))]
    matters = False
    for name, y in shown[0][0].items():
        if any(run[name].shape != y.shape for pair in (*shown, *hidden) for run in pair):
            return False
        change = max(signal(y, run[name]) for pair in shown for run in pair)
        allowed = tolerance(y, change, probe.epsilon)
        wrong, moved = (
            sum(distance(one[name], other[name]) > allowed for one, other in pairs)
            for pairs in (hidden, shown)
        )
        ties = 0 if is_float(y) else len(steps) // 2  # Rounding can break a near tie.
        if wrong > ties:
            return False
        matters |= moved > ties
    return matters
