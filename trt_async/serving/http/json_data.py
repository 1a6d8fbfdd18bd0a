"""A tensor's values as JSON text, a piece at a time.

A JSON library holds the GIL until it is done, so a thread would not spare the loop, and it makes
an object of every value. Taken in pieces, a tensor costs the loop one short turn after another,
and little memory beyond its own.
"""

import json
import math
import re
import struct
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np
from anyio.lowlevel import checkpoint
from numpy.typing import NDArray

from trt_async.errors import InvalidInput
from trt_async.events import Shape

PIECE = 1 << 16  # Bytes of text read in one turn.
_VALUES = 1 << 12  # Values written in one turn.

# JSON cannot spell these three values, but Python's clients write them without quotes.
_NOT_FINITE = re.compile(rb"NaN|-?Infinity")
_FLOATS = msgspec.json.Decoder(list[float | Literal["NaN", "Infinity", "-Infinity"]])
_INTEGERS = msgspec.json.Decoder(list[int])
_BOOLEANS = msgspec.json.Decoder(list[bool])
_FITS_ANY = float(np.finfo(np.float16).max)

_BLANK_BRACKETS = bytes.maketrans(b"[]", b"  ")
_STEPS = bytes.maketrans(b"[]", b"\x01\xff")  # As int8, what each adds to the depth.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]"))
_SPACE = b" \t\r\n"
_STRAY_VALUE = re.compile(rb"\[(?<=[^\[,]\[)|\][^\],]")
_STRAY_COMMA = re.compile(rb"\[,|,[,\]]")


def size_of(span: range, dtype: np.dtype[Any], shape: Shape) -> int:
    """The bytes that ``read`` allocates. A shape that the text is too short to fill is refused."""
    count = math.prod(shape)
    if count > len(span) // 2:
        raise mismatch(shape)
    return count * dtype.itemsize


async def read(body: bytes, span: range, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
    """``span`` is from an opening bracket to a closing one. As in Triton, any nesting will do."""
    count = size_of(span, dtype, shape) // dtype.itemsize
    nested = (
        body.find(b"[", span.start + 1, span.stop) >= 0
        or body.find(b"]", span.start, span.stop - 1) >= 0
    )
    tensor = np.empty(count, dtype)
    depth = filled = 0
    for index, piece in enumerate(_pieces(body, span)):
        if index:
            await checkpoint()
        text = piece.removesuffix(b",")
        if nested or not count:
            depth = _depth_after(b"," + piece if index else piece, depth, empty=not count)
            text = text.translate(_BLANK_BRACKETS)
        else:
            text = text.removeprefix(b"[").removesuffix(b"]")
        values = _values(text if count else text.replace(b",", b""), dtype)
        if filled + len(values) > count or (count and not len(values)):
            raise mismatch(shape)
        tensor[filled : filled + len(values)] = values
        filled += len(values)
    if filled != count:
        raise mismatch(shape)
    return tensor


async def write(tensor: NDArray[Any]) -> list[bytes]:
    """The values, flat, without the brackets around them."""
    flat, pieces = tensor.reshape(-1), []
    for start in range(0, flat.size, _VALUES):
        if start:
            await checkpoint()
        values = flat[start : start + _VALUES].tolist()
        text = msgspec.json.encode(values)
        if b"n" in text:  # msgspec writes null for both NaN and infinity.
            text = json.dumps(values, separators=(",", ":")).encode()
        pieces.append((b"," if start else b"") + text[1:-1])
    return pieces


def _depth_after(piece: bytes, depth: int, *, empty: bool) -> int:
    """Check the nesting of a piece, which blanking its brackets would hide, and return the depth.

    Only the last piece ends with a bracket.
    """
    tight = piece.translate(None, _SPACE)
    steps = np.frombuffer(tight.translate(_STEPS, _NOT_BRACKETS), np.int8)
    depths = np.append(depth, depth + np.cumsum(steps))
    last = tight.endswith(b"]")
    if (
        not depths[1 : -1 if last else None].all()
        or (last and depths[-1])
        or _STRAY_VALUE.search(tight)
        or (empty and _STRAY_COMMA.search(tight))
    ):
        raise InvalidInput("its data is not valid JSON")
    return int(depths[-1])


def _pieces(body: bytes, span: range) -> Iterator[bytes]:
    start = span.start
    while span.stop - start > PIECE:
        end = body.rfind(b",", start, start + PIECE) + 1
        if not end:
            raise InvalidInput(f"its data goes on for {PIECE} bytes without a comma")
        yield body[start:end]
        start = end
    yield body[start : span.stop]


def _values(text: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        if dtype.kind in "biu":
            decoder = _BOOLEANS if dtype.kind == "b" else _INTEGERS
            numbers = decoder.decode(b"[%b]" % text)
            if dtype != np.uint64:
                return _narrowed(np.array(numbers, np.int64), dtype)
            if (least := min(numbers, default=0)) < 0:  # NumPy 1 would wrap it.
                raise OverflowError(least)
            return np.array(numbers, dtype)
        if b"N" in text or b"I" in text:
            quoted = _NOT_FINITE.sub(rb'"\g<0>"', text)
            wide = np.array(_FLOATS.decode(b"[%b]" % quoted), np.float64)
        else:  # NumPy takes over twice as long to convert a list.
            floats = _FLOATS.decode(b"[%b]" % text)
            wide = np.frombuffer(struct.pack(f"{len(floats)}d", *floats), np.float64)
    except (OverflowError, msgspec.ValidationError) as error:
        reason = str(error).partition(" - at ")[0]  # The position is in the piece, not the tensor.
        reason = reason.replace("float | str", "float")  # The strings are of our own making.
        raise InvalidInput(f"a value does not fit {dtype}: {reason}") from None
    except msgspec.DecodeError:
        raise InvalidInput("its data is not valid JSON") from None
    if np.abs(wide).max(initial=0) <= _FITS_ANY:  # The usual case, which cannot overflow.
        return wide
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
        lost = np.isfinite(wide) & ~np.isfinite(narrow)
    if lost.any():
        raise InvalidInput(f"a value does not fit {dtype}: {wide[lost][0]}")
    return narrow


def _narrowed(whole: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any]:
    """NumPy 1 would wrap a value that does not fit, with only a warning."""
    narrow = whole.astype(dtype, copy=False)
    if narrow is not whole and (lost := narrow != whole).any():
        raise InvalidInput(f"a value does not fit {dtype}: {whole[lost][0]}")
    return narrow


def mismatch(shape: Shape) -> InvalidInput:
    return InvalidInput(
        f"its data does not match the shape {list(shape)}: expected {math.prod(shape)} values"
    )
