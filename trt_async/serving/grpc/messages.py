"""From a ModelInferRequest to an ``Inference``, and from its ``Answer`` to a response. No I/O."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from msgspec import Struct, structs
from tritonclient.grpc import service_pb2

from trt_async.errors import InvalidInput, InvalidType
from trt_async.events import Shape
from trt_async.events.vocabulary import MAX_RANK
from trt_async.serving import classification, parameters
from trt_async.serving.grpc import contents, wire
from trt_async.serving.interface import (
    Answer,
    CustomParameters,
    Inference,
    ModelInfo,
    Models,
    Tensor,
    TooLarge,
)
from trt_async.serving.protocol import (
    DATATYPES,
    MAX_ENVELOPE,
    bytes_of,
    input_spec,
    version_of,
)

_ID = service_pb2.ModelInferRequest.ID_FIELD_NUMBER
_INPUTS = service_pb2.ModelInferRequest.INPUTS_FIELD_NUMBER
_RAW_INPUTS = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_CONTENTS = service_pb2.ModelInferRequest.InferInputTensor.CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_RESPONSE = service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_RESPONSE_ID = service_pb2.ModelInferResponse.ID_FIELD_NUMBER

_REMEMBERED = 1024  # Envelopes, of requests and of responses.
_LONGEST_REMEMBERED = 2048  # Bytes.
_ENVELOPE_TOO_LARGE = f"the request is over {MAX_ENVELOPE:,} bytes, not counting its tensors"

_FINAL = "triton_final_response"
_WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"


class Request(Struct, gc=False):
    info: ModelInfo
    inference: Inference  # A raw input is a view of the message.
    classes: dict[str, int]  # The number of classes for each wanted output, or 0 for the tensor.
    wants_empty_final: bool  # Whether to be told of the end of a decoupled model's responses.


class Heading(Struct, gc=False):
    """What a stream's error repeats of its request, as far as that could be read."""

    id: str = ""
    model_name: str = ""
    model_version: str = ""


class _Envelope(Struct, gc=False):
    """What a request says besides its id and its tensors' contents, once it is checked."""

    info: ModelInfo
    version: int
    version_text: str
    inputs: dict[str, tuple[np.dtype[Any], Shape]]
    classes: dict[str, int]
    fields: dict[str, Any]  # Of an Inference.
    wants_empty_final: bool


def size_limit(info: ModelInfo) -> int:
    """Bytes in the largest message that could be a valid request for this model."""
    kinds = (contents.TYPED.get(DATATYPES[spec.dtype]) for spec in info.inputs.values())
    growth = max((kind.growth for kind in kinds if kind), default=1)
    return growth * info.max_input_bytes + MAX_ENVELOPE


def parse(kind: Any, message: bytes | memoryview) -> Any:
    try:
        return kind.FromString(message)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidInput(f"the request is not a valid {kind.DESCRIPTOR.name}") from None


def plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """A map of parameters, each as the Python value of whichever type it has."""
    choices = ((name, value, value.WhichOneof("parameter_choice")) for name, value in given.items())
    return {name: getattr(value, choice) for name, value, choice in choices if choice}


