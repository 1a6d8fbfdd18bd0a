"""The content codings gzip and deflate. zlib releases the GIL, so large bodies go to a thread."""

import io
import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import anyio.to_thread
from anyio.lowlevel import RunVar
from starlette.exceptions import HTTPException

from trt_async.errors import InvalidInput
from trt_async.serving.interface import TooLarge

T = TypeVar("T")

# Less than this crosses a new connection in one round trip, compressed or not.
WORTHWHILE = 1 << 14

_WINDOWS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_EITHER = 32 + zlib.MAX_WBITS  # Like Triton, believe the stream's own header.
_INLINE = 1 << 14  # Up to this many bytes take less time than a hand-over to a thread.
_STEP = 1 << 18
_OFFER = re.compile(rb"\s*(gzip|deflate)\s*(?:;\s*q=([01](?:\.\d*)?)\s*)?")

# malloc keeps a heap for each thread, which the budget does not count. So we use only a few.
_THREADS = 4
_limiter = RunVar[anyio.CapacityLimiter]("compression")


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

    return work() if sum(map(len, parts)) <= _INLINE else await _in_thread(work)


async def decompress(body: bytes, limit: int, take: Callable[[int], Awaitable[None]]) -> bytes:
    """Decompress in steps and call ``take`` before each, so that a zip bomb is stopped early."""
    stream, plain, offset, taken = zlib.decompressobj(_EITHER), io.BytesIO(), 0, 0
    while not stream.eof:
        first = not offset
        step = min(max(4 * plain.tell(), _INLINE), _STEP)
        if not (data := stream.unconsumed_tail):
            data = body[offset : offset + step]
            offset += len(data)
        most = min(step, limit + 1 - plain.tell())
        if (more := plain.tell() + most - taken) > 0:
            await take(more)
            taken += more
        work = partial(stream.decompress, data, most)
        try:
            size = plain.write(work() if first else await _in_thread(work))
        except zlib.error as error:
            raise InvalidInput(f"the body cannot be decompressed: {error}") from None
        if not (data or size or stream.eof):
            raise InvalidInput("the body cannot be decompressed: it is cut short")
        if plain.tell() > limit:
            raise TooLarge(f"once decompressed, the body is over the limit of {limit} bytes")
    if stream.unused_data or offset < len(body):
        raise InvalidInput("the body goes on after the end of its compressed stream")
    return plain.getvalue()


async def _in_thread(work: Callable[[], T]) -> T:
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    return await anyio.to_thread.run_sync(work, limiter=limiter)


@lru_cache(maxsize=16)
def _preferred(accept_encoding: bytes) -> bytes | None:
    offers = filter(None, map(_OFFER.fullmatch, accept_encoding.lower().split(b",")))
    weights = {offer[1]: float(offer[2] or 1) for offer in offers}
    best = max(weights, key=weights.__getitem__, default=None)
    return best if best and weights[best] else None
