"""Runs HTTP and gRPC over a ``Models``, from the first connection to the end of the drain."""

from collections.abc import Callable
from functools import partial

import anyio
from anyio.abc import TaskStatus
from starlette.types import ASGIApp, Receive, Scope, Send

from trt_async._tasks import unwrapping_task_group
from trt_async.serving.budget import Budget
from trt_async.serving.frontends.counters import Counters
from trt_async.serving.frontends.http import HttpServer
from trt_async.serving.frontends.settings import Endpoints, Settings
from trt_async.serving.frontends.shutdown import Shutdown
from trt_async.serving.http.refusals import refusal
from trt_async.serving.http.routes import ProtocolApp
from trt_async.serving.interface import Models, NotFound


async def serve(
    models: Models,
    budget: Budget,
    endpoints: Endpoints,
    settings: Settings,
    shutdown: Shutdown,
    on_listening: Callable[[], None],
    shared: tuple[Counters, int] | None = None,
) -> None:
    app = ProtocolApp(
        models,
        budget,
        max_body=settings.max_body,
        read_timeout=settings.read_timeout,
        write_timeout=settings.write_timeout,
    )
    servers = [HttpServer(app, endpoints.http, settings, shared)]
    if endpoints.metrics:
        servers.append(HttpServer(partial(_only_metrics, app), endpoints.metrics, settings))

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
            fixed_models=settings.fixed_models,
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

    async with app.lifespan(), unwrapping_task_group() as chores:
        async with unwrapping_task_group() as listening:
            if endpoints.grpc:
                await listening.start(serve_grpc, *endpoints.grpc)
            for server in servers:
                chores.start_soon(server.sweep)
                await listening.start(serve_http, server)
            chores.start_soon(limit_drain, listening.cancel_scope)
            on_listening()
        chores.cancel_scope.cancel()


async def _only_metrics(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """The metrics port may be open to clients that must not run or unload models."""
    if scope["path"] != "/metrics":
        app = refusal(NotFound("this port serves only /metrics"))
    await app(scope, receive, send)
