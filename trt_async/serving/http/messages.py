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

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.events.vocabulary import MAX_RANK
from trt_async.models.signature import TensorSpec
from trt_async.serving import classification, parameters, strings
from trt_async.serving.http import json_data, json_strings
from trt_async.serving.http.bodies import JSON_SIZE
from trt_async.serving.http.exchanges import SMALL, Headers, Parts
from trt_async.serving.interface import Answer, ModelInfo, Tensor
from trt_async.serving.protocol import (
    DATATYPES,
    MAX_ENVELOPE,
    Form,
    bytes_of,
    check_one_response,
    input_spec,
    view_of,
)
from trt_async.serving.strings import BYTES, Strings

NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

JSON: Headers = ((b"content-type", b"application/json"),)
_BINARY = (b"content-type", b"application/octet-stream")

_DATA = re.compile(rb'"data"\s*:\s*\[')
_BINARY_SIZE = re.compile(rb'(?<="binary_data_size":) ?(0|[1-9][0-9]{0,17})(?=\s*[,}])')
_NOT_AN_ARRAY = '"data" must be a whole array, of numbers, booleans or strings'

Take = Callable[[int], Awaitable[None]]
#: Where an array of numbers lies, or an array of strings that has been read.
_Data = range | json_strings.Read

_Axis = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Input(msgspec.Struct, gc=False):
    name: str
    shape: Annotated[tuple[_Axis, ...], msgspec.Meta(max_length=MAX_RANK)]
    datatype: str
    parameters: dict[str, Any] | None = None
    # For an array, _split leaves only its index among the arrays.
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
    fields: dict[str, Any]  # Of an Inference.
    #: Its JSON, if that is short, and is followed by tensors that may have any bytes at all.
    text: bytes = b""


# Most clients send the same JSON again and again, with other values in the tensors.
_envelopes: dict[tuple[str, bytes], Envelope] = {}
_MOST_REMEMBERED = 512
_LONGEST_REMEMBERED = 2048


async def decode(
    body: bytes, json_size: int | None, info: ModelInfo, take: Take
) -> tuple[Envelope, dict[str, Tensor]]:
    """``json_size`` is where the binary data starts. The model checks the shapes' ranges.

    A binary input is a view of the body. ``take`` is called with the size of each tensor that is
    read from JSON, before it is allocated or, for strings, piece by piece.
    """
    check_one_response(info)
    if json_size == 0:
        return await _decode_raw(body, info, take)
    offset = len(body) if json_size is None else json_size
    if offset > len(body):
        raise InvalidInput(
            f"Inference-Header-Content-Length is {offset}, but the body has {len(body)} bytes"
        )
    text, arrays = await _split(body, offset, take)
    envelope, sizes = _recalled(text, info)
    tensors: dict[str, Tensor] = {}
    for given in envelope.inputs:
        try:
            if given.size is None:
                data = arrays.pop(given.index, None)
                tensors[given.name] = await from_json(body, data, given.dtype, given.shape, take)
                continue
            size = sizes.pop(0) if sizes else given.size
            if sizes is not None:
                _check_size(size, given.dtype, given.shape)
            if size > (left := len(body) - offset):
                raise InvalidInput(f"it needs {size} bytes, but the body has {left} left")
            if given.dtype == BYTES:
                binary = memoryview(body)[offset : offset + size]
                tensors[given.name] = await strings.checked(binary, given.shape)
            else:
                tensors[given.name] = view_of(body, offset, given.dtype, given.shape)
            offset += size
        except ValueError as error:  # Also NumPy's, for an empty tensor with vast axes.
            raise InvalidInput(f"input {given.name!r}: {error}") from None
    if offset != len(body):
        raise InvalidInput(f"the body ends with {len(body) - offset} bytes that no input claims")
    return envelope, tensors


