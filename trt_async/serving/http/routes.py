"""The protocol over HTTP, as a bare ASGI app in front of any ``Models``."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Router, compile_path
from starlette.types import Receive, Scope, Send

from trt_async._arguments import check_count
from trt_async._tasks import unwrapping_task_group
from trt_async.errors import Closed, Error, InvalidInput, InvalidType
from trt_async.serving.budget import Budget
from trt_async.serving.http import bodies, inference
from trt_async.serving.http.endpoints import Endpoints
from trt_async.serving.http.exchanges import BUSY, WRITING, Exchange
from trt_async.serving.http.refusals import refusal
from trt_async.serving.http.watchdog import Watchdog
from trt_async.serving.interface import Models, NotFound
from trt_async.serving.protocol import version_of
from trt_async.serving.refusal_counts import count_refusal

READ_TIMEOUT = 60.0
WRITE_TIMEOUT = 60.0

_Endpoint = Callable[[Exchange, str, int], Awaitable[bodies.Reply]]

_GET, _POST = ("GET", "HEAD"), ("POST",)
_MODELS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")

#: The methods and the endpoint of each path. The first that matches is taken.
ROUTES = {
    **{f"{path}/infer": (_POST, "infer") for path in _MODELS},
    "/v2/health/live": (_GET, "live"),
    "/v2/health/ready": (_GET, "ready"),
    "/v2/models/stats": (_GET, "statistics"),
    **dict.fromkeys(_MODELS, (_GET, "model_metadata")),
    **{f"{path}/ready": (_GET, "model_ready") for path in _MODELS},
    **{f"{path}/config": (_GET, "config") for path in _MODELS},
    **{f"{path}/stats": (_GET, "statistics") for path in _MODELS},
    "/v2/repository/index": (_POST, "index"),
    "/v2/repository/models/{model}/load": (_POST, "load"),
    "/v2/repository/models/{model}/unload": (_POST, "unload"),
    "/v2/verdicts": (_GET, "verdicts"),
    "/v2": (_GET, "metadata"),
    "/metrics": (_GET, "metrics"),
}


def check_limits(max_body: int | None, read_timeout: float, write_timeout: float) -> None:
    check_count("max_body", max_body, 1, optional=True)
    for name, seconds in (("read_timeout", read_timeout), ("write_timeout", write_timeout)):
        if not isinstance(seconds, int | float) or isinstance(seconds, bool):
            raise InvalidType(f"{name} is a number of seconds, got {seconds!r}")
        if not seconds > 0:
            raise InvalidInput(f"{name} must be over 0 seconds, got {seconds}")


class ProtocolApp:
    """The ASGI app. It holds at most ``budget`` bytes of requests and answers.

    A body must be within its model's limit, which ``max_body`` can lower. A body has
    ``read_timeout`` seconds to arrive and an answer has ``write_timeout`` to leave, or less while
    other requests need the memory.
    """

    def __init__(
        self,
        models: Models,
        budget: Budget,
        *,
        max_body: int | None = None,
        read_timeout: float = READ_TIMEOUT,
        write_timeout: float = WRITE_TIMEOUT,
    ) -> None:
        check_limits(max_body, read_timeout, write_timeout)
        self._models = models
        self._budget = budget
        self._watchdog = Watchdog(budget, read_timeout, write_timeout)
        self._running = False
        self._not_http = Router(lifespan=self.lifespan)
        max_body = min(max_body or budget.limit, budget.limit)
        self._infer = infer = partial(inference.infer, models, max_body)
        others = Endpoints(models)
        self._routes: list[tuple[re.Pattern[str], tuple[str, ...], _Endpoint]] = [
            (compile_path(path)[0], methods, infer if name == "infer" else getattr(others, name))
            for path, (methods, name) in ROUTES.items()
        ]

    @asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Requests are served inside this. A server that speaks ASGI's lifespan enters it."""
        if self._running:
            raise InvalidInput("the app has been started already")
        async with unwrapping_task_group() as tasks:
            tasks.start_soon(self._watchdog.run)
            self._running = True
            try:
                yield
            finally:
                self._running = False
                tasks.cancel_scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._not_http(scope, receive, send)
            return
        started, status = perf_counter(), None
        exchange = Exchange(scope, receive, send, self._budget)
        self._watchdog.add(exchange)
        try:
            try:
                with exchange.cancellation:
                    status = await bodies.write(exchange, await self._route(exchange))
                if status is None:
                    assert exchange.dropped is not None
                    response = self._refusal(exchange, exchange.dropped)
            except (Error, HTTPException) as error:
                response = self._refusal(exchange, error)
            if status is None:
                status = response.status_code
                await _refuse(exchange, bodies.reply_of(response))
        finally:
            self._watchdog.remove(exchange)
            exchange.enter(BUSY)
            exchange.hold(0)
        if exchange.model:
            self._models.observe(exchange.model, status, perf_counter() - started)

    def _refusal(self, exchange: Exchange, error: Exception) -> Response:
        if exchange.uncounted:
            count_refusal(self._models.refused, error)
        return refusal(error, exchange.model)

    def _route(self, exchange: Exchange) -> Awaitable[bodies.Reply]:
        if not self._running:
            raise Closed("the server is not running")
        scope = exchange.scope
        path = scope["path"].removeprefix(scope.get("root_path", "")).removesuffix("/")
        for pattern, methods, endpoint in self._routes:
            if found := pattern.fullmatch(path):
                if scope["method"] not in methods:
                    message = f"Method Not Allowed: {path!r} takes {methods[0]}"
                    raise HTTPException(405, message, {"allow": ", ".join(methods)})
                exchange.uncounted = endpoint is self._infer
                if found.lastindex == 2:
                    return endpoint(exchange, found[1], _version(found[1], found[2]))
                return endpoint(exchange, found[1] if found.lastindex else "", 0)
        raise HTTPException(404, f"Not Found: there is no endpoint {scope['path']!r}")


def _version(model: str, text: str) -> int:
    try:
        return version_of(model, text)
    except InvalidInput as error:  # Triton gives 404 for this, but INVALID_ARGUMENT over gRPC.
        raise NotFound(str(error)) from None


async def _refuse(exchange: Exchange, reply: bodies.Reply) -> None:
    """Even a client that has left gets an answer, because middleware takes silence for a bug."""
    if exchange.phase is not WRITING:
        exchange.start_over()
        with exchange.cancellation:
            await bodies.write(exchange, reply)
            return
    await exchange.abort()
