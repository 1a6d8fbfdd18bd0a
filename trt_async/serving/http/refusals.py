"""From an error to the protocol's answer for it."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from trt_async import errors
from trt_async.serving.interface import NotFound, TooLarge

_STATUS: dict[type, int] = {
    errors.InvalidInput: 400,
    errors.InvalidType: 400,
    errors.InvalidModel: 400,
    NotFound: 404,
    TooLarge: 413,
    errors.Overloaded: 503,
    errors.Expired: 503,
    errors.OutOfMemory: 503,
    errors.Unavailable: 503,
    errors.Closed: 503,
    errors.DeviceFault: 503,
}
_LONGEST = 1000  # A message may quote the request.


def refusal(error: Exception, model: str = "") -> JSONResponse:
    """The message is made to name ``model``, unless it does so already."""
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status = next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 500)
        message = str(error)
        headers = {"retry-after": "1"} if isinstance(error, errors.Overloaded) else None
    if model and f"model {model!r}" not in message:
        message = f"model {model!r}: {message}"
    if len(message) > _LONGEST:
        message = f"{message[: _LONGEST // 2]}…{message[-_LONGEST // 2 :]}"
    return JSONResponse({"error": message}, status, headers)
