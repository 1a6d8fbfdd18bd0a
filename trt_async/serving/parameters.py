"""Triton's parameters of a request and of its tensors, which mean the same in HTTP and gRPC.

Those that are not known here are custom. An engine ignores them, as Triton's TensorRT backend does,
but for the ``steps`` of one that generates.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from trt_async.errors import InvalidInput
from trt_async.serving.interface import CustomParameters, ModelInfo

T = TypeVar("T")

Parameters = Mapping[str, Any] | None

MAX_SEQUENCE_ID = 128  # Characters, as in Triton.

_SCHEDULING = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")


def of_request(info: ModelInfo, parameters: Parameters, own: str) -> dict[str, Any]:
    """A request's parameters as fields of an ``Inference``. The transport reads ``own`` itself."""
    if not parameters:
        return {}
    fields: dict[str, Any] = {}
    for name, value in parameters.items():
        if value is None:
            continue
        if name == "priority":
            fields[name] = _unsigned(name, value)
        elif name == "timeout":
            fields["timeout_us"] = _unsigned(name, value)
        elif name == "sequence_id":
            fields[name] = _sequence_id(value)
        elif name in ("sequence_start", "sequence_end"):
            fields[name] = get(parameters, name, bool)
    if (info.kind != "engine" or info.decoupled) and (custom := _custom(parameters, own)):
        fields["parameters"] = custom
    return fields


def class_count(parameters: Parameters) -> int:
    """How many classes an output's parameters ask for. 0 means the tensor itself."""
    check_tensor(parameters)
    count = parameters.get("classification") if parameters else None
    return 0 if count is None else _unsigned("classification", count)


def check_tensor(parameters: Parameters) -> None:
    """Refuse shared memory, because ignoring it would read or write the wrong data."""
    if parameters and "shared_memory_region" in parameters:
        raise InvalidInput(
            "the parameter 'shared_memory_region' is not supported: send tensors in the request"
        )


def load_config(model: str, parameters: Parameters) -> str:
    """The configuration that a load request brings, if any. Files never come from a client."""
    for name in parameters or ():
        if name.startswith("file:"):
            raise InvalidInput(
                f"model {model!r} loads only from the repository, so the parameter {name!r} is "
                "refused. Put its files there."
            )
    return get(parameters, "config", str) or ""


def unloads_dependents(parameters: Parameters) -> bool:
    return bool(get(parameters, "unload_dependents", bool))


def get(parameters: Parameters, name: str, kind: type[T]) -> T | None:
    value = parameters.get(name) if parameters else None
    if value is not None and type(value) is not kind:
        raise InvalidInput(f"the parameter {name!r} must be {kind.__name__}, got {value!r}")
    return value


def _custom(parameters: Mapping[str, Any], own: str) -> CustomParameters:
    custom = {n: value for n, value in parameters.items() if n != own and n not in _SCHEDULING}
    for name, value in custom.items():
        if name.startswith("triton_"):
            raise InvalidInput(f"the parameter {name!r} is reserved, as it begins with 'triton_'")
        fits = type(value) is int and -(1 << 63) <= value < 1 << 64
        if not (fits or type(value) in (bool, float, str)):
            raise InvalidInput(
                f"the parameter {name!r} must be a boolean, a number of up to 64 bits or a string, "
                f"got {value!r}"
            )
    return custom


def _unsigned(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise InvalidInput(f"the parameter {name!r} must be an unsigned integer, got {value!r}")
    return value


def _sequence_id(value: object) -> int | str:
    if not isinstance(value, str):
        return _unsigned("sequence_id", value)
    if len(value) > MAX_SEQUENCE_ID:
        raise InvalidInput(f"the parameter 'sequence_id' is over {MAX_SEQUENCE_ID} characters")
    return value or 0  # Each type has its own way to say that there is no sequence.
