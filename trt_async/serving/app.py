"""The ASGI app: its life, its routes, and the endpoints that only report."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import anyio
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from trt_async._arguments import check_count
from trt_async.errors import Closed, Error, InvalidInput, InvalidType
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness, open_harness
from trt_async.serving.inference import Service
from trt_async.serving.protocol import describe
from trt_async.serving.refusals import refusal

MAX_BODY = 64 << 20

_MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise InvalidInput(
            f"a model's name is part of a URL, so it has only letters, digits and _.-, got {name!r}"
        )


class InferenceApp(Starlette):
    """Serves the engines that ``load`` returns, each under its key.

    At startup it opens a harness, with ``options`` as for ``open_harness``, and awaits ``load``.
    A request whose body is over ``max_body`` bytes is refused.
    """

    def __init__(
        self,
        load: Callable[[Harness], Awaitable[Mapping[str, Engine]]],
        *,
        max_body: int = MAX_BODY,
        **options: Any,
    ) -> None:
        check_count("max_body", max_body, 1)
        self._load = load
        self._max_body = max_body
        self._options = options
        self._service: Service | None = None
        routes = [
            *(Route(f"{path}/infer", _Infer(self), methods=["POST"]) for path in _MODEL_PATHS),
            *(Route(f"{path}/ready", self._model_ready) for path in _MODEL_PATHS),
            *(Route(path, self._model_metadata) for path in _MODEL_PATHS),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/verdicts", self._verdicts),
            Route("/v2", self._metadata),
            Route("/metrics", self._metrics),
        ]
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
            engines = await self._load(harness)
            if not isinstance(engines, Mapping):
                raise InvalidType(f"load must return {{name: engine}}, got {engines!r}")
            for name in engines:
                check_name(name)
            self._service = Service(harness, engines, self._max_body)
            failure = None
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._service.patrol.run)
                try:
                    yield
                except Exception as error:
                    failure = error  # Raised below, so that it is not wrapped in a group.
                finally:
                    self._service = None
                    tasks.cancel_scope.cancel()
            if failure is not None:
                raise failure

    def _running(self) -> Service:
        if self._service is None:
            raise Closed(
                "the inference app is not running. If it is mounted, "
                "the app around it must run its lifespan: FastAPI(lifespan=app.lifespan)."
            )
        return self._service

    async def _live(self, request: Request) -> Response:
        # Only a new process gets over a fault of the GPU, and this is the probe that brings one.
        return _probe("live", self.harness.healthy)

    async def _ready(self, request: Request) -> Response:
        ready = self.harness.healthy and all(engine.ready for engine in self.engines.values())
        return _probe("ready", ready)

    async def _model_ready(self, request: Request) -> Response:
        name, engine = self._running().find(request.path_params)
        return _probe("ready", engine.ready, name=name)

    async def _model_metadata(self, request: Request) -> Response:
        name, engine = self._running().find(request.path_params)
        platform = "tensorrt_plan" if self.harness.backend == "tensorrt" else self.harness.backend
        tensors = {"inputs": describe(engine.inputs), "outputs": describe(engine.outputs)}
        return JSONResponse({"name": name, "versions": ["1"], "platform": platform, **tensors})

    async def _metadata(self, request: Request) -> Response:
        about = {"name": "trt-async", "version": version("trt-async")}
        return JSONResponse({**about, "extensions": ["binary_tensor_data"]})

    async def _verdicts(self, request: Request) -> Response:
        return Response(self.harness.report().to_json(), media_type="application/json")

    async def _metrics(self, request: Request) -> Response:
        return Response(self._running().metrics.page(), media_type=CONTENT_TYPE_LATEST)


class _Infer:
    """Starlette passes raw ASGI to an endpoint only if it is neither a function nor a method."""

    def __init__(self, app: InferenceApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._app._running().infer(scope, receive, send)


def _probe(question: str, answer: bool, **more: str) -> Response:
    """The protocol says no with a 4xx status."""
    return JSONResponse({**more, question: answer}, 200 if answer else 400)


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal(error)
