"""One version of a Python model, as a ``Servable``."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from trt_async.errors import Closed, Error, Overloaded, Unavailable
from trt_async.runtime.engine import EngineStatistics
from trt_async.serving.interface import Inference
from trt_async.serving.models.declared import Declared
from trt_async.serving.models.servable import Requests
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.python.bundles import Awaited, Bundle
from trt_async.serving.python.dispatch import Dispatcher
from trt_async.serving.python.instance import Instance
from trt_async.serving.python.jobs import Job, Queue, Tally
from trt_async.serving.python.services import Services
from trt_async.serving.python.slots import Slot, by_slot
from trt_async.serving.python.supervisor import Supervisor
from trt_async.serving.stacks import stacks_of
from trt_async.tensors.stack import Stack

MAX_QUEUE = 4096  # Requests, as for an engine.


class PythonModel(Declared):
    """Its instances share one queue. With sequences, each has its own."""

    def __init__(self, spec: ModelSpec, services: Services) -> None:
        super().__init__(spec)
        assert spec.python is not None
        self.supervisor = supervisor = Supervisor(spec, services, self._instance_changed)
        self.max_sequences = supervisor.count * spec.python.sequences
        self.closed = False
        self._spec = spec
        self._services = services
        self._tally = Tally()
        self._slots: dict[Instance, set[int]] = {}  # Those that are taken.
        batching = spec.sequence_batching
        arrange = partial(by_slot, batching) if batching and batching.direct else list
        self._dispatchers = [
            Dispatcher(Queue(spec.python.ragged), self.max_batch or 0, arrange)
            for _ in range(supervisor.count if batching else 1)
        ]

    @property
    def ready(self) -> bool:
        """A replacement that is on its way counts, so that one crash does not fail a probe."""
        serving = self.supervisor.serving.values()
        return not self._refusal() and all(instance.ready for instance in serving)

    async def infer(
        self,
        inputs: Mapping[str, Any],
        request: Inference,
        *,
        outputs: Collection[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,  # noqa: ASYNC109 (it bounds the wait to start, not the call)
        index: int = 0,
        slot: int = 0,
    ) -> dict[str, Any]:
        if refusal := self._refusal():
            raise refusal
        if self._dispatchers[index].queue.size >= MAX_QUEUE:
            self._tally.counts["overloaded"] += 1
            raise Overloaded(f"{MAX_QUEUE} requests are waiting. Try again later.")
        awaited = Awaited(request)
        bundle = self._submit(outputs, stacks_of(inputs), awaited, priority, timeout, index, slot)
        job = bundle.jobs[0]
        assert job is not None
        timer = asyncio.get_running_loop().call_later(timeout, bundle.expire) if timeout else None
        try:
            return await awaited.answer(job)
        except BaseException:
            bundle.withdraw(0)
            raise
        finally:
            job.inputs = {}  # Its batch may go on for long.
            if timer:
                timer.cancel()

    def stacker(self, inputs: Mapping[str, Stack], outputs: tuple[str, ...] | None) -> "_Stacker":
        return _Stacker(self._has_room, partial(self._submit, outputs))

    def _has_room(self, count: int) -> bool:
        return self._dispatchers[0].queue.size + count <= MAX_QUEUE and not self._refusal()

    def _submit(
        self,
        outputs: Collection[str] | None,
        inputs: Mapping[str, Stack],
        requests: Requests,
        priority: int,
        timeout: float | None,
        index: int = 0,
        slot: int = 0,
    ) -> Bundle:
        dispatcher, labels = self._dispatchers[index], requests.labels
        queue, count = dispatcher.queue, len(labels)
        rows = next((x.shape[0] for x in inputs.values()), 1) if self._spec.max_batch_size else 1
        bundle = Bundle(requests, dispatcher, self._tally, timeout, [perf_counter()] * count, [])
        job = Job(
            bundle,
            0,
            count,
            labels,
            requests.request,
            {**inputs},
            tuple(self.signature.outputs if outputs is None else outputs),
            count * rows,
            (priority, queue.arrivals),
            queue,
            slot,
        )
        bundle.jobs += [job] * count
        queue.arrivals += count
        queue.add(job)
        dispatcher.dispatch_soon()
        return bundle

    def _refusal(self) -> Error | None:
        if self._services.stopping:
            return Closed("it has been closed")
        if len(failures := self.supervisor.failures) == self.supervisor.count:
            return Unavailable(f"none of its instances could be started again: {failures[0]}")
        return None

    def _instance_changed(self, index: int, instance: Instance | None) -> None:
        dispatcher = self._dispatchers[index if self._spec.sequence_batching else 0]
        if instance is None:
            if refusal := self._refusal():
                dispatcher.queue.fail_all(refusal)
        elif index in self.supervisor.serving:
            self._slots[instance] = set()
            dispatcher.add(instance)
        else:
            del self._slots[instance]
            dispatcher.remove(instance)
            if self._spec.sequence_batching:
                dispatcher.queue.fail_all(Closed("this sequence is over, as its process has ended"))

    def sequence(self, initial: Mapping[str, Any]) -> Slot:
        if refusal := self._refusal():
            raise refusal
        serving, each = self.supervisor.serving, self.max_sequences // self.supervisor.count
        index = min(serving, key=lambda index: len(self._slots[serving[index]]), default=None)
        if index is None or len(taken := self._slots[serving[index]]) >= each:
            raise Overloaded("no instance has room for another sequence. Try again later.")
        return Slot(serving[index], taken, partial(self.infer, index=index))

    def waiting(self, priorities: Collection[int], most: int) -> int:
        levels = [dispatcher.queue.by_priority for dispatcher in self._dispatchers]
        return sum([each.get(priority, 0) for each in levels for priority in priorities])

    def statistics(self) -> EngineStatistics:
        counts, serving = self._tally.counts, self.supervisor.serving.values()
        batches: dict[int, tuple[int, float]] = {}
        for dispatcher in self._dispatchers:
            for rows, (number, seconds) in dispatcher.executions.items():
                before = batches.get(rows, (0, 0.0))
                batches[rows] = (before[0] + number, before[1] + seconds)
        return EngineStatistics(
            counts["answered"] + counts["failed"],
            sum(number for number, _ in batches.values()),
            0,
            *(counts["failed"], counts["cancelled"], counts["expired"], counts["overloaded"]),
            self._tally.queue_seconds,
            self._tally.run_seconds,
            batches,
            queued=sum(dispatcher.queue.size for dispatcher in self._dispatchers),
            running=sum(len(instance.open) for instance in serving),
            lanes=len(serving),
            graphs=0,
            sequences=sum(map(len, self._slots.values())),
        )

    async def aclose(self) -> None:
        """Requests that have not begun fail. The others have a few seconds to end."""
        self._services.stopping = True
        for instance in self.supervisor.serving.values():
            instance.take_back()
        for dispatcher in self._dispatchers:
            dispatcher.queue.fail_all(Closed("it was closed before the request could start"))
        try:
            await self.supervisor.aclose()
        finally:
            self._services.registry.forget(self._services)
            self.closed = True


class _Stacker(NamedTuple):
    """Its methods are described by ``Stacker``."""

    has_room: Callable[[int], bool]
    submit: Callable[..., Bundle]
