"""Takes an exchange from its path to its answer, or to its refusal."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from time import perf_counter
from typing import Protocol

from anyio.abc import TaskGroup
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

from trt_async._arguments import check_count
from trt_async._tasks import unwrapping_task_group
from trt_async.errors import Error, InvalidInput, InvalidType
from trt_async.serving.access import OPEN, Access
from trt_async.serving.budget import Budget
from trt_async.serving.http import generate, inference
from trt_async.serving.http.endpoints import Endpoints
from trt_async.serving.http.exchanges import WRITING, Exchange, Reply
from trt_async.serving.http.refusals import refusal
from trt_async.serving.http.watchdog import Watchdog
from trt_async.serving.interface import Models, NotFound
from trt_async.serving.protocol import version_of
from trt_async.serving.refusal_counts import count_refusal

READ_TIMEOUT = 60.0
WRITE_TIMEOUT = 60.0

_Endpoint = Callable[[Exchange, str, int], Awaitable[Reply]]

_GET, _POST = ("GET", "HEAD"), ("POST",)
_MODELS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
_INFERENCE = {
    "infer": inference.infer,
    "generate": generate.generate,
    "generate_stream": generate.generate_stream,
}

#: The methods and the endpoint of each path. The first that matches is taken.
ROUTES = {
    **{f"{path}/{name}": (_POST, name) for name in _INFERENCE for path in _MODELS},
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
_PATTERNS: list[tuple[re.Pattern[str], tuple[str, ...], str]] = [
    (compile_path(path)[0], methods, name) for path, (methods, name) in ROUTES.items()
]
_LONGEST_REMEMBERED = 512  # Characters of a path.


def check_limits(max_body: int | None, read_timeout: float, write_timeout: float) -> None:
    check_count("max_body", max_body, 1, optional=True)
    for name, seconds in (("read_timeout", read_timeout), ("write_timeout", write_timeout)):
        if not isinstance(seconds, int | float) or isinstance(seconds, bool):
            raise InvalidType(f"{name} is a number of seconds, got {seconds!r}")
        if not seconds > 0:
            raise InvalidInput(f"{name} must be over 0 seconds, got {seconds}")


class Begun(Protocol):
    """A request that got part of the way before it had an exchange."""

    started: float  # By ``perf_counter``.

    def go_on(self, exchange: Exchange) -> Awaitable[Reply]: ...


class Service:
    """It holds at most ``budget`` bytes of requests and answers.

    A body must be within its model's limit, which ``max_body`` can lower. A body has
    ``read_timeout`` seconds to arrive and an answer has ``write_timeout`` to leave, or less while
    other requests need the memory. ``only_metrics`` is for a port that may be open to clients that
    must not run or unload models.
    """

    def __init__(
        self,
        models: Models,
        budget: Budget,
        *,
        max_body: int | None = None,
        read_timeout: float = READ_TIMEOUT,
        write_timeout: float = WRITE_TIMEOUT,
        access: Access = OPEN,
        only_metrics: bool = False,
    ) -> None:
        check_limits(max_body, read_timeout, write_timeout)
        self.budget = budget
        self._models = models
        self._access = access
        self._only_metrics = only_metrics
        self._watchdog = Watchdog(budget, read_timeout, write_timeout)
        most, others = min(max_body or budget.limit, budget.limit), Endpoints(models)
        self._endpoints: dict[str, _Endpoint] = {
            name: partial(_INFERENCE[name], models, most)
            if name in _INFERENCE
            else getattr(others, name)
            for _, name in ROUTES.values()
        }

    @asynccontextmanager
    async def running(self) -> AsyncIterator[TaskGroup]:
        """Deadlines are kept inside this. Leaving it cancels the group's tasks."""
        async with unwrapping_task_group() as tasks:
            tasks.start_soon(self._watchdog.run)
            try:
                yield tasks
            finally:
                tasks.cancel_scope.cancel()

    async def answer(self, exchange: Exchange, begun: Begun | None = None) -> None:
        started, status = begun.started if begun else perf_counter(), None
        route = begun.go_on if begun else self._route
        self._watchdog.add(exchange)
        try:
            try:
                with exchange:
                    status = await _write(exchange, await route(exchange))
                if status is None:
                    assert exchange.dropped is not None
                    reply = self._refusal(exchange, exchange.dropped)
            except (Error, HTTPException) as error:
                reply = self._refusal(exchange, error)
            if status is None:
                status = reply[0]
                await _refuse(exchange, reply)
        finally:
            self._watchdog.remove(exchange)
            exchange.hold(0)
        if exchange.model:
            self._models.observe(exchange.model, status, perf_counter() - started)

    def _refusal(self, exchange: Exchange, error: Exception) -> Reply:
        if exchange.uncounted:
            count_refusal(self._models.refused, error)
        return refusal(error, exchange.model)

    def _route(self, exchange: Exchange) -> Awaitable[Reply]:
        path = exchange.path
        match = _remembered_match if len(path) <= _LONGEST_REMEMBERED else _match
        methods, name, model, version = match(path)
        if self._only_metrics and name != "metrics":
            raise NotFound("this port serves only /metrics")
        exchange.uncounted = name in _INFERENCE and exchange.method in methods
        if self._access.api_key is not None and name not in ("live", "ready"):
            self._access.check(exchange.headers.get(b"authorization"))
        if not name:
            raise HTTPException(404, f"Not Found: there is no endpoint {path!r}")
        if exchange.method not in methods:
            message = f"Method Not Allowed: {path!r} takes {methods[0]}"
            raise HTTPException(405, message, {"allow": ", ".join(methods)})
        return self._endpoints[name](exchange, model, _version(model, version) if version else 0)


def _match(path: str) -> tuple[tuple[str, ...], str, str, str]:
    """The methods, the endpoint's name, the model and the version. What is absent is empty."""
    for pattern, methods, name in _PATTERNS:
        if found := pattern.fullmatch(path.removesuffix("/")):
            named = found.groupdict()
            return methods, name, named.get("model", ""), named.get("version", "")
    return (), "", "", ""


_remembered_match = lru_cache(maxsize=1024)(_match)


def _version(model: str, text: str) -> int:
    try:
        return version_of(model, text)
    except InvalidInput as error:  # Triton gives 404 for this, but INVALID_ARGUMENT over gRPC.
        raise NotFound(str(error)) from None


async def _write(exchange: Exchange, reply: Reply) -> int:
    """Send the reply and return its status. The body counts against the budget until it is sent."""
    status, headers, parts = reply
    size = sum(map(len, parts))
    exchange.hold(size)
    if exchange.has_events:
        await exchange.send_event(status, parts)
        await exchange.send_more((), 0)
    else:
        exchange.enter(WRITING)
        await exchange.send(status, headers, parts, size)
    return status


async def _refuse(exchange: Exchange, reply: Reply) -> None:
    """Even a client that has left gets an answer, because middleware takes silence for a bug."""
    if exchange.phase is not WRITING:
        exchange.dropped = None
        with exchange:
            await _write(exchange, reply)
            return
    exchange.abort()
