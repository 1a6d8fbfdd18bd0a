"""Ways to time a function that answers requests.

Those that take a ``Work`` keep a sample of the answers, and check it once the clock has stopped.
"""

import asyncio
import contextlib
import ctypes
import itertools
import resource
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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


async def throughput(infer, work, callers, seconds=1.0, ramp=0.1):
    """Requests per second from callers that each ask again at once, past the first ramp."""
    supply, answered, running, last = itertools.cycle(work.requests), 0, True, []

    async def caller():
        nonlocal answered
        while True:
            outputs = await infer(inputs := next(supply))
            answered += 1
            if not running:
                return last.append((inputs, outputs))

    async with anyio.create_task_group() as tasks:
        for _ in range(callers):
            tasks.start_soon(caller)
        await anyio.sleep(ramp)
        before, started = answered, perf_counter()
        await anyio.sleep(seconds)
        rate = (answered - before) / (perf_counter() - started)
        running = False
    _check(work, last)
    return rate


def threaded_throughput(infer, work, callers, seconds=1.0, ramp=0.1):
    """The same, with a thread for each caller."""
    began = []
    all_started = threading.Barrier(callers, lambda: began.append(perf_counter()))

    def caller(first):
        first %= len(work.requests)
        supply = itertools.cycle(work.requests[first:] + work.requests[:first])
        all_started.wait()
        start, end, answered = began[0] + ramp, began[0] + ramp + seconds, 0
        while True:
            outputs = infer(inputs := next(supply))
            if (now := perf_counter()) > end:
                return answered, (inputs, outputs)
            answered += now > start

    with ThreadPoolExecutor(callers) as threads:
        counts, last = zip(*threads.map(caller, range(callers)), strict=True)
    _check(work, last)
    return sum(counts) / seconds


async def mapped_throughput(engine, work, count):
    """Requests per second through ``map``, from the call until the last answer."""
    requests = list(itertools.islice(itertools.cycle(work.requests), count))
    every, sample, index = count // 500 | 1, [], 0
    started = perf_counter()
    async with engine.map(requests) as results:
        async for outputs in results:
            if not index % every:
                sample.append((requests[index], outputs))
            index += 1
    rate = count / (perf_counter() - started)
    assert index == count, f"{count} requests got {index} answers"
    _check(work, sample)
    return rate


async def throughput_beside(neighbour, infer, work, callers, seconds=1.0, ramp=0.1, patience=3):
    """Requests per second, and the longest in milliseconds, beside a busy task or thread.

    The neighbour stops by the clock, so this ends even if it lets nothing be answered. The timers
    of the loop may be late beside it, so each answer is counted by its own time.
    """
    supply, answered, longest, last = itertools.cycle(work.requests), 0, 0.0, []
    start = perf_counter() + ramp
    end = start + seconds

    async def caller():
        nonlocal answered, longest
        asked = perf_counter()
        while True:
            outputs = await infer(inputs := next(supply))
            now = perf_counter()
            longest, asked = max(longest, now - asked), now
            if now > end:
                return last.append((inputs, outputs))
            answered += now > start

    with anyio.move_on_after(ramp + seconds + patience) as limit:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(neighbour, end)
            for _ in range(callers):
                tasks.start_soon(caller)
    _check(work, last)
    return answered / seconds, REFUSED if limit.cancelled_caught else longest * 1000


async def busy_task(end):
    """Computes for 0.2 ms between yields."""
    async with _native_tasks() as (_, sleep):
        while (now := perf_counter()) < end:
            while perf_counter() < now + 0.0002:
                pass
            await sleep(0)


async def busy_thread(end):
    """Runs Python, and never gives up the GIL of its own accord."""

    def spin():
        while perf_counter() < end:
            pass

    await anyio.to_thread.run_sync(spin)


async def open_loop(infer, work, rate, seconds=1.5, ramp=0.1):
    """Milliseconds from when each request was due until its answer, past the first ramp.

    Arrivals are Poisson. The generator sleeps, and starts a task of the loop's own for each.
    """
    gaps = np.random.default_rng(0).exponential(1 / rate, int(rate * (seconds + ramp)))
    latencies, sample = [], []

    async def ask(due, inputs):
        try:
            outputs = await infer(inputs)
            latency = (perf_counter() - due) * 1000
            if len(latencies) % 61 == 1:
                sample.append((inputs, outputs))
        except Overloaded:
            latency = REFUSED
        if due > started + ramp:
            latencies.append(latency)

    async with _native_tasks() as (spawn, sleep):
        started = perf_counter()
        for due, inputs in zip((started + gaps.cumsum()).tolist(), itertools.cycle(work.requests)):
            if (early := due - perf_counter()) > 0:
                await sleep(early)
            spawn(ask, due, inputs)
    _check(work, sample)
    return latencies


def _check(work, sample):
    for inputs, outputs in sample:
        work.check(inputs, outputs)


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
