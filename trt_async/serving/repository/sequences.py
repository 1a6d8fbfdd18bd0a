"""The control inputs and implicit state of ``sequence_batching``."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models import outline
from trt_async.models.ranges import axis_name
from trt_async.serving.models.spec import Control, ImplicitState, SequenceBatching
from trt_async.serving.repository import files
from trt_async.serving.repository.config import Message
from trt_async.serving.repository.tensors import (
    Allowance,
    check_names,
    dtype_of,
    read_array,
    shape_of,
)
from trt_async.serving.strings import BYTES

_KINDS: dict[str, Literal["start", "end", "ready", "corrid"]] = {
    "CONTROL_SEQUENCE_START": "start",
    "CONTROL_SEQUENCE_END": "end",
    "CONTROL_SEQUENCE_READY": "ready",
    "CONTROL_SEQUENCE_CORRID": "corrid",
}
_PAIRS = {"int32_false_true": "int32", "fp32_false_true": "float32", "bool_false_true": "bool"}


def is_direct(config: Message) -> bool:
    """The direct strategy is Triton's default."""
    return bool(
        config.HasField("sequence_batching") and not config.sequence_batching.HasField("oldest")
    )


def sequence_batching(
    folder: Path, config: Message, allowance: Allowance, *, direct: bool, onnx: Path | None
) -> SequenceBatching:
    """``onnx`` is the model's file, unless that is a plan."""
    batching = config.sequence_batching
    controls = tuple(map(_control, batching.control_input))
    states = tuple(_state(folder, state, allowance) for state in batching.state)
    supplied = [control.name for control in controls] + [state.input for state in states]
    check_names("input, control input or state", supplied + [i.name for i in config.input])
    check_names("output of a state", (state.output for state in states))
    check_names("kind of control", (control.kind for control in controls))
    if onnx:
        states = _following(states, onnx, supplied, bool(config.max_batch_size))
    is_read = {state.output for state in states} & {output.name for output in config.output}
    on_host = bool(is_read) or any(state.follows for state in states)
    idle = batching.max_sequence_idle_microseconds
    return SequenceBatching(idle, controls, states, direct, on_host)


def _following(
    states: tuple[ImplicitState, ...], onnx: Path, supplied: list[str], batched: bool
) -> tuple[ImplicitState, ...]:
    """Note the open axes that have the name of an axis of an input that clients send."""
    names = outline.input_axis_names(onnx)
    sent = {
        written: (name, axis)
        for name in outline.declared_inputs(onnx)
        for axis, written in enumerate(names[name])
        if name not in supplied and axis >= batched and axis_name(written)
    }

    def follows(state: ImplicitState) -> dict[int, tuple[str, int]]:
        axes = zip(state.dims, names.get(state.input, ())[batched:], strict=False)
        return {i: sent[name] for i, (size, name) in enumerate(axes) if size == -1 and name in sent}

    return tuple(replace(state, follows=follows(state)) for state in states)


def _control(tensor: Message) -> Control:
    about = f"control_input {tensor.name!r}"
    if len(tensor.control) != 1:
        raise InvalidModel(f"{about} needs one control, and has {len(tensor.control)}")
    (control,) = tensor.control
    kind = _KINDS[control.Kind.Name(control.kind)]
    given = [field for field in _PAIRS if getattr(control, field)]
    if kind == "corrid":
        if given:
            raise InvalidModel(f"{about} holds the sequence's id, so it cannot have {given[0]}")
        dtype = dtype_of(control, about)
        if dtype not in (np.int32, np.int64, np.uint32, np.uint64, BYTES):
            raise InvalidModel(
                f"the data_type of {about} must be TYPE_STRING, or whole numbers of 32 or 64 bits"
            )
        return Control(tensor.name, kind, dtype)
    if len(given) != 1 or len(getattr(control, given[0])) != 2:
        raise InvalidModel(f"{about} needs two values, in just one of {', '.join(_PAIRS)}")
    false, true = getattr(control, given[0])
    return Control(tensor.name, kind, np.dtype(_PAIRS[given[0]]), (false, true))


def _state(folder: Path, state: Message, allowance: Allowance) -> ImplicitState:
    about = f"state {state.input_name!r}"
    dtype, dims = dtype_of(state, about), shape_of(state.dims, about)
    if dtype == BYTES:
        raise InvalidModel(f"data_type TYPE_STRING of {about} is refused: state must be numbers")
    if len(state.initial_state) > 1:
        raise InvalidModel(f"{about} has more than one initial_state")
    initial = None
    for given in state.initial_state:
        initial = _initial(folder, given, dtype, dims, f"the initial_state of {about}", allowance)
    return ImplicitState(state.input_name, state.output_name, dtype, dims, initial)


def _initial(
    folder: Path,
    given: Message,
    dtype: np.dtype[Any],
    dims: Shape,
    about: str,
    allowance: Allowance,
) -> NDArray[Any]:
    shape = shape_of(given.dims, about, fixed=True)
    if dtype_of(given, about) != dtype:
        raise InvalidModel(f"{about} must have the data_type of its state")
    if len(shape) != len(dims) or any(d not in (-1, s) for d, s in zip(dims, shape, strict=True)):
        raise InvalidModel(f"{about} has dims {list(shape)}, which do not fit {list(dims)}")
    allowance.take(shape, dtype, about)
    match given.WhichOneof("state_data"):
        case "zero_data":
            return np.zeros(shape, dtype)
        case "data_file":
            path = files.inside(folder / "initial_state", given.data_file, "data_file")
            return read_array(path, shape, dtype, about)
    raise InvalidModel(f"{about} needs zero_data or a data_file")
