"""OpenTelemetry spans for requests, made from the same events that the log gets.

Only the API package is used, and only once the application has imported it and set a provider.
"""

import contextlib
import importlib
import sys
import time
from typing import Any

from msgspec.structs import asdict

from trt_async.events import Dropped, Inferred, Parts
from trt_async.events.latency import parts_of
from trt_async.runtime.reporter import bounded
from trt_async.tensors.call import Call

API = "opentelemetry.trace"


class Tracing:
    """OpenTelemetry's ``api`` and our ``tracer``, from when ``is_on`` first says so."""

    def __init__(self) -> None:
        self.api: Any = None
        self.tracer: Any = None

    def is_on(self) -> bool:
        if self.tracer is None and API in sys.modules:
            with contextlib.suppress(Exception):
                # Another thread may be half-way through the import.
                self.api = self.api or importlib.import_module(API)
                provider = self.api.get_tracer_provider()
                if type(provider) is not self.api.ProxyTracerProvider:
                    self.tracer = provider.get_tracer("trt_async")
        return self.tracer is not None


class Spans:
    """For one engine."""

    def __init__(self, run: str, engine: str) -> None:
        self._name = f"infer {engine}"
        self._about = {"trt_async.run": run, "trt_async.engine": engine}
        self._tracing = Tracing()

    def record(self, call: Call, error: BaseException | None) -> None:
        """On the caller's task or thread, when the request is over. So it delays no launch."""
        # A broken exporter is the application's affair, and must not cost it the answer.
        with contextlib.suppress(Exception):
            if self._tracing.is_on():
                for request in call.ids:
                    self._record(call, request, error)

    def _record(self, call: Call, request: int, error: BaseException | None) -> None:
        trace, tracer, end = self._tracing.api, self._tracing.tracer, time.time_ns()
        start = end - int((time.perf_counter() - call.arrived) * 1e9)
        span = tracer.start_span(self._name, attributes=self._about, start_time=start)
        if span.is_recording():
            span.set_attributes(_attributes(call, request))
            if isinstance(error, Exception):
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(trace.StatusCode.ERROR, str(error))
            parent = trace.set_span_in_context(span)
            for name, us in ({"paging": 0} | asdict(_parts(call, request))).items():  # It is first.
                if us:
                    span.set_attribute(f"trt_async.{name}_us", us)
                    part = tracer.start_span(name, parent, start_time=start)
                    part.end(start := start + 1000 * us)
        span.end(max(start, end))


def _attributes(call: Call, request: int) -> dict[str, Any]:
    event = call.record
    if isinstance(event, Dropped):
        outcome = str(event.reason)
    else:
        outcome = "answered" if event and event.status == "ok" else "failed"
    return {
        "trt_async.request": request,
        "trt_async.rows": call.rows // call.count,
        "trt_async.priority": bounded(call.priority),
        "trt_async.outcome": outcome,
    }


def _parts(call: Call, request: int) -> Parts:
    event = call.record
    if isinstance(event, Inferred):
        late = call.waking.late[request] if call.waking else 0
        return parts_of(event, event.requests.index(request), late)
    return (event and event.parts_us) or Parts()
