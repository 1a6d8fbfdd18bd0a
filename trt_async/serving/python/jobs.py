"""The requests to a Python model, and the queue in which they wait for an instance.

Like requests begin as one job, which is cut wherever they have to part: to fill a batch, to share
them among instances, to cancel one, or because their responses differ.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from operator import attrgetter
from time import perf_counter
from typing import Any, Protocol, Self

from trt_async.errors import Error, Expired
from trt_async.serving.interface import Inference
from trt_async.serving.python import tensors
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer, Outgoing
from trt_async.tensors.stack import Stack

_ORDER = attrgetter("order")

Times = tuple[float, float]  # When an execution began and, if it has ended, its seconds.


class Owner(Protocol):
    """The bundle of which a job is a part. Its methods are described by ``Bundle``."""

    jobs: "list[Job | None]"

    @property
    def is_behind(self) -> bool: ...

    def caller(self, job: "Job") -> Inference: ...

    def receive(
        self,
        job: "Job",
        response: messages.Response,
        buffers: list[Buffer],
        start: int,
        times: Times,
    ) -> None: ...

    def fail(self, job: "Job", error: Error) -> None: ...


@dataclass(slots=True, eq=False)
class Job:
    """Requests that follow each other in ``bundle``, from the position ``first``.

    They have consecutive numbers, and consecutive places in the order of arrival.
    """

    bundle: Owner
    first: int
    count: int
    labels: list[str]  # Their ids.
    request: Inference  # All that they share.
    inputs: dict[str, Stack]  # As the model sees them.
    outputs: tuple[str, ...]
    rows: int
    order: tuple[int, int]  # Its priority, and its place in the order of arrival.
    queue: "Queue"
    slot: int = 0  # Of its sequence, among those of one instance.
    instance: Any = None  # The one that it has been sent to.
    number: int = 0  # As that instance knows it.

    def part(self, start: int, count: int) -> Self:
        """A job that takes over some of its requests."""
        if count == self.count:
            return self
        own, first = range(start, start + count), self.first + start
        part = type(self)(
            self.bundle,
            first,
            count,
            self.labels[start : own.stop],
            self.request,
            {name: stack.select(own) for name, stack in self.inputs.items()},
            self.outputs,
            self.rows // self.count * count,
            (self.order[0], self.order[1] + start),
            self.queue,
        )
        self.bundle.jobs[first : first + count] = [part] * count
        return part

    def pack(self, buffers: list[Outgoing]) -> messages.Request:
        request, inputs = self.request, tensors.pack(self.inputs, buffers)
        flags = request.sequence_start * messages.SEQUENCE_START
        flags |= request.sequence_end * messages.SEQUENCE_END
        about = (self.labels, request.sequence_id, flags, request.timeout_us, request.parameters)
        return (self.number, inputs, self.outputs, *about)

    def fail(self, error: Error) -> None:
        self.bundle.fail(self, error)


@dataclass(slots=True)
class Tally:
    """How a model's requests have ended."""

    counts: Counter[str] = field(default_factory=Counter)
    queue_seconds: float = 0.0
    run_seconds: float = 0.0

    def count_answers(self, arrivals: list[float], started: float) -> None:
        self.counts["answered"] += (count := len(arrivals))
        self.queue_seconds += count * started - sum(arrivals)
        self.run_seconds += count * (perf_counter() - started)

    def count_failures(self, error: Error, count: int) -> None:
        self.counts["expired" if isinstance(error, Expired) else "failed"] += count


class Queue:
    """``ragged`` names the inputs whose shapes may differ within a batch."""

    def __init__(self, ragged: Container[str]) -> None:
        self.rows = 0
        self.size = 0  # Requests.
        self.by_priority: dict[int, int] = {}  # The same.
        self.jobs: list[Job] = []  # In their order. It is short enough to be shifted.
        self.arrivals = 0  # The next place in the order of arrival.
        self._ragged = ragged

    def add(self, job: Job) -> None:
        insort(self.jobs, job, key=_ORDER)
        self._count(job, 1)

    def remove(self, job: Job) -> bool:
        """Return whether it was here."""
        index = bisect_left(self.jobs, job.order, key=_ORDER)
        if found := index < len(self.jobs) and self.jobs[index] is job:
            del self.jobs[index]
            self._count(job, -1)
        return found

    def take(self, rows: int) -> list[Job]:
        """The first request, and those behind it that have its shapes, up to this many rows."""
        batch: list[Job] = []
        shapes = self._shapes(self.jobs[0]) if len(self.jobs) > 1 else None
        while self.jobs and (rows > 0 or not batch):
            job = self.jobs[0]
            count = min(rows * job.count // job.rows, job.count)
            if batch and not (count and (shapes is None or self._shapes(job) == shapes)):
                break
            self._count(self.jobs.pop(0), -1)
            if (count := max(count, 1)) < job.count:
                self.add(job.part(count, job.count - count))
            batch.append(job := job.part(0, count))
            rows -= job.rows
        return batch

    def fail_all(self, error: Error) -> None:
        while self.jobs:
            self.remove(job := self.jobs[0])
            job.fail(error)

    def _count(self, job: Job, sign: int) -> None:
        self.rows += sign * job.rows
        self.size += (count := sign * job.count)
        if left := self.by_priority.pop(job.order[0], 0) + count:
            self.by_priority[job.order[0]] = left

    def _shapes(self, job: Job) -> dict[str, object]:
        return {n: n in self._ragged or tensor.shape[1:] for n, tensor in job.inputs.items()}
