"""Runs HTTP and gRPC over a ``Models``, from the first connection to the end of the drain."""

from collections.abc import Callable
from functools import partial

import anyio
from anyio.abc import TaskStatus

from trt_async._tasks import unwrapping_task_group
from trt_async.serving.budget import Budget
from trt_async.serving.frontends.counters import Counters
from trt_async.serving.frontends.http import HttpServer
from trt_async.serving.frontends.proxy import Proxy
from trt_async.serving.frontends.repeats import Repeats
from trt_async.serving.frontends.settings import Endpoints, Settings
from trt_async.serving.frontends.shutdown import Shutdown
from trt_async.serving.heap import trim_under_pressure
from trt_async.serving.http.routes import Service
from trt_async.serving.interface import Models


async def serve(
    models: Models,
    budget: Budget,
    endpoints: Endpoints,
    settings: Settings,
    shutdown: Shutdown,
    on_listening: Callable[[], None],
    shared: tuple[Counters, int] | None = None,
    is_loading: Callable[[], bool] = bool,
) -> None:
    service = partial(
        Service,
        models,
        budget,
        max_body=settings.max_body,
        read_timeout=settings.read_timeout,
        write_timeout=settings.write_timeout,
        access=settings.access,
    )
    repeats = Repeats(models, budget) if isinstance(models, Proxy) else None
    servers = [HttpServer(service(), endpoints.http, settings, shared, repeats)]
    if endpoints.metrics:
        servers.append(HttpServer(service(only_metrics=True), endpoints.metrics, settings))

    async def serve_http(server: HttpServer, task_status: TaskStatus[None]) -> None:
        await server.start()
        task_status.started()
        await shutdown.draining.wait()
        await server.drain()

    async def serve_grpc(host: str, port: int, task_status: TaskStatus[None]) -> None:
        from trt_async.serving.grpc import serving_grpc

        async with serving_grpc(
            models,
            budget,
            host,
            port,
            max_body=settings.max_body,
            shared_bytes=models.shared_bytes if isinstance(models, Proxy) else None,
            is_loading=is_loading,
            read_timeout=settings.read_timeout,
            write_timeout=settings.write_timeout,
            drain=settings.drain,
            compression=settings.grpc_compression,
            access=settings.access,
        ):
            task_status.started()
            await shutdown.draining.wait()

    async def limit_drain(scope: anyio.CancelScope) -> None:
        await shutdown.draining.wait()
        with anyio.move_on_after(settings.drain):
            await shutdown.at_once.wait()
        scope.cancel()

    async with unwrapping_task_group() as chores:
        async with unwrapping_task_group() as listening:
            if endpoints.grpc:
                await listening.start(serve_grpc, *endpoints.grpc)
            for server in servers:
                chores.start_soon(server.run)
                await listening.start(serve_http, server)
            chores.start_soon(trim_under_pressure, budget)
            chores.start_soon(limit_drain, listening.cancel_scope)
            on_listening()
        chores.cancel_scope.cancel()
