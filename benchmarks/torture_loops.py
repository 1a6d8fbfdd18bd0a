"""The torture's three ways to wait. It is written once, as coroutines, and runs on any of them."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio

import trt_async


class _Awaited:
    """An async iterable, which lets other tasks run before each item."""

    def __init__(self, items):
        self._items = items

    def __aiter__(self):
        return self

    async def __anext__(self):
        await anyio.sleep(0)
        if (item := next(self._items, None)) is None:
            raise StopAsyncIteration
        return item


class Trio:
    """Each caller is a task. Everything here works on asyncio too."""

    name = "trio"
    concurrent = False  # No other caller runs until this one waits.
    open = staticmethod(trt_async.open_harness)
    sleep = staticmethod(anyio.sleep)

    def __init__(self):
        #: The ways to cancel a call after some seconds. Each returns how the call ended.
        self.cancellers = [self._move_on]

    def run(self, main, *arguments):
        anyio.run(main, *arguments, backend=self.name)

    async def call(self, method, *arguments, **options):
        return await method(*arguments, **options)

    @contextlib.asynccontextmanager
    async def map(self, engine, requests, chance, **options):
        """Gives a function that returns the next result, or None at the end."""
        source = _Awaited(requests) if chance.random() < 0.5 else requests
        async with engine.map(source, **options) as results:
            yield self.reader(results)

    def reader(self, results):
        return partial(anext, aiter(results), None)

    async def close(self, engine):
        await engine.aclose()

    async def together(self, callers):
        async with anyio.create_task_group() as tasks:
            for caller in callers:
                tasks.start_soon(caller)

    async def _move_on(self, asking, seconds):
        with anyio.move_on_after(seconds):
            return await asking
        return "timed out"


class Asyncio(Trio):
    name = "asyncio"

    def __init__(self):
        self.cancellers = [self._move_on, self._cancel_task]

    async def _cancel_task(self, asking, seconds):
        task = asyncio.create_task(asking)
        asyncio.get_running_loop().call_later(seconds, task.cancel)
        await asyncio.wait([task])
        return "cancelled natively" if task.cancelled() else task.result()


class Threads:
    """Each caller is a thread. Every wait blocks it, so the coroutines need no event loop."""

    name = "threads"
    concurrent = True
    cancellers = ()  # A blocking call cannot be cancelled.

    def run(self, main, *arguments):
        with contextlib.suppress(StopIteration):
            main(*arguments).send(None)
            raise AssertionError("a blocking call was suspended")

    @contextlib.asynccontextmanager
    async def open(self, log, **options):
        with trt_async.open_blocking(log, **options) as harness:
            yield harness

    async def sleep(self, seconds):
        time.sleep(seconds)

    async def call(self, method, *arguments, **options):
        return method(*arguments, **options)

    @contextlib.asynccontextmanager
    async def map(self, engine, requests, chance, **options):
        with engine.map(requests, **options) as results:
            yield self.reader(results)

    def reader(self, results):
        return partial(self.call, next, iter(results), None)

    async def close(self, engine):
        engine.close()

    async def together(self, callers):
        with ThreadPoolExecutor(len(callers)) as threads:
            for running in [threads.submit(self.run, caller) for caller in callers]:
                running.result()


LOOPS = {loop.name: loop for loop in (Asyncio, Trio, Threads)}
