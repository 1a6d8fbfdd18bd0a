"""Runs the services under ``grpc.aio``."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import grpc

from trt_async.errors import InvalidInput, Unavailable
from trt_async.serving.access import OPEN, Access
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.calls import Calls
from trt_async.serving.grpc.messages import size_limit
from trt_async.serving.grpc.services import Services
from trt_async.serving.interface import Models, NotFound

COMPRESSION_LEVELS = ("none", "low", "medium", "high")  # In gRPC's own order.

_LEAST_LIMIT = 1 << 20  # So that a request of the wrong shape is told so, and not that it is large.
_UNKNOWN_LIMIT = 64 << 20  # For models that have yet to be loaded.
_PROTOBUF_LIMIT = 2**31 - 1
_LONGEST_MS = 2**31 - 1  # gRPC's options are C ints.


@asynccontextmanager
async def serving_grpc(
    models: Models,
    budget: Budget,
    host: str,
    port: int,
    *,
    max_body: int | None = None,
    fixed_models: bool = False,
    read_timeout: float = 30,
    write_timeout: float = 30,
    drain: float = 25,
    compression: str = "none",
    access: Access = OPEN,
    max_calls: int = 4096,
    max_streams: int = 256,
) -> AsyncIterator[int]:
    """Serve on asyncio, and give the port. Other processes may listen on it too, on Linux.

    gRPC has one limit on a message's size, which is set here for good. Without ``max_body`` it is
    the most that any of the models needs and, unless they are ``fixed_models``, at least 64 MiB.
    On exit, calls have ``drain`` seconds to finish, unless the exit is by an exception.
    """
    if compression not in COMPRESSION_LEVELS:
        raise InvalidInput(f"compression must be one of {COMPRESSION_LEVELS}, got {compression!r}")
    least = _LEAST_LIMIT if fixed_models else _UNKNOWN_LIMIT
    limit = min(max_body or max(least, await _largest(models)), budget.limit, _PROTOBUF_LIMIT)
    calls = Calls(
        budget,
        max_message=limit,
        max_calls=max_calls,
        max_streams=max_streams,
        read_timeout=read_timeout,
        write_timeout=write_timeout,
    )
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_receive_message_length": limit,  # It holds after decompression too.
        "grpc.max_concurrent_streams": max_calls,
        # Otherwise each connection that once sent a large message keeps a buffer of megabytes.
        "grpc.experimental.tcp_max_read_buffer_size": 256 << 10,
        "grpc.default_compression_level": COMPRESSION_LEVELS.index(compression),
        "grpc.server_handshake_timeout_ms": round(min(read_timeout * 1000, _LONGEST_MS)),
        # These find a client that has vanished, or that has stopped reading its socket.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_permit_without_calls": 1,
        # A client may send pings of its own as often as it likes.
        "grpc.http2.max_ping_strikes": 0,
    }
    server = grpc.aio.server(
        handlers=Services(models, calls).handlers(), options=[*options.items()]
    )
    try:
        port = server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError as error:
        raise Unavailable(f"cannot listen for gRPC on {host} port {port}") from error
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
    calls.port = port
    watchdog = asyncio.create_task(calls.enforce_limits())
    try:
        await server.start()
        yield port
        calls.draining.set()
        await server.stop(drain)
    finally:
        with anyio.CancelScope(shield=True):
            await server.stop(None)
            watchdog.cancel()
            with suppress(asyncio.CancelledError):
                await watchdog


async def _largest(models: Models) -> int:
    limits = [0]
    for model in await models.index(ready_only=True):
        with suppress(NotFound):  # It has been unloaded since.
            limits.append(size_limit(models.find(model["name"], int(model.get("version", 0)))))
    return max(limits)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each answer whose client left while it was being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
