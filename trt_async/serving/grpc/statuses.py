"""From an error to the status that Triton gives for it."""

from grpc import StatusCode

from trt_async import errors
from trt_async.serving.access import Unauthorized
from trt_async.serving.interface import (
    AlreadyExists,
    Cancelled,
    NotFound,
    TooLarge,
    TooSlow,
    Unknown,
    Unsupported,
)

_CODES = {
    errors.InvalidInput: StatusCode.INVALID_ARGUMENT,
    errors.InvalidType: StatusCode.INVALID_ARGUMENT,
    errors.InvalidModel: StatusCode.INVALID_ARGUMENT,
    Unauthorized: StatusCode.UNAUTHENTICATED,
    NotFound: StatusCode.NOT_FOUND,
    TooLarge: StatusCode.RESOURCE_EXHAUSTED,
    TooSlow: StatusCode.DEADLINE_EXCEEDED,
    Unsupported: StatusCode.UNIMPLEMENTED,
    AlreadyExists: StatusCode.ALREADY_EXISTS,
    Cancelled: StatusCode.CANCELLED,
    Unknown: StatusCode.UNKNOWN,
    errors.Closed: StatusCode.UNAVAILABLE,
    errors.DeviceFault: StatusCode.UNAVAILABLE,
    errors.Expired: StatusCode.UNAVAILABLE,
    errors.OutOfMemory: StatusCode.UNAVAILABLE,
    errors.Overloaded: StatusCode.UNAVAILABLE,
    errors.Unavailable: StatusCode.UNAVAILABLE,
}

# A message may quote the request. Escaping can triple it, and clients take 8 KiB of trailers.
_LONGEST = 2000


def status_of(error: errors.Error) -> tuple[StatusCode, str]:
    codes = (_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    text = str(error).encode(errors="replace")
    if len(text) > _LONGEST:
        text = text[: _LONGEST // 2] + b"..." + text[-_LONGEST // 2 :]
    return next(codes, StatusCode.INTERNAL), text.decode(errors="ignore")
