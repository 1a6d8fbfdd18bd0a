"""What a front end and the engine's process say to each other.

A front end numbers its calls. Each gets exactly one reply, even if it is cancelled, and so does
each request of a ``Submit``. A decoupled model's other responses come before that reply.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from msgspec import Struct

from trt_async import errors
from trt_async.events import Refusal
from trt_async.serving.interface import CustomParameters, ModelInfo
from trt_async.serving.protocol import DATATYPES
from trt_async.serving.trace_context import TraceHeaders

TYPES = tuple(DATATYPES)  # A type is sent as its index here.
CODES = {dtype: code for code, dtype in enumerate(TYPES)}

#: A name, a type, a shape, and either the data or where it starts and ends in the request's block.
Packed = tuple[str, int, tuple[int, ...], bytes | tuple[int, int]]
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


class Submit(Message, tag=0):
    """Like requests, each at an offset in one segment. They are ``Inference``s."""

    number: int
    format: bytes  # An encoded ``Format``.
    segment: int
    offsets: list[int]
    labels: list[str] | None  # Their ids, if any has one.
    priority: int
    timeout_us: int
    # These are for a lone request. A step has its sequence's id, whether it starts or ends that,
    # and whether to ask after its client.
    step: tuple[int | str, bool, bool, bool] | None
    trace: TraceHeaders | None
    # These are for a Python model or an ensemble. An engine that generates has the first two.
    parameters: CustomParameters | None = None
    responds: bool = False  # Whether this lone request takes decoupled responses.
    #: Those of each request, since the format has none. They differ only in their data.
    inputs: list[list[Packed]] | None = None


class Call(Message, tag=1):
    """Any other method of ``Models``."""

    number: int
    method: Method
    arguments: dict[str, Any]


class Cancel(Message, tag=2):
    number: int
    offset: int | None = None  # That of one request of a ``Submit``.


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


class Share(Message, tag=8):
    segment: int
    size: int


class Unshare(Message, tag=9):
    segment: int


class ClientWaits(Message, tag=10):
    number: int
    waits: bool


class Acknowledged(Message, tag=17):
    """The client has taken so many more bytes of a request's responses."""

    number: int
    size: int


FromFrontEnd = (
    Submit
    | Call
    | Cancel
    | Observed
    | Pong
    | Listening
    | CannotListen
    | Refused
    | Share
    | Unshare
    | ClientWaits
    | Acknowledged
)


# From the engine's process


class Failure(Struct, frozen=True, array_like=True, gc=False):
    kind: str
    text: str

    @classmethod
    def of(cls, error: errors.Error) -> Self:
        text = str(error).encode(errors="backslashreplace").decode()
        return cls(" ".join(map(_name_of, type(error).__mro__)), text)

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


class Done(Message, tag=20):
    """These requests' outputs are as their format has them."""

    number: int
    offsets: Sequence[int]
    version: int
    labels: dict[str, tuple[str, ...]] | None  # As in an ``Answer``.


class Answered(Done, tag=21):
    outputs: list[Packed]
    parameters: CustomParameters | None = None


class Failed(Message, tag=22):
    number: int
    offsets: Sequence[int]
    failure: Failure


Reply = Done | Answered | Failed


class Responded(Message, tag=25):
    """One of a decoupled model's responses, but never the last. Its data is in the message."""

    number: int
    failure: Failure | None
    outputs: list[Packed]
    version: int = 0
    labels: dict[str, tuple[str, ...]] | None = None
    parameters: CustomParameters | None = None


class DoesClientWait(Message, tag=23):
    number: int


class Unusable(Message, tag=24):
    segment: int


class Returned(Message, tag=11):
    number: int
    value: Any


class Raised(Message, tag=12):
    number: int
    failure: Failure


class Table(Message, tag=13):
    models: list[ModelInfo]
    starting: bool = False  # The first models are still loading.


class Ping(Message, tag=14):
    pass


class Listen(Message, tag=15):
    pass


class Stop(Message, tag=16):
    at_once: bool  # Otherwise it drains.


FromEngine = (
    Reply | Responded | DoesClientWait | Unusable | Returned | Raised | Table | Ping | Listen | Stop
)


def encode_dtype(dtype: Any) -> int:
    return CODES[dtype]


def decode_dtype(kind: type, code: int) -> np.dtype[Any]:
    return TYPES[code]


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
