"""OpenTelemetry spans for a pipeline and its stages.

A Python model's calls run in tasks of their own, so a stage takes its parent from its callers and
never from its task's context. A broken exporter must not cost the application its answer, so
nothing here raises.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, Self

from trt_async.events import Stage
from trt_async.runtime.spans import Tracing


class StageSpan:
    """It is the current span until it ends, so that an engine's own span comes under it."""

    def __init__(self, trace: Any, span: Any) -> None:
        self._trace, self._span = trace, span
        self._context = import_module("opentelemetry.context")
        self._token = self._context.attach(trace.set_span_in_context(span))

    @classmethod
    def start(
        cls, tracing: Tracing, name: str, about: Mapping[str, Any], callers: Sequence[Self] | None
    ) -> Self | None:
        """With no ``callers`` it is a pipeline's, and comes under the current span.

        A span has one parent. So a batch's call comes under the first of its callers that is
        sampled, and is linked to the others.
        """
        trace, parent, links = tracing.api, None, []
        with suppress(Exception):
            if callers is not None:
                spans = [caller._span for caller in callers]
                sampled = [span for span in spans if span.get_span_context().trace_flags.sampled]
                parent = trace.set_span_in_context((sampled or spans or [trace.INVALID_SPAN])[0])
                links = [trace.Link(span.get_span_context()) for span in sampled[1:]]
            span = tracing.tracer.start_span(name, parent, attributes=_ours(about), links=links)
            return cls(trace, span)
        return None

    def end(self, stage: Stage, error: BaseException | None) -> None:
        span = self._span
        with suppress(Exception):
            if not isinstance(error, GeneratorExit):  # The collector runs in any context.
                self._context.detach(self._token)
            if span.is_recording():
                span.set_attributes(_ours(_attributes(stage)))
                if isinstance(error, Exception):
                    span.set_attribute("error.type", type(error).__name__)
                    span.set_status(self._trace.StatusCode.ERROR, str(error))
            span.end()


def _attributes(stage: Stage) -> dict[str, Any]:
    about = {name: getattr(stage, name) for name in ("model", "version", "kind", "outcome")}
    if stage.wait_us is not None:
        run_us = stage.total_us - stage.wait_us
        about |= {"wait_us": stage.wait_us, "run_us": run_us, "instances": stage.instances}
    return about


def _ours(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {f"trt_async.{name}": value for name, value in attributes.items()}
