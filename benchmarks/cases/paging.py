"""Twelve ResNet-50s with different weights, under a limit that holds the weights of four."""

import fcntl
import subprocess
import sys
import tempfile
import time

import numpy as np

import trt_async
from benchmarks import models, peers
from benchmarks.bare_paging import BarePaging
from benchmarks.cases.support import check_gates, pass_first_audits
from benchmarks.meters import open_loop, resident_mib, throughput
from benchmarks.targets import Row, ratio
from benchmarks.work import Work

NAMES, RESIDENT, IMAGES = models.RESNETS, 4, 32
ZIPF, RATE = 1 / np.arange(1, len(NAMES) + 1), 2000


def _prepare(name):
    """Fill the cache for one model, and save its answers from a bare loop."""
    plan, requests = models.plan(name), [{"x": x} for x in models.images(IMAGES)]
    with (models.FOLDER / f"{name}-answers.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _answers(name).exists():
            with trt_async.open_blocking() as harness:
                harness.load(plan, max_batch=32, lanes=1).warmup(requests[0])
            bare = peers.BareLoop(plan, {"x": np.concatenate(models.images(IMAGES))})
            np.save(_answers(name), bare.answers(requests))


def _answers(name):
    return models.FOLDER / f"{name}-answers.npy"


def _works():
    """Each model has the same images. A process compiles one thing at a time, so each has one."""
    command = [sys.executable, "-m", __spec__.name]
    children = [subprocess.Popen([*command, name]) for name in NAMES if not _answers(name).exists()]
    assert all(child.wait() == 0 for child in children)
    images = models.images(IMAGES)
    return [Work([{"x": x} for x in images], np.load(_answers(name))) for name in NAMES]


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
        engines.append(await harness.load(models.plan(name), max_batch=32, lanes=1))
        await engines[-1].warmup(work.requests[0])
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


async def _load_all(harness, works):
    engines = [await harness.load(models.plan(name), max_batch=32) for name in NAMES]
    for engine, work in zip(engines, works, strict=True):
        await engine.warmup(work.requests[0])
        await pass_first_audits(engine, work, 32)
    return engines


async def twelve_with_no_limit(harness, unlogged):
    works = _works()
    even = Traffic(await _load_all(harness, works), works, [1] * len(NAMES))
    yield
    while True:
        rate = await throughput(even.infer, even.work, 256)
        even.check_all()
        yield {"even unlimited": rate}


async def twelve(harness, unlogged):
    works = _works()
    options = {"backend": harness.backend, "memory_limit": await _limit(unlogged, works[0])}
    with tempfile.TemporaryDirectory() as folder:
        async with trt_async.open_harness(f"{folder}/run.jsonl", **options) as limited:
            before = resident_mib()
            engines = await _load_all(limited, works)
            await _paged_out_ms(engines, works)  # Each is copied to the host the first time.
            on_host = (resident_mib() - before) / len(NAMES)
            zipf = Traffic(engines, works, ZIPF)
            even = Traffic(engines, works, [1] * len(NAMES))
            yield
            while True:
                latencies = await open_loop(zipf.infer, zipf.work, RATE)
                figures = {
                    "zipf p99 ms": np.percentile(latencies, 99),
                    "paged out ms": await _paged_out_ms(engines, works),
                    "even": await throughput(even.infer, even.work, 256),
                    "resident": sum(engine.statistics().resident for engine in engines),
                    "host MiB each": on_host,
                    "fewest graphs": min(engine.statistics().graphs for engine in engines),
                }
                for traffic in (zipf, even):
                    traffic.check_all()
                check_gates(limited)
                yield figures


async def twelve_bare(harness, unlogged):
    plan = models.plan(NAMES[0])
    bare = BarePaging(plan, models.images(1)[0], plan.stat().st_size, len(NAMES), RESIDENT)
    bare.latencies(ZIPF, RATE, 0.2)
    yield
    while True:
        yield {"bare zipf p99 ms": np.percentile(bare.latencies(ZIPF, RATE), 99)}


CASES = (twelve, twelve_with_no_limit, twelve_bare)
ROWS = [
    Row("Twelve ResNet-50s: the number that are resident", "resident"),
    Row("One request to a model that is paged out, ms", "paged out ms", "<=", 5),
    Row("2,000 a second by Zipf's law: p99, ms", "zipf p99 ms", "<=", 15),
    Row("... the same for a bare loop that only makes the moves", "bare zipf p99 ms"),
    Row("256 callers, spread evenly / with no limit", ratio("even", "even unlimited"), ">=", 0.6),
    Row("Host memory for each, with its weights, MiB", "host MiB each"),
]

if __name__ == "__main__":
    _prepare(sys.argv[1])
