"""The bodies of an inference request and of its response. No I/O.

As in Triton, a field that is not known is ignored.
"""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.events.vocabulary import MAX_RANK
from trt_async.models.signature import TensorSpec
from trt_async.serving import classification, parameters
from trt_async.serving.http import json_data
from trt_async.serving.http.bodies import JSON_SIZE
from trt_async.serving.http.exchanges import SMALL, Headers, Parts
from trt_async.serving.interface import Answer, ModelInfo
from trt_async.serving.protocol import DATATYPES, MAX_ENVELOPE, Form, input_spec

NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

JSON: Headers = ((b"content-type", b"application/json"),)
_BINARY = (b"content-type", b"application/octet-stream")

_DATA = re.compile(rb'"data"\s*:\s*\[')
_NOT_AN_ARRAY = '"data" must be a whole array, of numbers or booleans'

_Axis = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Input(msgspec.Struct, gc=False):
    name: str
    shape: Annotated[tuple[_Axis, ...], msgspec.Meta(max_length=MAX_RANK)]
    datatype: str
    parameters: dict[str, Any] | None = None
    # For an array of numbers, _split leaves only its index among those arrays.
    data: list[Any] | None = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_REQUEST = msgspec.json.Decoder(_Request)


class _Layout(msgspec.Struct, gc=False):
    """An input, and where its values are: in so many bytes, or in the data array of this index."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    size: int | None
    index: int = 0


class Envelope(msgspec.Struct, frozen=True, gc=False):
    """All of a request but its tensors' values. Requests with the same JSON share one."""

    info: ModelInfo  # What it has been checked against.
    id: str | None
    inputs: list[_Layout]
    outputs: dict[str, Form]
    named: tuple[str, ...] | None  # If it names no outputs, it gets all, in the usual form.
    usual: Form
    has_text: bool  # Whether an output's values may be wanted as JSON.
    scheduling: dict[str, Any]  # Fields of an Inference.


# Most clients send the same JSON again and again, with other values in the tensors.
_envelopes: dict[tuple[str, bytes], Envelope] = {}
_MOST_REMEMBERED = 512
_LONGEST_REMEMBERED = 2048


async def decode(
    body: bytes, json_size: int | None, info: ModelInfo, take: Callable[[int], Awaitable[None]]
) -> tuple[Envelope, dict[str, NDArray[Any]]]:
    """``json_size`` is where the binary data starts. The model checks the shapes' ranges.

    A binary input is a view of the body. ``take`` is called with the size of each tensor that is
    read from JSON, before it is allocated.
    """
    if json_size == 0:
        return _decode_raw(body, info)
    offset = len(body) if json_size is None else json_size
    if offset > len(body):
        raise InvalidInput(
            f"Inference-Header-Content-Length is {offset}, but the body has {len(body)} bytes"
        )
    text, spans = _split(body, offset)
    envelope = _envelopes.get((info.name, text))
    if envelope is None or envelope.info is not info:
        envelope = _envelope(text, info)
        if envelope.id is None and len(text) <= _LONGEST_REMEMBERED:  # An id does not come again.
            if len(_envelopes) >= _MOST_REMEMBERED:
                _envelopes.clear()
            _envelopes[info.name, text] = envelope

    tensors: dict[str, NDArray[Any]] = {}
    for given in envelope.inputs:
        try:
            if given.size is not None:
                tensors[given.name] = _view(body, offset, given.size, given.dtype, given.shape)
                offset += given.size
            elif (span := spans.pop(given.index, None)) is not None:
                await take(json_data.size_of(span, given.dtype, given.shape))
                flat = await json_data.read(body, span, given.dtype, given.shape)
                tensors[given.name] = flat.reshape(given.shape)
            else:
                raise InvalidInput(_NOT_AN_ARRAY)
        except ValueError as error:  # Also NumPy's, for an empty tensor with vast axes.
            raise InvalidInput(f"input {given.name!r}: {error}") from None
    if offset != len(body):
        raise InvalidInput(f"the body ends with {len(body) - offset} bytes that no input claims")
    return envelope, tensors


