"""From a ModelInferRequest to an ``Inference``, and from its ``Answer`` to a response. No I/O."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from trt_async.errors import InvalidInput, InvalidType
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

_INPUTS = service_pb2.ModelInferRequest.INPUTS_FIELD_NUMBER
_RAW_INPUTS = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_RESPONSE = service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER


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


class Request(NamedTuple):
    info: ModelInfo
    inference: Inference  # A raw input is a view of the message.
    classes: dict[str, int]  # The number of classes for each wanted output, or 0 for the tensor.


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


def open_envelope(message: bytes, models: Models) -> tuple[Any, list[memoryview]]:
    """The ModelInferRequest without its raw contents, and views of those."""
    envelope, raw = wire.cut(message, _RAW_INPUTS)
    # Parsing multiplies its size, so check the model's limit first.
    if len(envelope) > MAX_ENVELOPE:
        rest, _ = wire.cut(envelope, _INPUTS)
        if raw or len(rest) > MAX_ENVELOPE:
            raise TooLarge(f"the request is over {MAX_ENVELOPE:,} bytes, not counting its tensors")
        head = parse(service_pb2.ModelInferRequest, rest)
        info = models.find(head.model_name, version_of(head.model_name, head.model_version))
        if len(message) > (limit := size_limit(info)):
            raise TooLarge(f"model {info.name!r} takes requests of up to {limit:,} bytes")
    return parse(service_pb2.ModelInferRequest, envelope), raw


def decode(envelope: Any, raw: list[memoryview], models: Models) -> Request:
    """The models check that no input is missing, and the shapes' ranges."""
    name = envelope.model_name
    version = version_of(name, envelope.model_version)
    info = models.find(name, version)
    try:
        inputs, classes = _inputs(info, envelope.inputs, raw), _classes(info, envelope.outputs)
        scheduling = parameters.scheduling(plain(envelope.parameters))
        if scheduling.get("sequence_id"):
            for output, count in classes.items():
                classification.check_step(info, output, count)
    except (InvalidInput, InvalidType) as error:
        raise type(error)(f"model {name!r}: {error}") from None
    wanted = tuple(classes) or None
    inference = Inference(name, version, inputs, wanted, envelope.id, **scheduling)
    return Request(info, inference, classes)


def encode(request: Request, answer: Answer, models: Models, *, streamed: bool = False) -> bytes:
    """A ModelInferResponse or, if ``streamed``, the ModelStreamInferResponse that holds one."""
    response = service_pb2.ModelInferResponse(
        model_name=request.info.name, model_version=str(answer.version), id=request.inference.id
    )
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
        response.outputs.add(name=name, datatype=datatype, shape=tensor.shape)
        pieces += wire.field(_RAW_OUTPUTS, [contents])
    if streamed:
        response.parameters["triton_final_response"].bool_param = True
    pieces.insert(0, response.SerializeToString())
    return b"".join(wire.field(_RESPONSE, pieces) if streamed else pieces)


def _inputs(info: ModelInfo, given: Any, raw: list[memoryview]) -> dict[str, NDArray[Any]]:
    if raw and len(raw) != len(given):
        raise InvalidInput(f"raw_input_contents has {len(raw)} items, for {len(given)} inputs")
    tensors: dict[str, NDArray[Any]] = {}
    for index, tensor in enumerate(given):
        name = tensor.name
        dtype = input_spec(info, name, tensor.datatype, tensors).dtype
        try:
            parameters.check_tensor(tensor.parameters)
            shape = _shape(tensor.shape)
            if not raw:
                flat = _from_typed(tensor.contents, dtype, math.prod(shape))
            elif tensor.contents.ListFields():
                raise InvalidInput("it has contents, and the request has raw_input_contents too")
            else:
                flat = _from_raw(raw[index], dtype, math.prod(shape))
            tensors[name] = flat.reshape(shape)
        except ValueError as error:  # Also NumPy's, for an empty tensor with vast axes.
            raise InvalidInput(f"input {name!r}: {error}") from None
    return tensors


def _shape(axes: Any) -> list[int]:
    if len(axes) > MAX_RANK:
        raise InvalidInput(f"it has {len(axes)} axes, and the limit is {MAX_RANK}")
    shape = list(axes)
    for axis in shape:
        if not 0 <= axis < 2**31:
            raise InvalidInput(f"its shape {shape} has an axis that is negative or too long")
    return shape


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
