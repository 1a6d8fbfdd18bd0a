"""Counts the inference requests that the server turns away before an engine has them.

An engine puts the end of every request that it is given on record. The rest are counted by whoever
had them last: a transport until it calls ``Models.infer``, and the models from then on.
"""

from collections import Counter
from collections.abc import Callable

from starlette.exceptions import HTTPException

from trt_async import errors
from trt_async.events import Event, Refusal, ServerRefused
from trt_async.serving.access import Unauthorized
from trt_async.serving.interface import NotFound, TooLarge, TooSlow, Unsupported

_BY_KIND: dict[type, Refusal] = {
    errors.InvalidInput: "invalid",
    errors.InvalidType: "invalid",
    Unsupported: "invalid",
    Unauthorized: "unauthorized",
    NotFound: "not-found",
    TooLarge: "too-large",
    TooSlow: "too-slow",
    errors.Overloaded: "overloaded",
    errors.Closed: "closed",
    errors.Unavailable: "closed",
    errors.DeviceFault: "closed",
}
_BY_STATUS: dict[int, Refusal] = {408: "too-slow", 415: "invalid", 503: "closed"}


def count_refusal(refused: Callable[[Refusal], None], error: BaseException) -> None:
    """Pass on the reason, unless the error is no refusal, as when the client has left."""
    if isinstance(error, HTTPException):
        reason = _BY_STATUS.get(error.status_code)
    else:
        reason = next((_BY_KIND[kind] for kind in type(error).__mro__ if kind in _BY_KIND), None)
    if reason:
        refused(reason)


class RefusalCounts:
    """Gathers refusals into one event, so that a flood of them cannot fill the log."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._counts: Counter[Refusal] = Counter()

    def add(self, reason: Refusal) -> None:
        self._counts[reason] += 1

    def flush(self) -> None:
        if self._counts:
            self._emit(ServerRefused(dict(self._counts)))
            self._counts.clear()
