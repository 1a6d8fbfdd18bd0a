"""Runs the services under ``grpc.aio``."""

import asyncio
import logging
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import grpc

from trt_async._tasks import unwrapping_task_group
from trt_async.errors import InvalidInput, Unavailable
from trt_async.serving.access import OPEN, Access
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.calls import Calls
from trt_async.serving.grpc.messages import size_limit
from trt_async.serving.grpc.resets import noting_creators
from trt_async.serving.grpc.services import Services
from trt_async.serving.grpc.uploads import KEEPALIVE
from trt_async.serving.interface import Models, NotFound
from trt_async.serving.protocol import MAX_ENVELOPE

COMPRESSION_LEVELS = ("none", "low", "medium", "high")  # In gRPC's own order.

_LEAST_LIMIT = 1 << 20  # So that a request of the wrong shape is told so, and not that it is large.
_USUAL_LIMIT = 64 << 20  # For models that have yet to be loaded.
_PROTOBUF_LIMIT = 2**31 - 1
_LONGEST_MS = 2**31 - 1  # gRPC's options are C ints.
_SHARES_PORTS = sys.platform == "linux"  # Whether two servers can listen on one.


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

    gRPC has one limit on a message's size. Without ``max_body`` it is enough for the models that
    the server starts with and, unless they are ``fixed_models``, at least 64 MiB.
    On exit, calls have ``drain`` seconds to finish, unless the exit is by an exception.
    """
    if compression not in COMPRESSION_LEVELS:
        raise InvalidInput(f"compression must be one of {COMPRESSION_LEVELS}, got {compression!r}")
    credentials = _credentials(access)

    def limit_for(largest: int) -> int:
        least = max(_LEAST_LIMIT, budget.limit // 16) if fixed_models else _USUAL_LIMIT
        wanted = max_body or max(min(least, _USUAL_LIMIT) + MAX_ENVELOPE, largest)
        return min(wanted, budget.limit, _PROTOBUF_LIMIT)

    calls = Calls(
        budget,
        access,
        max_message=limit_for(await _largest(models) if await models.is_ready() else 0),
        max_calls=max_calls,
        max_streams=max_streams,
        read_timeout=read_timeout,
        write_timeout=write_timeout,
    )
    uploads, handlers = calls.uploads, Services(models, calls).handlers()
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_concurrent_streams": max_calls,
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
    servers: list[Any] = []

    async def listen(port: int) -> int:
        limit = ("grpc.max_receive_message_length", uploads.max_message)  # Also once decompressed.
        server = grpc.aio.server(handlers=handlers, options=[*options.items(), limit])
        port = _bind(server, host, port, credentials)
        servers.append(server)
        await server.start()
        return port

    async def raise_limit() -> None:
        """A server's limit is fixed, so a second one takes over if the models need more."""
        await models.until_started()
        if (limit := limit_for(await _largest(models))) > uploads.max_message:
            uploads.max_message = limit
            if not _SHARES_PORTS:
                await servers[0].stop(None)
            with anyio.CancelScope(shield=True):  # A server that is half started cannot be stopped.
                await listen(port)
            # Its clients move over. gRPC can lose a call that arrives just now, until this ends.
            await servers[0].stop(drain)

    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
    with noting_creators():
        async with unwrapping_task_group() as chores:
            try:
                port = await listen(port)
                chores.start_soon(calls.enforce_limits)
                chores.start_soon(raise_limit)
                yield port
                calls.draining.set()
                await asyncio.gather(*(server.stop(drain) for server in servers))
            finally:
                with anyio.CancelScope(shield=True):
                    for server in servers:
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


async def _largest(models: Models) -> int:
    limits = [0]
    for model in await models.index(ready_only=True):
        with suppress(NotFound, Unavailable):  # It has been unloaded since.
            limits.append(size_limit(models.find(model["name"], int(model.get("version", 0)))))
    return max(limits)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each answer whose client left while it was being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
