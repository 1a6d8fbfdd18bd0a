"""The inference endpoint, as a bare ASGI app: this is the hot path."""

from collections.abc import Mapping
from time import perf_counter

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from structlog.contextvars import bind_contextvars, reset_contextvars

from trt_async.errors import Error
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness
from trt_async.serving import bodies, protocol
from trt_async.serving.disconnects import Patrol
from trt_async.serving.metrics import Metrics
from trt_async.serving.refusals import refusal

_CLIENT_LEFT = 499  # As in nginx. Only the metrics see it.


class Service:
    """What an app has from startup to shutdown."""

    def __init__(self, harness: Harness, engines: Mapping[str, Engine], max_body: int) -> None:
        self.harness = harness
        self.engines = dict(engines)
        self.metrics = Metrics(harness, self.engines)
        self.patrol = Patrol()
        self._max_body = max_body

    def find(self, path: Mapping[str, str]) -> tuple[str, Engine]:
        name = path["model"]
        if name not in self.engines:
            raise HTTPException(404, f"unknown model {name!r}, expected one of {[*self.engines]}")
        if path.get("version", "1") != "1":
            raise HTTPException(404, f"model {name!r} has version 1 and no other")
        return name, self.engines[name]

    async def infer(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = perf_counter()
        name, engine = self.find(scope["path_params"])  # So a client's word is never a label.
        try:
            parts, json_size = await self._answer(name, engine, dict(scope["headers"]), receive)
        except ClientDisconnect:
            status = _CLIENT_LEFT
            # Nobody hears this, but middleware takes silence for a bug.
            await refusal(HTTPException(status, "the client has left"))(scope, receive, send)
        except (Error, HTTPException) as error:
            response = refusal(error)
            status = response.status_code
            await response(scope, receive, send)
        else:
            status = 200
            await bodies.write(send, parts, json_size)
        self.metrics.observe(name, status, perf_counter() - started)

    async def _answer(
        self, name: str, engine: Engine, headers: dict[bytes, bytes], receive: Receive
    ) -> tuple[list[bytes | memoryview], int | None]:
        json_size = bodies.size_in(headers, bodies.JSON_SIZE)
        body = await bodies.read(headers, receive, self._max_body)
        while True:  # It may be replaced during the upload, and again while large JSON is read.
            engine = self.engines.get(name, engine)
            call = await protocol.decode(body, json_size, engine.inputs, engine.outputs)
            if self.engines.get(name, engine) is engine:
                break
        del body  # JSON text is larger than its tensors, and need not wait in the queue.
        request_id = call.id or headers.get(b"x-request-id", b"").decode("latin-1")
        tokens = bind_contextvars(request_id=request_id) if request_id else {}
        try:
            outputs = await self.patrol.guard(engine.infer(call.inputs), receive)
        finally:
            reset_contextvars(**tokens)
        return await protocol.encode(name, call, outputs)
