"""What can happen, as frozen records. One record is one line of the log.

No record holds an address, a handle or a tensor's contents. Owners, allocations, blocks,
streams, engines, contexts, requests and sequences are small integers, and 0 means "none" for all
but a stream, where it is CUDA's default stream.

These classes are the log format: a field may be added with a default, and anything else needs a
new ``FORMAT`` and a migration.
"""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from trt_async.events.vocabulary import Interface, Line, Status, Step

FORMAT = 3

#: The ``origin`` by which the gates tell a sequence's slot from an output that the caller holds.
SLOT_ORIGIN = "sequence slot"
#: The ``origin`` of the inputs from which a graph is made. They live for as long as that takes.
SAMPLE_ORIGIN = "sample"
#: In the ``context`` of an engine's request that another model made, the ``id`` of its ``Stage``.
STAGE_KEY = "trt_stage"
#: The most stages that are listed for one pipeline. A model that loops can make any number.
MAX_STAGES = 64

Level = Literal["debug", "info", "warning", "error"]
#: Why a request was turned away, by an engine or by the server in front of it.
Refusal = Literal[
    "invalid", "unauthorized", "not-found", "too-large", "too-slow", "overloaded", "closed"
]
#: What runs a served model.
Kind = Literal["engine", "python", "ensemble"]
#: How a pipeline or one of its stages ended. The last two are refusals.
Ending = Literal["answered", "failed", "cancelled", "expired", "overloaded", "closed"]

# The bounds hold on reading, so that a damaged number is a damaged line and not an overflow later.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Time = Annotated[float, Meta(ge=0, le=1e11)]
Shape = tuple[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], ...]


class Event(Struct, frozen=True, kw_only=True, gc=False, tag_field="event"):
    """What every line has. The bridge fills in ``run`` and ``seq``, which counts from 1."""

    level: Level = "debug"
    timestamp: Time = field(default_factory=time.time)
    run: str = ""
    seq: Count = 0

    @property
    def event(self) -> str:
        """The name in the log, such as ``trt.memory.allocated``."""
        return str(self.__struct_config__.tag)


class _Info(Event, frozen=True, kw_only=True):
    level: Level = "info"


class _Warning(Event, frozen=True, kw_only=True):
    level: Level = "warning"


class _Error(Event, frozen=True, kw_only=True):
    level: Level = "error"


# The run


class RunStarted(_Info, frozen=True, tag="trt.run.started"):
    """A ``watch`` run does not show its work or its waits, and never closes its engines."""

    backend: Literal["tensorrt", "dry-run"]
    line: Line
    tensorrt: str = ""
    gpu: str = ""
    mode: Literal["harness", "watch", "scenario"] = "harness"
    pid: int = 0
    format: int = FORMAT


class RunEnded(_Info, frozen=True, tag="trt.run.ended"):
    pass


class Gap(_Error, frozen=True, tag="trt.run.gap"):
    """At least ``lost`` events are missing, from here or from shortly before."""

    lost: Count
    reason: str


class DeviceFailed(_Error, frozen=True, tag="trt.device.failed"):
    """The first fatal CUDA error. After it no wait can succeed."""

    diagnostic: str


class LoopStalled(_Info, frozen=True, tag="trt.loop.stalled"):
    """The event loop could run nothing for at least this long, up to now."""

    lag_us: Count
    #: The lag is that of a thread which waited for the GIL, while no thread made an event.
    every_thread: bool = False


class HostSampled(Event, frozen=True, tag="trt.host.sampled"):
    """The process's resident memory, in bytes. It comes again whenever that has changed much."""

    resident: Count


# Owners


class OwnerCreated(Event, frozen=True, tag="trt.owner.created"):
    owner: int
    interface: Interface
    line: Line
    limit: Count | None = None  # An allocator's memory limit, in bytes.


