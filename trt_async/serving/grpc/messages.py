"""From a ModelInferRequest to an ``Inference``, and from its ``Answer`` to a response. No I/O."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from msgspec import Struct, structs
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from trt_async.errors import InvalidInput, InvalidType
from trt_async.events import Shape
from trt_async.events.vocabulary import MAX_RANK
from trt_async.serving import classification, parameters
from trt_async.serving.grpc import wire
from trt_async.serving.interface import Answer, Inference, ModelInfo, Models, TooLarge
from trt_async.serving.protocol import (
    DATATYPES,
    MAX_ENVELOPE,
    input_spec,
    version_of,
)

_ID = service_pb2.ModelInferRequest.ID_FIELD_NUMBER
_INPUTS = service_pb2.ModelInferRequest.INPUTS_FIELD_NUMBER
_RAW_INPUTS = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_RESPONSE = service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_RESPONSE_ID = service_pb2.ModelInferResponse.ID_FIELD_NUMBER

_REMEMBERED = 1024  # Envelopes, of requests and of responses.
_LONGEST_REMEMBERED = 2048  # Bytes.
_ENVELOPE_TOO_LARGE = f"the request is over {MAX_ENVELOPE:,} bytes, not counting its tensors"


class _Typed(NamedTuple):
    field: str  # Of InferTensorContents.
    element: type  # Of that field.
    growth: int  # The most bytes on the wire for each byte of the tensor, rounded up.


_TYPED = {
    "BOOL": _Typed("bool_contents", np.bool_, 1),
    "UINT8": _Typed("uint_contents", np.uint32, 2),
    "INT8": _Typed("int_contents", np.int32, 10),
    "INT32": _Typed("int_contents", np.int32, 3),
    "INT64": _Typed("int64_contents", np.int64, 2),
    "FP32": _Typed("fp32_contents", np.float32, 1),
}


class Request(Struct, gc=False):
    info: ModelInfo
    inference: Inference  # A raw input is a view of the message.
    classes: dict[str, int]  # The number of classes for each wanted output, or 0 for the tensor.
    size: int  # The bytes of its message or of its tensors, whichever are more.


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
    scheduling: dict[str, Any]


def size_limit(info: ModelInfo) -> int:
    """Bytes in the largest message that could be a valid request for this model."""
    kinds = (_TYPED.get(DATATYPES[spec.dtype]) for spec in info.inputs.values())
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
    """Most requests differ only in their ids and raw contents, so it remembers the rest."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._known: dict[bytes, _Envelope] = {}

    def decode(self, message: bytes, heading: Heading) -> Request:
        """The models check that no input is missing, and the shapes' ranges."""
        rest, cut = wire.cut(message, _ID, _RAW_INPUTS)
        raw, typed = cut[_RAW_INPUTS], ()
        heading.id = _text_of_id(cut[_ID])
        memorable = bool(raw) and len(rest) <= _LONGEST_REMEMBERED
        envelope = self._known.get(rest) if memorable else None
        if envelope:
            heading.model_name, heading.model_version = envelope.info.name, envelope.version_text
        if not envelope or envelope.info is not self._find(heading):
            if len(rest) > MAX_ENVELOPE:  # Parsing multiplies its size, so check the limit first.
                self._check_size(rest, bool(raw), heading)
            parsed = _parse_request(rest, heading)
            envelope, typed = _check(self._find(heading), parsed, bool(raw)), parsed.inputs
            if memorable:
                if len(self._known) >= _REMEMBERED:
                    self._known.clear()
                self._known[rest] = envelope
        info, classes = envelope.info, envelope.classes
        inputs = _inputs(envelope, raw, typed)
        size = len(message) if raw else max(len(message), sum(x.nbytes for x in inputs.values()))
        wanted = tuple(classes) or None
        inference = Inference(
            info.name, envelope.version, inputs, wanted, heading.id, **envelope.scheduling
        )
        return Request(info, inference, classes, size)

    def _find(self, heading: Heading) -> ModelInfo:
        name = heading.model_name
        return self._models.find(name, version_of(name, heading.model_version))

    def _check_size(self, rest: bytes, has_raw: bool, heading: Heading) -> None:
        head, _ = wire.cut(rest, _INPUTS)
        if has_raw or len(head) > MAX_ENVELOPE:
            raise TooLarge(_ENVELOPE_TOO_LARGE)
        _parse_request(head, heading)
        if len(rest) > (limit := size_limit(info := self._find(heading))):
            raise TooLarge(f"model {info.name!r} takes requests of up to {limit:,} bytes")


def encode(request: Request, answer: Answer, models: Models, *, streamed: bool = False) -> bytes:
    """A ModelInferResponse or, if ``streamed``, the ModelStreamInferResponse that holds one."""
    outputs: list[tuple[str, str, Shape]] = []
    pieces: list[wire.Piece] = []
    contents: wire.Piece
    for name in request.classes or answer.outputs:
        tensor = answer.outputs[name]
        if count := request.classes.get(name):
            info = classification.answered_by(models, request.info, answer)
            tensor = classification.classify(info, name, tensor, count)
            datatype, contents = "BYTES", classification.serialize(tensor)
        else:
            datatype, contents = DATATYPES[tensor.dtype], tensor.ravel().view(np.uint8).data
        outputs.append((name, datatype, tensor.shape))
        pieces += wire.prefix(_RAW_OUTPUTS, len(contents)), contents
    if request_id := request.inference.id.encode():
        pieces += wire.prefix(_RESPONSE_ID, len(request_id)), request_id
    pieces.insert(0, _describe(request.info.name, answer.version, tuple(outputs), streamed))
    if streamed:
        pieces.insert(0, wire.prefix(_RESPONSE, sum(map(len, pieces))))
    return b"".join(pieces)


