"""Logs the server's own troubles from a thread, since a pipe that nobody reads blocks a writer."""

import contextlib
import queue
import threading
from functools import cache
from typing import Any, Literal

import structlog

_MOST_WAITING = 256  # Any more are dropped, because the output is evidently not being read.

_Complaint = tuple[str, str, dict[str, Any]]


def complain(level: Literal["warning", "error"], event: str, **fields: Any) -> None:
    """This never waits and never raises."""
    with contextlib.suppress(queue.Full, RuntimeError):  # The second: no thread can be started.
        _waiting().put_nowait((level, event, fields))


@cache
def _waiting() -> queue.Queue[_Complaint]:
    waiting: queue.Queue[_Complaint] = queue.Queue(_MOST_WAITING)
    threading.Thread(target=_log, args=[waiting], name="trt-async complaints", daemon=True).start()
    return waiting


def _log(waiting: queue.Queue[_Complaint]) -> None:
    while True:
        level, event, fields = waiting.get()
        with contextlib.suppress(OSError, ValueError):  # The output is closed, but we still serve.
            getattr(structlog.get_logger("trt_async"), level)(event, **fields)
