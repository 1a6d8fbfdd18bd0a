"""A BYTES tensor as JSON text, a piece at a time, for the same reasons as in ``json_data``.

A string may hold brackets and quotes, so the end of an array of them can be found only by reading
it. It is read straight into its binary form, which needs neither its name nor its shape.
"""

import codecs
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

import msgspec
from anyio.lowlevel import checkpoint

from trt_async.errors import InvalidInput
from trt_async.serving import strings
from trt_async.serving.strings import PREFIX, Strings

PIECE = 1 << 13  # Bytes read or written in one turn. An element costs far more than a number.

#: What comes before a string, up to its opening quote.
OPENING = re.compile(rb'[\[ \t\r\n]{0,1024}"')
_CLOSING = re.compile(rb'"((?:[ \t\r\n]{0,1024}\]){0,1024})([ \t\r\n]{0,1024},)?')
#: Whole strings, each with its comma. Most of a flat array is read by this alone.
_RUN = re.compile(rb'(?:[ \t\r\n]*"[^"\\]*(?:\\.[^"\\]*)*"[ \t\r\n]*,)+')
#: A part of a string that ends neither within an escape nor between two surrogates.
_FRAGMENT = re.compile(
    rb'(?:[^"\\]+|\\[^u]|\\u(?:[dD][89abAB]\w\w\\u|(?![dD][89abAB]))\w{4})*',
)
_TEXTS = msgspec.json.Decoder(list[str])


class Read(NamedTuple):
    data: bytearray  # In the binary form.
    size: int  # The number of strings.
    end: int  # The offset of the array's closing bracket.


async def read(body: bytes, at: int, stop: int, take: Callable[[int], Awaitable[None]]) -> Read:
    """Read the array that opens at ``at``. As in Triton, any nesting will do."""
    data, size, depth, taken, paused = bytearray(), 0, 0, 0, at

    async def pause() -> None:
        nonlocal taken, paused
        await take(len(data) - taken)
        taken, paused = len(data), at
        await checkpoint()

    while True:
        if at - paused >= PIECE:
            await pause()
        if run := _RUN.match(body, at, min(at + PIECE, stop)):
            strings.extend(data, elements := _decoded(run[0][:-1]))
            at, size = run.end(), size + len(elements)
            continue
        if not (opening := OPENING.match(body, at, stop)):
            raise _malformed()
        at, depth, start = opening.end(), depth + opening[0].count(b"["), len(data)
        data += bytes(PREFIX)
        while not (closing := _CLOSING.match(body, at, stop)):
            end = _end_of_fragment(body, at, stop)
            data += _decoded(b'"%b"' % body[at:end])[0]
            if (at := end) - paused >= PIECE:
                await pause()
        data[start : start + PREFIX] = strings.prefix(len(data) - start - PREFIX)
        at, size, depth = closing.end(), size + 1, depth - closing[1].count(b"]")
        if not depth:
            await take(len(data) - taken)
            return Read(data, size, closing.end(1) - 1)
        if depth < 0 or not closing[2]:
            raise _malformed()


async def write(tensor: Strings, count: Callable[[int], None]) -> list[bytes]:
    """The strings, flat, without the brackets around them. ``count`` is told each piece's size.

    This raises ``UnicodeDecodeError`` for bytes that JSON has no way to spell.
    """
    pieces: list[bytes] = []
    for piece in _pieces(tensor):
        count(len(piece))
        if pieces:
            await checkpoint()
        pieces.append(piece)
    return pieces


def _pieces(tensor: Strings) -> Iterator[bytes]:
    texts: list[str] = []
    comma, size = b"", 0
    for element in tensor.views():
        if texts and size + len(element) > PIECE:
            yield comma + msgspec.json.encode(texts)[1:-1]
            texts, comma, size = [], b",", 0
        if len(element) <= PIECE:
            texts.append(str(element, "utf-8"))
            size += PREFIX + len(element)
            continue
        yield comma + b'"'
        parts = (element[start : start + PIECE] for start in range(0, len(element), PIECE))
        for text in codecs.iterdecode(map(bytes, parts), "utf-8"):
            yield msgspec.json.encode(text)[1:-1]
        yield b'"'
        comma = b","
    if texts:
        yield comma + msgspec.json.encode(texts)[1:-1]


def _end_of_fragment(body: bytes, at: int, stop: int) -> int:
    limit = min(at + PIECE, stop)
    for _ in range(3):  # A character's bytes after its first all begin with the bits 10.
        if limit < stop and body[limit] >> 6 == 0b10:
            limit -= 1
    if not (fragment := _FRAGMENT.match(body, at, limit)) or fragment.end() == at:
        raise _malformed()
    return fragment.end()


def _decoded(text: bytes) -> list[bytes]:
    try:
        return [each.encode() for each in _TEXTS.decode(b"[%b]" % text)]
    except msgspec.DecodeError:
        raise _malformed() from None
    except UnicodeDecodeError:
        raise InvalidInput('a string in "data" is not UTF-8. Send it as binary data.') from None


def _malformed() -> InvalidInput:
    return InvalidInput('"data" begins with a string, but is not a valid JSON array of strings')
