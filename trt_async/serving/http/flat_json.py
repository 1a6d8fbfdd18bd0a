"""The bodies of Triton's generate extension, in which a tensor is a key with its values. No I/O.

A request has no types or shapes, so those come from the model. A key that is no input is a
parameter, and either kind may also lie in the object ``parameters``.
"""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.models.signature import TensorSpec
from trt_async.serving import parameters
from trt_async.serving.http import json_strings
from trt_async.serving.http.exchanges import Parts
from trt_async.serving.http.messages import NOT_JSON, Envelope, Take, as_json, from_json
from trt_async.serving.interface import Answer, ModelInfo, Tensor
from trt_async.serving.protocol import MAX_ENVELOPE, Form

_TEXT = Form(binary=False)
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_NESTED = re.compile(rb"\[\s*\[")
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_EMPTY = re.compile(rb"\[\s*\]")


async def decode(
    body: bytes, json_size: int | None, info: ModelInfo, take: Take
) -> tuple[Envelope, dict[str, Tensor]]:
    """The arguments are those of ``messages.decode``."""
    if json_size is not None:
        raise InvalidInput("a request to generate is all JSON, and cannot have binary data")
    try:
        values, given = _split(body or b"{}", info)
    except NOT_JSON as error:
        raise InvalidInput(f"not a request to generate: {error}") from None
    label = parameters.get(given, "id", str)
    fields = parameters.of_request(info, given, "id")
    if lacking := [name for name in info.inputs if name not in values.keys() | info.optional]:
        raise InvalidInput(f"the request lacks the inputs {lacking}")
    tensors = {}
    for name, value in values.items():
        try:
            tensors[name] = await _tensor(value, info.inputs[name], take)
        except ValueError as error:
            raise InvalidInput(f"input {name!r}: {error}") from None
    forms = dict.fromkeys(info.outputs, _TEXT)
    return Envelope(info, label, [], forms, None, _TEXT, True, fields), tensors


async def encode(envelope: Envelope, answer: Answer, count: Callable[[int], None]) -> Parts:
    """As in Triton, an output of one element is not in an array, and is left out if a parameter or
    a field of the response has its name. ``count`` is as for ``messages.encode``."""
    fields: dict[str, Any] = {
        **(answer.parameters or {}),
        **({"id": envelope.id} if envelope.id else {}),
        "model_name": envelope.info.name,
        "model_version": str(answer.version),
    }
    text = [msgspec.json.encode(fields)[:-1]]
    for name, tensor in answer.outputs.items():
        if name not in fields:
            values = await as_json(name, tensor, count)
            text.append(b",%b:" % msgspec.json.encode(name))
            text += values if tensor.size == 1 else (b"[", *values, b"]")
    return [*text, b"}"]


def _split(body: bytes, info: ModelInfo) -> tuple[dict[str, Raw], dict[str, Any]]:
    """The inputs' text, and the parameters. The inputs are measured first, with no object made for
    anything else, because a body of countless keys would take many times its size."""
    found = _only_inputs(tuple(info.inputs)).decode(body)
    if len(body) - _size_of(found) > MAX_ENVELOPE:
        raise InvalidInput(f"the JSON is over {MAX_ENVELOPE} bytes, not counting its inputs")
    keys = _OBJECT.decode(body)
    if "parameters" in keys and "parameters" not in info.inputs:
        inner = _OBJECT.decode(keys.pop("parameters"))
        if twice := sorted(keys.keys() & inner.keys()):
            raise InvalidInput(f"{twice[0]!r} is given twice")
        keys |= inner
    values = {name: keys.pop(name) for name in info.inputs if name in keys}
    return values, {name: msgspec.json.decode(text) for name, text in keys.items()}


@lru_cache(maxsize=256)
def _only_inputs(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """msgspec refuses a field whose name needs escapes, so that input counts as envelope."""
    plain = [name for name in names if not _ESCAPED.search(name)]
    rename = {f"input{index}": name for index, name in enumerate(plain)}
    fields: list[Any] = [(field, Raw, Raw()) for field in rename]
    if "parameters" not in names:
        inner = msgspec.defstruct("Parameters", fields, rename=rename)
        fields.append(("parameters", inner, msgspec.field(default_factory=inner)))
    return msgspec.json.Decoder(msgspec.defstruct("Request", fields, rename=rename))


def _size_of(found: Any) -> int:
    return len(found) if type(found) is Raw else sum(map(_size_of, msgspec.structs.astuple(found)))


async def _tensor(value: Raw, spec: TensorSpec, take: Take) -> Tensor:
    await take(len(value))
    view = memoryview(value)
    text = bytes(view) if view[0] == ord("[") else b"".join((b"[", view, b"]"))
    if _NESTED.match(text):
        raise InvalidInput("it must be one value or a flat array, as the model gives its shape")
    data: range | json_strings.Read
    if json_strings.OPENING.match(text):
        data = await json_strings.read(text, 0, len(text), take)
        count = data.size
    else:
        data, count = range(len(text)), 0 if _EMPTY.match(text) else text.count(b",") + 1
    return await from_json(text, data, spec.dtype, _shape_for(count, spec.shape), take)


def _shape_for(count: int, declared: Shape) -> Shape:
    """The last axis of any size takes what the fixed ones leave, and the other such axes are 1."""
    shape = [abs(size) for size in declared]
    if free := [axis for axis, size in enumerate(declared) if size == -1]:
        shape[free[-1]] = count // (math.prod(shape) or 1)
    if math.prod(shape) != count:
        raise InvalidInput(f"{count} values cannot have the shape {list(declared)}")
    return tuple(shape)
