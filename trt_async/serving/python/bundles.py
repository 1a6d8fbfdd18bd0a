"""Like requests to a Python model, from their arrival to their answers.

A request that comes by ``infer`` is a bundle of one, whose task awaits its responses.
"""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from trt_async.errors import Error, Expired, copy_of
from trt_async.serving.interface import (
    RESPONSE_OVERHEAD,
    RESPONSE_WINDOW,
    Answer,
    CustomParameters,
    Inference,
    Tensor,
)
from trt_async.serving.models.servable import Requests
from trt_async.serving.python import tensors
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer
from trt_async.serving.python.dispatch import Dispatcher
from trt_async.serving.python.jobs import Job, Tally, Times
from trt_async.serving.stacks import joined, tensors_of
from trt_async.tensors.stack import Stack

_Outputs = dict[str, Stack] | Error


@dataclass(slots=True, eq=False)
class Bundle:
    """It is a ``Submitted``, which describes ``withdraw`` and ``expire``."""

    requests: Requests
    dispatcher: Dispatcher
    tally: Tally
    timeout: float | None
    arrivals: list[float]  # Of each request.
    jobs: list[Job | None]  # For each request that has not ended, the one that has it.

    @property
    def can_extend(self) -> bool:
        """Whether it is still one job, which was the last to queue and does not fill a batch."""
        job, queue = self.jobs[0], self.dispatcher.queue
        return (
            job is not None
            and queue.jobs[-1:] == [job]
            and job.count == len(self.jobs)
            and job.order[1] + job.count == queue.arrivals
            and job.rows < self.dispatcher.max_rows
        )

    @property
    def is_behind(self) -> bool:
        """Whether its client has yet to take a response, which may hold up the next."""
        return isinstance(self.requests, Awaited) and self.requests.is_behind

    def extend(self, inputs: Mapping[str, Stack], labels: list[str]) -> bool:
        """Add requests on the same terms, and return True, unless their inputs are unlike ours."""
        job, queue, count = self.jobs[0], self.dispatcher.queue, len(labels)
        assert job is not None
        if (both := joined(job.inputs, inputs)) is None:
            return False
        queue.remove(job)
        job.inputs, job.labels = both, job.labels + labels
        job.rows += job.rows // job.count * count
        job.count += count
        self.jobs += [job] * count
        self.arrivals += [perf_counter()] * count
        queue.arrivals += count
        queue.add(job)
        self.dispatcher.dispatch_soon()
        return True

    def caller(self, job: Job) -> Inference:
        """The request on whose behalf the job's instance calls other models.

        Those calls must not go on the record of the requests that another instance has.
        """
        if job.request is self.requests.request:
            job.request = self.requests.fork()
        return job.request

    def receive(
        self, job: Job, response: messages.Response, buffers: list[Buffer], start: int, times: Times
    ) -> None:
        """The job's own part of the response begins at ``start``."""
        _, packed, parameters, failure, is_last, count = response
        outputs: _Outputs
        if failure:
            outputs = tensors.error_of(failure)
        else:
            outputs = tensors.unpack(packed or (), buffers, count)
            if count > job.count:
                own = range(start, start + job.count)
                outputs = {name: stack.select(own) for name, stack in outputs.items()}
            if packed is not None and not outputs:  # It is a response, and no mere final flag.
                parameters = parameters or {}
        if is_last:
            self._end(job, outputs, parameters, times)
        else:
            assert isinstance(self.requests, Awaited)  # A decoupled model takes no other.
            job.request.started = times[0]
            self.requests.add(outputs, parameters, sum([buffer.size for buffer in buffers]))

    def fail(self, job: Job, error: Error) -> None:
        self._end(job, error, None, (job.request.started, 0.0))

    def _end(self, job: Job, outputs: _Outputs, parameters: Any, times: Times) -> None:
        first, stop = job.first, job.first + job.count
        self.jobs[first:stop] = [None] * job.count
        if isinstance(outputs, Error):
            self.tally.count_failures(outputs, job.count)
        elif not job.request.warm_up:
            self.tally.count_answers(self.arrivals[first:stop], times[0])
        self.requests.ended(range(first, stop), outputs, job.request, parameters, *times)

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
                job.fail(Expired(f"the request could not start within {self.timeout:g} s"))

    def _take_back(self, position: int) -> None:
        if (job := self.jobs[position]) and job.instance and not job.request.started:
            job.instance.take_back()
            self.dispatcher.dispatch_soon()


class Awaited:
    """The ``Requests`` of a bundle of one."""

    __slots__ = ("_responses", "_waiter", "labels", "request")

    def __init__(self, request: Inference) -> None:
        self.request = request
        self.labels = [request.id]
        self._responses: deque[tuple[_Outputs, CustomParameters | None, int | None]] = deque()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_behind(self) -> bool:
        return self._waiter is not None and self._waiter.done()

    def contexts(self) -> list[dict[str, Any]]:
        return [{}]

    def fork(self) -> Inference:
        return self.request

    def ended(
        self,
        positions: Sequence[int],
        outputs: _Outputs,
        request: Inference | None = None,
        parameters: CustomParameters | None = None,
        started: float = 0.0,
        executed: float = 0.0,
    ) -> None:
        self.request.started, self.request.executed = started, executed
        self.add(outputs, parameters, None)

    def add(self, outputs: _Outputs, parameters: CustomParameters | None, size: int | None) -> None:
        """``size`` is that of its tensors, as the instance has counted them. The last has none."""
        self._responses.append((outputs, parameters, size))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def answer(self, job: Job) -> dict[str, Tensor]:
        """Pass on each response but the last, and return that."""
        request, untold = self.request, 0
        while True:
            if not self._responses:
                self._waiter = asyncio.get_running_loop().create_future()
                await self._waiter
            outputs, parameters, size = self._responses.popleft()
            if size is None:
                if isinstance(outputs, Error):
                    raise copy_of(outputs)
                request.answer_parameters = parameters
                return tensors_of(outputs)
            assert request.respond is not None
            await request.respond(
                outputs
                if isinstance(outputs, Error)
                else Answer(0, tensors_of(outputs), None, parameters)
            )
            del outputs
            if (untold := untold + size + RESPONSE_OVERHEAD) >= RESPONSE_WINDOW // 2:
                job.instance.connection.send(messages.Taken(job.number, untold))
                untold = 0
