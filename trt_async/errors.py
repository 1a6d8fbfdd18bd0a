"""Every error that trt_async raises, named for the caller's situation."""


class Error(Exception):
    """Base of every error that trt_async raises."""


class InvalidInput(Error, ValueError):
    """A name, shape, range or option is wrong. Nothing was enqueued."""


class InvalidType(Error, TypeError):
    """An argument or a tensor has the wrong type. Nothing was enqueued."""


class InvalidLog(Error, ValueError):
    """The file is not a log that this release can read."""


class InvalidModel(Error, ValueError):
    """The model cannot be read, built or loaded."""


class Unavailable(Error):
    """A package, a driver or a GPU is missing, or cannot do what was asked."""


class OutOfMemory(Error):
    """An allocation was refused: by the device, the memory limit or a handler."""

    vetoed = False  # By a handler, so that to free other memory would not help.
    shortfall = 1  # The bytes of weights to page out, as far as is known. With 0, that is no help.

    @classmethod
    def lacking(cls, shortfall: int, message: str) -> "OutOfMemory":
        error = cls(message)
        error.shortfall = shortfall
        return error


class CallbackError(Error):
    """Python code raised inside a TensorRT callback. The exception is the ``__cause__``."""


class InferenceError(Error):
    """This request failed. The engine is still usable."""


class Uncapturable(InferenceError):
    """No shape of this model can be made into a CUDA graph."""


class NoContext(InferenceError):
    """TensorRT would not make an execution context, so no input is to blame."""


class DeviceFault(Error):
    """The GPU reported an error from which the process cannot recover."""


class Overloaded(Error):
    """The engine's queue is full, or all its sequences are open. Nothing ran; try again later."""


class Expired(Error, TimeoutError):
    """The request could not start within its timeout, and never ran."""


class Closed(Error):
    """The engine or harness is closed or closing, or the sequence has ended."""


def copy_of(error: Error) -> Error:
    """An error to raise in one more task, for an exception gathers the traceback of each raise."""
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    vars(copy).update(vars(error))
    return copy
