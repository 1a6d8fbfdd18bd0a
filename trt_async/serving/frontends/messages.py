"""What a front end and the engine's process say to each other.

A front end numbers its calls, and each gets exactly one reply, even if it is cancelled.
"""

from typing import Any, Literal, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trt_async import errors
from trt_async.events import Refusal
from trt_async.models.signature import DTYPES
from trt_async.serving.interface import ModelInfo
from trt_async.serving.trace_context import TraceHeaders

TYPES = tuple(DTYPES.values())  # A type is sent as its index here.
CODES = {dtype: code for code, dtype in enumerate(TYPES)}

#: A name, a type, a shape, and either the data or its offset in the front end's arena.
Tensor = tuple[str, int, tuple[int, ...], bytes | int]
Method = Literal[
    "is_live",
    "is_ready",
    "statistics",
    "index",
    "load",
    "unload",
    "verdicts",
    "metrics",
    "output_shapes",
]


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


# From a front end


class Infer(Message, tag=0):
    """An ``Inference``."""

    number: int
    inputs: list[Tensor]
    model: str
    version: int
    outputs: tuple[str, ...] | None
    id: str
    priority: int
    timeout_us: int
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool
    trace: TraceHeaders | None


class Call(Message, tag=1):
    """Any other method of ``Models``."""

    number: int
    method: Method
    arguments: dict[str, Any]


class Cancel(Message, tag=2):
    number: int


class Observed(Message, tag=3):
    model: str
    status: int
    seconds: list[float]


class Pong(Message, tag=4):
    """The front end has handled all that came before the ``Ping``, and sent its observations."""


class Listening(Message, tag=5):
    pass


class CannotListen(Message, tag=6):
    reason: str


class Refused(Message, tag=7):
    reason: Refusal


FromFrontEnd = Infer | Call | Cancel | Observed | Pong | Listening | CannotListen | Refused


# From the engine's process


class Answered(Message, tag=10):
    number: int
    version: int
    outputs: list[Tensor]
    labels: dict[str, tuple[str, ...]] | None = None


class Returned(Message, tag=11):
    number: int
    value: Any


class Raised(Message, tag=12):
    number: int
    kind: str
    text: str

    @classmethod
    def of(cls, number: int, error: errors.Error) -> Self:
        text = str(error).encode(errors="backslashreplace").decode()
        return cls(number, " ".join(map(_name_of, type(error).__mro__)), text)

    def error(self) -> errors.Error:
        """Rebuild the error, as the nearest of its base classes that this process has imported."""
        known, found = [errors.Error], {}
        for kind in known:
            known += kind.__subclasses__()
            found[_name_of(kind)] = kind
        kind = next(found[name] for name in self.kind.split() if name in found)
        error = kind.__new__(kind)
        error.args = (self.text,)
        return error


class Table(Message, tag=13):
    models: list[ModelInfo]
    starting: bool = False  # The first models are still loading.


class Ping(Message, tag=14):
    pass


class Listen(Message, tag=15):
    pass


class Stop(Message, tag=16):
    at_once: bool  # Otherwise it drains.


FromEngine = Answered | Returned | Raised | Table | Ping | Listen | Stop


def inline(name: str, array: NDArray[Any]) -> Tensor:
    # The encoder takes any buffer for bytes, which saves a large array one copy.
    data: Any = array.tobytes() if array.nbytes < 1 << 16 else array.ravel().view(np.uint8).data
    return name, CODES[array.dtype], array.shape, data


def encode_dtype(dtype: Any) -> int:
    return CODES[dtype]


def decode_dtype(kind: type, code: int) -> np.dtype[Any]:
    return TYPES[code]


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
