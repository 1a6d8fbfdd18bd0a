"""The inference benchmarks. Each prepares, yields, and then yields one round of figures a turn."""

import tempfile
import time
from collections import defaultdict
from functools import partial

import anyio
import numpy as np

import trt_async
from benchmarks import models, peers
from benchmarks.meters import (
    awaited_times,
    blocking_times,
    cpu_share,
    heap_mib,
    loop_lags,
    mean_us,
    median_us,
    open_loop,
    resident_mib,
    throughput,
)
from trt_async.events import GraphCaptured, Inferred

LENGTHS = trt_async.LengthBuckets(
    1, (32, 64, 128, 192, 256), fill={"input_ids": 0, "attention_mask": 0}
)


async def _agree(inputs, engine, *others):
    ours = (await engine.infer(inputs))["y"].astype("f")
    for other in others:
        theirs = other(inputs)["y"].astype("f")
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


async def small(harness, unlogged):
    plan = models.plan("small")
    inputs = {"x": np.random.default_rng(0).random((8, 256), np.float32)}
    bare, poly = peers.BareLoop(plan, inputs["x"]).infer, peers.polygraphy(plan)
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
    bare = peers.BareLoop(plan, inputs["x"]).infer
    with tempfile.TemporaryDirectory() as folder, trt_async.open_blocking(f"{folder}/log") as own:
        engine = own.load(plan)
        blocking_times(engine.infer, [inputs] * 20)
        yield
        while True:
            theirs, ours = [], []
            for _ in range(12):
                theirs += blocking_times(bare, [inputs] * 500)
                ours += blocking_times(engine.infer, [inputs] * 500)
                own.report()
            yield {"blocking": median_us(ours), "blocking bare": median_us(theirs)}


async def device(harness, unlogged):
    """The small model with tensors on the GPU, beside the same work through the host."""
    import torch

    x = np.random.default_rng(0).random((8, 256), np.float32)
    on_host, on_gpu = {"x": x}, {"x": torch.from_numpy(x).cuda()}
    first, second = [await harness.load(models.plan(name)) for name in ("small", "small-tail")]

    async def chain(inputs, **where):
        return await second.infer({"x": (await first.infer(inputs, **where))["y"]})

    ways = {
        "host path": (first.infer, on_host),
        "device path": (partial(first.infer, device_outputs=True), on_gpu),
        "chain on host": (chain, on_host),
        "chain on device": (partial(chain, device_outputs=True), on_host),
    }
    for _ in range(10):
        answers = [np.asarray((await infer(inputs))["y"]) for infer, inputs in ways.values()]
        assert np.allclose(answers[0], answers[1])
        assert np.allclose(answers[2], answers[3])
    yield
    while True:
        times = defaultdict(list)
        for _ in range(8):
            for name, (infer, inputs) in ways.items():
                times[name] += await awaited_times(infer, [inputs] * 400)
        yield {name: median_us(each) for name, each in times.items()}


async def arrivals(harness, unlogged):
    """ResNet-50 under open-loop traffic, and with urgent requests behind a long queue."""
    plan, requests = models.plan("resnet50"), [{"x": x} for x in models.images(256)]
    engine = await harness.load(plan, max_batch=32)
    await engine.warmup(requests[0])
    ceiling = peers.BareLoop(plan, np.concatenate([r["x"] for r in requests[:32]])).ceiling()
    yield
    while True:
        figures = {"arrivals ceiling": ceiling()}
        for rate in (5000, 9000):
            latencies = await open_loop(engine.infer, requests, rate)
            figures[f"{rate} p50"], figures[f"{rate} p99"] = np.percentile(latencies, [50, 99])
        urgent, figures["behind urgent"] = await urgent_behind(engine, requests)
        figures["urgent p50"], figures["urgent p90"] = np.percentile(urgent, [50, 90])
        yield figures | {"ledger MiB": harness.statistics().live_bytes / 2**20}


async def urgent_behind(engine, requests, others=4000):
    """Milliseconds for each urgent request, one every 20 ms, and the rate of the others."""
    latencies = []

    async def urgently():
        await anyio.sleep(0.5)
        while True:
            due = time.perf_counter() + 0.02
            await anyio.sleep(0.02)
            if engine.statistics().queued > 0.9 * others:
                await engine.infer(requests[0])
                latencies.append((time.perf_counter() - due) * 1000)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(urgently)
        rate = await throughput(partial(engine.infer, priority=1), requests, others, 1.5, ramp=0.5)
        tasks.cancel_scope.cancel()
    return latencies, rate


