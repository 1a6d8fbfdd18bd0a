"""The protocol over a harness in the user's own process, as a Starlette app."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from trt_async._arguments import check_count
from trt_async.errors import Closed, Error, InvalidInput, InvalidType
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness, open_harness
from trt_async.runtime.servable import EngineServable
from trt_async.serving.budget import DEFAULT_BUDGET, Budget
from trt_async.serving.heap import keep_heap_warm
from trt_async.serving.http.asgi import ProtocolApp
from trt_async.serving.http.refusals import refusal_response
from trt_async.serving.http.routes import READ_TIMEOUT, ROUTES, WRITE_TIMEOUT, check_limits
from trt_async.serving.models import of_engines
from trt_async.serving.models.errors import named
from trt_async.serving.models.generation import check_engine
from trt_async.serving.models.spec import Generation

if TYPE_CHECKING:
    from fastapi import APIRouter

_INFER = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?/infer")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise InvalidInput(
            f"a model's name is part of a URL, so it has only letters, digits and _.-, got {name!r}"
        )


def _generations(given: Mapping[str, Mapping[str, Any]]) -> dict[str, Generation]:
    try:
        return {name: Generation(**arguments) for name, arguments in dict(given).items()}
    except (TypeError, ValueError) as error:
        raise InvalidType(f"generate is {{model: arguments of generate}}: {error}") from None


def _check_generations(given: Mapping[str, Generation], engines: Mapping[str, Engine]) -> None:
    for name, generation in given.items():
        if name not in engines:
            raise InvalidInput(f"generate names the model {name!r}, but load gave {list(engines)}")
        try:
            check_engine(generation, EngineServable(engines[name]))
        except Error as error:
            raise named(error, f"model {name!r}") from error


class _Service(NamedTuple):
    """What an app has from startup to shutdown."""

    harness: Harness
    engines: dict[str, Engine]
    protocol: ProtocolApp


class InferenceApp(Starlette):
    """Serves the engines that ``load`` returns, each under its key.

    At startup it opens a harness, with ``options`` as for ``open_harness``, and awaits ``load``.

    It holds at most ``budget`` bytes of requests and answers. A body is refused if it is over its
    model's limit or over ``max_body``. It has ``read_timeout`` seconds to arrive, and an answer has
    ``write_timeout`` to leave.

    A model that is a key of ``generate`` answers each request step by step. Its value has the
    arguments ``steps``, ``feedback``, ``positions`` and ``stop`` of ``Sequence.generate``.
    """

    def __init__(
        self,
        load: Callable[[Harness], Awaitable[Mapping[str, Engine]]],
        *,
        generate: Mapping[str, Mapping[str, Any]] | None = None,
        max_body: int | None = None,
        budget: int = DEFAULT_BUDGET,
        read_timeout: float = READ_TIMEOUT,
        write_timeout: float = WRITE_TIMEOUT,
        **options: Any,
    ) -> None:
        check_count("budget", budget, 1)
        check_limits(max_body, read_timeout, write_timeout)
        self._load = load
        self._generations = _generations({} if generate is None else generate)
        self._max_body = max_body
        self._budget = budget
        self._read_timeout = read_timeout
        self._write_timeout = write_timeout
        self._options = options
        self._service: _Service | None = None
        routes = [Route(path, _Forward(self)) for path in ROUTES]
        handlers = {Error: _refuse, HTTPException: _refuse}
        super().__init__(routes=routes, exception_handlers=handlers, lifespan=self.lifespan)

    @property
    def harness(self) -> Harness:
        return self._running().harness

    @property
    def engines(self) -> dict[str, Engine]:
        """What is served. Add, replace or remove an entry at any time."""
        return self._running().engines

    @asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Startup and shutdown. A mount gets neither, so give this to the app that mounts it."""
        if self._service is not None:
            raise InvalidInput("the app has been started already")
        async with open_harness(**self._options) as harness:
            loaded = await self._load(harness)
            if not isinstance(loaded, Mapping):
                raise InvalidType(f"load must return {{name: engine}}, got {loaded!r}")
            for name in loaded:
                check_name(name)
            engines = dict(loaded)
            _check_generations(self._generations, engines)
            models = of_engines(harness, engines, self._generations)
            keep_heap_warm()
            protocol = ProtocolApp(
                models,
                Budget(self._budget),
                max_body=self._max_body,
                read_timeout=self._read_timeout,
                write_timeout=self._write_timeout,
            )
            async with models.running(), protocol.lifespan():
                self._service = _Service(harness, engines, protocol)
                try:
                    yield
                finally:
                    self._service = None

    def api_router(self) -> "APIRouter":
        """For FastAPI's ``include_router``. Unlike a mount, this honours ``dependencies``."""
        from trt_async.serving.http.api_router import api_router

        return api_router(self)

    def build_middleware_stack(self) -> ASGIApp:
        """Inference skips Starlette's own layers, unless middleware has been added among them."""
        stack = super().build_middleware_stack()

        def shortcut(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            if self._service is not None and scope["type"] == "http":
                path = scope["path"].removeprefix(scope.get("root_path", ""))
                if _INFER.fullmatch(path):
                    return self._service.protocol(scope, receive, send)
            return stack(scope, receive, send)

        return stack if self.user_middleware else shortcut

    def _running(self) -> _Service:
        if self._service is None:
            raise Closed(
                "the inference app is not running. If it is mounted or included, "
                "the app around it must run its lifespan: FastAPI(lifespan=app.lifespan)."
            )
        return self._service


class _Forward:
    """Starlette passes raw ASGI to an endpoint only if it is neither a function nor a method."""

    def __init__(self, app: InferenceApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._app._running().protocol(scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal_response(error)
