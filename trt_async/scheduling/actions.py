"""What the scheduler asks for. Its caller performs them in order, and reports back.

| Action | The report that it owes |
|---|---|
| ``Run``, ``RunUnpadded`` | Each move of its job, and last ``finished`` |
| ``Audit`` | ``audited``, or ``finished`` with an error |
| ``Task`` | ``task_ended`` |
| ``Page`` | ``paged`` |
| ``Revisit`` | ``revisit`` |
| ``TearDown`` | ``closed`` |

A waiter is an opaque object that the caller passes in. The scheduler only returns it in ``Notify``.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct

from trt_async.errors import Error
from trt_async.scheduling.counts import Reason
from trt_async.scheduling.states import JobState, LaneState
from trt_async.scheduling.work import Bucket, Part, Request

LaneKey = tuple[int, int]  # A size class, and a place among its lanes.


@dataclass(slots=True, eq=False)
class LaneEntry:
    """A lane runs one batch or task at a time, for one of the engines that have instances on it."""

    key: LaneKey
    state: LaneState = LaneState.IDLE
    user: "InstanceEntry | None" = None
    instances: list["InstanceEntry"] = field(default_factory=list)  # Those that are serving.
    tasks: deque["Task"] = field(default_factory=deque)  # These run before the next batch.


@dataclass(slots=True, eq=False)
class InstanceEntry:
    """One engine on one lane."""

    engine: int
    lane: LaneEntry = field(repr=False)
    # Its engine's list of idle instances, which it is in while its lane is idle.
    idle: list["InstanceEntry"] = field(repr=False)
    graphs: set[Bucket] = field(default_factory=set)
    largest_buffer: int = 0  # The caller keeps this up to date, before each report.


class Run(Struct, eq=False, gc=False):
    """Run this batch on this instance."""

    engine: int
    instance: InstanceEntry
    bucket: Bucket
    parts: list[Part]
    express: bool = False  # It is more urgent than its engine's other work.
    urgent: bool = False  # The GPU should prefer it to the batches that are running.
    heavy: bool = False  # It needs at least half of the GPU, and may wait there for its turn.
    state: JobState = JobState.STARTING
    # The bucket that fits the batch, if it was padded to a larger one.
    fitting: Bucket | None = None
    final: bool = False  # It may have taken effect, so must not run again. The caller sets this.
    # The most times that its graph should run, each time on the last one's outputs. The caller
    # lowers this, if it ran fewer.
    steps: int = 1
    started: float = 0.0
    waited: float = 0.0  # Seconds, for its turn on the GPU. The caller sets this.
    # The batch's number among all the harness's, or 0 if another was running when it started.
    turn: int = 0


@dataclass(slots=True)
class Audit:
    """Check a batch's answers on its lane, with so many runs for other neighbours."""

    batch: Run
    runs: int


@dataclass(slots=True)
class RunUnpadded:
    """Run a batch of one request, whose bucket has the request's own length and not its group's."""

    batch: Run


class TaskKind(StrEnum):
    OPEN = auto()  # Make an instance, and its lane if no other engine is using that.
    SAMPLE = auto()  # Start a draft (an unfinished graph) by copying inputs that the model takes.
    COMPILE = auto()  # Load the draft's kernels. Only this task lets its lane go on serving.
    CAPTURE = auto()  # Make the draft into the instance's graph.
    WARM = auto()  # Run an example with no graph.
    MEASURE = auto()  # Find the shapes of an example's outputs.
    RETIRE = auto()  # Give up one graph.
    EVICT = auto()  # Give up all the graphs, and the large buffers.
    CLOSE = auto()  # Free an instance, and its lane if no other engine is using that.


@dataclass(slots=True, eq=False)
class Task:
    """Do some work for an instance that is not a batch, such as opening it or making a graph."""

    engine: int
    kind: TaskKind
    instance: InstanceEntry
    bucket: Bucket | None = None
    #: With no example, a sample is of the batch that has just run, in the ``source`` bucket.
    example: Request | None = None
    waiters: list[Any] = field(default_factory=list)
    source: Bucket | None = None
    shapes: dict[str, Any] = field(default_factory=dict)  # The caller puts a measure's result here.
    draft: Any = None  # The caller sets this when it has taken the sample.
    # The graphs that a new instance captures as it opens, each with its example.
    graphs: dict[Bucket, Request] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Page:
    """Move an engine's weights off the GPU, or back. Nothing uses them meanwhile."""

    engine: int
    out: bool
    save: bool  # The host has no copy of them as they are now.
    started: float


@dataclass(slots=True)
class Split:
    """A part has been split from a bundle, and will have an end of its own."""

    engine: int
    bundle: Request
    part: Request


@dataclass(slots=True)
class Discard:
    """Free whatever a draft still holds."""

    engine: int
    draft: Any


@dataclass(slots=True)
class Evicted:
    """Log that a shape has lost its graphs to a shape that is used more."""

    engine: int
    bucket: Bucket


class Resolve(Struct, gc=False):
    """A batch is over. Give its outputs, or its error, to the requests that end with it."""

    batch: Run
    requests: list[Request]
    error: Error | None
    now: float


@dataclass(slots=True)
class Drop:
    """End a request without a batch's result. A cancelled request gets no error."""

    engine: int
    request: Request
    reason: Reason
    error: Error | None
    now: float


@dataclass(slots=True)
class Notify:
    """Wake this waiter, because the work that it waits for is over."""

    waiter: Any
    error: Error | None = None


@dataclass(slots=True)
class Decline:
    """Log that an engine goes without a graph, a further instance or paging, and why."""

    engine: int
    what: Literal["graph", "lane", "paging"]
    reason: str


@dataclass(slots=True)
class Revisit:
    """Call back once the other callers who are ready to run have had their turn."""

    engine: int


@dataclass(slots=True)
class TearDown:
    """Wait for the engine's tasks, and then free everything. It has no batch running."""

    engine: int


@dataclass(slots=True)
class Fault:
    """Log that the GPU has failed."""

    error: Error


Action = (
    Run
    | Audit
    | RunUnpadded
    | Split
    | Task
    | Page
    | Discard
    | Evicted
    | Resolve
    | Drop
    | Notify
    | Decline
    | Revisit
    | TearDown
    | Fault
)
