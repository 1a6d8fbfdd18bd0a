"""Triton's ``InferenceResponse``."""

import json
from collections.abc import Container, Iterable
from itertools import groupby
from typing import Any

from . import messages, tensors
from .channel import Buffer, Outgoing
from .errors import ErrorCode, TritonError, TritonModelException
from .tensors import Tensor
from .texts import brief, plain


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        if not (error is None or isinstance(error, TritonError)):
            raise TritonModelException(f"error must be a TritonError, got {type(error).__name__}")
        self._tensors = tensors.checked(output_tensors)
        self._error = error
        self._parameters = checked_parameters(parameters) if parameters else None

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


def checked_parameters(given: dict[str, Any] | str | None) -> messages.Parameters:
    """They may be given as JSON, which is how a request and a response give theirs."""
    if not given:
        return None
    parameters = json.loads(given) if isinstance(given, str) else given
    if not isinstance(parameters, dict):
        raise TritonModelException(f"parameters must be a dict, got {type(parameters).__name__}")
    return {plain(name): _checked_value(name, value) for name, value in parameters.items()}


def _checked_value(name: object, value: object) -> object:
    if not (isinstance(name, str) and isinstance(value, int | float | str)):
        raise TritonModelException(
            f"a parameter's name is a str, and its value a bool, int, float or str, got "
            f"{name!r}: {value!r}"
        )
    if isinstance(value, bool):
        return value
    if not isinstance(value, int):
        return plain(value) if isinstance(value, str) else float(value)
    if not -(2**63) <= value < 2**63:
        raise TritonModelException(f"the parameter {name!r} does not fit in 64 bits")
    return int(value)


def pack(
    response: InferenceResponse | None,
    number: int,
    wanted: Container[str],
    final: bool,
    buffers: list[Outgoing],
) -> messages.Response:
    if response is None:
        return number, None, None, None, final, 1
    if error := response._error:
        return failure(number, brief(error.message()), error.code(), final)
    outputs = tensors.pack([_kept(response, wanted)], buffers)
    return number, outputs, response._parameters, None, final, 1


def pack_all(
    given: list[InferenceResponse | None],
    number: int,
    wanted: Container[str],
    buffers: list[Outgoing],
) -> list[messages.Response]:
    """The last responses to the requests of one ``Request``, in which neighbours that are alike go
    together. None stands for one that its sender answers."""

    def kind_of(response: InferenceResponse | None) -> object:
        if response is None or response._error or response._parameters:
            return None
        return [(each._name, each._datatype, each._array.shape) for each in response._tensors]

    packed = []
    for kind, neighbours in groupby(given, kind_of):
        alike: list[Any] = [*neighbours]
        if kind is None:
            numbered = enumerate(alike, number)
            packed += [pack(each, own, wanted, True, buffers) for own, each in numbered if each]
        else:
            kept = [each._tensors for each in alike]
            if len(_kept(alike[0], wanted)) < len(kept[0]):
                kept = [_kept(each, wanted) for each in alike]
            packed.append((number, tensors.pack(kept, buffers), None, None, True, len(alike)))
        number += len(alike)
    return packed


def _kept(response: InferenceResponse, wanted: Container[str]) -> list[Tensor]:
    kept: dict[str, Tensor] = {}
    for tensor in response._tensors:
        if tensor._name in wanted:
            kept.setdefault(tensor._name, tensor)  # Triton's clients take the first of a name.
    return [*kept.values()]


def failure(
    number: int, text: str, code: ErrorCode = ErrorCode.INTERNAL, final: bool = True
) -> messages.Response:
    return number, [], None, (code.name, text), final, 1


def unpack(packed: messages.Response, buffers: list[Buffer]) -> InferenceResponse:
    _, outputs, parameters, failed, _, _ = packed
    error = TritonError(failed[1], ErrorCode[failed[0]]) if failed else None
    response = InferenceResponse(tensors.unpack(outputs or (), buffers, 1)[0], error)
    response._parameters = parameters
    return response
