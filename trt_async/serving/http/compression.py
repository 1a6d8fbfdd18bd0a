"""The content codings gzip and deflate. zlib releases the GIL, so large bodies go to a thread."""

import io
import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache

import anyio.to_thread
from starlette.exceptions import HTTPException

from trt_async.errors import InvalidInput
from trt_async.serving.interface import TooLarge

# Less than this crosses a new connection in one round trip, compressed or not.
WORTHWHILE = 1 << 14

_WINDOWS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_EITHER = 32 + zlib.MAX_WBITS  # Like Triton, believe the stream's own header.
_INLINE = 1 << 14  # Up to this many bytes take less time than a hand-over to a thread.
_STEP = 1 << 20
_OFFER = re.compile(rb"\s*(gzip|deflate)\s*(?:;\s*q=([01](?:\.\d*)?)\s*)?")


def is_compressed(content_encoding: bytes) -> bool:
    coding = content_encoding.lower()
    if coding in (b"", b"identity"):
        return False
    if coding.removeprefix(b"x-") not in _WINDOWS:
        raise HTTPException(
            415,
            f"a body compressed with {coding.decode('latin-1')!r} is not supported: "
            "use gzip or deflate",
            {"accept-encoding": "gzip, deflate"},
        )
    return True


def choose(accept_encoding: bytes, size: int, *, text: bool) -> bytes | None:
    """The coding for an answer, if any.

    A client that names one coding, or gives weights, has asked for it. A plain list is what HTTP
    libraries send unasked, so it is taken up only for long text: binary tensors barely shrink.
    """
    asked = b"," not in accept_encoding or b";" in accept_encoding
    return _preferred(accept_encoding) if asked or (text and size >= WORTHWHILE) else None


async def compress(parts: Sequence[bytes | memoryview], coding: bytes) -> list[bytes]:
    def work() -> list[bytes]:
        stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOWS[coding])
        return [*map(stream.compress, parts), stream.flush()]

    return work() if sum(map(len, parts)) <= _INLINE else await anyio.to_thread.run_sync(work)


async def decompress(body: bytes, limit: int, take: Callable[[int], Awaitable[None]]) -> bytes:
    """Decompress in steps and call ``take`` for each, so that a zip bomb is stopped early."""
    stream, plain, offset = zlib.decompressobj(_EITHER), io.BytesIO(), 0
    while not stream.eof:
        first = not offset
        step = _INLINE if first else _STEP
        if not (data := stream.unconsumed_tail):
            data = body[offset : offset + step]
            offset += len(data)
        most = min(step, limit + 1 - plain.tell())
        try:
            if first:
                piece = stream.decompress(data, most)
            else:
                piece = await anyio.to_thread.run_sync(stream.decompress, data, most)
        except zlib.error as error:
            raise InvalidInput(f"the body cannot be decompressed: {error}") from None
        if not (data or piece or stream.eof):
            raise InvalidInput("the body cannot be decompressed: it is cut short")
        if plain.tell() + len(piece) > limit:
            raise TooLarge(f"once decompressed, the body is over the limit of {limit} bytes")
        await take(len(piece))
        plain.write(piece)
    if stream.unused_data or offset < len(body):
        raise InvalidInput("the body goes on after the end of its compressed stream")
    return plain.getvalue()


@lru_cache(maxsize=16)
def _preferred(accept_encoding: bytes) -> bytes | None:
    offers = filter(None, map(_OFFER.fullmatch, accept_encoding.lower().split(b",")))
    weights = {offer[1]: float(offer[2] or 1) for offer in offers}
    best = max(weights, key=weights.__getitem__, default=None)
    return best if best and weights[best] else None