class Decoder:
    """Most requests differ only in their ids and contents, so it remembers the rest."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._known: dict[bytes, _Envelope] = {}

    async def decode(
        self, message: bytes, heading: Heading, take: Callable[[int, str], None]
    ) -> Request:
        """The models check that no input is missing, and the shapes' ranges.

        ``take`` is given the model, and the bytes of the message and of the tensors that are not
        views of it. Only after that may this wait, while it reads many values.
        """
        rest, cut = wire.cut(message, _ID, _RAW_INPUTS)
        raw = cut[_RAW_INPUTS]
        heading.id = _text_of_id(cut[_ID])
        rest, typed = (rest, []) if raw else _without_contents(message)
        envelope = self._envelope(rest, heading)
        info, wanted, size = envelope.info, envelope.inputs, len(message)
        if not raw:
            if size > (limit := size_limit(info)):
                raise TooLarge(f"model {info.name!r} takes requests of up to {limit:,} bytes")
            for parts, (dtype, shape) in zip(typed, wanted.values(), strict=True):
                size += contents.typed_size(parts, dtype, shape)
        elif len(raw) != len(wanted):
            raise InvalidInput(
                f"model {info.name!r}: raw_input_contents has {len(raw)} items, for "
                f"{len(wanted)} inputs"
            )
        take(size, info.name)
        inputs: dict[str, Tensor] = {}
        for index, (name, (dtype, shape)) in enumerate(wanted.items()):
            try:
                if raw:
                    inputs[name] = await contents.from_raw(raw[index], dtype, shape)
                else:
                    inputs[name] = await contents.from_typed(typed[index], dtype, shape)
            except ValueError as error:  # Also NumPy's, for an empty tensor with vast axes.
                raise InvalidInput(f"model {info.name!r}: input {name!r}: {error}") from None
        outputs = tuple(envelope.classes) or None
        inference = Inference(
            info.name, envelope.version, inputs, outputs, heading.id, **envelope.fields
        )
        return Request(info, inference, envelope.classes, envelope.wants_empty_final)

    def _envelope(self, rest: bytes, heading: Heading) -> _Envelope:
        if len(rest) > MAX_ENVELOPE:  # Parsing multiplies its size, so check the limit first.
            raise TooLarge(_ENVELOPE_TOO_LARGE)
        if envelope := self._known.get(rest):
            heading.model_name, heading.model_version = envelope.info.name, envelope.version_text
        if not envelope or envelope.info is not self._find(heading):
            parsed = parse(service_pb2.ModelInferRequest, rest)
            heading.model_name, heading.model_version = parsed.model_name, parsed.model_version
            envelope = _check(self._find(heading), parsed)
            if len(rest) <= _LONGEST_REMEMBERED:
                if len(self._known) >= _REMEMBERED:
                    self._known.clear()
                self._known[rest] = envelope
        return envelope

    def _find(self, heading: Heading) -> ModelInfo:
        name = heading.model_name
        return self._models.find(name, version_of(name, heading.model_version))


def encode(request: Request, answer: Answer, models: Models, *, final: bool | None = None) -> bytes:
    """A ModelInferResponse or, given ``final``, the ModelStreamInferResponse that holds one."""
    outputs: list[tuple[str, np.dtype[Any], Shape]] = []
    pieces: list[wire.Piece] = []
    for name in request.classes or answer.outputs:
        if (tensor := answer.outputs.get(name)) is None:
            continue
        if count := request.classes.get(name):
            info = classification.answered_by(models, request.info, answer)
            tensor = classification.classify(info, name, tensor, count)
        outputs.append((name, tensor.dtype, tensor.shape))
        pieces += wire.prefix(_RAW_OUTPUTS, tensor.nbytes), bytes_of(tensor)
    if request_id := request.inference.id.encode():
        pieces += wire.prefix(_RESPONSE_ID, len(request_id)), request_id
    pieces.insert(0, _describe(request.info.name, answer.version, tuple(outputs), final))
    if answer.parameters:  # These go first, so that a model cannot overrule ours.
        pieces.insert(0, _encode_parameters(answer.parameters))
    if final is not None:
        pieces.insert(0, wire.prefix(_RESPONSE, sum(map(len, pieces))))
    return b"".join(pieces)


@lru_cache(maxsize=_REMEMBERED)
def _describe(
    model: str,
    version: int,
    outputs: tuple[tuple[str, np.dtype[Any], Shape], ...],
    final: bool | None,
) -> bytes:
    """A ModelInferResponse with no id and no contents."""
    response = service_pb2.ModelInferResponse(model_name=model, model_version=str(version))
    for name, dtype, shape in outputs:
        response.outputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    if final is not None:
        response.parameters[_FINAL].bool_param = final
    return bytes(response.SerializeToString())


def _encode_parameters(given: CustomParameters) -> bytes:
    """A ModelInferResponse with nothing else."""
    response = service_pb2.ModelInferResponse()
    for name, value in given.items():
        parameter = response.parameters[name]
        match value:
            case bool():
                parameter.bool_param = value
            case int() if value < 1 << 63:
                parameter.int64_param = value
            case int():
                parameter.uint64_param = value
            case float():
                parameter.double_param = value
            case _:
                parameter.string_param = value
    return bytes(response.SerializeToString())


def encode_error(heading: Heading, text: str, *, final: bool = True) -> bytes:
    """The ModelStreamInferResponse for a request that has failed, or for one of its responses."""
    response = service_pb2.ModelStreamInferResponse(
        error_message=text, infer_response=structs.asdict(heading)
    )
    response.infer_response.parameters[_FINAL].bool_param = final
    return bytes(response.SerializeToString())


def _without_contents(message: bytes) -> tuple[bytes, list[list[memoryview]]]:
    """The message without its id and its inputs' typed contents, and those of each input."""
    head, cut = wire.cut(message, _ID, _INPUTS)
    rest, typed, size = [head], [], len(head)
    for tensor in cut[_INPUTS]:
        about, own = wire.cut(tensor, _CONTENTS)
        if (size := size + len(about) + len(own[_CONTENTS])) > MAX_ENVELOPE:
            raise TooLarge(_ENVELOPE_TOO_LARGE)
        rest += wire.prefix(_INPUTS, len(about)), about
        typed.append(own[_CONTENTS])
    return b"".join(rest), typed


