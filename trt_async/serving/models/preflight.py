"""Finds what would keep a version from loading, as far as that shows without loading it."""

import inspect
from dataclasses import fields

import numpy as np

from trt_async.errors import InvalidModel
from trt_async.execution.options import Options
from trt_async.models import outline
from trt_async.models.files import identify
from trt_async.models.ranges import axis_name, by_input, resolve_profiles
from trt_async.models.signature import Signature, TensorSpec, dtype_of
from trt_async.runtime.harness import Harness
from trt_async.sequences.state import constants_of, pairs_of, step_signature
from trt_async.serving.models.ensembles.preflight import Read, check_ensemble
from trt_async.serving.models.errors import about
from trt_async.serving.models.generation import check_step
from trt_async.serving.models.loader import options_of
from trt_async.serving.models.spec import ModelSpec


def check_spec(spec: ModelSpec, read: Read) -> None:
    """Only TensorRT can read a plan, so of a plan this checks just the options.

    ``read`` gives the versions of any model that an ensemble names.
    """
    if spec.steps:
        with about(spec):
            check_ensemble(spec, read)
        return
    if spec.python:  # Its tensors may be known only to its code, which is not run.
        return
    if spec.open_axes:
        spec = spec.with_ranges(spec.open_axes.widest())
    with about(spec):
        parameters = inspect.signature(Harness.load).parameters
        defaults = {field.name: parameters[field.name].default for field in fields(Options)}
        options = Options(**defaults | options_of(spec))
        if identify(spec.file).is_onnx:
            _check_names(spec, options)
            _check_ranges(spec, options)
            if spec.generation or options.constants:
                _check_steps(spec, options)


def _check_names(spec: ModelSpec, options: Options) -> None:
    inputs, outputs = outline.declared_inputs(spec.file), outline.declared_outputs(spec.file)
    named = [
        ("input", [tensor.name for tensor in spec.inputs], inputs),
        ("output", [tensor.name for tensor in spec.outputs], outputs),
        ("input", options.lengths.fill if options.lengths else (), inputs),
        ("input", [options.mask] if options.mask else (), inputs),
    ]
    for kind, names, found in named:
        if strangers := [name for name in names if name not in found]:
            raise InvalidModel(f"there is no {kind} {strangers[0]!r}, but only {list(found)}")
    by_input("state", options.state or {}, inputs)


def _check_steps(spec: ModelSpec, options: Options) -> None:
    types = outline.declared_types(spec.file)
    inputs, outputs = (  # A file need not give an output's axes, so no tensor is given its own.
        {name: TensorSpec(name, dtype_of(name, types[name]), (-1,)) for name in names}
        for names in (outline.declared_inputs(spec.file), outline.declared_outputs(spec.file))
    )
    whole = Signature(inputs, outputs, ())
    step = step_signature(whole, pairs_of(whole, options.state or {}, options.mask), options.mask)
    constants = constants_of(step, options.constants)
    if spec.generation:
        check_step(spec.generation, step_signature(step, {}, *constants))


def _check_ranges(spec: ModelSpec, options: Options) -> None:
    declared = outline.declared_inputs(spec.file)
    shapes = by_input("shapes", spec.options.get("shapes") or {}, declared)
    # A static vector may be a shape tensor, whose range is of its values. Only a load can tell.
    inputs = {
        name: TensorSpec(name, np.dtype(np.float32), shape)
        for name, shape in declared.items()
        if len(shape) > 1 or -1 in shape
    }
    resolve_profiles(
        inputs,
        {name: bounds for name, bounds in shapes.items() if name in inputs},
        options.max_batch,
        options.axes,
        {
            name: tuple(map(axis_name, written))
            for name, written in outline.input_axis_names(spec.file).items()
        },
        tuple(options.state or ()),
    )
