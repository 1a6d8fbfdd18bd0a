"""What the engine's process and an instance say to each other.

They have two sockets. The instance's main thread reads its work from one, between executions.
Everything else goes through the other, which a thread of the instance always reads.
"""

from typing import Any, NamedTuple

#: A name, one of the protocol's datatypes, a shape, and an index into the message's buffers. For
#: several requests, that buffer has the tensor of each in turn. But an instance gives each BYTES
#: tensor a buffer of its own, since the engine's process never reads the elements.
Tensor = tuple[str, str, tuple[int, ...], int]
#: The name of one of Triton's error codes, and a text.
Failure = tuple[str, str]
Parameters = dict[str, Any] | None

#: Its number, inputs, wanted outputs, ids, sequence id, flags, timeout and parameters. It stands
#: for one request for each id, and those have consecutive numbers.
Request = tuple[int, list[Tensor], tuple[str, ...], list[str], int | str, int, int, Parameters]
#: The number of its request or call, its outputs, its parameters, a failure, whether it is the
#: last, and how many of one ``Request`` it answers. The outputs are None if it only says that it is
#: the last.
Response = tuple[int, list[Tensor] | None, Parameters, Failure | None, bool, int]

SEQUENCE_START, SEQUENCE_END = 1, 2  # A request's flags.


# Work


class Import(NamedTuple):
    file: str
    config: str  # In JSON, for ``auto_complete_config``. It is empty if that is not to be run.


class Initialize(NamedTuple):
    arguments: dict[str, str]
    decoupled: bool
    window: int  # Bytes of one request's responses that may be untaken before its sender waits.
    overhead: int  # What each response counts beside its tensors.


class Execute(NamedTuple):
    requests: list[Request]  # Their numbers run on from one to the next.


class Finalize(NamedTuple):
    pass


# From the instance


class Prepared(NamedTuple):
    """The reply to ``Import`` and to ``Initialize``."""

    failure: str
    config: str = ""  # If ``auto_complete_config`` has run.


class Responded(NamedTuple):
    started: float  # When their execution began, by ``perf_counter``, which processes share.
    responses: list[Response]
    seconds: float | None  # That the execution took, if this is its end.


class Call(NamedTuple):
    """A request to another model. It gets a ``Called`` for each response."""

    request: Request
    model: str
    version: int
    decoupled: bool
    callers: tuple[int, ...]  # The requests of the execution that makes it.


class Ask(NamedTuple):
    """Any other service. It gets a ``Told``, unless its number is 0."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Readiness(NamedTuple):
    ready: bool


# From the engine's process


class Called(NamedTuple):
    response: Response


class Told(NamedTuple):
    number: int
    value: Any
    failure: str


# From either. A number is that of a request if the instance gets it, and otherwise that of a call.


class Cancel(NamedTuple):
    number: int


class Taken(NamedTuple):
    """This many more bytes of its responses have been passed on."""

    number: int
    size: int


class Released(NamedTuple):
    """Nothing refers to this block of the other end's any more, so it may be written again."""

    block: int


class Dropped(NamedTuple):
    """These blocks will not be used again."""

    blocks: list[int]


KINDS: tuple[Any, ...] = (
    *(Import, Initialize, Execute, Finalize, Prepared, Responded, Call, Ask, Readiness),
    *(Called, Told, Cancel, Taken, Released, Dropped),
)
