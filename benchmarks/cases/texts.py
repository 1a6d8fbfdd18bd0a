"""Texts of many lengths, through encoders of MiniLM's size."""

import time

import numpy as np

import trt_async
from benchmarks import encoder, models, peers
from benchmarks.cases.support import pass_first_audits
from benchmarks.meters import (
    awaited_times,
    blocking_times,
    heap_mib,
    loop_lags,
    mapped_throughput,
    mean_us,
    resident_mib,
    throughput,
)
from benchmarks.targets import Row, ratio
from benchmarks.work import Work
from trt_async.events import GraphCaptured

FILL = {"input_ids": 0, "attention_mask": 0}
LENGTHS = trt_async.LengthBuckets(1, (32, 64, 128, 192, 256), FILL)
TEXTS = 40_000


async def embeddings(harness, unlogged):
    """Texts of 4 to 256 tokens through ``map``, in no order. PyTorch sorts them into batches."""
    random = np.random.default_rng(0)
    requests = [models.sentence(length, random) for length in random.integers(4, 257, TEXTS)]
    texts = [inputs["input_ids"][0] for inputs in requests]
    lengths = trt_async.LengthBuckets(1, list(range(32, 257, 32)), FILL)
    engine = await harness.load(models.plan("encoder"), max_batch=128, lengths=lengths)
    await engine.warmup(*(dict.fromkeys(FILL, (1, size)) for size in lengths.sizes))
    model = encoder.twin().cuda()
    work = Work(requests, peers.sorted_embeddings(model, texts)[:, None], tolerance=0.05)
    await pass_first_audits(engine, work, 128)
    await mapped_throughput(engine, work, TEXTS)
    yield
    while True:
        started = time.perf_counter()
        peers.sorted_embeddings(model, texts)
        theirs = TEXTS / (time.perf_counter() - started)
        yield {
            "embeddings pytorch": theirs,
            "embeddings": await mapped_throughput(engine, work, TEXTS),
        }


def _sentences():
    random = np.random.default_rng(0)
    return [models.sentence(length, random) for length in random.integers(8, 257, 2000)]


async def bert(harness, unlogged):
    engine = await harness.load(models.plan("bert"), max_batch=32, lengths=LENGTHS)
    await engine.warmup(*(dict.fromkeys(engine.inputs, (1, size)) for size in LENGTHS.sizes))
    requests = _sentences()
    work = Work(requests, [(await engine.infer(inputs))["y"] for inputs in requests])  # Each alone.
    await pass_first_audits(engine, work, 32)
    await throughput(engine.infer, work, 64, 1)
    yield
    while True:
        before = harness.statistics(), resident_mib()
        async with harness.events(capacity=10**6) as events:
            rate = await throughput(engine.infer, work, 64)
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


CASES = (embeddings, bert, reshaping, bert_polygraphy)
ROWS = [
    Row(
        "40,000 texts: map / PyTorch",
        ratio("embeddings", "embeddings pytorch"),
        ">=",
        1.5,
        trio=None,
    ),
    Row("BERT / Polygraphy", ratio("bert", "bert polygraphy"), ">=", 8),
    Row("BERT: graphs captured under load", "bert captures", "<=", 0),
    Row("Stall to replace a context, ms", "reshaping stall", "<=", 10),
]
