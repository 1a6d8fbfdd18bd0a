"""The bodies of an inference request and of its response. No I/O.

As in Triton, a field that is not known is ignored.
"""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput
from trt_async.events.vocabulary import MAX_RANK
from trt_async.models.signature import TensorSpec
from trt_async.serving import classification, parameters
from trt_async.serving.http import json_data
from trt_async.serving.interface import Answer, ModelInfo
from trt_async.serving.protocol import DATATYPES, MAX_ENVELOPE, Form, input_spec

NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_DATA = re.compile(rb'"data"\s*:\s*\[')

_Axis = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Input(msgspec.Struct, gc=False):
    name: str
    shape: Annotated[tuple[_Axis, ...], msgspec.Meta(max_length=MAX_RANK)]
    datatype: str
    parameters: dict[str, Any] | None = None
    # For an array of numbers, _split leaves only the offset where it starts.
    data: list[Any] | None = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class _Envelope(msgspec.Struct, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_ENVELOPE = msgspec.json.Decoder(_Envelope)


class Request(msgspec.Struct, gc=False):
    id: str | None
    inputs: dict[str, NDArray[Any]]  # A binary one is a view of the body.
    outputs: dict[str, Form]
    named: bool  # Whether the request names its outputs. If not, it gets all, in the usual form.
    usual: Form
    scheduling: dict[str, Any]  # Fields of an Inference.


async def decode(
    body: bytes, json_size: int | None, info: ModelInfo, take: Callable[[int], Awaitable[None]]
) -> Request:
    """``json_size`` is where the binary data starts. The model checks the shapes' ranges.

    ``take`` is called with the size of each tensor that is read from JSON, before it is allocated.
    """
    if json_size == 0:
        return _decode_raw(body, info)
    offset = len(body) if json_size is None else json_size
    if offset > len(body):
        raise InvalidInput(
            f"Inference-Header-Content-Length is {offset}, but the body has {len(body)} bytes"
        )
    text, spans = _split(body, offset)
    try:
        envelope = _ENVELOPE.decode(text)
    except NOT_JSON as error:
        # The offset is into the text without its data, so it would mislead.
        reason = str(error).partition(" (byte ")[0]
        raise InvalidInput(f"not an inference request: {reason}") from None
    usual = Form(bool(parameters.get(envelope.parameters, "binary_data_output", bool)))
    wanted = _wanted(envelope.outputs, info.outputs, usual)
    scheduling = parameters.scheduling(envelope.parameters)

    tensors: dict[str, NDArray[Any]] = {}
    for given in envelope.inputs:
        spec, shape = input_spec(info, given.name, given.datatype, tensors), given.shape
        try:
            parameters.check_tensor(given.parameters)
            size = parameters.get(given.parameters, "binary_data_size", int)
            if size is None and given.data is not None:
                span = _span(given.data, spans)
                await take(json_data.size_of(span, spec.dtype, shape))
                flat = await json_data.read(body, span, spec.dtype, shape)
            elif size is not None and given.data is None:
                flat = _view(body, offset, size, spec.dtype, math.prod(shape))
                offset += size
            else:
                raise InvalidInput('it needs "data" or "binary_data_size", and not both')
            if len(shape) + len(spec.shape) == 1 and flat.size == 1 and spec.shape in ((), (1,)):
                shape = spec.shape  # Triton has no scalars, so its clients send one element.
            tensors[given.name] = flat.reshape(shape)
        except ValueError as error:  # Also NumPy's, for an empty tensor with vast axes.
            raise InvalidInput(f"input {given.name!r}: {error}") from None
    if offset != len(body):
        raise InvalidInput(f"the body ends with {len(body) - offset} bytes that no input claims")
    return Request(envelope.id, tensors, wanted, bool(envelope.outputs), usual, scheduling)


async def encode(
    info: ModelInfo, call: Request, answer: Answer
) -> tuple[list[bytes | memoryview], int | None]:
    """The response's body in parts and, if binary data follows it, the size of its JSON."""
    head = {"model_name": info.name, "model_version": str(answer.version)}
    if call.id is not None:
        head["id"] = call.id
    # Objects are left open, so that data which is in pieces already need not be copied into one.
    text = [msgspec.json.encode(head)[:-1], b',"outputs":[']
    blobs: list[bytes | memoryview] = []
    for index, name in enumerate(call.outputs if call.named else answer.outputs):
        tensor, form = answer.outputs[name], call.outputs.get(name, call.usual)
        if form.classes:
            tensor = classification.classify(info, name, tensor, form.classes)
        datatype = "BYTES" if form.classes else DATATYPES[tensor.dtype]
        about = {"name": name, "datatype": datatype, "shape": tensor.shape}
        text += (b"," if index else b"", msgspec.json.encode(about)[:-1])
        if form.binary:
            if form.classes:
                blobs.append(classification.serialize(tensor))
            else:
                blobs.append(tensor.ravel().view(np.uint8).data)
            text.append(b',"parameters":{"binary_data_size":%d}}' % len(blobs[-1]))
        elif form.classes:
            text += (
                b',"data":',
                msgspec.json.encode([each.decode() for each in tensor.flat]),
                b"}",
            )
        else:
            text += (b',"data":[', *await json_data.write(tensor), b"]}")
    text.append(b"]}")
    return [*text, *blobs], sum(map(len, text)) if blobs else None


def _decode_raw(body: bytes, info: ModelInfo) -> Request:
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
    flat = _view(body, 0, len(body), spec.dtype, len(body) // spec.dtype.itemsize)
    tensor = flat.reshape([count if axis == -1 else axis for axis in shape])
    usual = Form(binary=True)
    return Request(None, {name: tensor}, dict.fromkeys(info.outputs, usual), False, usual, {})


def _split(body: bytes, end: int) -> tuple[bytes, dict[int, range]]:
    """The JSON with each ``data`` array of numbers replaced by ``[start]``, and where those lie.

    An array of numbers has no quote or brace, so its end is found without parsing it.
    """
    kept, spans, start, room = [], {}, 0, MAX_ENVELOPE
    while found := _DATA.search(body, start, min(end, start + room)):
        opening, beyond = found.end() - 1, end
        for mark in (b'"', b"}"):
            if (index := body.find(mark, opening, beyond)) >= 0:
                beyond = index
        kept.append(body[start : opening + 1])
        start, room = opening + 1, room - len(kept[-1])
        if (closing := body.rfind(b"]", opening, beyond)) >= 0:
            kept.append(b"%d" % opening)
            spans[opening] = range(opening, closing + 1)
            start = closing
    if end - start > room:
        raise InvalidInput(
            f"the JSON is over {MAX_ENVELOPE} bytes, not counting its data. "
            "Binary data needs the header Inference-Header-Content-Length."
        )
    return b"".join((*kept, body[start:end])), spans


def _span(data: list[Any], spans: dict[int, range]) -> range:
    if len(data) != 1 or type(data[0]) is not int or data[0] not in spans:
        raise InvalidInput('"data" must be a whole array, of numbers or booleans')
    return spans.pop(data[0])


def _view(body: bytes, offset: int, size: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    if size != count * dtype.itemsize:
        raise InvalidInput(
            f"binary_data_size is {size}, but its shape takes {count * dtype.itemsize} bytes"
        )
    if size > len(body) - offset:
        raise InvalidInput(f"it needs {size} bytes, but the body has {len(body) - offset} left")
    flat = np.frombuffer(body, dtype, count, offset)  # TensorRT's hosts are all little-endian.
    if dtype.kind == "b" and flat.view(np.uint8).max(initial=0) > 1:
        raise InvalidInput("a value does not fit bool, whose bytes are 0 or 1")
    return flat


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
