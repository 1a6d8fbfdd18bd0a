"""The requests to a Python model, and the queue in which they wait for an instance."""

import asyncio
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass, field
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple, Self

from trt_async.errors import Error, Expired
from trt_async.serving.interface import CustomParameters, Inference, Tensor
from trt_async.serving.python import tensors
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer, Outgoing

_ORDER = attrgetter("order")


class Response(NamedTuple):
    outputs: dict[str, Tensor] | Error
    parameters: CustomParameters | None = None
    is_last: bool = True
    size: int = 0  # Of its tensors, as the instance has counted them.


@dataclass(slots=True, eq=False)
class Job:
    """One request, whose task awaits its responses. A ``StackedJob`` stands for several."""

    request: Inference
    inputs: dict[str, Any]  # As the model sees them.
    outputs: tuple[str, ...]
    rows: int
    order: tuple[int, int]  # Its priority, and its place in the order of arrival.
    queue: "Queue"
    count: int = 1  # Of its requests. They have consecutive numbers, and places in that order.
    slot: int = 0  # Of its sequence, among those of one instance.
    instance: Any = None  # The one that it has been sent to.
    number: int = 0  # As that instance knows it.
    responses: deque[Response] = field(default_factory=deque)
    _waiter: asyncio.Future[None] | None = None

    def part(self, start: int, count: int) -> Self:
        """A job that takes over some of its requests."""
        return self

    def pack(self, buffers: list[Outgoing]) -> messages.Request:
        request, inputs = self.request, tensors.pack(self.inputs, buffers)
        flags = request.sequence_start * messages.SEQUENCE_START
        flags |= request.sequence_end * messages.SEQUENCE_END
        about = ([request.id], request.sequence_id, flags, request.timeout_us, request.parameters)
        return (self.number, inputs, self.outputs, *about)

    def caller(self) -> Inference:
        """The request on whose behalf its instance calls another model."""
        return self.request

    def receive(
        self, response: messages.Response, buffers: list[Buffer], start: int, times: tuple[Any, Any]
    ) -> None:
        """Its own part of the response begins at ``start``. The ``times`` are the execution's."""
        _, outputs, parameters, failure, is_last, _ = response
        self.request.started, self.request.executed = times
        if failure:
            self._respond(Response(tensors.error_of(failure), None, is_last))
            return
        size = 0 if is_last else sum([buffer.size for buffer in buffers])
        found = tensors.unpack(outputs or (), buffers)
        if outputs is not None and not found:  # It is a response, and no mere final flag.
            parameters = parameters or {}
        self._respond(Response(found, parameters, is_last, size))

    def fail(self, error: Error) -> None:
        self._respond(Response(error))

    def _respond(self, response: Response) -> None:
        self.responses.append(response)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def next_response(self) -> Response:
        if not self.responses:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.responses.popleft()


@dataclass(slots=True)
class Tally:
    """How a model's requests have ended."""

    counts: Counter[str] = field(default_factory=Counter)
    queue_seconds: float = 0.0
    run_seconds: float = 0.0

    def count_answer(self, arrived: float, started: float, count: int = 1) -> None:
        self.counts["answered"] += count
        self.queue_seconds += count * (started - arrived)
        self.run_seconds += count * (perf_counter() - started)

    def count_failure(self, error: BaseException, count: int = 1) -> None:
        outcome = "failed" if isinstance(error, Exception) else "cancelled"
        self.counts["expired" if isinstance(error, Expired) else outcome] += count


class Queue:
    """``ragged`` names the inputs whose shapes may differ within a batch."""

    def __init__(self, ragged: Container[str]) -> None:
        self.rows = 0
        self.size = 0  # Requests.
        self.by_priority: dict[int, int] = {}  # The same.
        self.jobs: list[Job] = []  # In their order. It is short enough to be shifted.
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
        self.size += sign * job.count
        if left := self.by_priority.pop(job.order[0], 0) + sign * job.count:
            self.by_priority[job.order[0]] = left

    def _shapes(self, job: Job) -> dict[str, object]:
        return {n: n in self._ragged or tensor.shape[1:] for n, tensor in job.inputs.items()}