class OwnerStepped(Event, frozen=True, tag="trt.owner.stepped"):
    """A step was attempted. It took effect only if ``status`` is ok."""

    owner: int
    step: Step
    status: Status = Status.OK
    context: int = 0
    #: The interface that it was attached as: one allocator can serve as either kind.
    interface: Interface | None = None
    #: The callbacks that the attached object implements.
    methods: tuple[str, ...] = ()
    #: The owner that TensorRT says is in place: after an attach, failed or not, and before a
    #: detach. 0 if there is none, -1 for a foreign one, None where TensorRT cannot be asked.
    found: int | None = None
    in_flight: int = 0  # Callbacks running at that moment.
    diagnostic: str = ""


class CallbackFailed(_Error, frozen=True, tag="trt.callback.failed"):
    """An exception in a callback. Unless it ``escaped``, it is kept for the awaiting task."""

    owner: int
    callback: str
    diagnostic: str
    request: int = 0
    escaped: bool = False


class Expecting(Event, frozen=True, tag="trt.owner.expecting"):
    """An enqueue begins, in which an output allocator or debug listener awaits these tensors."""

    owner: int
    request: int
    tensors: tuple[str, ...]


class Collected(Event, frozen=True, tag="trt.owner.collected"):
    """That enqueue is over and its buffers are free. If it failed, no tensor was owed."""

    owner: int
    request: int
    status: Status = Status.OK


# Memory. A stream of None is a synchronous call: the memory is usable on any stream as soon as
# it is allocated, and its release waits for the whole device.


class Allocated(Event, frozen=True, tag="trt.memory.allocated"):
    owner: int
    allocation: int
    size: Count
    alignment: int
    stream: int | None
    aligned: bool = True
    callback: bool = True  # False for memory that the harness takes for itself.
    engine: int = 0
    phase: str = ""
    request: int = 0
    origin: str = ""  # What it is for, or under ``watch`` the user's ``file:line``.
    shared: bool = False  # It is a lane's. Other engines may use it, so it may outlive this one.


class Refused(_Warning, frozen=True, tag="trt.memory.refused"):
    owner: int
    size: int
    alignment: int
    stream: int | None
    status: Status
    diagnostic: str
    callback: bool = True
    engine: int = 0
    phase: str = ""
    request: int = 0
    origin: str = ""


class Released(Event, frozen=True, tag="trt.memory.released"):
    """A release was asked for. ``allocation`` is 0 for an address that the owner never gave."""

    owner: int
    allocation: int
    stream: int | None
    status: Status = Status.OK


class Held(Event, frozen=True, tag="trt.memory.held"):
    """The allocation now belongs to the caller, and may outlive its engine and its owner.

    A slot is held by its sequence instead, and must be released before its engine closes.
    """

    owner: int
    allocation: int


class Returned(Event, frozen=True, tag="trt.memory.returned"):
    """The caller has let go of a held allocation, and the harness keeps it for another output."""

    owner: int
    allocation: int


class PagedOut(Event, frozen=True, tag="trt.memory.paged_out"):
    """An engine's weights keep their addresses, but have no device memory. No work may use them."""

    owner: int
    allocation: int
    size: Count
    engine: int


class PagedIn(Event, frozen=True, tag="trt.memory.paged_in"):
    """They have device memory again. The first work that uses it must be the copy that fills it."""

    owner: int
    allocation: int
    size: Count
    engine: int


class MemorySampled(Event, frozen=True, tag="trt.memory.sampled"):
    """Device bytes, by the ledger and by the driver. None where the driver does not say."""

    live: Count
    pool_used: Count | None
    pool_reserved: Count | None
    unattributed: Count | None  # This process's device memory outside the pool.


# The pinned pool


class Pinned(Event, frozen=True, tag="trt.pool.pinned"):
    """The pool has more blocks of host memory. Work names them as it does allocations."""

    blocks: tuple[int, ...]
    size: Count  # Of each.


class Unpinned(Event, frozen=True, tag="trt.pool.unpinned"):
    """These blocks have left the pool. An array that still has one keeps it as ordinary memory."""

    blocks: tuple[int, ...]


