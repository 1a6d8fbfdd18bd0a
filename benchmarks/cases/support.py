"""What cases in several files need."""

import contextlib
import itertools
import tempfile

import numpy as np

import trt_async
from benchmarks import models, peers
from benchmarks.work import Work
from trt_async.models.sample import perceptron
from trt_async.scheduling import audits


def resnet_work(count=256):
    """Requests of one image, and the bare loop for batches of 32 that gave their answers."""
    images = models.images(count)
    bare = peers.BareLoop(models.plan("resnet50"), {"x": np.concatenate(images[:32])})
    requests = [{"x": x} for x in images]
    return Work(requests, bare.answers(requests)), bare


def small_work(count, rows):
    x = np.random.default_rng(0).standard_normal((count, rows, 256), np.float32)
    return Work([{"x": each} for each in x], perceptron(x))


async def warm_engine(harness, name, work, **options):
    engine = await harness.load(models.plan(name), **options)
    await engine.warmup(work.requests[0])
    if max_batch := options.get("max_batch"):
        await pass_first_audits(engine, work, max_batch)
    return engine


def _waves(work, max_batch):
    """An engine audits its first batches of each size, and far fewer once it has run many."""
    supply, sizes = itertools.cycle(work.requests), [1] * audits.WARM
    sizes += [1 << n for n in range(max_batch.bit_length())] * (audits.FIRST + 1)
    return [list(itertools.islice(supply, size)) for size in sizes]


async def pass_first_audits(engine, work, max_batch):
    for wave in _waves(work, max_batch):
        async with engine.map(wave) as results:
            async for _ in results:
                pass


def pass_first_audits_blocking(engine, work, max_batch):
    for wave in _waves(work, max_batch):
        with engine.map(wave) as results:
            list(results)


@contextlib.contextmanager
def blocking_twin(harness):
    """A blocking harness on the same backend, with a log of its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        trt_async.open_blocking(f"{folder}/run.jsonl", backend=harness.backend) as twin,
    ):
        yield twin


def check_gates(harness):
    """The runner does this for the harness that it opened."""
    report = harness.report()
    assert report.verdict != "failed", str(report)
