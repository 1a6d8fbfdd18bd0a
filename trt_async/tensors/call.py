"""One call of ``infer``: the scheduler's request, with the tensors that go in and come out."""

import threading
from collections import deque
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

from numpy.typing import NDArray

from trt_async.errors import Error
from trt_async.events import Dropped, Inferred, Parts
from trt_async.owners import Trace
from trt_async.scheduling.work import Request
from trt_async.tensors.device_array import DeviceArray
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.forms import Form


class Mark(NamedTuple):
    """A point on a stream, as the log and as the backend know it."""

    stream: int
    id: int
    event: object


@dataclass(slots=True)
class Producers:
    """What has to be waited for, before a request's device inputs are read."""

    marks: list[Mark] = field(default_factory=list)
    streams: set[int] = field(default_factory=set)  # Those that have been looked at.
    whole_device: bool = False  # An input was shared on a stream that may no longer exist.


class Writers:
    """Puts in order the lanes that write the parts of a split call's device outputs."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last: Mark | None = None


class Slot:
    """One sequence's state. Its memory goes back to the pool with the last reference to it."""

    __slots__ = ("address", "allocation", "constants", "initial", "memory", "sequence", "written")

    def __init__(
        self, sequence: int, initial: Mapping[str, NDArray[Any] | Borrowed], constants: int
    ) -> None:
        self.sequence = sequence
        self.initial = initial
        self.constants = constants  # Their length, if they have one.
        self.memory: DeviceArray | None = None  # Its first step takes this.
        self.address = self.allocation = 0
        self.written = 0  # The latest step that cannot be taken back.


class Unread(deque[dict[str, Any]]):
    """The outputs of generated steps. A lane appends them, and their reader takes them."""

    is_wanted = True  # The reader clears this when it has no use for more.


class Feedback(NamedTuple):
    """How the inputs of a generated step follow from the step before it."""

    outputs: Mapping[str, str]  # For each input that is fed back, its output.
    positions: str | None  # The input that counts up.
    first: Any  # Its value at the request's first step.
    stride: int  # By how much it moves on with each.
    unread: Unread  # It gets every step but the last, whose outputs are the call's own.


class Signal(Protocol):
    def set(self) -> None:
        """It does nothing if the wait is over, or was cancelled."""


class Wakeup(Signal, Protocol):
    """For one wait. An ``anyio.Event`` costs four times as much: a third of a batched request."""

    def wait(self, seconds: float | None) -> Awaitable[None]:
        """Return once it has been set, or the time is up."""


class Waking(Protocol):
    late: dict[int, int]  # For each request, the microseconds from its end until then.

    def resumed(self, request: int) -> None:
        """The request's caller is running again."""


class Call(Request, kw_only=True):
    #: In the order of the layout's slots: a NumPy array for each that is pageable, and otherwise a
    #: ``Borrowed``.
    tensors: list[Any]
    form: Form
    pageable: bool = False  # All its tensors are.
    context: dict[str, Any] | None = None  # What ``structlog.contextvars`` had bound.
    producers: Producers | None = None
    copy: tuple[Collection[str], int] | None = None  # The debug tensors to copy, and a byte cap.

    # For a bundle: where each request is, and where its outputs should go.
    offsets: Sequence[int] = (0,)
    targets: Mapping[str, Borrowed] | None = None

    # For a step.
    slot: Slot | None = None
    step: int = 0  # Its number in its sequence, from 1.
    position: int = 0  # The first of those that it adds.
    feedback: Feedback | None = None  # It needs this to take several steps.

    # A lane writes these, while it has a batch that the call is in.
    outputs: dict[str, Any] = {}  # noqa: RUF012 (msgspec makes a new one for each call)
    taken: int = 1  # Of its steps.
    trace: Trace | None = None
    writers: Writers | None = None

    # The dispatcher writes these under its lock, and the caller reads them.
    ended: bool = False
    error: Error | None = None
    record: Inferred | Dropped | None = None  # The event that it ended with.
    waking: Waking | None = None
    earlier: Parts | None = None  # The time of the executions that it did not end with.

    wakeup: Signal | None = None  # The caller sets this before it sleeps.

    @property
    def ids(self) -> Sequence[int]:
        """Of the requests that it stands for. So with ``contexts``."""
        return (self.id,)

    @property
    def contexts(self) -> Sequence[dict[str, Any]]:
        return (self.context or {},)

    @property
    def blocks(self) -> Collection[int]:
        """The ids of the pinned blocks that its ``offsets`` lead into."""
        return ()

    @property
    def is_padded(self) -> bool:
        return self.form.padding > 0

    def take_outputs(self) -> dict[str, Any]:
        """Make them the caller's alone. The worker that ended the call may still refer to it."""
        outputs, self.outputs = self.outputs, {}
        return outputs

    def raise_error(self) -> NoReturn:
        """Make its error the caller's alone. The traceback leads back to the call's inputs."""
        assert self.error is not None
        try:
            raise self.error
        finally:
            self.error = None

    def __repr__(self) -> str:
        return f"<Call {self.id}, {self.state}>"


#: A call, the first of its rows that a batch has, and how many.
CallPart = tuple[Call, int, int]
