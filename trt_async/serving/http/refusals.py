"""From an error to the protocol's answer for it."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from trt_async import errors
from trt_async.serving.access import Unauthorized
from trt_async.serving.http.exchanges import Reply
from trt_async.serving.interface import (
    AlreadyExists,
    Cancelled,
    NotFound,
    TooLarge,
    Unknown,
    Unsupported,
)

_STATUS: dict[type, int] = {
    errors.InvalidInput: 400,
    errors.InvalidType: 400,
    errors.InvalidModel: 400,
    AlreadyExists: 400,
    Cancelled: 400,
    Unknown: 400,
    Unauthorized: 401,
    NotFound: 404,
    TooLarge: 413,
    Unsupported: 501,
    errors.Overloaded: 503,
    errors.Expired: 503,
    errors.OutOfMemory: 503,
    errors.Unavailable: 503,
    errors.Closed: 503,
    errors.DeviceFault: 503,
}
_HEADERS: dict[type, dict[str, str]] = {
    Unauthorized: {"www-authenticate": "Bearer"},
    errors.Overloaded: {"retry-after": "1"},
}
_LONGEST = 1000  # A message may quote the request.


def refusal(error: Exception, model: str = "") -> Reply:
    """The message is made to name ``model``, unless it does so already."""
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status = next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 500)
        message = str(error)
        headers = _HEADERS.get(type(error))
    if model and f"model {model!r}" not in message:
        message = f"model {model!r}: {message}"
    if len(message) > _LONGEST:
        message = f"{message[: _LONGEST // 2]}…{message[-_LONGEST // 2 :]}"
    fields = {"content-type": "application/json", **(headers or {})}
    encoded = tuple([(name.lower().encode(), value.encode()) for name, value in fields.items()])
    return status, encoded, [msgspec.json.encode({"error": message})]


def refusal_response(error: Exception) -> Response:
    status, headers, (body,) = refusal(error)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers})
