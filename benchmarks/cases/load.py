"""One engine under load from many callers. It is ResNet-50, unless a case says otherwise."""

import time
from collections import defaultdict
from functools import partial

import anyio
import numpy as np

from benchmarks import models
from benchmarks.cases.support import (
    blocking_twin,
    check_gates,
    pass_first_audits_blocking,
    resnet_work,
    small_work,
    warm_engine,
)
from benchmarks.meters import (
    awaited_times,
    busy_task,
    busy_thread,
    loop_lags,
    median_us,
    open_loop,
    threaded_throughput,
    throughput,
    throughput_beside,
)
from benchmarks.targets import NEAR, Row, ratio


async def batched(harness, unlogged):
    (work, bare), engines = resnet_work(), {}

    async def prepare(name, owner, **options):
        engines[name] = await warm_engine(owner, "resnet50", work, **options)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: prepare("logged", harness, max_batch=32))
        tasks.start_soon(lambda: prepare("unlogged", unlogged, max_batch=32))
        tasks.start_soon(lambda: prepare("unbatched", harness))
    ceiling = bare.ceiling()
    yield
    while True:
        figures = {"ceiling": ceiling(100)}
        rates, lags = defaultdict(list), defaultdict(list)
        for name in ("logged", "unlogged", "unlogged", "logged"):
            async with loop_lags() as late:
                rates[name].append(await throughput(engines[name].infer, work, 256, 0.6))
            lags[name] += late
        figures["batched"] = np.mean(rates["logged"])
        figures["batched unlogged"] = np.mean(rates["unlogged"])
        figures["batched lag p99"] = np.percentile(lags["logged"], 99)
        figures["batched lanes"] = engines["logged"].statistics().lanes
        for name in ("logged", "unbatched"):
            times = await awaited_times(engines[name].infer, work.requests[:150])
            figures[f"lone {name}"] = median_us(times)
        yield figures


async def arrivals(harness, unlogged):
    """Open-loop traffic. At the highest rate the images are in pinned memory already."""
    work, _ = resnet_work()
    engine = await warm_engine(harness, "resnet50", work, max_batch=32)
    traffic = {5000: work, 9000: work, 14000: work.pinned(harness)}
    for each in traffic.values():
        await throughput(engine.infer, each, 256, 0.1)
    yield
    while True:
        figures = {}
        for rate, each in traffic.items():
            latencies = await open_loop(engine.infer, each, rate, 1.0)
            figures[f"{rate} p50 ms"], figures[f"{rate} p99 ms"] = np.percentile(
                latencies, [50, 99]
            )
        yield figures | {"ledger MiB": harness.statistics().live_bytes / 2**20}


async def backlog(harness, unlogged):
    """An urgent request every 20 ms, behind a queue of 4,000 others."""
    work, bare = resnet_work()
    engine, ceiling = await warm_engine(harness, "resnet50", work, max_batch=32), bare.ceiling()
    latencies = []

    async def urgently():
        await anyio.sleep(0.5)
        while True:
            due = time.perf_counter() + 0.02
            await anyio.sleep(0.02)
            if engine.statistics().queued > 3600:
                await engine.infer(work.requests[0])
                latencies.append((time.perf_counter() - due) * 1000)

    yield
    while True:
        latencies.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(urgently)
            rate = await throughput(partial(engine.infer, priority=1), work, 4000, 1.5, ramp=0.5)
            tasks.cancel_scope.cancel()
        figures = {"backlog": rate, "backlog ceiling": ceiling()}
        figures["backlog p50 ms"], figures["backlog p90 ms"] = np.percentile(latencies, [50, 90])
        yield figures


async def neighbours(harness, unlogged):
    """256 callers, beside a task and then a thread that are always busy."""
    work, _ = resnet_work()
    engine = await warm_engine(harness, "resnet50", work, max_batch=32)
    await throughput(engine.infer, work, 256, 0.1)
    yield
    while True:
        figures = {}
        for name, neighbour in {"busy task": busy_task, "busy thread": busy_thread}.items():
            found = await throughput_beside(neighbour, engine.infer, work, 256, 0.8)
            figures[name], figures[f"{name} longest ms"] = found
        yield figures


async def threads(harness, unlogged):
    """128 threads on a blocking harness."""
    work, _ = resnet_work()
    with blocking_twin(harness) as own:
        engine = own.load(models.plan("resnet50"), max_batch=32)
        engine.warmup(work.requests[0])
        pass_first_audits_blocking(engine, work, 32)
        threaded_throughput(engine.infer, work, 128, 0.1)
        yield
        while True:
            rate = threaded_throughput(engine.infer, work, 128, 0.8)
            check_gates(own)
            yield {"128 threads": rate}


async def crowd(harness, unlogged):
    """The small model, with 1,024 callers of one row."""
    work = small_work(4096, rows=1)
    engine = await warm_engine(harness, "small-batched", work, max_batch=32)
    await throughput(engine.infer, work, 1024, 0.1)
    yield
    while True:
        yield {"1024 callers": await throughput(engine.infer, work, 1024, 0.6)}


CASES = (batched, arrivals, backlog, neighbours, threads, crowd)
ROWS = [
    Row("Batched / ceiling", ratio("batched", "ceiling"), ">=", 0.95, trio=0.9),
    Row("Batched / Polygraphy", lambda f: f["batched"] * f["resnet polygraphy"] / 1e6, ">=", 15),
    Row("Batched: loop lag p99, ms", "batched lag p99", "<=", 3),
    Row("Batched: log on / off", ratio("batched", "batched unlogged"), ">=", 0.97),
    Row("One caller: batching on / off", ratio("lone logged", "lone unbatched"), "<=", 1.05),
    Row("5,000 a second: p50, ms", "5000 p50 ms", "<=", 2.5, trio=NEAR),
    Row("5,000 a second: p99, ms", "5000 p99 ms", "<=", 5, trio=NEAR),
    Row("9,000 a second: p50, ms", "9000 p50 ms", "<=", 3.5, trio=NEAR),
    Row("9,000 a second: p99, ms", "9000 p99 ms", "<=", 7, trio=NEAR),
    Row("14,000 a second, from empty: p50, ms", "14000 p50 ms", "<=", 6, trio=NEAR),
    Row("14,000 a second, from empty: p99, ms", "14000 p99 ms", "<=", 9, trio=NEAR),
    Row("Ledger for batched ResNet-50, MiB", "ledger MiB", "<=", 700),
    Row("Urgent behind 4,000: p50, ms", "backlog p50 ms", "<=", 6, trio=NEAR),
    Row("The others / ceiling", ratio("backlog", "backlog ceiling"), ">=", 0.9),
    Row("Beside a busy task: a second", "busy task", ">=", 8000, trio=None),
    Row("Beside a busy task: longest, ms", "busy task longest ms", "<=", 100),
    Row("Beside a busy thread: a second", "busy thread", ">=", 3550, trio=None),
    Row("128 threads: a second", "128 threads", ">=", 12_000),
    Row("Small, 1,024 callers: a second", "1024 callers", ">=", 90_000, trio=None),
]
