"""One request at a time: its latency, its CPU time, and how long the loop stalls."""

import time
from collections import defaultdict
from functools import partial

import anyio
import numpy as np

import trt_async
from benchmarks import models, peers
from benchmarks.cases.support import blocking_twin, check_gates, small_work
from benchmarks.meters import (
    awaited_times,
    blocking_times,
    cpu_share,
    loop_lags,
    mean_us,
    median_us,
    throughput,
)
from benchmarks.targets import Row, ratio
from benchmarks.work import Work
from trt_async.events import Inferred


async def _agree(inputs, engine, *others):
    ours = (await engine.infer(inputs))["y"].astype("f")
    for other in others:
        theirs = other(inputs)["y"].astype("f")
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


async def small(harness, unlogged):
    plan = models.plan("small")
    inputs = {"x": np.random.default_rng(0).random((8, 256), np.float32)}
    bare, poly = peers.BareLoop(plan, inputs).infer, peers.polygraphy(plan)
    engine, quiet = await harness.load(plan), await unlogged.load(plan)
    for each in (engine, quiet) * 10:
        await _agree(inputs, each, bare, poly)
    yield
    while True:
        times, cpu = {engine: [], quiet: [], bare: []}, {engine: [], quiet: []}
        pair = [(engine, harness), (quiet, unlogged)]
        for _ in range(24):  # Turns of one burst each, in both orders, for the CPU's speed wanders.
            times[bare] += blocking_times(bare, [inputs] * 500)
            for each, owner in pair:
                started = time.process_time()
                times[each] += await awaited_times(each.infer, [inputs] * 1000)
                owner.report()  # It delivers the last events,
                await anyio.sleep(0.003)  # and the log's thread writes them.
                cpu[each].append((time.process_time() - started) / 1000)
            pair.reverse()
        yield {
            "small bare": median_us(times[bare]),
            "small bare mean": mean_us(times[bare]),
            "small polygraphy": median_us(blocking_times(poly, [inputs] * 300)),
            "small": median_us(times[engine]),
            "small mean": mean_us(times[engine]),
            "small cpu": median_us(cpu[engine]),
            "log cpu": median_us(np.subtract(cpu[engine], cpu[quiet])),
        }


async def blocking(harness, unlogged):
    plan = models.plan("small")
    inputs = {"x": np.random.default_rng(0).random((8, 256), np.float32)}
    bare = peers.BareLoop(plan, inputs).infer
    with blocking_twin(harness) as own:
        engine = own.load(plan)
        blocking_times(engine.infer, [inputs] * 20)
        assert np.allclose(engine.infer(inputs)["y"], bare(inputs)["y"], atol=0.01)
        yield
        while True:
            theirs, ours = [], []
            for _ in range(12):
                theirs += blocking_times(bare, [inputs] * 500)
                ours += blocking_times(engine.infer, [inputs] * 500)
                check_gates(own)
            yield {"blocking": median_us(ours), "blocking bare": median_us(theirs)}


async def device(harness, unlogged):
    """The small model with tensors on the GPU, beside the same work through the host."""
    import torch

    work = small_work(1, rows=8)
    (on_host,) = work.requests
    on_gpu = {"x": torch.from_numpy(on_host["x"]).cuda()}
    first, second = [await harness.load(models.plan(name)) for name in ("small", "small-tail")]

    async def chain(inputs, **where):
        return await second.infer({"x": (await first.infer(inputs, **where))["y"]})

    ways = {
        "host path": (first.infer, on_host),
        "device path": (partial(first.infer, device_outputs=True), on_gpu),
        "chain on host": (chain, on_host),
        "chain on device": (partial(chain, device_outputs=True), on_host),
    }

    async def check():
        answers = [np.asarray((await infer(inputs))["y"]) for infer, inputs in ways.values()]
        work.check(on_host, {"y": answers[0]})
        assert np.allclose(answers[0], answers[1])
        assert np.allclose(answers[2], answers[3])

    for _ in range(10):
        await check()
    yield
    while True:
        times = defaultdict(list)
        for _ in range(8):
            for name, (infer, inputs) in ways.items():
                times[name] += await awaited_times(infer, [inputs] * 400)
        await check()
        yield {name: median_us(each) for name, each in times.items()}


