"""One call of ``infer``: the scheduler's request, with the tensors that go in and come out."""

from collections.abc import Collection
from typing import Any

from trt_async.errors import Error
from trt_async.events import Dropped, Inferred, Parts
from trt_async.owners import Trace
from trt_async.scheduling.work import Request
from trt_async.tensors.forms import Form


class Call(Request, kw_only=True):
    tensors: list[Any]  # In the order of the layout's slots.
    form: Form
    context: dict[str, Any] | None = None  # What ``structlog.contextvars`` had bound.
    producers: Any = None  # What to wait for before another library's tensors are read.
    copy: tuple[Collection[str], int] | None = None  # The debug tensors to copy, and a byte cap.

    # For a step.
    slot: Any = None
    step: int = 0  # Its number in its sequence, from 1.
    position: int = 0  # The first of those that it adds.

    # A lane writes these, while it has a batch that the call is in.
    outputs: dict[str, Any] = {}  # noqa: RUF012 (msgspec makes a new one for each call)
    trace: Trace | None = None
    writers: Any = None  # Orders the lanes that write parts of one device output.

    # The dispatcher writes these under its lock, and the caller reads them.
    ended: bool = False
    error: Error | None = None
    record: Inferred | Dropped | None = None  # The event that it ended with.
    waking: Any = None  # What to tell that its caller is running again.
    earlier: Parts | None = None  # The time of the executions that it did not end with.
    polls: Any = None  # The job whose end its task or thread is to watch for, and the lane.

    wakeup: Any = None  # The caller sets this before it sleeps.

    def __repr__(self) -> str:
        return f"<Call {self.id}, {self.state}>"


#: A call, the first of its rows that a batch has, and how many.
CallPart = tuple[Call, int, int]