def _text_of_id(given: list[memoryview]) -> str:
    """Of a field that is repeated, protobuf takes the last."""
    if not given:
        return ""
    if sum(map(len, given)) > MAX_ENVELOPE:
        raise TooLarge(_ENVELOPE_TOO_LARGE)
    try:
        return [str(each, "utf-8") for each in given][-1]
    except UnicodeDecodeError:
        raise InvalidInput("the request's id is not UTF-8") from None


def _check(info: ModelInfo, parsed: Any) -> _Envelope:
    inputs: dict[str, tuple[np.dtype[Any], Shape]] = {}
    try:
        for tensor in parsed.inputs:
            dtype = input_spec(info, tensor.name, tensor.datatype, inputs).dtype
            inputs[tensor.name] = dtype, _shape(tensor)
        classes = _classes(info, parsed.outputs)
        given = plain(parsed.parameters)
        fields = parameters.of_request(info, given, _WANTS_EMPTY_FINAL)
        wants_final = info.decoupled and bool(parameters.get(given, _WANTS_EMPTY_FINAL, bool))
        if fields.get("sequence_id"):
            for output, count in classes.items():
                classification.check_step(info, output, count)
    except (InvalidInput, InvalidType) as error:
        raise type(error)(f"model {info.name!r}: {error}") from None
    version = version_of(info.name, parsed.model_version)
    return _Envelope(info, version, parsed.model_version, inputs, classes, fields, wants_final)


def _shape(tensor: Any) -> Shape:
    try:
        parameters.check_tensor(tensor.parameters)
        if tensor.contents.ListFields():  # They are cut out of any request that has no raw ones.
            raise InvalidInput("it has contents, and the request has raw_input_contents too")
        if len(tensor.shape) > MAX_RANK:
            raise InvalidInput(f"it has {len(tensor.shape)} axes, and the limit is {MAX_RANK}")
        shape = list(tensor.shape)
        if not all(0 <= axis < 2**31 for axis in shape):
            raise InvalidInput(f"its shape {shape} has an axis that is negative or too long")
    except InvalidInput as error:
        raise InvalidInput(f"input {tensor.name!r}: {error}") from None
    return tuple(shape)


def _classes(info: ModelInfo, wanted: Any) -> dict[str, int]:
    classes: dict[str, int] = {}
    for output in wanted:
        name = output.name
        if name not in info.outputs:
            raise InvalidInput(f"unknown output {name!r}, expected some of {list(info.outputs)}")
        count = parameters.class_count(plain(output.parameters))
        if classes.setdefault(name, count) != count:
            raise InvalidInput(f"output {name!r} is asked for twice, in different ways")
    return classes