async def encode(
    info: ModelInfo, envelope: Envelope, answer: Answer, count: Callable[[int], None]
) -> tuple[Headers, Parts]:
    """A large binary output is not copied, so its part keeps the array alive.

    ``count`` is told the size of each piece of text for strings, which cannot be known beforehand.
    """
    # Objects are left open, so that data which is in pieces already need not be copied into one.
    text: list[bytes | memoryview] = [_opening(info.name, answer.version)]
    if envelope.id is not None:
        text += (b',"id":', msgspec.json.encode(envelope.id))
    if answer.parameters:
        text += (b',"parameters":', msgspec.json.encode(answer.parameters))
    text.append(b',"outputs":[')
    blobs: list[bytes | memoryview] = []
    comma = b""
    for name in envelope.named or answer.outputs:
        if (tensor := answer.outputs.get(name)) is None:
            continue
        form = envelope.outputs.get(name, envelope.usual)
        if form.classes:
            tensor = classification.classify(info, name, tensor, form.classes)
        text.append(comma + _about(name, tensor.dtype, tensor.shape))
        comma = b","
        if form.binary:
            size = tensor.nbytes
            is_small = size <= SMALL and type(tensor) is np.ndarray
            blobs.append(tensor.tobytes() if is_small else bytes_of(tensor))  # type: ignore[union-attr]
            text.append(b',"parameters":{"binary_data_size":%d}}' % size)
        else:
            text += (b',"data":[', *await as_json(name, tensor, count), b"]}")
    text.append(b"]}")
    if not blobs:
        return JSON, text
    return (_BINARY, (JSON_SIZE, b"%d" % sum(map(len, text)))), text + blobs


@lru_cache(maxsize=256)
def _opening(model: str, version: int) -> bytes:
    return msgspec.json.encode({"model_name": model, "model_version": str(version)})[:-1]


@lru_cache(maxsize=1024)
def _about(name: str, dtype: np.dtype[Any], shape: Shape) -> bytes:
    return msgspec.json.encode({"name": name, "datatype": DATATYPES[dtype], "shape": shape})[:-1]


async def as_json(name: str, tensor: Tensor, count: Callable[[int], None]) -> list[bytes]:
    if not isinstance(tensor, Strings):
        return await json_data.write(tensor)
    try:
        return await json_strings.write(tensor, count)
    except UnicodeDecodeError:
        raise InvalidInput(
            f"output {name!r} has bytes that are not UTF-8, which JSON cannot hold. "
            'Ask infer for it with the parameter "binary_data", or use gRPC.'
        ) from None


async def from_json(
    body: bytes, data: _Data | None, dtype: np.dtype[Any], shape: Shape, take: Take
) -> Tensor:
    if data is None:
        raise InvalidInput(_NOT_AN_ARRAY)
    if isinstance(data, json_strings.Read):
        if dtype != BYTES:
            raise InvalidInput(f"a value does not fit {dtype}: it is a string")
        if data.size != math.prod(shape):
            raise json_data.mismatch(shape)
        return Strings.over(data.data, shape)
    if dtype == BYTES:  # An array that has no strings will do only if it has nothing else.
        if math.prod(shape):
            raise InvalidInput(f"its data must be {math.prod(shape)} strings")
        await json_data.read(body, data, np.dtype(np.uint8), shape)
        return Strings.of((), shape)
    await take(json_data.size_of(data, dtype, shape))
    return (await json_data.read(body, data, dtype, shape)).reshape(shape)


def _recalled(text: bytes, info: ModelInfo) -> tuple[Envelope, list[int] | None]:
    """The envelope and, unless it has the right ones, the sizes of the binary inputs.

    Strings of one shape come in all sizes, so their envelopes are known by the rest of the text.
    """
    key, sizes = text, None
    if info.kind != "engine":
        parts = _BINARY_SIZE.split(text)
        key, sizes = b"0".join(parts[::2]), [*map(int, parts[1::2])]
    envelope = _envelopes.get((info.name, key))
    if envelope is not None and envelope.info is info:
        return envelope, sizes
    envelope = _envelope(text, info)
    # An id does not come again, and a custom parameter could be named like a size.
    is_usual = not sizes or (
        sizes == [given.size for given in envelope.inputs if given.size is not None]
        and "binary_data_size" not in envelope.fields.get("parameters", ())
    )
    if is_usual and envelope.id is None and len(text) <= _LONGEST_REMEMBERED:
        if len(_envelopes) >= _MOST_REMEMBERED:
            _envelopes.clear()
        _envelopes[info.name, key] = envelope
    return envelope, None


