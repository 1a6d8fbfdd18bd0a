"""Keeps the front ends running, from the engine's process.

That process holds the listeners, so connections wait in them while a front end is replaced. A front
end lives as long as its channel: when that closes, each side assumes that the other has died.
"""

import asyncio
import os
from collections.abc import Callable
from typing import Self

import anyio
import anyio.to_thread

from trt_async.errors import Error, Unavailable
from trt_async.serving.budget import Budget
from trt_async.serving.complaints import complain
from trt_async.serving.frontends import counters, messages
from trt_async.serving.frontends.intake import Intake
from trt_async.serving.frontends.link import Link
from trt_async.serving.frontends.processes import Spawned, spawn
from trt_async.serving.frontends.settings import Endpoints, Settings
from trt_async.serving.frontends.shutdown import Shutdown
from trt_async.serving.heap import trim_under_pressure
from trt_async.serving.models import ServedModels

_FIRST_DELAY = 0.1  # Seconds before a replacement starts. It doubles if that soon dies too.
_LONGEST_DELAY = 5.0
_STEADY = 10.0  # A front end that has lasted this many seconds was not dying as it started.
_ATTEMPTS = 5  # After this many in a row that never listened, the server stops.
_SETTLE = 2.0  # Seconds to wait for a front end that does not answer a ping.
_GRACE = 5.0  # Seconds past the end of the drain, after which a front end is killed.


class Supervisor:
    """Entering it starts the processes, so that they import while the GPU is opened."""

    def __init__(self, workers: int, endpoints: Endpoints, settings: Settings, shutdown: Shutdown):
        self._workers = workers
        self._endpoints = endpoints
        self._settings = settings
        self._shutdown = shutdown
        self._children: dict[int, Spawned] = {}
        self._links: dict[int, Link] = {}
        self._awaited = set(range(workers))  # The front ends that have never listened yet.
        self._failure: Error | None = None

    def __enter__(self) -> Self:
        self._file = counters.new_file(self._workers)
        self._counters = counters.Counters(self._file)
        try:
            for index in range(self._workers):
                self._spawn(index)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children.values():
            child.process.kill()
        for child in self._children.values():
            child.process.wait()
            child.channel.close()
        os.close(self._file)

    async def serve(self, models: ServedModels, on_listening: Callable[[], None]) -> None:
        """Return when every front end has drained. Raise if they cannot be kept running."""
        self._models, self._intake = models, Intake(models)
        models.on_change.append(self._push_table)
        self._on_listening = on_listening
        async with anyio.create_task_group() as chores:
            chores.start_soon(self._pass_on_stop)
            # Requests are copied to this process's heap until their segments are pinned.
            held, reserved = self._counters.held, self._counters.reserved
            budget = Budget(self._settings.budget, held, reserved=reserved)
            chores.start_soon(trim_under_pressure, budget)
            async with anyio.create_task_group() as keepers:
                for index in range(self._workers):
                    keepers.start_soon(self._keep, index)
            chores.cancel_scope.cancel()
        if self._failure:
            raise self._failure

    async def _keep(self, index: int) -> None:
        delay, failures = _FIRST_DELAY, 0
        while True:
            started = anyio.current_time()
            try:
                if index not in self._children:
                    self._spawn(index)
                await self._run(index)
                failures = 0
            except Unavailable as error:
                failures += 1
                if failures == _ATTEMPTS:
                    self._failure = Unavailable(f"{error}. That was the last of {failures} tries.")
                    self._shutdown.stop(at_once=False)
            if anyio.current_time() > started + _STEADY:
                delay = _FIRST_DELAY
            with anyio.move_on_after(delay):
                await self._shutdown.draining.wait()
                return
            delay = min(2 * delay, _LONGEST_DELAY)

    async def _run(self, index: int) -> None:
        """Serve a front end until it ends, and clear up after it. Raise if it never listened."""
        link, process = await self._connect(index), self._children[index].process
        if failure := await asyncio.shield(link.listening):
            link.close()
        elif index in self._awaited:
            self._awaited.remove(index)
            if not self._awaited:
                self._on_listening()
        await link.closed.wait()
        process.kill()  # Only once it is dead can its counts be cleared.
        status = await anyio.to_thread.run_sync(process.wait)
        del self._links[index], self._children[index]
        self._counters.clear(index)
        if not self._shutdown.draining.is_set():
            complain("warning", "trt.front_end_ended", pid=process.pid, status=status)
        if failure:
            raise failure

    def _spawn(self, index: int) -> None:
        try:
            self._children[index] = spawn(index, self._endpoints, self._settings, self._file)
        except OSError as error:
            raise Unavailable(f"cannot start a front end: {error}") from error

    async def _connect(self, index: int) -> Link:
        child = self._children[index]
        link = Link(self._models, child.arena, self.settle, self._settings.budget, self._intake)
        await link.loop.create_unix_connection(lambda: link, sock=child.channel)
        self._links[index] = link
        link.send(self._table())
        link.send(messages.Listen())
        if self._shutdown.draining.is_set():
            link.send(messages.Stop(self._shutdown.at_once.is_set()))
        return link

    def _push_table(self) -> None:
        self._tell_all(self._table())

    def _table(self) -> messages.Table:
        return messages.Table(self._models.table(), self._models.starting)

    def _tell_all(self, message: messages.Message) -> None:
        for link in self._links.values():
            link.send(message)

    async def settle(self) -> None:
        """Wait until every front end has caught up with this process."""
        with anyio.move_on_after(_SETTLE):
            # A front end that is starting needs no ping. It has observed nothing, and it reads the
            # table before it listens.
            pongs = [link.ping() for link in self._links.values() if link.listening.done()]
            for pong in pongs:
                await pong.wait()

    async def _pass_on_stop(self) -> None:
        await self._shutdown.draining.wait()
        # Our copies close first, so that the last to close a listener has just emptied its backlog.
        for listener in (self._endpoints.http, self._endpoints.metrics):
            if listener:
                listener.close()
        self._tell_all(messages.Stop(at_once=False))
        with anyio.move_on_after(self._settings.drain):
            await self._shutdown.at_once.wait()
        self._tell_all(messages.Stop(at_once=True))
        await anyio.sleep(_GRACE)
        for child in self._children.values():
            child.process.kill()
