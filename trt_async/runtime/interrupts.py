"""Holds Ctrl-C back while the main thread does the harness's bookkeeping.

A blocking caller starts and ends the batches of other threads too, so a ``KeyboardInterrupt`` in
the middle of that would strand them. Instead it is raised where the caller waits, or as the call
returns. The handler is ours only during a call, because asyncio, trio and notebooks each look at
it, or replace it, between calls.
"""

# The ``signal`` module converts handlers to and from enums, which would take a tenth of a request.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from signal import SIGINT
from typing import Any, TypeVar

T = TypeVar("T")

_SIGINT = int(SIGINT)

# Only the main thread runs handlers, and only it touches these.
_theirs: Any = None
_holding = False
_pending = False


def _handle(number: int, frame: Any) -> None:
    global _pending
    if _holding:
        _pending = True
    else:
        _theirs(number, frame)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def hold() -> bool:
    """Return whether ``release`` is owed."""
    global _theirs, _holding
    if not _on_main_thread() or _holding:
        return False
    handler = _signal.getsignal(_SIGINT)
    if not callable(handler):
        return False
    if handler is not _handle:  # It is ours if this call was made by a handler, during a wait.
        _theirs = handler
        _signal.signal(_SIGINT, _handle)
    _holding = True
    return True


def release() -> None:
    global _holding
    try:
        current = _signal.signal(_SIGINT, _theirs)
        if current is not _handle:  # A handler has installed another.
            _signal.signal(_SIGINT, current)
    finally:  # Their handler is back, and may raise at once.
        _holding = False
    _deliver()


def interruptibly(wait: Callable[[], T]) -> T:
    """Call something that may be abandoned at any point."""
    global _holding
    if not (_holding and _on_main_thread()):
        return wait()
    try:
        _holding = False
        _deliver()
        return wait()
    finally:
        _holding = True


def checkpoint() -> None:
    if _pending and _on_main_thread():
        interruptibly(_deliver)


def _deliver() -> None:
    global _pending
    if _pending:
        _pending = False
        _theirs(_SIGINT, None)