async def encode(info: ModelInfo, envelope: Envelope, answer: Answer) -> tuple[Headers, Parts]:
    """A large binary output is not copied, so its part keeps the array alive."""
    # Objects are left open, so that data which is in pieces already need not be copied into one.
    text: list[bytes | memoryview] = [_opening(info.name, answer.version)]
    if envelope.id is not None:
        text += (b',"id":', msgspec.json.encode(envelope.id))
    text.append(b',"outputs":[')
    blobs: list[bytes | memoryview] = []
    for index, name in enumerate(envelope.named or answer.outputs):
        tensor, form = answer.outputs[name], envelope.outputs.get(name, envelope.usual)
        if index:
            text.append(b",")
        if form.classes:
            classes = classification.classify(info, name, tensor, form.classes)
            if form.binary:
                blobs.append(classification.serialize(classes))
                text.append(_about(name, None, classes.shape, len(blobs[-1])))
            else:
                values = msgspec.json.encode([each.decode() for each in classes.ravel().tolist()])
                text += (_about(name, None, classes.shape, None), values, b"}")
        elif form.binary:
            size = tensor.nbytes
            blobs.append(tensor.tobytes() if size <= SMALL else tensor.ravel().view(np.uint8).data)
            text.append(_about(name, tensor.dtype, tensor.shape, size))
        else:
            about = _about(name, tensor.dtype, tensor.shape, None)
            text += (about, b"[", *await json_data.write(tensor), b"]}")
    text.append(b"]}")
    if not blobs:
        return JSON, text
    return (_BINARY, (JSON_SIZE, b"%d" % sum(map(len, text)))), text + blobs


@lru_cache(maxsize=256)
def _opening(model: str, version: int) -> bytes:
    return msgspec.json.encode({"model_name": model, "model_version": str(version)})[:-1]


@lru_cache(maxsize=1024)
def _about(name: str, dtype: np.dtype[Any] | None, shape: Shape, size: int | None) -> bytes:
    """An output's object: whole if it has a binary size, and otherwise as far as its data."""
    datatype = "BYTES" if dtype is None else DATATYPES[dtype]
    about = msgspec.json.encode({"name": name, "datatype": datatype, "shape": shape})[:-1]
    if size is None:
        return about + b',"data":'
    return about + b',"parameters":{"binary_data_size":%d}}' % size


def _envelope(text: bytes, info: ModelInfo) -> Envelope:
    try:
        request = _REQUEST.decode(text)
    except NOT_JSON as error:
        # The offset is into the text without its data, so it would mislead.
        reason = str(error).partition(" (byte ")[0]
        raise InvalidInput(f"not an inference request: {reason}") from None
    usual = Form(bool(parameters.get(request.parameters, "binary_data_output", bool)))
    wanted = _wanted(request.outputs, info.outputs, usual)
    scheduling = parameters.scheduling(request.parameters)
    inputs: dict[str, _Layout] = {}
    for given in request.inputs:
        spec = input_spec(info, given.name, given.datatype, inputs)
        try:
            inputs[given.name] = _layout(given, spec)
        except InvalidInput as error:
            raise InvalidInput(f"input {given.name!r}: {error}") from None
    named = tuple(wanted) if request.outputs else None
    has_text = not all(form.binary for form in wanted.values())
    return Envelope(
        info, request.id, [*inputs.values()], wanted, named, usual, has_text, scheduling
    )


def _layout(given: _Input, spec: TensorSpec) -> _Layout:
    parameters.check_tensor(given.parameters)
    size, data = parameters.get(given.parameters, "binary_data_size", int), given.data
    shape = given.shape
    if size is not None and data is None:
        if size != (wanted := math.prod(shape) * spec.dtype.itemsize):
            raise InvalidInput(f"binary_data_size is {size}, but its shape takes {wanted} bytes")
        return _Layout(given.name, spec.dtype, shape, size)
    if size is not None or data is None:
        raise InvalidInput('it needs "data" or "binary_data_size", and not both')
    if len(data) != 1 or type(data[0]) is not int:
        raise InvalidInput(_NOT_AN_ARRAY)
    return _Layout(given.name, spec.dtype, shape, None, data[0])


