"""What the scheduler asks for. Its caller performs them in order, and reports back.

| Action | The report that it owes |
|---|---|
| ``Run`` | ``finished``, and optionally ``launched`` before that |
| ``Task`` | ``lane_changed`` |
| ``Revisit`` | ``revisit`` |
| ``TearDown`` | ``closed`` |

A waiter is whatever the caller gave to stand for somebody who waits. It is only handed back.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct

from trt_async.errors import Error
from trt_async.scheduling.states import LaneState
from trt_async.scheduling.work import Bucket, Part, Request


@dataclass(slots=True, eq=False)
class Lane:
    """The scheduler's record of a lane, which runs one batch or task at a time."""

    state: LaneState
    graphs: set[Bucket] = field(default_factory=set)
    largest_buffer: int = 0  # The caller keeps this up to date, before each report.
    tasks: deque["Task"] = field(default_factory=deque)  # These come before any batch.


class Run(Struct, eq=False, gc=False):
    """Run this batch on this lane."""

    engine: int
    number: int  # It is 0 unless the batch is staged ahead.
    lane: Lane
    bucket: Bucket
    parts: list[Part]
    express: bool = False  # It is more urgent than the work around it.
    heavy: bool = False  # It should take its turn on the GPU, behind others like it.
    started: float = 0.0
    turn: int = 0  # Its place among all the harness's batches, or 0 if another was running.


@dataclass(slots=True)
class Stage:
    """Copy in the inputs of a lane's next batch, while its present one computes."""

    batch: Run


class TaskKind(StrEnum):
    OPEN = auto()
    CAPTURE = auto()
    WARM = auto()  # Run an example with no graph.
    EVICT = auto()  # Give up the graphs and the large buffers.
    CLOSE = auto()


@dataclass(slots=True, eq=False)
class Task:
    """Do something to a lane, other than to run a batch."""

    engine: int
    kind: TaskKind
    lane: Lane
    bucket: Bucket | None = None
    example: Request | None = None  # With none, a capture uses the inputs of the lane's last run.
    waiters: list[Any] = field(default_factory=list)


class Resolve(Struct, gc=False):
    """A batch is over. Give its outputs, or its error, to the requests that end with it."""

    batch: Run
    requests: list[Request]
    error: Error | None
    now: float


@dataclass(slots=True)
class Drop:
    """A request ends, and not with a batch. One that was cancelled gets no error."""

    engine: int
    request: Request
    reason: Literal["cancelled", "expired", "failed", "overloaded", "closed"]
    error: Error | None
    now: float


@dataclass(slots=True)
class Notify:
    """What this waiter waits for is over."""

    waiter: Any
    error: Error | None = None


@dataclass(slots=True)
class Decline:
    """Put on record that an engine does without something."""

    engine: int
    what: Literal["graph", "lane"]
    reason: str


@dataclass(slots=True)
class Revisit:
    """Call back once the other callers who are ready to run have had their turn."""

    engine: int


@dataclass(slots=True)
class TearDown:
    """Wait for whatever the engine's lanes are doing, and then free everything."""

    engine: int


@dataclass(slots=True)
class Fault:
    """Put on record that the GPU has failed."""

    error: Error


Action = Run | Stage | Task | Resolve | Drop | Notify | Decline | Revisit | TearDown | Fault
