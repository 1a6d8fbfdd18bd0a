"""Twelve ResNet-50s with different weights, under a limit that holds the weights of four."""

import tempfile
import time
from functools import partial

import anyio
import numpy as np

import trt_async
from benchmarks import models, peers
from benchmarks.cases.support import check_gates, warm_engine
from benchmarks.meters import open_loop, resident_mib, throughput
from benchmarks.targets import Row, ratio
from benchmarks.work import Work

NAMES, RESIDENT, IMAGES = models.RESNETS, 4, 32


def _works():
    """Each model has the same images, and its own answers from a bare loop."""
    images, works = models.images(IMAGES), []
    for name in NAMES:
        bare = peers.BareLoop(models.plan(name), {"x": np.concatenate(images)})
        requests = [{"x": x} for x in images]
        works.append(Work(requests, bare.answers(requests)))
    return works


class Traffic:
    """Requests for the engines in these proportions. ``check_all`` checks every answer so far."""

    def __init__(self, engines, works, shares):
        random = np.random.default_rng(0)
        chosen = random.choice(len(engines), 4096, p=np.divide(shares, sum(shares)))
        cases = [(n, random.integers(IMAGES)) for n in chosen]
        requests = [dict(works[n].requests[image]) for n, image in cases]
        self.work = Work(requests, [works[n].answers[image] for n, image in cases])
        self._engines = {id(inputs): engines[n] for inputs, n in zip(requests, chosen, strict=True)}
        self._answered = []

    async def infer(self, inputs):
        outputs = await self._engines[id(inputs)].infer(inputs)
        self._answered.append((inputs, outputs))
        return outputs

    def check_all(self):
        while self._answered:
            self.work.check(*self._answered.pop())


async def _limit(harness, work):
    """The weights of four and a half, and what all twelve need beside their weights on one lane."""
    allocator, taken, engines = harness._device.allocator, [], []
    for name in NAMES[:2]:
        engines.append(await warm_engine(harness, name, work, max_batch=32, lanes=1))
        taken.append(allocator.live_bytes + allocator.charged_bytes)
    weights = engines[0]._served.replica.weights.size
    for engine in engines:
        await engine.aclose()
    everything = taken[0] + (len(NAMES) - 1) * (taken[1] - taken[0])
    return int(everything - (len(NAMES) - RESIDENT - 0.5) * weights)


async def _paged_out_ms(engines, works):
    """Each request goes to a model that is paged out, while nothing else is running."""
    times = []
    for turn in range(5 * len(engines)):
        engine, work = engines[turn % len(engines)], works[turn % len(engines)]
        if not engine.statistics().resident:
            started = time.perf_counter()
            outputs = await engine.infer(work.requests[0])
            times.append((time.perf_counter() - started) * 1000)
            work.check(work.requests[0], outputs)
    return np.median(times)


async def twelve(harness, unlogged):
    works, free = _works(), {}

    async def prepare(name, work):
        free[name] = await warm_engine(harness, name, work, max_batch=32)

    async with anyio.create_task_group() as tasks:
        for name, work in zip(NAMES, works, strict=True):
            tasks.start_soon(prepare, name, work)
    options = {"backend": harness.backend, "memory_limit": await _limit(unlogged, works[0])}
    with tempfile.TemporaryDirectory() as folder:
        async with trt_async.open_harness(f"{folder}/run.jsonl", **options) as limited:
            before, load = resident_mib(), partial(warm_engine, limited, max_batch=32)
            engines = [await load(name, work) for name, work in zip(NAMES, works, strict=True)]
            await _paged_out_ms(engines, works)  # Each is copied to the host the first time.
            on_host = (resident_mib() - before) / len(NAMES)
            zipf = Traffic(engines, works, 1 / np.arange(1, len(NAMES) + 1))
            even = Traffic(engines, works, [1] * len(NAMES))
            unlimited = Traffic([free[name] for name in NAMES], works, [1] * len(NAMES))
            yield
            while True:
                latencies = await open_loop(zipf.infer, zipf.work, 2000)
                figures = {
                    "zipf p99 ms": np.percentile(latencies, 99),
                    "paged out ms": await _paged_out_ms(engines, works),
                    "even": await throughput(even.infer, even.work, 256),
                    "even unlimited": await throughput(unlimited.infer, unlimited.work, 256),
                    "resident": sum(engine.statistics().resident for engine in engines),
                    "host MiB each": on_host,
                }
                for traffic in (zipf, even, unlimited):
                    traffic.check_all()
                check_gates(limited)
                yield figures


CASES = (twelve,)
ROWS = [
    Row("Twelve ResNet-50s: the number that are resident", "resident"),
    Row("One request to a model that is paged out, ms", "paged out ms", "<=", 5),
    Row("2,000 a second by Zipf's law: p99, ms", "zipf p99 ms", "<=", 15),
    Row("256 callers, spread evenly / with no limit", ratio("even", "even unlimited"), ">=", 0.6),
    Row("Host memory for each, with its weights, MiB", "host MiB each"),
]
