"""Starts a Python model's instances, replaces those that end, and stops them."""

import asyncio
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any, Literal

from trt_async._tasks import unwrapping_task_group
from trt_async.errors import Error
from trt_async.events import InstanceChanged
from trt_async.owners.journal import scrub
from trt_async.serving import clock
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.python.instance import Instance
from trt_async.serving.python.services import Services

_FIRST_DELAY = 0.1  # Seconds before a replacement starts. It doubles if that soon ends too.
_LONGEST_DELAY = 10.0
_STEADY = 10.0  # An instance that has lasted this many seconds was not ending as it started.


class Supervisor:
    """``on_change`` gets an index, and the instance that has just joined or left ``serving``.

    That is None if a replacement has failed to start.
    """

    def __init__(
        self,
        spec: ModelSpec,
        services: Services,
        on_change: Callable[[int, Instance | None], None],
    ) -> None:
        assert spec.python is not None
        self.serving: dict[int, Instance] = {}
        self.failures: dict[int, str] = {}  # Where the last replacement could not start.
        self.count = len(spec.python.instances)
        self._patience = spec.python.patience
        self._spec = spec
        self._services = services
        self._on_change = on_change
        self._processes: dict[int, Instance] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, first: Instance) -> None:
        """``first`` has imported the model already. Call ``aclose`` even if this fails."""
        self._processes[0] = first
        failures = []

        async def start(index: int) -> None:
            try:
                await self._start(index, first if index == 0 else None)
            except Error as error:
                failures.append(error)
                starting.cancel_scope.cancel()

        async with unwrapping_task_group() as starting:
            for index in range(self.count):
                starting.start_soon(start, index)
        if failures:
            raise failures[0]
        loop = asyncio.get_running_loop()
        self._tasks = [loop.create_task(self._keep(i), context=Context()) for i in self.serving]

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        while self.serving:
            index, instance = self.serving.popitem()
            self._on_change(index, instance)
            self._record(index, "crashed" if instance.ending else "stopped", instance.ending or "")
        await close_all(self._processes.values())

    async def _start(self, index: int, imported: Instance | None = None) -> None:
        instance = self._processes[index] = imported or Instance(self._spec, self._services)
        if not imported:
            await instance.import_model(complete=False)
        await instance.initialize(self._spec, index)
        self.serving[index] = instance
        self.failures.pop(index, None)
        self._record(index, "ready")
        self._on_change(index, instance)

    async def _keep(self, index: int) -> None:
        delay = _FIRST_DELAY
        while True:
            if instance := self.serving.get(index):
                started = clock.now()
                await instance.watch(self._patience)
                del self.serving[index]
                self._record(index, "crashed", f"its process {instance.ending}")
                self._on_change(index, instance)
                delay = _FIRST_DELAY if clock.now() > started + _STEADY else delay
            await clock.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)
            try:
                await self._start(index)
            except Exception as error:  # It may be for want of threads or descriptors.
                self.failures[index] = str(error)
                self._record(index, "crashed", f"it could not start again: {error}")
                self._on_change(index, None)
                await self._processes[index].aclose()

    def _record(
        self, index: int, outcome: Literal["ready", "stopped", "crashed"], why: str = ""
    ) -> None:
        about = (scrub(self._spec.name), self._spec.version, index, outcome, scrub(why))
        level: Literal["warning", "info"] = "warning" if outcome == "crashed" else "info"
        self._services.emit(InstanceChanged(*about, level=level))


async def close_all(things: Iterable[Any]) -> None:
    """Together, so that several which hang take no longer than one."""
    async with unwrapping_task_group() as closing:
        for thing in list(things):
            closing.start_soon(thing.aclose)
