"""One process of a Python model, from its start to its end. A replacement is another object."""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import anyio

from trt_async.errors import Closed, InferenceError, InvalidModel, Overloaded, Unavailable
from trt_async.serving import clock
from trt_async.serving.frontends.channel import call_soon
from trt_async.serving.interface import RESPONSE_OVERHEAD, RESPONSE_WINDOW, Inference
from trt_async.serving.models.errors import as_error
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer, Outgoing
from trt_async.serving.python.calls import Calls
from trt_async.serving.python.connection import Connection
from trt_async.serving.python.jobs import Job, Times
from trt_async.serving.python.processes import Process
from trt_async.serving.python.services import Services

GRACE = 5.0  # Seconds that it has to end its execution and ``finalize``, before it is killed.
_SILENCE = 6.0  # Seconds after which an ``is_ready`` that has not returned again counts as false.
_LOOKS = 10  # A hang must be seen so many times, so a stall of the server is not one.


class Instance:
    def __init__(self, spec: ModelSpec, services: Services) -> None:
        assert spec.python is not None
        loop = asyncio.get_running_loop()
        #: What it has been sent and has not finished, by label. It executes them in this order.
        self.batches: deque[tuple[int, list[Job]]] = deque()
        self.open: dict[int, Job] = {}  # The jobs that await a response from it, by number.
        self.ending: str | None = None  # How its process ended.
        self.ended = asyncio.Event()
        #: It is told the rows of each execution that ends, and its seconds.
        self.on_executed: Callable[[int, float], None] = lambda rows, seconds: None
        self._spec = spec
        self._services = services
        self._next_number = 1
        self._prepared: asyncio.Future[messages.Prepared] | None = None
        self._ready_until = float("inf")
        self._responses = 0
        try:
            on_exit = partial(call_soon, loop, self._exited)
            self._process = Process(spec.python.environment, services.verbose, on_exit)
        except OSError as error:
            raise Unavailable(f"cannot start a process: {error}") from error
        self.connection = Connection(self._process, self._received)
        self._calls = Calls(spec, services, self.connection)

    @property
    def ready(self) -> bool:
        """Whether its ``is_ready``, if it has one, says so."""
        return clock.now() < self._ready_until

    async def import_model(self, *, complete: bool) -> str:
        """Return the configuration from ``auto_complete_config``, if that has run."""
        config = json.dumps(self._spec.config) if complete else ""
        return await self._prepare(messages.Import(str(self._spec.file), config))

    async def initialize(self, spec: ModelSpec, index: int) -> None:
        assert spec.python is not None
        self._spec, (name, kind, device) = spec, spec.python.instances[index]
        arguments = {
            "model_config": json.dumps(spec.config),
            "model_instance_kind": kind,
            "model_instance_name": name,
            "model_instance_device_id": str(device),
            "model_repository": str(spec.file.parent.parent),
            "model_version": str(spec.version),
            "model_name": spec.name,
        }
        policy = (spec.decoupled, RESPONSE_WINDOW, RESPONSE_OVERHEAD)
        await self._prepare(messages.Initialize(arguments, *policy))

    def execute(self, jobs: list[Job]) -> bool:
        """Return False if it has no room for them yet. They are back in their queue then."""
        buffers: list[Outgoing] = []
        for job in jobs:
            job.number, self._next_number = self._next_number, self._next_number + job.count
            if job.request.callers:
                self.connection.pool = self._services.pool
        try:
            work = messages.Execute([job.pack(buffers) for job in jobs])
            self.connection.give(work, buffers, label := jobs[0].number)
        except OSError as error:
            for job in filter(_is_real, jobs):
                if self.batches:
                    job.queue.add(job)
                else:
                    job.fail(Overloaded(f"there is no shared memory: {error}"))
            return not self.batches
        except Exception as error:
            failure = as_error(self._spec.name, error)
            for job in filter(_is_real, jobs):
                job.fail(failure)
            return True
        self.batches.append((label, jobs))
        for job in filter(_is_real, jobs):
            job.instance = self
            self.open.update(dict.fromkeys(range(job.number, job.number + job.count), job))
        return True

    def take_back(self) -> None:
        """Return the batches that it has not begun to their queue."""
        labels = set(self.connection.take_back()) if self.batches else ()
        for batch in [batch for batch in self.batches if batch[0] in labels]:
            self.batches.remove(batch)
            for sent in batch[1]:
                for _, job in self._close(sent.number, sent.count):
                    job.instance = None
                    job.queue.add(job)

    def cancel(self, number: int) -> None:
        if self.open.pop(number, None):
            self.connection.send(messages.Cancel(number))

    def _close(self, number: int, count: int) -> list[tuple[int, Job]]:
        """Of so many requests of one job, those that were open, each part after its start."""
        found: list[Any] = [*map(self.open.pop, range(number, number + count), repeat(None))]
        if all(found):
            return [(0, found[0].part(number - found[0].number, count))]
        return [(at, job.part(number + at - job.number, 1)) for at, job in enumerate(found) if job]

    async def watch(self, patience: float) -> None:
        """Wait for its end. It is killed if an execution gives no response for so many seconds."""
        seen, looks = None, 0
        while not self.ended.is_set():
            progress = (self.batches[0][0], self._responses) if self.batches else None
            if progress is None or progress != seen:
                seen, looks = progress, 0
            elif not self._is_held_up():
                looks += 1
            if looks == _LOOKS:
                self.connection.fault = (
                    f"was killed, because execute gave no response for {patience:g} s. If it needs "
                    "longer, set the parameter EXECUTION_TIMEOUT_SECONDS"
                )
                self._process.kill()
            with anyio.move_on_after(patience / _LOOKS):
                await self.ended.wait()

    def _is_held_up(self) -> bool:
        """By another model or by a slow client, each of which has a limit of its own."""
        return self._calls.are_pending or any(job.bundle.is_behind for job in self.open.values())

    async def aclose(self) -> None:
        """Even if this is cancelled, the process ends."""
        try:
            if self.ending is None and not (self._prepared and self._prepared.cancelled()):
                self.take_back()
                self.connection.give(messages.Finalize())
                with anyio.move_on_after(GRACE):
                    await self.ended.wait()
        finally:
            self._process.kill()
            with anyio.move_on_after(GRACE, shield=True):  # The kernel may be unable to end it.
                await self.ended.wait()

    async def _prepare(self, order: Any) -> str:
        if self.ending is None:
            self._prepared = asyncio.get_running_loop().create_future()
            self.connection.give(order)
            failure, config = await self._prepared
        else:
            failure = f"its process {self.ending}"
        if failure:
            raise InvalidModel(failure)
        return config

    def _received(self, message: Any, buffers: list[Buffer]) -> bool:
        if type(message) is messages.Responded:
            started, responses, seconds = message
            for response in responses:
                self._responded(response, buffers, (started, seconds or 0.0))
            if seconds is not None:
                _, jobs = self.batches.popleft()
                rows = sum([job.rows for job in jobs if not job.request.warm_up])
                self.on_executed(rows, seconds)
            return seconds is None or bool(self.batches)
        match message:
            case messages.Call():
                callers = self._callers(message.callers)
                self._calls.start(message, buffers, callers)
            case messages.Readiness(ready):
                self._ready_until = clock.now() + _SILENCE if ready else 0
            case messages.Prepared():
                self._set_prepared(message)
            case _:
                self._calls.received(message)
        return True

    def _responded(self, response: messages.Response, buffers: list[Buffer], times: Times) -> None:
        number, _, _, _, is_last, count = response
        self._responses += 1
        if is_last:
            for start, job in self._close(number, count):
                try:
                    job.bundle.receive(job, response, buffers, start, times)
                except Exception as error:  # It is no longer open, so nothing else would end it.
                    job.fail(as_error(self._spec.name, error))
        elif streaming := self.open.get(number):
            streaming.bundle.receive(streaming, response, buffers, 0, times)

    def _callers(self, numbers: tuple[int, ...]) -> tuple[Inference, ...]:
        """A thread of the model's own names no execution, and is taken to work for the current."""
        jobs = [self.open[number] for number in numbers if number in self.open]
        if not numbers and self.batches and not self._spec.decoupled:
            jobs = self.batches[0][1]
        return tuple([job.bundle.caller(job) for job in dict.fromkeys(jobs) if _is_real(job)])

    def _set_prepared(self, prepared: messages.Prepared) -> None:
        if self._prepared and not self._prepared.done():
            self._prepared.set_result(prepared)

    def _exited(self) -> None:
        self.ending = "ended"  # So that it is given nothing while its last messages are read.
        self.take_back()
        self.connection.close()
        self._calls.close()
        ending = self._process.reap(self._spec.file.parent.parent)
        self.connection.blocks.close()
        self.ending = self.connection.fault or ending
        self._set_prepared(messages.Prepared(f"its process {self.ending}"))
        kind = Closed if self._services.stopping else InferenceError
        for number in [*self.open]:
            for _, job in self._close(number, 1):
                job.fail(kind(f"the process that ran the request {self.ending}"))
        self.batches.clear()
        self.ended.set()


def _is_real(job: Job) -> bool:
    """The others only fill a gap between the slots of sequences."""
    return job.rows > 0
