"""Makes graphs ahead of the requests: enough to be ready, at load, or all of them, on request."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import cast

from msgspec import structs

from trt_async._outcome import Outcome
from trt_async.checks.samples import Arrays
from trt_async.errors import InferenceError, InvalidInput, NoContext, OutOfMemory, copy_of
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.retry import with_spare_lanes
from trt_async.runtime.waiters import Waiters
from trt_async.scheduling.actions import InstanceEntry
from trt_async.scheduling.engine import EngineScheduler
from trt_async.scheduling.work import Bucket
from trt_async.tensors.call import Call
from trt_async.tensors.forms import Forms
from trt_async.tensors.layout import Layout


class Warming:
    def __init__(self, dispatcher: Dispatcher, waiters: Waiters, schedule: EngineScheduler) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._waiters = waiters
        self._schedule = schedule
        self.first_inputs: list[Arrays] = []  # Those that it got ready for.

    async def until_ready(
        self, admit: Callable[[Arrays], Call], shapes: Iterable[list[Arrays]]
    ) -> None:
        """Compile what it takes to answer each of these shapes, in batches of any size.

        The model need not take made-up inputs, nor have memory for its largest batch. It is then
        no less able to answer, only slower to begin.
        """
        for candidates in shapes:
            for inputs in candidates:
                try:
                    if (example := admit(inputs)).is_padded:  # Only the audit runs this length.
                        await self._get_ready(_as_it_is(example, inputs))
                    else:
                        await self._get_ready(example)
                        self.first_inputs.append(inputs)
                except NoContext:
                    raise
                except InferenceError:
                    continue
                except (InvalidInput, OutOfMemory):
                    pass
                break
        self._raise_unclaimed()

    async def _get_ready(self, example: Call) -> None:
        instance, (*smaller, largest) = self._schedule.instances.open[0], example.group.buckets
        try:
            await self._warm(instance, largest, example)
        except OutOfMemory:  # It may have some of the memory all the same.
            self._dispatcher.step(self._scheduler.readied, self._schedule, largest, example)
            raise
        self._dispatcher.step(self._scheduler.readied, self._schedule, largest, example)
        if largest not in instance.graphs:  # With no graphs to wait for, padding would never end.
            for bucket in reversed(smaller):
                await self._warm(instance, bucket, example)

    async def every_lane(self, examples: Mapping[Bucket, Call]) -> None:
        """Lane by lane: if memory runs out, graphs are worth more than lanes."""
        warm = set[InstanceEntry]()
        while instance := self._cold_lane(warm) or await self._new_lane(warm):
            warm.add(instance)
            for bucket, call in examples.items():
                attempt = partial(self._warm, instance, bucket, call)
                await with_spare_lanes(self._dispatcher, self._waiters, attempt, self._check_open)
        self._raise_unclaimed()

    def _cold_lane(self, warm: set[InstanceEntry]) -> InstanceEntry | None:
        return next(
            (instance for instance in self._schedule.instances.open.copy() if instance not in warm),
            None,
        )

    async def _new_lane(self, warm: set[InstanceEntry]) -> InstanceEntry | None:
        opened = Outcome()
        self._dispatcher.step(self._scheduler.grow, self._schedule, opened)
        await self._waiters.wait(opened)
        return self._cold_lane(warm)

    async def _warm(self, instance: InstanceEntry, bucket: Bucket, example: Call) -> None:
        self._check_open()
        warmed = Outcome()
        self._dispatcher.step(
            self._scheduler.warm, self._schedule, instance, bucket, example, warmed
        )
        await self._waiters.wait(warmed)

    def _check_open(self) -> None:
        if self._schedule.refusal is not None:
            raise copy_of(self._schedule.refusal)

    def _raise_unclaimed(self) -> None:
        with self._dispatcher.lock:
            error, self._schedule.instances.unclaimed = self._schedule.instances.unclaimed, None
        if error is not None:
            raise error


def _as_it_is(example: Call, inputs: Arrays) -> Call:
    """The same call, in a group of its own length."""
    largest = cast(Layout, example.group.buckets[-1])
    max_batch = example.group.capacity if largest.batched else None
    form = Forms(largest.signature, max_batch, None).of_arrays(inputs)
    return structs.replace(example, group=form.group, form=form)