class Leased(Event, frozen=True, tag="trt.pool.leased"):
    """A block has a new owner, who may write to it at once."""

    block: int
    purpose: Literal["lane", "inputs", "output", "array", "shared", "weights"]


class LeaseEnded(Event, frozen=True, tag="trt.pool.returned"):
    """A block's owner has let go of it."""

    block: int


# Streams


class Submitted(Event, frozen=True, tag="trt.stream.submitted"):
    """Work was put on a stream. Of the allocations in ``uses``, it only reads those that are not
    in ``writes``.

    A ``producer`` is another library that hands us an input, and a ``consumer`` is one that takes
    an output. What a producer wrote for request N has the id -N, since it is not in our ledger.
    """

    stream: int
    kind: Literal["replay", "enqueue", "copy", "producer", "consumer"]
    uses: tuple[int, ...]
    writes: tuple[int, ...] = ()


class Synchronized(Event, frozen=True, tag="trt.stream.synchronized"):
    """The host saw the end of everything on the stream or, with None, on the whole device."""

    stream: int | None


class Marked(Event, frozen=True, tag="trt.stream.marked"):
    """A CUDA event was recorded, so that other streams can wait for this point alone."""

    stream: int
    mark: int


class Waited(Event, frozen=True, tag="trt.stream.waited"):
    """Later work on ``stream`` waits for the stream ``on``: up to a ``mark``, or else for
    everything that is on it now."""

    stream: int
    on: int
    mark: int = 0


# Engines


class EngineOpened(_Info, frozen=True, tag="trt.engine.opened"):
    """A load begins. ``EngineClosed`` follows in the end, even if it fails."""

    engine: int
    name: str


class EngineLoaded(_Info, frozen=True, tag="trt.engine.loaded"):
    engine: int
    seconds: Time


class LoadFailed(_Warning, frozen=True, tag="trt.engine.failed"):
    """A load raised this error to its caller. A load that was cancelled has not failed."""

    name: str
    diagnostic: str


class EngineClosed(_Info, frozen=True, tag="trt.engine.closed"):
    engine: int


class LaneOpened(_Info, frozen=True, tag="trt.lane.opened"):
    engine: int
    lane: int
    stream: int


class GraphCaptured(_Info, frozen=True, tag="trt.graph.captured"):
    engine: int
    lane: int
    shapes: dict[str, Shape]


class GraphEvicted(_Info, frozen=True, tag="trt.graph.evicted"):
    """These shapes have lost their graphs, on every lane, to others that are used more."""

    engine: int
    shapes: dict[str, Shape]


class CacheUsed(_Info, frozen=True, tag="trt.cache.used"):
    """An entry of the cache on disk was looked for, or could not be stored."""

    engine: int
    what: Literal["plan", "kernels", "timings", "checks"]
    outcome: Literal["hit", "miss", "damaged", "unwritable", "untrusted", "stalled"]
    diagnostic: str = ""


class Converted(_Info, frozen=True, tag="trt.engine.converted"):
    """How far one output of a model in a lower precision is from the original's, on one input."""

    engine: int
    precision: Literal["fp16", "bf16"]
    output: str
    largest_error: float
    relative_error: float  # The norm of the difference, over that of the original.


class Declined(_Info, frozen=True, tag="trt.engine.declined"):
    """The engine does without a graph, a further lane or paging, and says why."""

    engine: int
    what: Literal["graph", "lane", "paging"]
    reason: str


class Unbatched(_Warning, frozen=True, tag="trt.engine.unbatched"):
    """The engine's sequences will seldom share a batch. It says why, and what to do."""

    engine: int
    reason: str


class Audited(Event, frozen=True, tag="trt.audit.finished"):
    """Before a batch ran, its requests were run in other ways, and their answers were compared.

    No ``Inferred`` stands for those runs. If an answer had changed, a ``Mismatched`` follows.
    """

    engine: int
    shapes: dict[str, Shape]  # Of the batch.
    requests: Count  # Those that were compared at least once.
    comparisons: Count
    excused: Count  # Those past the tolerance that further runs put down to ties or chance.
    runs: Count
    share: Annotated[float, Meta(ge=0)]  # The largest difference, over its tolerance.
    audit_us: Count  # For how long it kept the lane, up to now.
    gpu_us: Count