async def resnet(harness, unlogged):
    plan, requests = models.plan("resnet50"), [{"x": x} for x in models.images(64)]
    bare, poly = peers.BareLoop(plan, requests[0]["x"]).infer, peers.polygraphy(plan)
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
            "resnet 64 callers": await throughput(engine.infer, requests, 64, 0.5),
        }


async def timing(harness, unlogged):
    """The GPU's part of a ResNet-50 request by the log, beside CUDA's own events."""
    plan, images = models.plan("resnet50"), models.images(32)
    engine = await harness.load(plan, lanes=1)
    requests = {rows: {"x": np.concatenate(images[:rows])} for rows in (1, 32)}
    await engine.warmup(*requests.values())
    timers = {rows: peers.BareLoop(plan, r["x"]).event_timer() for rows, r in requests.items()}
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


async def batched(harness, unlogged):
    plan, requests = models.plan("resnet50"), [{"x": x} for x in models.images(256)]
    engines = {}

    async def prepare(name, owner, **options):
        engines[name] = await owner.load(plan, **options)
        await engines[name].warmup(requests[0])

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: prepare("logged", harness, max_batch=32))
        tasks.start_soon(lambda: prepare("unlogged", unlogged, max_batch=32))
        tasks.start_soon(lambda: prepare("unbatched", harness))
    ceiling = peers.BareLoop(plan, np.concatenate([r["x"] for r in requests[:32]])).ceiling()
    yield
    while True:
        figures = {"ceiling": ceiling()}
        rates, lags = defaultdict(list), defaultdict(list)
        for name in ("logged", "unlogged", "unlogged", "logged"):
            async with loop_lags() as late:
                rates[name].append(await throughput(engines[name].infer, requests, 256, 0.6))
            lags[name] += late
        figures["batched"] = np.mean(rates["logged"])
        figures["batched unlogged"] = np.mean(rates["unlogged"])
        figures["batched lag p99"] = np.percentile(lags["logged"], 99)
        figures["batched lanes"] = engines["logged"].statistics().lanes
        for name in ("logged", "unbatched"):
            times = await awaited_times(engines[name].infer, requests[:150])
            figures[f"lone {name}"] = median_us(times)
        yield figures


def _sentences():
    random = np.random.default_rng(0)
    return [models.sentence(length, random) for length in random.integers(8, 257, 2000)]


async def bert(harness, unlogged):
    engine = await harness.load(models.plan("bert"), max_batch=32, lengths=LENGTHS)
    await engine.warmup(*(dict.fromkeys(engine.inputs, (1, size)) for size in LENGTHS.sizes))
    requests = _sentences()
    await throughput(engine.infer, requests, 64, 0.3)
    yield
    while True:
        before = harness.statistics(), resident_mib()
        async with harness.events(capacity=10**6) as events:
            rate = await throughput(engine.infer, requests, 64)
            harness.report()
        captures = [event async for event in events if isinstance(event, GraphCaptured)]
        after = harness.statistics()
        device = [s.pool_reserved_bytes + (s.unattributed_bytes or 0) for s in (before[0], after)]
        yield {
            "bert": rate,
            "bert captures": len(captures),
            "bert device MiB": device[1] / 2**20,
            "bert device growth MiB": (device[1] - device[0]) / 2**20,
            "bert host MiB": before[1],
        }


async def reshaping(harness, unlogged):
    """BERT with no buckets and no graphs, so that its context wears and is replaced."""
    engine, requests = await harness.load(models.plan("bert"), graphs=0), _sentences()[:1030]
    await awaited_times(engine.infer, requests[:300])
    yield
    while True:
        async with loop_lags() as lags:
            times = await awaited_times(engine.infer, requests)
        yield {
            "reshaping": 1e6 / mean_us(times),
            "reshaping stall": max(lags),
            "reshaping heap MiB": heap_mib(),
        }


async def bert_polygraphy(harness, unlogged):
    poly, random = peers.polygraphy(models.plan("bert")), np.random.default_rng(1)
    for length in range(8, 257):
        poly(models.sentence(length, random))
    requests = _sentences()[:400]
    yield
    while True:
        yield {"bert polygraphy": 1e6 / mean_us(blocking_times(poly, requests))}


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
    yield
    figures = {}
    async with trt_async.open_harness(cache=False) as cold:
        async with loop_lags() as lags:
            await cold.load(source, models.SHAPES["resnet50"])
        figures["stall building"] = max(lags)
        async with loop_lags() as lags:
            engine = await cold.load(plan)
        figures["stall loading"] = max(lags)
        async with loop_lags() as lags:
            await awaited_times(engine.infer, [{"x": np.concatenate(images)}] * 5)
            await throughput(engine.infer, [{"x": images[0]}], 4, 2.5)
        figures["stall new shapes"] = max(lags)
    while True:
        yield figures
