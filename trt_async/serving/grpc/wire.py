"""The outermost layer of protobuf's encoding, so that tensors can bypass its classes.

Those copy a field of bytes on the way in and again on the way out. A message is a series of fields
in any order, so the large ones can be cut out before it is parsed, or appended once it is written.
"""

from functools import lru_cache

from trt_async.errors import InvalidInput

Piece = bytes | memoryview

MAX_FIELDS = 4096  # A request has one or two for each tensor and parameter.

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def cut(message: Piece, *numbers: int) -> tuple[bytes, dict[int, list[memoryview]]]:
    """The message without its delimited fields of those numbers, and views of their contents."""
    view, at, length = memoryview(message), 0, len(message)
    kept: list[memoryview] = []
    contents: dict[int, list[memoryview]] = {number: [] for number in numbers}
    for _ in range(MAX_FIELDS + 1):
        if at == length:
            return b"".join(kept), contents
        tag, start, end = field_at(message, at)
        if tag & 7 == _DELIMITED and tag >> 3 in contents:
            contents[tag >> 3].append(view[start:end])
        else:
            kept.append(view[at:end])
        at = end
    raise InvalidInput(f"the request has over {MAX_FIELDS} fields")


def field_at(message: Piece, at: int) -> tuple[int, int, int]:
    """A field's tag, and where its value starts and ends."""
    tag, start = _read_varint(message, at)
    if (kind := tag & 7) == _DELIMITED:
        size, start = _read_varint(message, start)
        end = start + size
    elif kind == _VARINT:
        _, end = _read_varint(message, start)
    elif kind in _FIXED_SIZES:
        end = start + _FIXED_SIZES[kind]
    else:
        raise InvalidInput(f"the request is not protobuf: it has the wire type {kind}")
    if end > len(message):
        raise InvalidInput("the request is cut short")
    return tag, start, end


@lru_cache(maxsize=1024)
def prefix(number: int, size: int) -> bytes:
    """What goes before the contents of a delimited field."""
    return _varint(number << 3 | _DELIMITED) + _varint(size)


def _read_varint(message: Piece, at: int) -> tuple[int, int]:
    if at < len(message) and (value := message[at]) < 0x80:  # Nearly all are this short.
        return value, at + 1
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