class Mismatched(_Error, frozen=True, tag="trt.audit.mismatched"):
    """Joining or padding would have changed a request's answer. The engine now does neither."""

    engine: int
    request: int
    output: str
    cause: Literal["neighbours", "padding", "size"]
    difference: float | None  # None if it is not finite.
    tolerance: float  # It is 0 for an output that is not of floats.


class Parts(Struct, frozen=True, gc=False, omit_defaults=True):
    """A stretch of time, in microseconds, split by what it was spent on."""

    queue: Count = 0
    compile: Count = 0
    memory: Count = 0
    copy: Count = 0
    gpu: Count = 0
    loop: Count = 0
    paging: Count = 0


class Delayed(_Info, frozen=True, tag="trt.engine.delayed"):
    """For this long, up to now, an engine that had requests was held up by something else.

    A lane made a graph or warmed up for these ``shapes``, or the engine waited for memory, or its
    weights were paged out.
    """

    engine: int
    cause: Literal["compile", "memory", "paging"]
    delay_us: Count
    shapes: dict[str, Shape] = {}


class Inferred(Event, frozen=True, tag="trt.inference.finished"):
    """One execution, of one request or a batch. Under ``watch`` it lists no request.

    The ``requests`` end with it: they are answered if ``status`` is ok, and otherwise they fail.
    """

    engine: int
    lane: int
    path: Literal["replay", "enqueue"]
    requests: tuple[int, ...]
    queued_us: tuple[Count, ...]  # For each request, from ``infer`` until it had a lane.
    run_us: Count  # From then until the host saw the end: staging, copies and GPU time.
    #: For each request, what ``structlog.contextvars`` had bound. Empty if none had any.
    context: tuple[dict[str, Any], ...] = ()
    status: Status = Status.OK
    diagnostic: str = ""
    #: Requests that took part but end in another event: they were cancelled, or have more to run.
    others: tuple[int, ...] = ()
    rows: tuple[Count, ...] = ()  # For each request. It is 1 unless the engine batches.
    priorities: tuple[int, ...] = ()  # For each request.
    shapes: dict[str, Shape] = {}  # Of the inputs as they ran, with padding and without state.
    parts_us: Parts | None = None  # They add up to ``run_us``. None if it was not measured.
    #: For each request, all of its time before this execution, earlier ones included. It is empty
    #: if that is only ``queued_us`` in the queue, for every one of them.
    before_us: tuple[Parts, ...] = ()


class Resumed(Event, frozen=True, tag="trt.inference.resumed"):
    """The callers who slept through an execution are running again.

    It has the ``requests`` of that ``Inferred``, in the same order. None follows an execution
    whose only caller saw it end.
    """

    engine: int
    requests: tuple[int, ...]
    late_us: tuple[Count, ...]  # For each request, from the end of the execution until then.


class Dropped(_Info, frozen=True, tag="trt.inference.dropped"):
    """A request ends, and not with an execution. The last three reasons are refusals."""

    engine: int
    request: int
    reason: Literal["cancelled", "expired", "failed", "overloaded", "invalid", "closed"]
    context: dict[str, Any] = {}
    queued_us: Count = 0  # From ``infer`` until it had a lane or, if it has none, until now.
    rows: Count = 0  # It is 0 for a request that never reached the queue.
    priority: int = 0
    #: All of its time. None if it never reached the queue, or was in a batch that has not ended.
    parts_us: Parts | None = None


class ServerRefused(_Info, frozen=True, tag="trt.server.refused"):
    """The inference requests that the server has turned away since the last such event.

    None of them reached an engine, so none has an id or any other event.
    """

    counts: dict[Refusal, Count]


