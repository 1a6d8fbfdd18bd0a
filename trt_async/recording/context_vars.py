"""What the caller has bound with ``structlog.contextvars``, in a form that is safe to log."""

from itertools import islice
from typing import Any

from structlog.contextvars import get_contextvars

from trt_async.owners.journal import scrub

_MOST_ITEMS = 32
_DEEPEST = 3
_LONGEST_TEXT = 256


def bound_context() -> dict[str, Any] | None:
    """A copy, since it is encoded later, and the caller may change the values meanwhile."""
    bound = get_contextvars()
    return _plain(bound, _DEEPEST) if bound else None


def _plain(value: Any, depth: int) -> Any:
    if (
        value is None
        or type(value) in (bool, float)
        or (type(value) is int and value.bit_length() < 64)
    ):
        return value
    if depth and isinstance(value, dict):
        items = islice(value.items(), _MOST_ITEMS)
        return {_text(key): _plain(item, depth - 1) for key, item in items}
    if depth and isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value[:_MOST_ITEMS]]
    return _text(value)


def _text(value: object) -> str:
    if isinstance(value, str):  # The user's own words, such as a trace id in hex, stay as they are.
        return value[:_LONGEST_TEXT].encode(errors="replace").decode()
    try:
        return scrub(str(value))[:_LONGEST_TEXT]
    except Exception:
        return f"<{type(value).__name__}>"
