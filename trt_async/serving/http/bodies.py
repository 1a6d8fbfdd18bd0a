"""Reads a request's body, within its limit and the budget."""

import io

from trt_async.errors import InvalidInput
from trt_async.serving.http import compression
from trt_async.serving.http.exchanges import BUSY, READING, Exchange
from trt_async.serving.interface import TooLarge

JSON_SIZE = b"inference-header-content-length"

_LARGE = 1 << 22  # From here on a body grows in place, since a join would need room for it twice.
_MOST_CHUNKS = 64  # Likewise, since each chunk has an overhead that the budget does not count.


def size_in(headers: dict[bytes, bytes], name: bytes) -> int | None:
    value = headers.get(name)
    if value is None:
        return None
    if not value.rstrip().isdigit() or len(value) > 20:
        raise InvalidInput(f"the header {name.decode()} must be a number of bytes")
    return int(value)


async def read(exchange: Exchange, limit: int) -> bytes:
    """Read and decompress the body. Each chunk counts against the budget as soon as it arrives."""
    headers = exchange.headers
    coding = headers.get(b"content-encoding")
    compressed = coding is not None and compression.is_compressed(coding)
    if (size_in(headers, b"content-length") or 0) > limit:
        raise _too_large(limit)
    exchange.enter(READING)
    chunks, large, size, more = [], None, 0, True
    while more:
        chunk, more = await exchange.receive()
        if not chunk:  # Then a body that came whole is not copied.
            continue
        size += len(chunk)
        if size > limit:  # A chunked body declares no length.
            raise _too_large(limit)
        if size > exchange.held:
            await exchange.take(size - exchange.held)
        exchange.moved += len(chunk)
        chunks.append(chunk)
        if large or size > _LARGE or len(chunks) > _MOST_CHUNKS:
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


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is over the limit of {limit} bytes")