class Rollout(_Info, frozen=True, tag="trt.server.rollout"):
    """The server began or ceased to serve these versions of a model, or could not load them."""

    name: str
    versions: tuple[Count, ...]
    outcome: Literal["loaded", "failed", "unloaded"]
    diagnostic: str = ""


class InstanceChanged(_Info, frozen=True, tag="trt.python.instance"):
    """A process of a Python model is ready, has been stopped, or has ended by itself."""

    name: str
    version: Count
    instance: Count  # From 0. A replacement has the same number.
    outcome: Literal["ready", "stopped", "crashed"]
    diagnostic: str = ""


class Stage(Struct, frozen=True, gc=False, omit_defaults=True):
    """One request to one model, within a pipeline. Its times are in microseconds."""

    model: str
    version: Count
    kind: Kind
    outcome: Ending | None  # None if it outlived the pipeline. Its times then stop at that end.
    parent: Count = 0  # The index of the stage that made it. The first stage has none.
    start_us: Count = 0  # From the start of the pipeline.
    total_us: Count = 0
    #: For a Python model, the part until an instance began on it. It ran for the rest. An instance
    #: tells this with its response, so it is None if none came.
    wait_us: Count | None = None
    late_us: Count = 0  # The part from the end of ``execute`` until the server had gone on.
    turn_us: Count = 0  # The part for which the earlier steps of its sequence were not over.
    instances: Count = 0  # Those that a Python model is configured with.
    id: Count = 0  # For an engine, whose own events split its time. See ``STAGE_KEY``.
    omitted: Count = 0  # The requests that it made after the list was full.


class PipelineEnded(Event, frozen=True, tag="trt.pipeline.finished"):
    """A client's request to a Python model or an ensemble ends. That is the first of its stages,
    and the rest are what it asked of other models, in the order that they began."""

    request: int
    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=MAX_STAGES)]
    context: dict[str, Any] = {}
    diagnostic: str = ""


# Sequences. A slot is one allocation that holds all of one sequence's state.


class SlotCleared(Event, frozen=True, tag="trt.slot.cleared"):
    """The clearing of a slot was put on a stream. The sequence owns the slot from now until it is
    returned or released. This comes again if the sequence's first step is retried or failed."""

    engine: int
    sequence: int
    allocation: int


class Stepped(Event, frozen=True, tag="trt.sequence.stepped"):
    """A batch of steps has taken effect, and its ``Inferred`` follows.

    A failed execution has none. A step that ran although it was cancelled is listed.
    """

    engine: int
    sequences: tuple[int, ...]
    slots: tuple[int, ...]  # For each sequence, the allocation that its step wrote.
    steps: tuple[Count, ...]  # For each sequence, the number of its step, from 1.


# Callbacks


class OutputRequested(Event, frozen=True, tag="trt.output.requested"):
    """One output allocator callback, and the buffer that the tensor had after it."""

    owner: int
    request: int
    kind: Literal["reallocate", "notify"]
    tensor: str
    size: Count = 0
    alignment: int = 0
    shape: Shape = ()
    has_memory: bool = False
    has_stream: bool = False
    allocation: int = 0
    capacity: Count = 0
    itemsize: Count = 1
    status: Status = Status.OK


class TensorSeen(Event, frozen=True, tag="trt.debug.tensor"):
    """A debug tensor's summary. The range is of its finite values, None if it has none."""

    owner: int
    request: int
    tensor: str
    dtype: str
    location: Literal["host", "device"]
    shape: Shape
    layer: str = ""
    minimum: float | None = None
    maximum: float | None = None
    nans: int = 0
    infs: int = 0
    copied: bool = False
    escaped: bool = False  # A view of TensorRT's memory outlived the callback.
    in_flight: int = 1
    status: Status = Status.OK  # Not ok: it could not be summarised.


class TensorLayout(Struct, frozen=True, gc=False):
    """One input or output of an algorithm. The inspector gives only a type and a format."""

    dtype: str
    format: str = ""
    strides: Shape | None = None
    vectorized_dim: int | None = None
    components: int | None = None


