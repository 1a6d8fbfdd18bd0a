"""From an error to the protocol's answer for it."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from trt_async import errors

_STATUS: dict[type[Exception], int] = {
    errors.InvalidInput: 400,
    errors.InvalidType: 400,
    errors.Overloaded: 503,
    errors.OutOfMemory: 503,
    errors.Closed: 503,
    errors.DeviceFault: 503,
}
_LONGEST = 1000  # A message may quote the request.


def refusal(error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status, message = _STATUS.get(type(error), 500), str(error)
        headers = {"retry-after": "1"} if isinstance(error, errors.Overloaded) else None
    if len(message) > _LONGEST:
        message = f"{message[: _LONGEST // 2]}…{message[-_LONGEST // 2 :]}"
    return JSONResponse({"error": message}, status, headers)
