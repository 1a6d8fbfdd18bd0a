"""Errors that say which model they are about."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from trt_async.errors import Error, InvalidModel, copy_of
from trt_async.serving.complaints import complain
from trt_async.serving.models.spec import ModelSpec


def named(error: Error, subject: str) -> Error:
    """Prefix the message on a copy, since the same error may be on its way to other callers."""
    copy = copy_of(error)
    copy.args = (f"{subject}: {error}",)
    return copy


def as_error(model: str, error: Exception) -> Error:
    """An exception of any other kind is a bug of ours, and is logged with its traceback."""
    if isinstance(error, Error):
        return error
    trace = "".join(traceback.format_exception(error))  # The error would keep its request alive.
    complain("error", "trt.server_error", model=model, exception=trace)
    return Error(f"the server failed on a request for model {model!r}: {error!r}")


@contextmanager
def about(spec: ModelSpec) -> Iterator[None]:
    """Turn any failure of one model's load into an ``Error`` that names the model."""
    file = f" ({spec.config_file})" if spec.config_file else ""
    subject = f"model {spec.name!r}, version {spec.version}{file}"
    try:
        yield
    except Error as error:
        raise named(error, subject) from error
    except Exception as error:
        raise InvalidModel(f"{subject}: {type(error).__name__}: {error}") from error
