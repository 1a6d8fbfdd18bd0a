"""Several engines on one harness."""

import math
import time
from functools import partial

import anyio
import numpy as np

from benchmarks.cases.support import (
    resnet_work,
    small_work,
    warm_engine,
)
from benchmarks.meters import (
    throughput,
)
from benchmarks.targets import NEAR, Row, ratio


def _device_mib(harness):
    """All that NVML counts for this process, or NaN if it cannot see it."""
    memory = harness.statistics()
    if memory.unattributed_bytes is None:
        return math.nan
    return (memory.pool_reserved_bytes + memory.unattributed_bytes) / 2**20


async def _rates(engines, work, seconds):
    """The rate of each engine, while all of them have 64 callers."""
    rates = []

    async def drive(engine):
        rates.append(await throughput(engine.infer, work, 64, seconds))

    async with anyio.create_task_group() as tasks:
        for engine in engines:
            tasks.start_soon(drive, engine)
    return rates


async def six(harness, unlogged):
    """Six ResNet-50s. Memory is read after load has been put on them, and nothing is trimmed."""
    work, bare = resnet_work()
    ceiling = bare.ceiling()
    with_none = _device_mib(harness)
    engines = [await warm_engine(harness, "resnet50", work, max_batch=32)]
    await throughput(engines[0].infer, work, 384, 0.1)
    with_one = _device_mib(harness)
    engines += [await warm_engine(harness, "resnet50", work, max_batch=32) for _ in range(5)]
    await _rates(engines, work, 0.1)
    yield
    while True:
        rates, with_six = await _rates(engines, work, 0.8), _device_mib(harness)
        yield {
            "six": sum(rates),
            "six slowest": min(rates),
            "six ceiling": ceiling(),
            "six first MiB": with_one - with_none,
            "six further MiB": (with_six - with_one) / 5,
            "six mean MiB": (with_six - with_none) / 6,
        }


async def urgent(harness, unlogged):
    """A request to the small model every millisecond or two, beside 256 callers of ResNet-50."""
    (images, bare), rows, timed = resnet_work(), small_work(1, rows=8), []
    resnet = await warm_engine(harness, "resnet50", images, max_batch=32)
    small, ceiling = await warm_engine(harness, "small", rows), bare.ceiling()
    in_bulk = partial(resnet.infer, priority=1)

    async def urgently(seconds):
        await anyio.sleep(0.1)
        end = time.perf_counter() + seconds
        while (started := time.perf_counter()) < end:
            outputs = await small.infer(rows.requests[0])
            timed.append(((time.perf_counter() - started) * 1000, outputs))
            await anyio.sleep(0.001)

    await throughput(in_bulk, images, 256, 0.1)
    yield
    while True:
        timed.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(urgently, 1.2)
            rate = await throughput(in_bulk, images, 256, 1.25)
        for _, outputs in timed:
            rows.check(rows.requests[0], outputs)
        figures = {"beside urgent": rate, "urgent ceiling": ceiling()}
        latencies = [latency for latency, _ in timed]
        figures["urgent p50 ms"], figures["urgent p99 ms"] = np.percentile(latencies, [50, 99])
        yield figures


CASES = (six, urgent)
ROWS = [
    Row("Six ResNet-50s: MiB for each further one", "six further MiB", "<=", 250),
    Row("Six ResNet-50s: MiB in all / 6", "six mean MiB", "<=", 250),
    Row("Six ResNet-50s / ceiling", ratio("six", "six ceiling"), ">=", 0.85, trio=None),
    Row("Six ResNet-50s: the slowest / a sixth", lambda f: 6 * f["six slowest"] / f["six"]),
    Row("Urgent small beside ResNet-50: p99, ms", "urgent p99 ms", "<=", 2, trio=NEAR),
    Row("ResNet-50 meanwhile / ceiling", ratio("beside urgent", "urgent ceiling")),
]