@lru_cache(maxsize=_REMEMBERED)
def _describe(
    model: str, version: int, outputs: tuple[tuple[str, str, Shape], ...], streamed: bool
) -> bytes:
    """A ModelInferResponse with no id and no contents."""
    response = service_pb2.ModelInferResponse(model_name=model, model_version=str(version))
    for name, datatype, shape in outputs:
        response.outputs.add(name=name, datatype=datatype, shape=shape)
    if streamed:
        response.parameters["triton_final_response"].bool_param = True
    return bytes(response.SerializeToString())


def encode_error(heading: Heading, text: str) -> bytes:
    """The ModelStreamInferResponse for a request that has failed."""
    response = service_pb2.ModelStreamInferResponse(
        error_message=text, infer_response=structs.asdict(heading)
    )
    response.infer_response.parameters["triton_final_response"].bool_param = True
    return bytes(response.SerializeToString())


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


def _parse_request(message: bytes, heading: Heading) -> Any:
    parsed = parse(service_pb2.ModelInferRequest, message)
    heading.model_name, heading.model_version = parsed.model_name, parsed.model_version
    return parsed


def _check(info: ModelInfo, parsed: Any, has_raw: bool) -> _Envelope:
    inputs: dict[str, tuple[np.dtype[Any], Shape]] = {}
    try:
        for tensor in parsed.inputs:
            dtype = input_spec(info, tensor.name, tensor.datatype, inputs).dtype
            inputs[tensor.name] = dtype, _shape(tensor, has_raw)
        classes = _classes(info, parsed.outputs)
        scheduling = parameters.scheduling(plain(parsed.parameters))
        if scheduling.get("sequence_id"):
            for output, count in classes.items():
                classification.check_step(info, output, count)
    except (InvalidInput, InvalidType) as error:
        raise type(error)(f"model {info.name!r}: {error}") from None
    version = version_of(info.name, parsed.model_version)
    return _Envelope(info, version, parsed.model_version, inputs, classes, scheduling)


def _shape(tensor: Any, has_raw: bool) -> Shape:
    try:
        parameters.check_tensor(tensor.parameters)
        if has_raw and tensor.contents.ListFields():
            raise InvalidInput("it has contents, and the request has raw_input_contents too")
        if len(tensor.shape) > MAX_RANK:
            raise InvalidInput(f"it has {len(tensor.shape)} axes, and the limit is {MAX_RANK}")
        shape = list(tensor.shape)
        if not all(0 <= axis < 2**31 for axis in shape):
            raise InvalidInput(f"its shape {shape} has an axis that is negative or too long")
    except InvalidInput as error:
        raise InvalidInput(f"input {tensor.name!r}: {error}") from None
    return tuple(shape)


def _inputs(envelope: _Envelope, raw: list[memoryview], typed: Any) -> dict[str, NDArray[Any]]:
    model, wanted = envelope.info.name, envelope.inputs
    if raw and len(raw) != len(wanted):
        raise InvalidInput(
            f"model {model!r}: raw_input_contents has {len(raw)} items, for {len(wanted)} inputs"
        )
    tensors: dict[str, NDArray[Any]] = {}
    for index, (name, (dtype, shape)) in enumerate(wanted.items()):
        try:
            if raw:
                flat = _from_raw(raw[index], dtype, math.prod(shape))
            else:
                flat = _from_typed(typed[index].contents, dtype, math.prod(shape))
            tensors[name] = flat.reshape(shape)
        except ValueError as error:  # Also NumPy's, for an empty tensor with vast axes.
            raise InvalidInput(f"model {model!r}: input {name!r}: {error}") from None
    return tensors


def _from_raw(contents: memoryview, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    if len(contents) != count * dtype.itemsize:
        raise InvalidInput(
            f"it has {len(contents)} bytes, but its shape takes {count * dtype.itemsize}"
        )
    flat = np.frombuffer(contents, dtype)  # TensorRT's hosts are all little-endian.
    if dtype.kind == "b" and flat.view(np.uint8).max(initial=0) > 1:
        raise InvalidInput("a value does not fit bool, whose bytes are 0 or 1")
    return flat


def _from_typed(contents: Any, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    datatype = DATATYPES[dtype]
    if datatype not in _TYPED:
        raise InvalidInput(f"{datatype} can be sent only in raw_input_contents")
    field, element, _ = _TYPED[datatype]
    for used, _ in contents.ListFields():
        if used.name != field:
            raise InvalidInput(f"{datatype} belongs in {field}, not in {used.name}")
    values = getattr(contents, field)
    if len(values) != count:
        raise InvalidInput(f"{field} has {len(values)} values, but its shape takes {count}")
    wide: NDArray[Any] = np.fromiter(values, element, count)
    flat = wide.astype(dtype, copy=False)
    if flat is not wide and (flat != wide).any():
        raise InvalidInput(f"a value does not fit {dtype}")
    return flat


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
