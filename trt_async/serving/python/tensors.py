"""Between the server's tensors and errors, and those of the channel to an instance."""

from collections.abc import Iterable, Mapping

from trt_async import errors
from trt_async.serving import interface
from trt_async.serving.protocol import DATATYPES
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer, Outgoing, Pieces
from trt_async.serving.strings import BYTES
from trt_async.tensors.stack import Stack

_DTYPES = {name: dtype for dtype, name in DATATYPES.items()}

#: For each of Triton's codes, the error that it becomes and then the others that become it.
_CODES: dict[str, tuple[type[errors.Error], ...]] = {
    "UNKNOWN": (interface.Unknown,),
    "INTERNAL": (errors.InferenceError,),
    "NOT_FOUND": (interface.NotFound,),
    "INVALID_ARG": (errors.InvalidInput, errors.InvalidType, errors.InvalidModel),
    "UNAVAILABLE": (
        *(errors.Unavailable, errors.Overloaded, errors.Expired, errors.Closed),
        *(errors.OutOfMemory, errors.DeviceFault),
    ),
    "UNSUPPORTED": (interface.Unsupported,),
    "ALREADY_EXISTS": (interface.AlreadyExists,),
    "CANCELLED": (interface.Cancelled,),
}


def pack(stacks: Mapping[str, Stack], buffers: list[Outgoing]) -> list[messages.Tensor]:
    """Describe the tensors, and add their data to ``buffers``."""
    packed = []
    for name, stack in stacks.items():
        packed.append((name, DATATYPES[stack.dtype], stack.shape, len(buffers)))
        parts = stack.parts
        buffers.append(
            Pieces(sum(map(len, parts)), parts) if type(parts) is list else parts.ravel()
        )
    return packed


def unpack(
    packed: Iterable[messages.Tensor], buffers: list[Buffer], count: int
) -> dict[str, Stack]:
    return {
        name: Stack(BYTES, shape, buffers[index : index + count])
        if datatype == "BYTES"
        else Stack.over(buffers[index], _DTYPES[datatype], shape, count)
        for name, datatype, shape, index in packed
    }


def error_of(failure: messages.Failure) -> errors.Error:
    code, text = failure
    return _CODES[code][0](text)


def failure_of(error: errors.Error) -> messages.Failure:
    codes = (code for code, kinds in _CODES.items() if isinstance(error, kinds))
    return next(codes, "INTERNAL"), str(error)
