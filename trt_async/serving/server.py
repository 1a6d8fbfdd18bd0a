"""Runs an app under uvicorn, until a signal."""

import asyncio
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import anyio
import uvicorn
from starlette.types import Message, Receive, Scope, Send

from trt_async.errors import Closed, Unavailable
from trt_async.gates import Report
from trt_async.serving.app import InferenceApp
from trt_async.serving.refusals import refusal


def run(
    app: InferenceApp, host: str, port: int, drain: int, announce: Callable[[str], None]
) -> Report | None:
    """Return the run's report, or None if it was stopped while it loaded.

    The lifespan is run here, since uvicorn would turn a bad model's error into a traceback.
    """
    config = uvicorn.Config(
        partial(_answer, app),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=drain,
    )
    server = _Server(config)
    keep_heap_warm()

    async def serve(listener: socket.socket) -> Report | None:
        harness = None

        def stop(number: int) -> None:
            if harness is None:
                loading.cancel()
            server.handle_exit(number, None)
            if server.force_exit:  # A second Ctrl-C. The harness would still run its whole queue.
                for task in server.server_state.tasks:
                    task.cancel()

        with anyio.CancelScope() as loading:
            _on_signals(stop)
            async with app.lifespan():
                harness = app.harness
                with _claiming(host, port):  # Two servers may bind a port, until one listens.
                    listener.listen()
                shown = f"[{host}]" if ":" in host else host
                announce(f"http://{shown}:{listener.getsockname()[1]}")
                await server.serve([listener])
        return harness.report() if harness else None

    # asyncio turns Nagle's algorithm off only on a socket that says it is TCP.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener,
        asyncio.Runner(loop_factory=config.get_loop_factory()) as loop,
    ):
        # Before the models load, which may take minutes, so that a port in use is told at once.
        with _claiming(host, port):
            # On Windows, SO_REUSEADDR would let a second server take a port that is in use.
            option = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
            listener.setsockopt(socket.SOL_SOCKET, option, 1)
            listener.bind((host, port))
        return loop.run(serve(listener))


def _on_signals(stop: Callable[[int], None]) -> None:
    loop = asyncio.get_running_loop()
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):  # The last is Ctrl-Break, on Windows.
        if number := getattr(signal, name, None):
            try:
                loop.add_signal_handler(number, stop, number)
            except NotImplementedError:  # The loops of Windows have none.
                signal.signal(number, partial(_relay, loop, stop))


def _relay(
    loop: asyncio.AbstractEventLoop, stop: Callable[[int], None], number: int, frame: object
) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(stop, number)


def keep_heap_warm() -> None:
    """Stop glibc from handing each body's pages back to the kernel, to fault them in again.

    It keeps twice the largest block that it has seen freed, up to 32 MiB. This one is not touched.
    That retunes the whole process, so it is done only in a process of our own.
    """
    bytes(30 << 20)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """``run`` has them from start to end, so that none is lost as they change hands."""
        yield


async def _answer(app: InferenceApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Only the end of a drain cancels a request. uvicorn would give it a traceback and a 500."""
    begun = False

    def sending(message: Message) -> Awaitable[None]:
        nonlocal begun
        begun = True
        return send(message)

    try:
        await app(scope, receive, sending)
    except asyncio.CancelledError:
        if not begun:
            await refusal(Closed("the server is shutting down"))(scope, receive, send)


@contextmanager
def _claiming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot listen on {host} port {port}: {error.strerror}") from error
