"""One process of a Python model, from its start to its end. A replacement is another object."""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import anyio

from trt_async.errors import Closed, InferenceError, InvalidModel, Overloaded, Unavailable
from trt_async.serving import clock
from trt_async.serving.frontends.channel import call_soon
from trt_async.serving.interface import RESPONSE_OVERHEAD, RESPONSE_WINDOW, Inference
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.python import tensors
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer
from trt_async.serving.python.calls import Calls
from trt_async.serving.python.connection import Connection
from trt_async.serving.python.jobs import Job, Response
from trt_async.serving.python.processes import Process
from trt_async.serving.python.services import Services

GRACE = 5.0  # Seconds that it has to end its execution and ``finalize``, before it is killed.
_SILENCE = 6.0  # Seconds after which an ``is_ready`` that has not returned again counts as false.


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
        self._numbers = count(1)
        self._prepared: asyncio.Future[messages.Prepared] | None = None
        self._ready_until = float("inf")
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
        buffers: list[Buffer] = []
        for job in jobs:
            job.number = next(self._numbers)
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
                    job.respond(Response(Overloaded(f"there is no shared memory: {error}")))
            return not self.batches
        self.batches.append((label, jobs))
        for job in filter(_is_real, jobs):
            job.instance, self.open[job.number] = self, job
        return True

    def take_back(self) -> None:
        """Return the batches that it has not begun to their queue."""
        labels = set(self.connection.take_back()) if self.batches else ()
        for batch in [batch for batch in self.batches if batch[0] in labels]:
            self.batches.remove(batch)
            for job in batch[1]:
                if self.open.pop(job.number, None):
                    job.instance = None
                    job.queue.add(job)

    def cancel(self, job: Job) -> None:
        if self.open.pop(job.number, None):
            self.connection.send(messages.Cancel(job.number))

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

    def _received(self, message: Any, buffers: list[Buffer]) -> None:
        match message:
            case messages.Responded(started, responses, seconds):
                for response in responses:
                    self._responded(started, seconds or 0.0, response, buffers)
                if seconds is not None:
                    _, jobs = self.batches.popleft()
                    rows = sum([job.rows for job in jobs if not job.request.warm_up])
                    self.on_executed(rows, seconds)
            case messages.Call():
                callers = self._callers(message.callers)
                self._calls.start(message, buffers, callers)
            case messages.Readiness(ready):
                self._ready_until = clock.now() + _SILENCE if ready else 0
            case messages.Prepared():
                self._set_prepared(message)
            case _:
                self._calls.received(message)

    def _responded(
        self, started: float, seconds: float, packed: messages.Response, buffers: list[Buffer]
    ) -> None:
        number, outputs, parameters, failure, is_last = packed
        if job := self.open.pop(number, None) if is_last else self.open.get(number):
            job.request.started, job.request.executed = started, seconds
            if failure:
                job.respond(Response(tensors.error_of(failure), None, is_last))
            else:
                size = 0 if is_last else sum([buffer.size for buffer in buffers])
                found = tensors.unpack(outputs or (), buffers)
                if outputs is not None and not found:  # It is a response, and no mere final flag.
                    parameters = parameters or {}
                job.respond(Response(found, parameters, is_last, size))

    def _callers(self, numbers: tuple[int, ...]) -> tuple[Inference, ...]:
        """A thread of the model's own names no execution, and is taken to work for the current."""
        jobs = [self.open[number] for number in numbers if number in self.open]
        if not numbers and self.batches and not self._spec.decoupled:
            jobs = self.batches[0][1]
        return tuple([job.request for job in jobs if _is_real(job)])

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
        while self.open:
            _, job = self.open.popitem()
            job.respond(Response(kind(f"the process that ran the request {self.ending}")))
        self.batches.clear()
        self.ended.set()


def _is_real(job: Job) -> bool:
    """The others only fill a gap between the slots of sequences."""
    return job.rows > 0
