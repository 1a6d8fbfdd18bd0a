"""Runs an app under uvicorn, until a signal."""

import asyncio
import signal
import socket
from collections.abc import Callable

import anyio
import uvicorn

from trt_async.errors import Unavailable
from trt_async.gates import Report
from trt_async.serving.app import InferenceApp


def run(
    app: InferenceApp, host: str, port: int, drain: int, announce: Callable[[str], None]
) -> Report | None:
    """Return the run's report, or None if it was stopped while it loaded.

    The lifespan is run here, since uvicorn would turn a bad model's error into a traceback.
    """
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=drain,
    )
    server = uvicorn.Server(config)

    async def serve(listener: socket.socket) -> Report | None:
        harness = None
        with anyio.CancelScope() as loading:
            # Once it serves, uvicorn takes the signals, drains, and then sends them on to here.
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(
                    number, lambda: None if server.started else loading.cancel()
                )
            async with app.lifespan():
                harness = app.harness
                listener.listen()
                shown = f"[{host}]" if ":" in host else host
                announce(f"http://{shown}:{listener.getsockname()[1]}")
                await server.serve([listener])
        return harness.report() if harness else None

    with (
        _bind(host, port) as listener,
        asyncio.Runner(loop_factory=config.get_loop_factory()) as loop,
    ):
        return loop.run(serve(listener))


def _bind(host: str, port: int) -> socket.socket:
    """Before the models load, which may take minutes, so that a port in use is told at once."""
    # asyncio turns Nagle's algorithm off only on a socket that says it is TCP.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise Unavailable(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener
