"""An input's values, from its raw contents or from its typed ones. No I/O.

Protobuf would parse typed contents in one go, into as much as sixteen times their size. So they are
parsed a piece at a time, which costs the loop short turns, and little memory beyond the tensor's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from anyio.lowlevel import checkpoint
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import InferTensorContents

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.serving import strings
from trt_async.serving.grpc import wire
from trt_async.serving.interface import Tensor
from trt_async.serving.protocol import DATATYPES, view_of
from trt_async.serving.strings import BYTES, Strings

PIECE = 1 << 13  # Bytes parsed in one turn.

_FIELDS = InferTensorContents.DESCRIPTOR.fields_by_number
_NOT_VALID = "its contents are not a valid InferTensorContents"


class _Typed(NamedTuple):
    field: str  # Of InferTensorContents.
    element: type  # Of that field.
    growth: int  # The most bytes on the wire for each byte of the tensor, rounded up.


TYPED = {
    "BOOL": _Typed("bool_contents", np.bool_, 1),
    "UINT8": _Typed("uint_contents", np.uint32, 2),
    "UINT16": _Typed("uint_contents", np.uint32, 2),
    "UINT32": _Typed("uint_contents", np.uint32, 2),
    "UINT64": _Typed("uint64_contents", np.uint64, 2),
    "INT8": _Typed("int_contents", np.int32, 10),
    "INT16": _Typed("int_contents", np.int32, 5),
    "INT32": _Typed("int_contents", np.int32, 3),
    "INT64": _Typed("int64_contents", np.int64, 2),
    "FP32": _Typed("fp32_contents", np.float32, 1),
    "FP64": _Typed("fp64_contents", np.float64, 1),
    "BYTES": _Typed("bytes_contents", bytes, 1),
}


async def from_raw(contents: memoryview, dtype: np.dtype[Any], shape: Shape) -> Tensor:
    """The tensor is a view of the contents."""
    if dtype == BYTES:
        return await strings.checked(contents, shape)
    if len(contents) != (size := math.prod(shape) * dtype.itemsize):
        raise InvalidInput(f"it has {len(contents)} bytes, but its shape takes {size}")
    return view_of(contents, 0, dtype, shape)


def typed_size(parts: list[memoryview], dtype: np.dtype[Any], shape: Shape) -> int:
    """The most that ``from_typed`` allocates. Every value takes at least a byte on the wire."""
    size = sum(map(len, parts))
    count = min(math.prod(shape), size)
    return size + 2 * count if dtype == BYTES else count * dtype.itemsize


async def from_typed(parts: list[memoryview], dtype: np.dtype[Any], shape: Shape) -> Tensor:
    """Each part is an InferTensorContents. If there are several, protobuf joins their values."""
    datatype, count = DATATYPES[dtype], math.prod(shape)
    if datatype not in TYPED:
        raise InvalidInput(f"{datatype} can be sent only in raw_input_contents")
    field, element, _ = TYPED[datatype]
    data, found = bytearray(), 0
    for index, (used, values) in enumerate(each for part in parts for each in _values(part)):
        if index:
            await checkpoint()
        if not values:
            continue
        if used != field:
            raise InvalidInput(f"{datatype} belongs in {field}, not in {used}")
        if (found := found + len(values)) > count:
            continue
        if dtype == BYTES:
            strings.extend(data, values)
            continue
        wide: Any = np.fromiter(values, element, len(values))
        narrow = wide.astype(dtype, copy=False)
        if narrow is not wide and (narrow != wide).any():
            raise InvalidInput(f"a value does not fit {dtype}")
        data += narrow.data
    if found != count:
        raise InvalidInput(f"{field} has {found} values, but its shape takes {count}")
    return Strings.over(data, shape) if dtype == BYTES else np.ndarray(shape, dtype, data)


def _values(contents: memoryview) -> Iterator[tuple[str, Sequence[Any]]]:
    """The name of a field and some of its values, at least once for each piece."""
    parsed = at = 0
    while len(contents) - parsed > PIECE and at < len(contents):
        tag, start, end = wire.field_at(contents, at)
        if end - parsed > PIECE:
            yield from _parsed(contents[parsed:at])
            parsed = at
        if end - start > PIECE:
            if field := _FIELDS.get(tag >> 3):
                yield from _long_field(field, contents[start:end])
            parsed = end
        at = end
    yield from _parsed(contents[parsed:])


def _long_field(field: Any, value: memoryview) -> Iterator[tuple[str, Sequence[Any]]]:
    if field.type == field.TYPE_BYTES:
        yield field.name, [value]
        return
    has_varints = field.type not in (field.TYPE_FLOAT, field.TYPE_DOUBLE)
    while value:
        size = min(PIECE, len(value))
        while has_varints and size and value[size - 1] >= 0x80:  # The number goes on.
            size -= 1
        if not size:
            raise InvalidInput(_NOT_VALID)
        yield from _parsed(wire.prefix(field.number, size) + value[:size])
        value = value[size:]


def _parsed(piece: wire.Piece) -> list[tuple[str, Sequence[Any]]]:
    try:
        fields = InferTensorContents.FromString(piece).ListFields()
    except DecodeError:
        raise InvalidInput(_NOT_VALID) from None
    return [(field.name, values) for field, values in fields] or [("", ())]
