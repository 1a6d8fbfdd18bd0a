"""Ways to time a function that answers requests."""

import asyncio
import contextlib
import ctypes
import itertools
import resource
import statistics
import time
from time import perf_counter

import anyio
import numpy as np

from trt_async import Overloaded

REFUSED = 1e9  # Milliseconds: the latency that stands for a request that was never answered.


def blocking_times(infer, requests):
    times = []
    for inputs in requests:
        started = perf_counter()
        infer(inputs)
        times.append(perf_counter() - started)
    return times


async def awaited_times(infer, requests):
    times = []
    for inputs in requests:
        started = perf_counter()
        await infer(inputs)
        times.append(perf_counter() - started)
    return times


def median_us(times):
    return statistics.median(times) * 1e6


def mean_us(times):
    return statistics.fmean(times) * 1e6


async def throughput(infer, requests, callers, seconds=1.0, ramp=0.1):
    """Requests per second from callers that each ask again at once, past the first ramp."""
    supply, answered, running = itertools.cycle(requests), 0, True

    async def caller():
        nonlocal answered
        while running:
            await infer(next(supply))
            answered += 1

    async with anyio.create_task_group() as tasks:
        for _ in range(callers):
            tasks.start_soon(caller)
        await anyio.sleep(ramp)
        before, started = answered, perf_counter()
        await anyio.sleep(seconds)
        rate = (answered - before) / (perf_counter() - started)
        running = False
    return rate


async def open_loop(infer, requests, rate, seconds=1.5, ramp=0.1):
    """Milliseconds from when each request was due until its answer, past the first ramp.

    Arrivals are Poisson. The generator sleeps, and starts a task of the loop's own for each.
    """
    gaps = np.random.default_rng(0).exponential(1 / rate, int(rate * (seconds + ramp)))
    latencies = []

    async def ask(due, inputs):
        try:
            await infer(inputs)
            latency = (perf_counter() - due) * 1000
        except Overloaded:
            latency = REFUSED
        if due > started + ramp:
            latencies.append(latency)

    async with _native_tasks() as (spawn, sleep):
        started = perf_counter()
        for due, inputs in zip((started + gaps.cumsum()).tolist(), itertools.cycle(requests)):
            if (early := due - perf_counter()) > 0:
                await sleep(early)
            spawn(ask, due, inputs)
    return latencies


@contextlib.asynccontextmanager
async def _native_tasks():
    if isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop):
        async with asyncio.TaskGroup() as tasks:
            yield lambda function, *given: tasks.create_task(function(*given)), asyncio.sleep
    else:
        import trio

        async with trio.open_nursery() as nursery:
            yield nursery.start_soon, trio.sleep


@contextlib.asynccontextmanager
async def loop_lags():
    """How late, in milliseconds, each 1 ms sleep ends while the block runs."""
    lags = []

    async def tick():
        while True:
            started = perf_counter()
            await anyio.sleep(0.001)
            lags.append((perf_counter() - started - 0.001) * 1000)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        await anyio.sleep(0)
        yield lags
        await anyio.sleep(0.003)
        tasks.cancel_scope.cancel()


async def cpu_share(awaitable):
    """The percentage of one core that the whole process uses meanwhile."""
    cpu, wall = time.process_time(), perf_counter()
    await awaitable
    return 100 * (time.process_time() - cpu) / (perf_counter() - wall)


def resident_mib():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize() / 2**20


def heap_mib():
    """What is in use of glibc's heap. It shows a leak long before the resident size does."""

    class Fields(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    words = ctypes.CFUNCTYPE(Fields)(("mallinfo2", ctypes.CDLL(None)))().words
    return (words[4] + words[7]) / 2**20  # hblkhd and uordblks.
