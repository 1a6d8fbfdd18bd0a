"""Bodies in and out of ASGI. Starlette's request and response objects cost too much for this."""

import io
from collections.abc import Iterator, Sequence

from starlette.exceptions import HTTPException
from starlette.responses import Response

from trt_async.errors import InvalidInput
from trt_async.serving.http import compression
from trt_async.serving.http.exchanges import BUSY, READING, WRITING, Exchange
from trt_async.serving.http.watchdog import CLIENT_LEFT
from trt_async.serving.interface import TooLarge

JSON_SIZE = b"inference-header-content-length"

Parts = Sequence[bytes | memoryview]
Reply = tuple[int, list[tuple[bytes, bytes]], Parts]  # The status, the headers and the body.

_LARGE = 1 << 22  # From here on a body grows in place, since a join would need room for it twice.
_BUFFERED = 1 << 16  # Bytes that an ASGI server buffers without waiting for the client.
_SLICE = 1 << 18


def size_in(headers: dict[bytes, bytes], name: bytes) -> int | None:
    value = headers.get(name)
    if value is None:
        return None
    if not value.isdigit() or len(value) > 20:
        raise InvalidInput(f"the header {name.decode()} must be a number of bytes")
    return int(value)


async def read(exchange: Exchange, limit: int) -> bytes:
    """Read and decompress the body. Each chunk counts against the budget as soon as it arrives."""
    headers = exchange.headers
    coding = headers.get(b"content-encoding")
    compressed = coding is not None and compression.is_compressed(coding)
    exchange.declared = size_in(headers, b"content-length") or 0
    if exchange.declared > limit:
        raise _too_large(limit)
    exchange.enter(READING)
    chunks, large, size, more = [], None, 0, True
    while more:
        message = await exchange.receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(CLIENT_LEFT, "the client has left")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        if not chunk:  # Then a body that came whole is not copied.
            continue
        size += len(chunk)
        if size > limit:  # A chunked body declares no length.
            raise _too_large(limit)
        if not exchange.try_to_take(len(chunk)):
            await exchange.take(len(chunk))
        exchange.moved += len(chunk)
        chunks.append(chunk)
        if size > _LARGE:
            large = large or io.BytesIO()
            large.writelines(chunks)
            chunks.clear()
    exchange.enter(BUSY)
    body = large.getvalue() if large else b"".join(chunks)
    if compressed:
        chunks.clear()
        body = await compression.decompress(body, limit, exchange.take)
        exchange.hold(len(body))
    return body


async def write(exchange: Exchange, reply: Reply) -> int:
    """Send the reply and return its status. The body counts against the budget until it is sent."""
    status, headers, parts = reply
    size, send = sum(map(len, parts)), exchange.send
    exchange.hold(size)
    exchange.enter(WRITING)
    headers.append((b"content-length", b"%d" % size))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if size <= _BUFFERED:
        await send({"type": "http.response.body", "body": b"".join(parts)})
        return status
    # A server waits for a slow reader before a message, not after, so the last one is empty.
    for chunk in _slices(parts):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        exchange.moved += len(chunk)
    await send({"type": "http.response.body", "body": b""})
    return status


def reply_of(response: Response) -> Reply:
    headers = [header for header in response.raw_headers if header[0] != b"content-length"]
    return response.status_code, headers, [response.body]


def _slices(parts: Parts) -> Iterator[bytes]:
    pieces: list[memoryview] = []
    room = _SLICE
    for part in parts:
        rest = memoryview(part)
        while len(rest) >= room:
            yield b"".join((*pieces, rest[:room]))
            rest, pieces, room = rest[room:], [], _SLICE
        pieces.append(rest)
        room -= len(rest)
    if room < _SLICE:
        yield b"".join(pieces)


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is over the limit of {limit} bytes")
