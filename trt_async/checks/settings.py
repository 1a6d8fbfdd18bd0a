"""Lets the checks of batching run on a model that has settings beside its rows.

A batch has one value of each setting, so the rows are checked with the settings held still. A
setting may be a switch that makes the rows depend on each other, so other values are tried too.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trt_async.checks.probe import Probe, Unproven
from trt_async.checks.samples import Arrays, is_float, split_extents
from trt_async.errors import InferenceError, InvalidInput, InvalidModel
from trt_async.models.signature import Profile, Signature
from trt_async.tensors.inputs import extents_of
from trt_async.tensors.layout import find_profile
from trt_async.tensors.settings import row_inputs


def setting_names(signature: Signature) -> list[str]:
    rows = row_inputs(signature.inputs, signature.profiles)
    return [name for name in signature.inputs if name not in rows]


def each_setting(probe: Probe, ranges: Profile, check: Callable[[Probe], None]) -> None:
    """Run a check with the usual settings, and then with each of the others that can be tried."""
    usual, *others = _settings(probe, ranges)
    check(_with_settings(probe, usual))
    for settings in others:
        try:
            # Requests with values that the model does not take fail by themselves.
            with contextlib.suppress(Unproven, InferenceError, InvalidInput):
                check(_with_settings(probe, settings))
        except InvalidModel as error:
            values = ", ".join(
                f"{n!r} is {np.array2string(x, threshold=8)}" for n, x in settings.items()
            )
            error.args = (f"when {values}, {error.args[0]}", *error.args[1:])
            raise


def _settings(probe: Probe, ranges: Profile) -> list[Arrays]:
    """The example's settings, made-up ones, and variations on both, with none twice."""
    signature, names = probe.signature, setting_names(probe.signature)
    shapes, values = split_extents(signature.inputs, {name: ranges[name][1] for name in names})
    bases = [next(replace(probe.samples, example=None).typical(shapes)) | values]
    if probe.example is not None:
        bases.insert(0, {name: probe.example[name] for name in names})
    found = [each for base in bases for each in (base, *_variations(signature, ranges, base))]
    return list({tuple(each[n].tobytes() for n in names): each for each in found}.values())


def _variations(signature: Signature, ranges: Profile, usual: Arrays) -> Iterator[Arrays]:
    """Yield the settings with each changed alone, and then all at once. The model may refuse some.

    The elements of a setting are made to differ, in case each belongs to a row after all. An
    integer that is not 0 or 1 may be an index or a code, and is left as it is.
    """
    changed: Arrays = {}
    for name, x in usual.items():
        if signature.inputs[name].is_shape_tensor:
            others = [np.array(ranges[name][end]).reshape(x.shape) for end in (0, 2)]
        elif is_float(x):
            others = [x.astype(np.float32) + np.linspace(0.5, 1, x.size).reshape(x.shape)]
        else:
            flags, odd = (x == 0) | (x == 1), np.arange(x.size).reshape(x.shape) % 2 == 1
            others = [np.where(flags & odd, x == 0, x), np.where(flags, x == 0, x)]
        for other in others:
            if not np.array_equal(other, x):
                changed[name] = np.asarray(other, x.dtype)
                yield usual | {name: changed[name]}
    if len(changed) > 1:
        yield usual | changed


def _with_settings(probe: Probe, settings: Arrays) -> Probe:
    """The model as it is for these settings, whose only inputs are those with rows."""
    if not settings:
        return probe
    whole, extents = probe.signature, extents_of(probe.signature, settings)
    inputs = {name: spec for name, spec in whole.inputs.items() if name not in settings}
    profiles = tuple(
        {name: ranges[name] for name in inputs}
        for ranges in whole.profiles
        if find_profile(replace(whole, profiles=(ranges,)), extents) is not None
    )
    example = None if probe.example is None else {name: probe.example[name] for name in inputs}
    return Probe(
        Signature(inputs, whole.outputs, profiles),
        probe.epsilon,
        lambda rows: probe.run(rows | settings),
        lambda rows: probe.output_shapes(rows | settings),
        replace(probe.samples, example=example),
        probe.scales,
    )
