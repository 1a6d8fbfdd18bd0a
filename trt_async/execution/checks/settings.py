"""Lets the checks of batching run on a model that has settings beside its rows.

A batch has one value of each setting, so the rows are checked with the settings held still. A
setting may be a switch that makes the rows depend on each other, so other values are tried too.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trt_async.backends.signature import Profile, Signature
from trt_async.execution.checks.probing import Probe
from trt_async.execution.checks.samples import Arrays, is_float, split_extents
from trt_async.tensors.inputs import extents_of
from trt_async.tensors.layout import find_profile
from trt_async.tensors.settings import row_inputs


def setting_names(signature: Signature) -> list[str]:
    rows = row_inputs(signature.inputs, signature.profiles)
    return [name for name in signature.inputs if name not in rows]


def usual_settings(probe: Probe, ranges: Profile) -> Arrays:
    """Return the example's settings, or else made-up ones. A shape tensor gets its opt values."""
    names = setting_names(probe.signature)
    if probe.example is not None:
        return {name: probe.example[name] for name in names}
    shapes, values = split_extents(probe.signature.inputs, {n: ranges[n][1] for n in names})
    return next(probe.samples.typical(shapes)) | values


def other_settings(signature: Signature, ranges: Profile, usual: Arrays) -> Iterator[Arrays]:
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


def with_settings(probe: Probe, settings: Arrays) -> Probe:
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
    return Probe(
        Signature(inputs, whole.outputs, profiles),
        probe.epsilon,
        lambda rows: probe.run(rows | settings),
        lambda rows: probe.output_shapes(rows | settings),
        None if probe.example is None else {name: probe.example[name] for name in inputs},
    )
