"""Checks an ensemble against what its members' files say, with nothing loaded and no code run."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from trt_async.errors import Error, InvalidModel
from trt_async.models import outline
from trt_async.models.files import identify
from trt_async.models.ranges import by_input
from trt_async.models.signature import DTYPES
from trt_async.serving.interface import NotFound
from trt_async.serving.models.ensembles.fit import Outline, Port, check_fit, check_nesting
from trt_async.serving.models.spec import ModelSpec, Step

Read = Callable[[str], list[ModelSpec]]


def check_ensemble(spec: ModelSpec, read: Read) -> None:
    def members_of(name: str) -> list[str]:
        with suppress(Error):  # The step that names it is refused below.
            return [step.model for step in read(name)[-1].steps]
        return []

    @cache
    def is_decoupled(model: str) -> bool:
        with suppress(Error):
            return read(model)[-1].decoupled or any(map(is_decoupled, members_of(model)))
        return False

    check_nesting(spec.name, members_of)
    members = {step: _outline(_member(step, read), is_decoupled(step.model)) for step in spec.steps}
    check_fit(spec, members)


def _member(step: Step, read: Read) -> ModelSpec:
    try:
        versions = {spec.version: spec for spec in read(step.model)}
    except NotFound:
        raise InvalidModel(f"{step} cannot run, as the repository has no such model") from None
    except Error as error:
        raise InvalidModel(f"{step} cannot run, as that model cannot be served") from error
    if step.version and step.version not in versions:
        raise InvalidModel(
            f"{step} needs version {step.version}, but those to be served are {list(versions)}"
        )
    return versions[step.version or max(versions)]


def _outline(spec: ModelSpec, decoupled: bool) -> Outline:
    inputs, outputs = (
        {each.name: Port(each.dtype, each.dims or None) for each in side}
        for side in (spec.inputs, spec.outputs)
    )
    required = {each.name for each in spec.inputs if not each.optional}
    rows, complete = spec.max_batch_size, (True, True)
    if spec.python:
        if spec.python.completed and b"auto_complete_config" in spec.file.read_bytes():
            rows, complete = rows or None, (False, False)
    elif spec.kind == "engine" and identify(spec.file).is_onnx:
        types = outline.declared_types(spec.file)
        in_file = {n: Port(DTYPES.get(types[n]), None) for n in outline.declared_inputs(spec.file)}
        if spec.generation:  # Its sequence supplies the state and the mask.
            state = by_input("state", spec.options.get("state") or {}, in_file)
            supplied = {*state, spec.options.get("mask")}
            in_file = {name: port for name, port in in_file.items() if name not in supplied}
        inputs = in_file | inputs
        outputs = outputs or {
            name: Port(DTYPES.get(types[name]), None)
            for name in outline.declared_outputs(spec.file)
        }
        if not spec.sequence_batching:  # Otherwise the server supplies some of them.
            required |= in_file.keys()
    elif spec.kind == "engine":  # Only TensorRT can read a plan.
        complete = (False, bool(outputs))
    return Outline(rows, inputs, outputs, frozenset(required), decoupled, complete)