class AlgorithmSeen(Event, frozen=True, tag="trt.algorithm.snapshot"):
    """A copy of the algorithm chosen for one layer. None marks a part that was not to be had."""

    owner: int  # 0 when the engine inspector is the source.
    engine: int
    layer: str
    inputs: int | None = None
    outputs: int | None = None
    shapes: tuple[tuple[Shape, ...], ...] | None = None  # For each tensor: min, opt, max, or one.
    layouts: tuple[TensorLayout, ...] | None = None
    implementation: str | None = None
    tactic: str | None = None
    timing_ms: float | None = None
    workspace: Count | None = None


class AlgorithmsOffered(Event, frozen=True, tag="trt.algorithm.offered"):
    owner: int
    engine: int
    layer: str
    offered: int
    kept: int


class LayerTimed(Event, frozen=True, tag="trt.layer.timed"):
    owner: int
    engine: int
    request: int
    layer: str
    ms: Time


class BuildProgressed(Event, frozen=True, tag="trt.build.progressed"):
    owner: int
    engine: int
    phase: str
    state: Literal["started", "stepped", "finished", "cancelled"]
    done: int = 0
    steps: int = 0
    parent: str = ""


class ErrorReported(_Warning, frozen=True, tag="trt.error.reported"):
    """TensorRT told the error recorder. The call that failed raises with the same words."""

    owner: int
    code: str
    message: str


class Logged(Event, frozen=True, tag="trt.logger.message"):
    """TensorRT's own message, at its own level."""

    owner: int
    message: str


# Rotation


class Rotated(_Info, frozen=True, tag="trt.log.rotated"):
    """The last line of a full file. The run goes on in the next."""


class EarlierFinding(Struct, frozen=True, gc=False):
    """A finding whose events are in an earlier file. The verdict of a warning is ``passed``."""

    gate: str
    check: str
    verdict: Literal["failed", "inconclusive", "passed"]
    message: str
    events: tuple[Count, ...]
    size: Count = 0
    engine: str = ""
    phase: str = ""
    request: int = 0
    origin: str = ""


class Earlier(Struct, frozen=True, gc=False):
    """What a run had come to at a checkpoint. It outlasts the files that show it."""

    requests: dict[Literal["answered", "failed", "cancelled", "expired"], Count]
    refusals: dict[Refusal, Count]
    failed_loads: Count
    findings: tuple[EarlierFinding, ...]
    crashes: dict[str, Count] = {}  # Of instances, by Python model.


class Checkpoint(_Info, frozen=True, tag="trt.log.checkpoint"):
    """The first line of the next file: the earlier events that still matter, in their order."""

    carried: tuple["AnyEvent", ...]
    format: int = FORMAT
    earlier: Earlier | None = None  # Formats 1 and 2 do not have it.


AnyEvent = (
    RunStarted
    | RunEnded
    | Gap
    | DeviceFailed
    | LoopStalled
    | HostSampled
    | OwnerCreated
    | OwnerStepped
    | CallbackFailed
    | Expecting
    | Collected
    | Allocated
    | Refused
    | Released
    | Held
    | Returned
    | PagedOut
    | PagedIn
    | MemorySampled
    | Pinned
    | Unpinned
    | Leased
    | LeaseEnded
    | Submitted
    | Synchronized
    | Marked
    | Waited
    | EngineOpened
    | EngineLoaded
    | LoadFailed
    | EngineClosed
    | LaneOpened
    | GraphCaptured
    | GraphEvicted
    | CacheUsed
    | Converted
    | Declined
    | Unbatched
    | Audited
    | Mismatched
    | Delayed
    | Inferred
    | Resumed
    | Dropped
    | ServerRefused
    | Rollout
    | InstanceChanged
    | PipelineEnded
    | SlotCleared
    | Stepped
    | OutputRequested
    | TensorSeen
    | AlgorithmSeen
    | AlgorithmsOffered
    | LayerTimed
    | BuildProgressed
    | ErrorReported
    | Logged
    | Rotated
    | Checkpoint
)