def _decode_raw(body: bytes, info: ModelInfo) -> tuple[Envelope, dict[str, NDArray[Any]]]:
    """A body with no JSON is the one input. Its size gives a dynamic axis, or else the batch."""
    about = "Inference-Header-Content-Length is 0, which makes the body one raw input"
    if len(info.inputs) != 1:
        raise InvalidInput(f"{about}, but the inputs are {list(info.inputs)}")
    ((name, spec),) = info.inputs.items()
    shape = (1, *spec.shape[1:]) if info.max_batch_size and -1 in spec.shape[1:] else spec.shape
    if shape.count(-1) > 1:
        raise InvalidInput(f"{about}, but its size cannot give each -1 of {list(shape)}")
    unit = abs(math.prod(shape)) * spec.dtype.itemsize
    count = len(body) // unit if unit and -1 in shape else 1
    if count * unit != len(body):
        raise InvalidInput(
            f"{about}, but {len(body)} bytes are not {DATATYPES[spec.dtype]} {list(shape)}"
        )
    shape = tuple([count if axis == -1 else axis for axis in shape])
    usual = Form(binary=True)
    envelope = Envelope(info, None, [], dict.fromkeys(info.outputs, usual), None, usual, False, {})
    return envelope, {name: _view(body, 0, len(body), spec.dtype, shape)}


def _split(body: bytes, end: int) -> tuple[bytes, dict[int, range]]:
    """The JSON with each ``data`` array of numbers replaced by ``[index]``, and where those lie.

    An array of numbers has no quote or brace, so its end is found without parsing it.
    """
    if end <= MAX_ENVELOPE and body.find(b'"data"', 0, end) < 0:
        return body[:end], {}
    spans: dict[int, range] = {}
    kept, start, room = [], 0, MAX_ENVELOPE
    while found := _DATA.search(body, start, min(end, start + room)):
        opening, beyond = found.end() - 1, end
        for mark in (b'"', b"}"):
            if (index := body.find(mark, opening, beyond)) >= 0:
                beyond = index
        kept.append(body[start : opening + 1])
        start, room = opening + 1, room - len(kept[-1])
        if (closing := body.rfind(b"]", opening, beyond)) >= 0:
            kept.append(b"%d" % len(spans))
            spans[len(spans)] = range(opening, closing + 1)
            start = closing
    if end - start > room:
        raise InvalidInput(
            f"the JSON is over {MAX_ENVELOPE} bytes, not counting its data. "
            "Binary data needs the header Inference-Header-Content-Length."
        )
    return b"".join((*kept, body[start:end])), spans


def _view(body: bytes, offset: int, size: int, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
    if size > len(body) - offset:
        raise InvalidInput(f"it needs {size} bytes, but the body has {len(body) - offset} left")
    tensor = np.ndarray(shape, dtype, body, offset)  # TensorRT's hosts are all little-endian.
    if dtype.kind == "b" and tensor.view(np.uint8).max(initial=0) > 1:
        raise InvalidInput("a value does not fit bool, whose bytes are 0 or 1")
    return tensor


def _wanted(
    outputs: list[_Output] | None, specs: Mapping[str, TensorSpec], usual: Form
) -> dict[str, Form]:
    if not outputs:
        return dict.fromkeys(specs, usual)
    wanted: dict[str, Form] = {}
    for output in outputs:
        if output.name not in specs:
            raise InvalidInput(f"unknown output {output.name!r}, expected some of {list(specs)}")
        binary = parameters.get(output.parameters, "binary_data", bool)
        classes = parameters.class_count(output.parameters)
        form = Form(usual.binary if binary is None else binary, classes)
        if wanted.setdefault(output.name, form) != form:
            raise InvalidInput(f"output {output.name!r} is asked for twice, in different forms")
    return wanted
