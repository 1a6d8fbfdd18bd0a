"""The requests to a Python model, and the queue in which they wait for an instance."""

import asyncio
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sortedcontainers import SortedDict

from trt_async.errors import Error
from trt_async.serving.interface import CustomParameters, Inference, Tensor
from trt_async.serving.python import tensors
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer


class Response(NamedTuple):
    outputs: dict[str, Tensor] | Error
    parameters: CustomParameters | None = None
    is_last: bool = True
    size: int = 0  # Of its tensors, as the instance has counted them.


@dataclass(slots=True, eq=False)
class Job:
    request: Inference
    inputs: dict[str, Tensor]  # As the model sees them.
    outputs: tuple[str, ...]
    rows: int
    order: tuple[int, int]  # Its priority, and its place in the order of arrival.
    queue: "Queue"
    slot: int = 0  # Of its sequence, among those of one instance.
    instance: Any = None  # The one that it has been sent to.
    number: int = 0  # As that instance knows it.
    responses: deque[Response] = field(default_factory=deque)
    _waiter: asyncio.Future[None] | None = None

    def pack(self, buffers: list[Buffer]) -> messages.Request:
        request, inputs = self.request, tensors.pack(self.inputs, buffers)
        flags = request.sequence_start * messages.SEQUENCE_START
        flags |= request.sequence_end * messages.SEQUENCE_END
        about = (request.id, request.sequence_id, flags, request.timeout_us, request.parameters)
        return (self.number, inputs, self.outputs, *about)

    def respond(self, response: Response) -> None:
        self.responses.append(response)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def next_response(self) -> Response:
        if not self.responses:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.responses.popleft()


class Queue:
    """``ragged`` names the inputs whose shapes may differ within a batch."""

    def __init__(self, ragged: Container[str]) -> None:
        self.rows = 0
        self.jobs: SortedDict[tuple[int, int], Job] = SortedDict()
        self._ragged = ragged

    def add(self, job: Job) -> None:
        self.jobs[job.order] = job
        self.rows += job.rows

    def remove(self, job: Job) -> bool:
        """Return whether it was here."""
        if found := self.jobs.pop(job.order, None) is not None:
            self.rows -= job.rows
        return found

    def take(self, rows: int) -> list[Job]:
        """The first job, and those behind it that have its shapes, up to this many rows in all."""
        batch = [first := self.jobs.popitem(0)[1]]
        taken = first.rows
        shapes = self._shapes(first) if self.jobs and taken < rows else None
        while self.jobs and taken < rows:
            job = self.jobs.peekitem(0)[1]
            if taken + job.rows > rows or self._shapes(job) != shapes:
                break
            batch.append(self.jobs.popitem(0)[1])
            taken += job.rows
        self.rows -= taken
        return batch

    def fail_all(self, error: Error) -> None:
        while self.jobs:
            self.take(0)[0].respond(Response(error))

    def _shapes(self, job: Job) -> dict[str, object]:
        return {n: n in self._ragged or tensor.shape[1:] for n, tensor in job.inputs.items()}
