"""Carries a client's W3C trace context from its request's headers to the call of the engine.

A transport only picks out the headers, because it may be in a front end. They are parsed in the
engine's process, by OpenTelemetry's own propagator, and only if that process uses OpenTelemetry.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module

#: ``traceparent`` and any ``tracestate``, as the client sent them.
TraceHeaders = dict[str, str]

_LONGEST_PARENT = 512  # It has 55 characters today, and a later version may add fields.
_LONGEST_STATE = 4096  # The standard asks that at least 512 characters be passed on.


def trace_headers(headers: Iterable[tuple[str, str]]) -> TraceHeaders | None:
    """Pick them out of HTTP headers or gRPC metadata. A header that is too long is left out."""
    parent, states = "", []
    for name, value in headers:
        if name == "traceparent":
            parent = parent or value
        elif name == "tracestate":
            states.append(value)
    if not parent or len(parent) > _LONGEST_PARENT:
        return None
    if states and len(state := ",".join(states)) <= _LONGEST_STATE:
        return {"traceparent": parent, "tracestate": state}
    return {"traceparent": parent}


def uses_opentelemetry() -> bool:
    """A process that has not imported the API has no SDK either, so it could record no span."""
    return "opentelemetry.trace" in sys.modules


@contextmanager
def continuing_trace(headers: TraceHeaders) -> Iterator[None]:
    """Make the client's span the current one, unless middleware has started a span already."""
    if import_module("opentelemetry.trace").get_current_span().get_span_context().is_valid:
        yield
        return
    context = import_module("opentelemetry.context")
    w3c = import_module("opentelemetry.trace.propagation.tracecontext")
    client = w3c.TraceContextTextMapPropagator().extract(headers, context.get_current())
    token = context.attach(client)
    abandoned = False
    try:
        yield
    except GeneratorExit:  # The garbage collector closes a task from outside that task's context.
        abandoned = True
        raise
    finally:
        if not abandoned:
            context.detach(token)
