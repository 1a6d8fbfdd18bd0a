"""Bodies in and out of ASGI. Starlette's request and response objects cost too much for this."""

from collections.abc import Sequence

import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from trt_async.errors import InvalidInput

JSON_SIZE = b"inference-header-content-length"

_LARGE = 1 << 22  # From here on, to join a body is worth a thread. The join releases the GIL.


def size_in(headers: dict[bytes, bytes], name: bytes) -> int | None:
    value = headers.get(name)
    if value is None:
        return None
    if not value.isdigit() or len(value) > 20:
        raise InvalidInput(f"the header {name.decode()} must be a number of bytes")
    return int(value)


async def read(headers: dict[bytes, bytes], receive: Receive, limit: int) -> bytes:
    if headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise HTTPException(415, "a compressed body is not supported: send it as it is")
    if (size_in(headers, b"content-length") or 0) > limit:
        raise _too_large(limit)
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, more = message.get("body", b""), message.get("more_body", False)
        size += len(chunk)
        if size > limit:  # A chunked body declares no length.
            raise _too_large(limit)
        if chunk:  # Then a body that came whole is not copied.
            chunks.append(chunk)
    return b"".join(chunks) if size < _LARGE else await anyio.to_thread.run_sync(b"".join, chunks)


async def write(send: Send, parts: Sequence[bytes | memoryview], json_size: int | None) -> None:
    size = sum(map(len, parts))
    kind = b"application/json" if json_size is None else b"application/octet-stream"
    headers = [(b"content-length", b"%d" % size), (b"content-type", kind)]
    if json_size is not None:
        headers.append((JSON_SIZE, b"%d" % json_size))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if size < _LARGE:
        await send({"type": "http.response.body", "body": b"".join(parts)})
        return
    for part in parts:  # In slices, so that the server can wait for a slow reader.
        for start in range(0, len(part), _LARGE):
            chunk = bytes(part[start : start + _LARGE])
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"the body is over the limit of {limit} bytes")
