"""Runs the services under ``grpc.aio``."""

import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import grpc

from trt_async._tasks import unwrapping_task_group
from trt_async.errors import InvalidInput, Unavailable
from trt_async.serving.access import OPEN, Access
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.calls import Calls
from trt_async.serving.grpc.resets import noting_creators
from trt_async.serving.grpc.services import Services
from trt_async.serving.grpc.sizes import Sizes
from trt_async.serving.grpc.uploads import KEEPALIVE, Uploads
from trt_async.serving.interface import Models

COMPRESSION_LEVELS = ("none", "low", "medium", "high")  # In gRPC's own order.

_LONGEST_MS = 2**31 - 1  # gRPC's options are C ints.
_BACKLOG = 8192  # Calls beyond ``max_calls`` that may wait for our loop to take them up.


@asynccontextmanager
async def serving_grpc(
    models: Models,
    budget: Budget,
    host: str,
    port: int,
    *,
    max_body: int | None = None,
    shared_bytes: Callable[[], int] | None = None,
    is_loading: Callable[[], bool] = bool,
    read_timeout: float = 30,
    write_timeout: float = 30,
    drain: float = 25,
    compression: str = "none",
    access: Access = OPEN,
    max_calls: int = 4096,
    max_streams: int = 256,
) -> AsyncIterator[int]:
    """Serve on asyncio, and give the port. Other processes may listen on it too, on Linux.

    A front end gives ``shared_bytes``, which tells how much of its count is not on its heap.
    The engine's process gives ``is_loading``, which tells whether a model is growing its heap.
    On exit, calls have ``drain`` seconds to finish, unless the exit is by an exception.
    """
    if compression not in COMPRESSION_LEVELS:
        raise InvalidInput(f"compression must be one of {COMPRESSION_LEVELS}, got {compression!r}")
    credentials = _credentials(access)

    sizes = Sizes(models, budget, max_body)
    uploads = Uploads(budget, sizes, shared_bytes, read_timeout, is_loading)
    calls = Calls(
        budget,
        uploads,
        access,
        max_calls=max_calls,
        max_streams=max_streams,
        write_timeout=write_timeout,
    )
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_concurrent_streams": max_calls,
        # Past these gRPC would cancel calls of any kind, whereas we refuse them with a reason.
        "grpc.server.max_pending_requests": max_calls + _BACKLOG,
        "grpc.server.max_pending_requests_hard_limit": max_calls + _BACKLOG,
        "grpc.max_receive_message_length": sizes.ceiling,
        "grpc.per_message_decompression": 0,
        # Probing would widen every call's window to 4 MiB or more, whether or not we are reading.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": uploads.window,
        "grpc.http2.max_frame_size": uploads.window,
        # Otherwise each connection that once sent a large message keeps a buffer of megabytes.
        "grpc.experimental.tcp_max_read_buffer_size": min(uploads.window, 256 << 10),
        "grpc.default_compression_level": COMPRESSION_LEVELS.index(compression),
        "grpc.server_handshake_timeout_ms": round(min(read_timeout * 1000, _LONGEST_MS)),
        # These find a client that has vanished, or that has stopped reading its socket.
        "grpc.keepalive_time_ms": KEEPALIVE * 1000,
        "grpc.keepalive_timeout_ms": KEEPALIVE * 1000,
        "grpc.http2.ping_timeout_ms": KEEPALIVE * 1000,
        "grpc.keepalive_permit_without_calls": 1,
        # A client may send pings of its own as often as it likes.
        "grpc.http2.max_ping_strikes": 0,
    }
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
    with noting_creators():
        server = grpc.aio.server(
            handlers=Services(models, calls).handlers(), options=[*options.items()]
        )
        port = _bind(server, host, port, credentials)
        async with unwrapping_task_group() as chores:
            try:
                await server.start()
                chores.start_soon(calls.enforce_limits)
                yield port
                calls.draining.set()
                await server.stop(drain)
            finally:
                with anyio.CancelScope(shield=True):
                    await server.stop(None)
                chores.cancel_scope.cancel()


def _credentials(access: Access) -> Any:
    if access.certificate is None:
        return None
    chain, key = access.certificate, access.private_key or access.certificate
    try:
        # gRPC would say only that it cannot bind. The password keeps OpenSSL from asking for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
        return grpc.ssl_server_credentials([(Path(key).read_bytes(), Path(chain).read_bytes())])
    except OSError as error:
        raise InvalidInput(
            f"cannot use the certificate {chain} with the key {key}: {error.strerror}"
        ) from None


def _bind(server: Any, host: str, port: int, credentials: Any) -> int:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if credentials:
            return int(server.add_secure_port(address, credentials))
        return int(server.add_insecure_port(address))
    except RuntimeError as error:
        raise Unavailable(f"cannot listen for gRPC on {host} port {port}") from error


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each answer whose client left while it was being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
