"""A dict of engines as ``Models``, with one version of each and none of Triton's scheduling."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from structlog.contextvars import bound_contextvars

from trt_async.errors import InvalidInput
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness
from trt_async.serving.interface import Answer, Inference, ModelInfo, NotFound
from trt_async.serving.metrics import Metrics


class Engines:
    def __init__(self, harness: Harness, engines: Mapping[str, Engine]) -> None:
        self._harness = harness
        self._engines = engines
        self._metrics = Metrics(harness, engines)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield

    def find(self, name: str, version: int = 0) -> ModelInfo:
        if name not in self._engines:
            raise NotFound(f"unknown model {name!r}, expected one of {[*self._engines]}")
        if version > 1:
            raise NotFound(f"model {name!r} has version 1 and no other")
        engine, backend = self._engines[name], self._harness.backend
        platform = "tensorrt_plan" if backend == "tensorrt" else backend
        inputs, outputs = dict(engine.inputs), dict(engine.outputs)
        return ModelInfo(name, 1, platform, 0, inputs, outputs, 64 << 20, {}, {"name": name})

    def versions(self, name: str) -> list[int]:
        return [1]

    async def infer(self, request: Inference) -> Answer:
        with bound_contextvars(**({"request_id": request.id} if request.id else {})):
            return Answer(1, dict(await self._engines[request.model].infer(request.inputs)))

    def observe(self, model: str, status: int, seconds: float) -> None:
        self._metrics.observe(model, status, seconds)

    async def is_live(self) -> bool:
        return self._harness.healthy

    async def is_ready(self, name: str = "", version: int = 0) -> bool:
        engines = [self._engines[name]] if name else self._engines.values()
        return self._harness.healthy and all(engine.ready for engine in engines)

    async def statistics(self, name: str = "", version: int = 0) -> list[dict[str, Any]]:
        raise NotFound("this app keeps no statistics: see /metrics")

    async def index(self, *, ready_only: bool = False) -> list[dict[str, str]]:
        raise NotFound("this app has no model repository")

    async def load(self, name: str) -> None:
        raise InvalidInput(f"cannot load model {name!r}: this app has no model repository")

    async def unload(self, name: str) -> None:
        raise InvalidInput(f"cannot unload model {name!r}: this app has no model repository")

    async def verdicts(self) -> str:
        return self._harness.report().to_json()

    async def metrics(self) -> bytes:
        return self._metrics.page()
