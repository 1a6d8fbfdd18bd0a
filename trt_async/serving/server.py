"""The engine's process: answers on its ports at once, loads the models, and serves them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import NamedTuple

import anyio

from trt_async._tasks import unwrapping_task_group
from trt_async.errors import Error, InvalidInput, Unavailable
from trt_async.gates import Report
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import listeners, transports
from trt_async.serving.frontends.process_settings import new_loop, tune_process
from trt_async.serving.frontends.processes import can_spawn
from trt_async.serving.frontends.settings import Endpoints, Settings
from trt_async.serving.frontends.shutdown import Shutdown, on_signals
from trt_async.serving.frontends.supervisor import Supervisor
from trt_async.serving.models import ServedModels

__all__ = ["Ports", "check_ports", "run"]


class Ports(NamedTuple):
    """0 takes a free port, and None leaves that service out."""

    http: int
    grpc: int | None = None
    metrics: int | None = None


def check_ports(ports: Ports) -> None:
    if len(fixed := [port for port in ports if port]) > len(set(fixed)):
        raise InvalidInput(f"HTTP, gRPC and metrics each need a port of their own, got {fixed}")


def run(
    open_models: Callable[[], AbstractAsyncContextManager[ServedModels]],
    host: str,
    ports: Ports,
    workers: int,
    settings: Settings,
    announce: Callable[[ServedModels, Ports], None],
) -> Report | None:
    """Return the run's report, or None if it was stopped while it loaded.

    ``open_models`` gives models that have not been started, and ``announce`` is called once they
    are ready. ``workers`` is the number of front ends. With 0, this process parses the requests.
    """
    if workers and not can_spawn():
        raise Unavailable("processes cannot share a listener on this system, so use --workers 0")
    tune_process(handles_bodies=not workers)
    shutdown = Shutdown()

    async def answer(models: ServedModels, on_listening: Callable[[], None]) -> None:
        if grpc:
            listeners.release(grpc)
        if supervisor:
            await supervisor.serve(models, on_listening)
        else:
            how = (Budget(settings.budget), endpoints, settings, shutdown, on_listening)
            await transports.serve(models, *how, is_loading=models.is_loading)

    async def when_ready(models: ServedModels) -> None:
        if supervisor:
            await supervisor.settle()
        if not shutdown.draining.is_set():
            announce(models, bound)

    async def serve() -> Report | None:
        models = None

        def stop(number: int) -> None:
            if models is None:
                opening.cancel()
            shutdown.on_signal(number)

        with anyio.CancelScope() as opening:
            on_signals(stop)
            async with open_models() as models, models.running(start=False):
                await _answer_while_loading(models, answer, when_ready, shutdown)
        return None if models is None or models.starting else models.report()

    with ExitStack() as stack:

        def claim(port: int) -> socket.socket:
            return stack.enter_context(listeners.claim(host, port))

        http = claim(ports.http)
        grpc, metrics = (None if port is None else claim(port) for port in ports[1:])
        for listener in filter(None, (http, metrics)):
            listeners.listen(listener)  # A probe waits here for the moment until a front end is up.
        others = (each.getsockname()[1] if each else None for each in (grpc, metrics))
        bound = Ports(http.getsockname()[1], *others)
        endpoints = Endpoints(http, metrics, grpc.getsockname()[:2] if grpc else None)
        supervisor = None
        if workers:
            supervisor = stack.enter_context(Supervisor(workers, endpoints, settings, shutdown))
        return stack.enter_context(asyncio.Runner(loop_factory=new_loop)).run(serve())


async def _answer_while_loading(
    models: ServedModels,
    answer: Callable[[ServedModels, Callable[[], None]], Awaitable[None]],
    when_ready: Callable[[ServedModels], Awaitable[None]],
    shutdown: Shutdown,
) -> None:
    """Return when the transports have stopped. A load that fails stops them, and is then raised."""
    listening = asyncio.Event()
    failure: Error | None = None

    async def load() -> None:
        nonlocal failure
        try:
            await models.start()
        except Error as error:
            failure = error
            shutdown.stop(at_once=True)
        else:
            await listening.wait()
            await when_ready(models)

    async def load_until_stopped() -> None:
        async with anyio.create_task_group() as loading:
            loading.start_soon(load)
            await shutdown.draining.wait()
            loading.cancel_scope.cancel()

    async with unwrapping_task_group() as tasks:
        tasks.start_soon(load_until_stopped)
        await answer(models, listening.set)
    if failure:
        raise failure
