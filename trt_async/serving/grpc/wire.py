"""The outermost layer of protobuf's encoding, so that tensors can bypass its classes.

Those copy a field of bytes on the way in and again on the way out. A message is a series of fields
in any order, so the large ones can be cut out before it is parsed, or appended once it is written.
"""

from collections.abc import Sequence

from trt_async.errors import InvalidInput

Piece = bytes | memoryview

MAX_FIELDS = 4096  # A request has one or two for each tensor and parameter.

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def cut(message: bytes, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without its delimited fields of that number, and views of their contents."""
    view, at = memoryview(message), 0
    kept: list[memoryview] = []
    contents: list[memoryview] = []
    while at < len(message):
        if len(kept) + len(contents) == MAX_FIELDS:
            raise InvalidInput(f"the request has over {MAX_FIELDS} fields")
        tag, start = _read_varint(message, at)
        if tag & 7 == _DELIMITED:
            size, start = _read_varint(message, start)
            end = start + size
        elif tag & 7 == _VARINT:
            _, end = _read_varint(message, start)
        elif tag & 7 in _FIXED_SIZES:
            end = start + _FIXED_SIZES[tag & 7]
        else:
            raise InvalidInput(f"the request is not protobuf: it has the wire type {tag & 7}")
        if end > len(message):
            raise InvalidInput("the request is cut short")
        if tag == number << 3 | _DELIMITED:
            contents.append(view[start:end])
        else:
            kept.append(view[at:end])
        at = end
    return b"".join(kept), contents


def field(number: int, contents: Sequence[Piece]) -> list[Piece]:
    """A delimited field, still in pieces."""
    return [_varint(number << 3 | _DELIMITED) + _varint(sum(map(len, contents))), *contents]


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise InvalidInput("the request is not protobuf: a number has no end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
