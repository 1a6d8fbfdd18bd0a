"""Workloads that have no target, to show what the targets leave out.

Each is timed through every interface, in rows a second. Its limit is that of full batches on three
streams, with their copies from pinned memory.
"""

import math
from functools import partial

import numpy as np

import trt_async
from benchmarks import models, networks, peers
from benchmarks.cases.support import (
    blocking_twin,
    check_gates,
    pass_first_audits,
    pass_first_audits_blocking,
    small_work,
)
from benchmarks.meters import (
    mapped_throughput,
    threaded_throughput,
    throughput,
)
from benchmarks.targets import Row, ratio
from benchmarks.work import Work

INTERFACES = ("infer", "threads", "map")


async def _rounds(harness, name, model, work, limit, counts, examples, **options):
    """``counts`` has the number of tasks, of threads, and of requests that go through ``map``."""
    tasks, threads, mapped = counts
    rows = np.mean([len(next(iter(inputs.values()))) for inputs in work.requests])
    engine = await harness.load(models.plan(model), **options)
    await engine.warmup(*examples)
    with blocking_twin(harness) as own:
        blocking = own.load(models.plan(model), **options)
        blocking.warmup(*examples)
        if tasks > 1:
            await pass_first_audits(engine, work, options["max_batch"])
            pass_first_audits_blocking(blocking, work, options["max_batch"])

        async def measure(seconds, share):
            return (
                await throughput(engine.infer, work, tasks, seconds),
                threaded_throughput(blocking.infer, work, threads, seconds),
                await mapped_throughput(engine, work, math.ceil(mapped * share)),
            )

        await measure(0.05, 0.1)
        yield
        while True:
            rates = zip(INTERFACES, await measure(0.3, 1), strict=True)
            check_gates(own)
            yield {f"{name} {way}": rate * rows for way, rate in rates} | {f"{name} limit": limit()}


def recommender(harness, unlogged):
    """Twelve small inputs of odd widths and six types, with 1 to 40 candidates in a request."""
    random = np.random.default_rng(0)

    def feature(kind, shape):
        if kind.startswith("int"):
            return random.integers(networks.ITEMS, size=shape).astype(kind)
        if kind.startswith("float"):
            return random.standard_normal(shape).astype("float32" if kind == "float" else kind)
        return random.integers(2, size=shape).astype(kind)

    def request(rows):
        return {name: feature(kind, (rows, n)) for name, (kind, n) in networks.FEATURES.items()}

    requests = [request(rows) for rows in random.integers(1, 41, 500)]
    bare = peers.BareLoop(models.plan("recommender"), request(256))
    work, limit = Work(requests, bare.answers(requests)), partial(bare.ceiling(3), 300)
    return _rounds(
        harness,
        "recommender",
        "recommender",
        work,
        limit,
        (256, 32, 5000),
        requests[:1],
        max_batch=256,
    )


def speech(harness, unlogged):
    """Clips of a quarter of a second to four, whose outputs have a stride and must be cut back."""
    random, plan = np.random.default_rng(0), models.plan("speech")
    lengths = trt_async.LengthBuckets(1, (16000, 32000, 48000, 64000), {"x": 0}, cut=["y"])
    samples = random.integers(4000, 64001, 250)
    requests = [{"x": random.standard_normal((1, n), np.float32)} for n in samples]
    bares = [peers.BareLoop(plan, {"x": np.ones((16, n), np.float32)}) for n in lengths.sizes]
    padded = [{"x": np.pad(r["x"], ((0, 0), (0, 64000 - r["x"].size)))} for r in requests]
    answers = zip(bares[-1].answers(padded), samples, strict=True)
    work = Work(requests, [y[:, : networks.speech_frames(n)] for y, n in answers])
    ceilings = [bare.ceiling(3) for bare in bares]
    shares = np.bincount(np.searchsorted(lengths.sizes, samples)) / len(samples)

    def limit():
        return 1 / sum(share / each() for share, each in zip(shares, ceilings, strict=True))

    examples = [{"x": (1, size)} for size in lengths.sizes]
    return _rounds(
        harness,
        "speech",
        "speech",
        work,
        limit,
        (128, 32, 3000),
        examples,
        max_batch=16,
        lengths=lengths,
    )


def bulk(harness, unlogged):
    """Requests of 100,003 rows and 102 MB for the small model, one at a time, split into 49."""
    work = small_work(2, rows=100_003)
    batch = {"x": work.requests[0]["x"][:2048]}
    limit = partial(peers.BareLoop(models.plan("small-bulk"), batch).ceiling(3), 300)
    return _rounds(harness, "bulk", "small-bulk", work, limit, (1, 1, 8), [batch], max_batch=2048)


CASES = (recommender, speech, bulk)
ROWS = [
    Row(f"{name.capitalize()}: {way} / limit", ratio(f"{name} {way}", f"{name} limit"))
    for name in (case.__name__ for case in CASES)
    for way in INTERFACES
]