async def resnet(harness, unlogged):
    plan, requests = models.plan("resnet50"), [{"x": x} for x in models.images(64)]
    bare, poly = peers.BareLoop(plan, requests[0]).infer, peers.polygraphy(plan)
    work = Work(requests, [bare(inputs)["y"] for inputs in requests])
    engine = await harness.load(plan)
    await engine.warmup(requests[0])
    await _agree(requests[0], engine, bare, poly)
    yield
    while True:
        theirs, ours = [], []
        for _ in range(4):
            theirs += blocking_times(bare, requests)
            ours += await awaited_times(engine.infer, requests)
        yield {
            "resnet bare": median_us(theirs),
            "resnet polygraphy": median_us(blocking_times(poly, requests * 3)),
            "resnet": median_us(ours),
            "resnet 64 callers": await throughput(engine.infer, work, 64, 0.5),
        }


async def timing(harness, unlogged):
    """The GPU's part of a ResNet-50 request by the log, beside CUDA's own events."""
    plan, images = models.plan("resnet50"), models.images(32)
    engine = await harness.load(plan, lanes=1)
    requests = {rows: {"x": np.concatenate(images[:rows])} for rows in (1, 32)}
    await engine.warmup(*requests.values())
    timers = {rows: peers.BareLoop(plan, r).event_timer() for rows, r in requests.items()}
    yield
    while True:
        figures = {}
        for rows, inputs in requests.items():
            figures[f"events {rows}"] = np.median([timers[rows]() for _ in range(100)])
            async with harness.events() as events:
                await awaited_times(engine.infer, [inputs] * 100)
                harness.report()
            parts = [event.parts_us async for event in events if isinstance(event, Inferred)]
            for cause in ("gpu", "copy", "loop"):
                figures[f"logged {cause} {rows}"] = np.median([getattr(p, cause) for p in parts])
        yield figures


async def waiting(harness, unlogged):
    engine = await harness.load(models.plan("slow"))
    requests = [{"x": np.ones((4096, 1), np.float32)}] * 40
    await awaited_times(engine.infer, requests)
    yield
    while True:
        figures = {"slow ms": median_us(await awaited_times(engine.infer, requests[:5])) / 1000}
        figures["cpu waiting"] = await cpu_share(awaited_times(engine.infer, requests))
        await anyio.sleep(0.15)
        yield figures | {"cpu idle": await cpu_share(anyio.sleep(0.3))}


async def stalls(harness, unlogged):
    """One round only, from cold. Its worst figure counts."""
    source, plan, images = models.onnx_file("resnet50"), models.plan("resnet50"), models.images(2)
    one, pair = {"x": images[0]}, {"x": np.concatenate(images)}
    yield
    figures = {}
    async with trt_async.open_harness(backend=harness.backend, cache=False) as cold:
        async with loop_lags() as lags:
            await cold.load(source, models.SHAPES["resnet50"])
        figures["stall building"] = max(lags)
        async with loop_lags() as lags:
            engine = await cold.load(plan)
        figures["stall loading"] = max(lags)
        async with loop_lags() as lags:
            await awaited_times(engine.infer, [pair] * 4)
            work = Work([one], [(await engine.infer(pair))["y"][:1]])
            await throughput(engine.infer, work, 4, 2.5)
        figures["stall new shapes"] = max(lags)
    while True:
        yield figures


def _error(rows):
    return lambda figures: abs(figures[f"logged gpu {rows}"] / figures[f"events {rows}"] - 1)


def _longest_stall(figures):
    return max(figures[f"stall {phase}"] for phase in ("building", "loading", "new shapes"))


CASES = (small, blocking, device, resnet, timing, waiting, stalls)
ROWS = [
    Row("Small: latency / bare loop", ratio("small", "small bare"), "<=", 1),
    Row("Small: Polygraphy / latency", ratio("small polygraphy", "small"), ">=", 6),
    Row("Blocking: latency / bare loop", ratio("blocking", "blocking bare"), "<=", 1),
    Row("Device path / host path", ratio("device path", "host path"), "<=", 1.3),
    Row("Chain: on device / on host", ratio("chain on device", "chain on host"), "<=", 1),
    Row("ResNet-50: latency / bare loop", ratio("resnet", "resnet bare"), "<=", 0.92),
    Row(
        "64 callers / bare loop",
        lambda f: f["resnet 64 callers"] * f["resnet bare"] / 1e6,
        ">=",
        3.5,
    ),
    Row("CPU for the log, us a request", "log cpu", "<=", 3),
    Row("GPU's part: error for 1 image", _error(1), "<=", 0.1),
    Row("GPU's part: error for 32", _error(32), "<=", 0.1),
    Row("CPU while waiting, % of a core", "cpu waiting", "<=", 15),
    Row("CPU when idle, % of a core", "cpu idle", "<=", 0.5),
    Row("Longest loop stall, ms", _longest_stall, "<=", 10),
]
