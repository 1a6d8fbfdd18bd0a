"""Like requests to a Python model that wait, travel and are answered together.

They begin as one job, which is cut wherever they have to part: to fill a batch, to share them among
instances, to cancel one, or because their responses differ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from trt_async.errors import Error
from trt_async.serving.interface import Inference
from trt_async.serving.models.servable import Requests
from trt_async.serving.python import tensors
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer, Outgoing
from trt_async.serving.python.dispatch import Dispatcher
from trt_async.serving.python.jobs import Job, Tally


@dataclass(slots=True, eq=False)
class StackedJob(Job):
    """Its inputs are stacks. Its requests are those of ``bundle`` from the position ``first``."""

    bundle: "Bundle" = None  # type: ignore[assignment]
    first: int = 0

    def part(self, start: int, count: int) -> Self:
        if count == self.count:
            return self
        own, first = range(start, start + count), self.first + start
        part = type(self)(
            self.request,
            {name: stack.select(own) for name, stack in self.inputs.items()},
            self.outputs,
            self.rows // self.count * count,
            (self.order[0], self.order[1] + start),
            self.queue,
            count,
            bundle=self.bundle,
            first=first,
        )
        self.bundle.jobs[first : first + count] = [part] * count
        return part

    def pack(self, buffers: list[Outgoing]) -> messages.Request:
        request, inputs = self.request, tensors.pack_stacks(self.inputs, buffers)
        ids = self.bundle.requests.labels[self.first : self.first + self.count]
        return self.number, inputs, self.outputs, ids, 0, 0, request.timeout_us, request.parameters

    def caller(self) -> Inference:
        """Its calls must not go on the record of those requests that another instance has."""
        if self.request is self.bundle.requests.request:
            self.request = self.bundle.requests.fork()
        return self.request

    def receive(
        self, response: messages.Response, buffers: list[Buffer], start: int, times: tuple[Any, Any]
    ) -> None:
        _, outputs, parameters, failure, _, count = response
        if failure:
            self._end(tensors.error_of(failure), None, *times)
            return
        stacks = tensors.unpack_stacks(outputs or (), buffers, count)
        if count > self.count:
            own = range(start, start + self.count)
            stacks = {name: stack.select(own) for name, stack in stacks.items()}
        self._end(stacks, parameters if stacks else parameters or {}, *times)

    def fail(self, error: Error) -> None:
        self._end(error, None, 0.0, 0.0)

    def _end(self, outputs: Any, parameters: Any, started: float, seconds: float) -> None:
        bundle, first, count = self.bundle, self.first, self.count
        bundle.jobs[first : first + count] = [None] * count
        if isinstance(outputs, Error):
            bundle.tally.count_failure(outputs, count)
        else:
            bundle.tally.count_answer(bundle.arrived, started, count)
        about = (self.request, parameters, started, seconds)
        bundle.requests.ended(range(first, first + count), outputs, *about)


@dataclass(slots=True, eq=False)
class Bundle:
    """Its methods are described by ``Submitted``."""

    requests: Requests
    dispatcher: Dispatcher
    tally: Tally
    arrived: float
    expired: Callable[[], Error]
    jobs: list[StackedJob | None]  # For each request that has not ended, the one that has it.

    def withdraw(self, position: int) -> Inference | None:
        self._take_back(position)
        if (job := self.jobs[position]) is None:
            return None
        start = position - job.first
        if job.queue.remove(job):
            for first, stop in (0, start), (start + 1, job.count):
                if first < stop:
                    job.queue.add(job.part(first, stop - first))
        else:
            job.instance.cancel(job.number + start)
        self.jobs[position] = None
        self.tally.counts["cancelled"] += 1
        return job.request

    def expire(self) -> None:
        for position in range(len(self.jobs)):
            self._take_back(position)
            if (job := self.jobs[position]) and job.queue.remove(job):
                job.fail(self.expired())

    def _take_back(self, position: int) -> None:
        if (job := self.jobs[position]) and job.instance:
            job.instance.take_back()
            self.dispatcher.dispatch_soon()
