"""The bodies of the Open Inference Protocol, with Triton's binary tensor extension. No I/O."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trt_async.backends.signature import DTYPES, TensorSpec
from trt_async.errors import InvalidInput, InvalidType
from trt_async.serving import json_data

MAX_ENVELOPE = 1 << 16  # Bytes of JSON, not counting the tensors' data.
MAX_RANK = 8  # As in TensorRT. Nothing else nests, since unknown fields are refused.

DATATYPES = {
    dtype: {"HALF": "FP16", "FLOAT": "FP32"}.get(name, name) for name, dtype in DTYPES.items()
}

_DATA = re.compile(rb'"data"\s*:\s*\[')
# To ignore one of these would be to answer another question than the one that was asked.
_UNSUPPORTED = frozenset({"classification", "shared_memory_region"})

_Parameters = dict[str, bool | int | float | str | None] | None
_Axis = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Input(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    shape: Annotated[tuple[_Axis, ...], msgspec.Meta(max_length=MAX_RANK)]
    datatype: str
    parameters: _Parameters = None
    data: tuple[()] | None = None  # Emptied by _split.


class _Output(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    parameters: _Parameters = None


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters = None
    model_name: str | None = None  # Some clients repeat what the URL says.
    model_version: str | None = None


_ENVELOPE = msgspec.json.Decoder(_Envelope)


class Call(NamedTuple):
    id: str | None
    inputs: dict[str, NDArray[Any]]  # A binary one is a view of the body.
    outputs: dict[str, bool]  # Those wanted, and whether in binary.


async def decode(
    body: bytes,
    json_size: int | None,
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
) -> Call:
    """``json_size`` is where the binary data starts. The engine checks the shapes' ranges."""
    offset = len(body) if json_size is None else json_size
    if offset > len(body):
        raise InvalidInput(
            f"Inference-Header-Content-Length is {offset}, but the body has {len(body)} bytes"
        )
    text, spans = _split(body, offset)
    try:
        envelope = _ENVELOPE.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        reason = str(error).partition(" (byte ")[0]  # Of the text without its data, so no help.
        raise InvalidInput(f"not an inference request: {reason}") from None
    if len(spans) != sum(given.data is not None for given in envelope.inputs):
        raise InvalidInput('not an inference request: an input takes one "data" array')
    wanted = _wanted(envelope, outputs)

    tensors: dict[str, NDArray[Any]] = {}
    for given in envelope.inputs:
        dtype = _dtype(given, inputs, tensors)
        try:
            size = _parameter(given.parameters, "binary_data_size", int)
            if (size is None) == (given.data is None):
                raise InvalidInput('it needs "data" or "binary_data_size", and not both')
            if size is None:
                flat = await json_data.read(body, spans.pop(0), dtype, given.shape)
            else:
                flat = _view(body, offset, size, dtype, math.prod(given.shape))
                offset += size
            tensors[given.name] = flat.reshape(given.shape)
        except ValueError as error:  # Also NumPy's, for an empty tensor with vast axes.
            raise InvalidInput(f"input {given.name!r}: {error}") from None
    if offset != len(body):
        raise InvalidInput(f"the body ends with {len(body) - offset} bytes that no input claims")
    return Call(envelope.id, tensors, wanted)


async def encode(
    model: str, call: Call, outputs: Mapping[str, NDArray[Any]]
) -> tuple[list[bytes | memoryview], int | None]:
    """The response's body in parts and, if binary data follows it, the size of its JSON."""
    head = {"model_name": model, "model_version": "1"}
    if call.id is not None:
        head["id"] = call.id
    # Objects are left open, so that data which is in pieces already need not be copied into one.
    text = [msgspec.json.encode(head)[:-1], b',"outputs":[']
    blobs = []
    for index, (name, binary) in enumerate(call.outputs.items()):
        tensor = outputs[name]
        about = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        text += (b"," if index else b"", msgspec.json.encode(about)[:-1])
        if binary:
            text.append(b',"parameters":{"binary_data_size":%d}}' % tensor.nbytes)
            blobs.append(tensor.ravel().view(np.uint8).data)
        else:
            text += (b',"data":[', *await json_data.write(tensor), b"]}")
    text.append(b"]}")
    return [*text, *blobs], sum(map(len, text)) if blobs else None


def describe(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": DATATYPES[spec.dtype], "shape": spec.shape}
        for name, spec in specs.items()
    ]


def _split(body: bytes, end: int) -> tuple[bytes, list[range]]:
    """The JSON with its ``data`` arrays emptied, and where they lie in the body.

    An array of numbers has no quote or brace, so its end is found without parsing it.
    """
    kept, spans, start, room = [], [], 0, MAX_ENVELOPE
    while found := _DATA.search(body, start, min(end, start + room)):
        opening, beyond = found.end() - 1, end
        for mark in (b'"', b"}"):
            if (index := body.find(mark, opening, beyond)) >= 0:
                beyond = index
        closing = body.rfind(b"]", opening, beyond)
        if closing < 0:
            raise InvalidInput('"data" must be a whole array, of numbers or booleans')
        kept.append(body[start : opening + 1])
        spans.append(range(opening, closing + 1))
        start, room = closing, room - len(kept[-1])
    if end - start > room:
        raise InvalidInput(
            f"the JSON is over {MAX_ENVELOPE} bytes, not counting its data. "
            "Binary data needs the header Inference-Header-Content-Length."
        )
    return b"".join((*kept, body[start:end])), spans


def _dtype(
    given: _Input, specs: Mapping[str, TensorSpec], seen: Mapping[str, object]
) -> np.dtype[Any]:
    if given.name not in specs:
        raise InvalidInput(f"unknown input {given.name!r}, expected {list(specs)}")
    if given.name in seen:
        raise InvalidInput(f"input {given.name!r} is given twice")
    dtype = specs[given.name].dtype
    if given.datatype != DATATYPES[dtype]:
        raise InvalidType(
            f"input {given.name!r} has the datatype {given.datatype!r}, "
            f"expected {DATATYPES[dtype]!r}"
        )
    return dtype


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


def _wanted(envelope: _Envelope, specs: Mapping[str, TensorSpec]) -> dict[str, bool]:
    usually = bool(_parameter(envelope.parameters, "binary_data_output", bool))
    if not envelope.outputs:
        return dict.fromkeys(specs, usually)
    wanted = {}
    for output in envelope.outputs:
        if output.name not in specs:
            raise InvalidInput(f"unknown output {output.name!r}, expected some of {list(specs)}")
        if output.name in wanted:
            raise InvalidInput(f"output {output.name!r} is asked for twice")
        binary = _parameter(output.parameters, "binary_data", bool)
        wanted[output.name] = usually if binary is None else binary
    return wanted


def _parameter(parameters: _Parameters, name: str, kind: type) -> Any:
    if not parameters:
        return None
    if unsupported := _UNSUPPORTED.intersection(parameters):
        raise InvalidInput(f"the parameter {min(unsupported)!r} is not supported")
    value = parameters.get(name)
    if value is not None and type(value) is not kind:
        raise InvalidInput(f"the parameter {name!r} must be {kind.__name__}, got {value!r}")
    return value