def _envelope(text: bytes, info: ModelInfo) -> Envelope:
    try:
        request = _REQUEST.decode(text)
    except NOT_JSON as error:
        # The offset is into the text without its data, so it would mislead.
        reason = str(error).partition(" (byte ")[0]
        raise InvalidInput(f"not an inference request: {reason}") from None
    usual = Form(bool(parameters.get(request.parameters, "binary_data_output", bool)))
    wanted = _wanted(request.outputs, info.outputs, usual)
    fields = parameters.of_request(info, request.parameters, "binary_data_output")
    inputs: dict[str, _Layout] = {}
    for given in request.inputs:
        spec = input_spec(info, given.name, given.datatype, inputs)
        try:
            inputs[given.name] = _layout(given, spec)
        except InvalidInput as error:
            raise InvalidInput(f"input {given.name!r}: {error}") from None
    named = tuple(wanted) if request.outputs else None
    has_text = not all(form.binary for form in wanted.values())
    layouts = [*inputs.values()]
    is_opaque = all(each.size is not None and each.dtype.kind in "fiu" for each in layouts)
    text = text if is_opaque and len(text) <= _LONGEST_REMEMBERED else b""
    return Envelope(info, request.id, layouts, wanted, named, usual, has_text, fields, text)


def _layout(given: _Input, spec: TensorSpec) -> _Layout:
    parameters.check_tensor(given.parameters)
    size, data = parameters.get(given.parameters, "binary_data_size", int), given.data
    shape = given.shape
    if size is not None and data is None:
        _check_size(size, spec.dtype, shape)
        return _Layout(given.name, spec.dtype, shape, size)
    if size is not None or data is None:
        raise InvalidInput('it needs "data" or "binary_data_size", and not both')
    if len(data) != 1 or type(data[0]) is not int:
        raise InvalidInput(_NOT_AN_ARRAY)
    return _Layout(given.name, spec.dtype, shape, None, data[0])


def _check_size(size: int, dtype: np.dtype[Any], shape: Shape) -> None:
    if dtype == BYTES:
        if size < 0:
            raise InvalidInput(f"binary_data_size is {size}, which is negative")
    elif size != (wanted := math.prod(shape) * dtype.itemsize):
        raise InvalidInput(f"binary_data_size is {size}, but its shape takes {wanted} bytes")


async def _decode_raw(
    body: bytes, info: ModelInfo, take: Take
) -> tuple[Envelope, dict[str, Tensor]]:
    """A body with no JSON is the one input. Its size gives a dynamic axis, or else the batch.

    For BYTES it is the one element, with no length before it.
    """
    about = "Inference-Header-Content-Length is 0, which makes the body one raw input"
    if len(info.inputs) != 1:
        raise InvalidInput(f"{about}, but the inputs are {list(info.inputs)}")
    ((name, spec),) = info.inputs.items()
    usual = Form(binary=True)
    envelope = Envelope(info, None, [], dict.fromkeys(info.outputs, usual), None, usual, False, {})
    if spec.dtype == BYTES:
        if abs(math.prod(spec.shape)) != 1:
            raise InvalidInput(f"{about}, but one element is not BYTES {list(spec.shape)}")
        await take(strings.PREFIX + len(body))
        return envelope, {name: Strings.of([body], (1,) * len(spec.shape))}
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
    return envelope, {name: view_of(body, 0, spec.dtype, shape)}


async def _split(body: bytes, end: int, take: Take) -> tuple[bytes, dict[int, _Data]]:
    """The JSON with each ``data`` array replaced by ``[index]``, and those arrays.

    An array of numbers has no quote or brace, so its end is found without parsing it. No string is
    mistaken for the key, because the quotes within a string are escaped.
    """
    if end <= MAX_ENVELOPE and body.find(b'"data"', 0, end) < 0:
        return body[:end], {}
    arrays: dict[int, _Data] = {}
    kept, start, room = [], 0, MAX_ENVELOPE
    while found := _DATA.search(body, start, min(end, start + room)):
        opening, index = found.end() - 1, len(arrays)
        kept.append(body[start : opening + 1])
        start, room = opening + 1, room - len(kept[-1])
        if json_strings.OPENING.match(body, opening, end):
            arrays[index] = read = await json_strings.read(body, opening, end, take)
            closing = read.end
        elif (closing := _end_of_numbers(body, opening, end)) >= 0:
            arrays[index] = range(opening, closing + 1)
        else:
            continue
        kept.append(b"%d" % index)
        start = closing
    if end - start > room:
        raise InvalidInput(
            f"the JSON is over {MAX_ENVELOPE} bytes, not counting its data. "
            "Binary data needs the header Inference-Header-Content-Length."
        )
    return b"".join((*kept, body[start:end])), arrays


def _end_of_numbers(body: bytes, opening: int, end: int) -> int:
    for mark in (b'"', b"}"):
        if (index := body.find(mark, opening, end)) >= 0:
            end = index
    return body.rfind(b"]", opening, end)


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
