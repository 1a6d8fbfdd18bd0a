"""The engine's process: claims the ports, loads the models, and serves them until a signal."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial
from typing import NamedTuple

import anyio

from trt_async.errors import InvalidInput, Unavailable
from trt_async.gates import Report
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import listeners, transports
from trt_async.serving.frontends.process_settings import keep_heap_warm, new_loop, tune_process
from trt_async.serving.frontends.processes import can_spawn
from trt_async.serving.frontends.settings import Endpoints, Settings
from trt_async.serving.frontends.shutdown import Shutdown, on_signals
from trt_async.serving.frontends.supervisor import Supervisor
from trt_async.serving.models import ServedModels

__all__ = ["Ports", "keep_heap_warm", "run"]


class Ports(NamedTuple):
    """0 takes a free port, and None leaves that service out."""

    http: int
    grpc: int | None = None
    metrics: int | None = None


def run(
    open_models: Callable[[], AbstractAsyncContextManager[ServedModels]],
    host: str,
    ports: Ports,
    workers: int,
    settings: Settings,
    announce: Callable[[ServedModels, Ports], None],
) -> Report | None:
    """Return the run's report, or None if it was stopped while it loaded.

    ``workers`` is the number of front ends. With 0, this process parses the requests itself.
    """
    if workers and not can_spawn():
        raise Unavailable("processes cannot share a listener on this system, so use --workers 0")
    if len(fixed := [port for port in ports if port]) > len(set(fixed)):
        raise InvalidInput(f"HTTP, gRPC and metrics each need a port of their own, got {fixed}")
    tune_process()
    shutdown = Shutdown()

    async def serve() -> Report | None:
        models = None

        def stop(number: int) -> None:
            if models is None:
                loading.cancel()
            shutdown.on_signal(number)

        with anyio.CancelScope() as loading:
            on_signals(stop)
            async with open_models() as models:
                for listener in filter(None, (http, metrics)):
                    listeners.listen(listener)
                if grpc:
                    listeners.release(grpc)
                listening = partial(announce, models, bound)
                if supervisor:
                    await supervisor.serve(models, listening)
                else:
                    budget = Budget(settings.budget)
                    await transports.serve(models, budget, endpoints, settings, shutdown, listening)
        return models.report() if models else None

    with ExitStack() as stack:

        def claim(port: int) -> socket.socket:
            return stack.enter_context(listeners.claim(host, port))

        http = claim(ports.http)
        grpc, metrics = (None if port is None else claim(port) for port in ports[1:])
        others = (each.getsockname()[1] if each else None for each in (grpc, metrics))
        bound = Ports(http.getsockname()[1], *others)
        endpoints = Endpoints(http, metrics, grpc.getsockname()[:2] if grpc else None)
        supervisor = None
        if workers:
            supervisor = stack.enter_context(Supervisor(workers, endpoints, settings, shutdown))
        return stack.enter_context(asyncio.Runner(loop_factory=new_loop)).run(serve())
