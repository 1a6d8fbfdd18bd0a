"""Video frames, for which moving the bytes takes longer than the model does."""

import numpy as np

from benchmarks import models, peers
from benchmarks.cases.support import warm_engine
from benchmarks.meters import awaited_times, blocking_times, median_us, throughput
from benchmarks.targets import NEAR, Row, ratio
from benchmarks.work import Work


async def _rounds(harness, name, frames, callers, limit_rounds, max_batch=None):
    """The limit is that of full batches on three streams, and the bare loop has a graph."""
    plan, requests = models.plan(name), [{"x": frame} for frame in frames]
    bare = peers.BareLoop(plan, requests[0], graph=True).infer
    work = Work(requests, [bare(inputs)["y"] for inputs in requests])
    limit = peers.BareLoop(plan, {"x": np.concatenate(frames[: max_batch or 1])}).ceiling(3)
    engine = await warm_engine(harness, name, work, max_batch=max_batch)
    sources = {name: work, f"{name} from empty": work.pinned(harness)}
    for each in sources.values():
        await throughput(engine.infer, each, callers, 0.1)
    yield
    while True:
        figures = {f"{name} limit": limit(limit_rounds)}
        figures[f"{name} bare"] = median_us(blocking_times(bare, requests * 2))
        for source, each in sources.items():
            figures[f"{source} one"] = median_us(
                await awaited_times(engine.infer, each.requests * 2)
            )
            figures[source] = await throughput(engine.infer, each, callers, 0.4)
        yield figures


def detector(harness, unlogged):
    """32 callers, in batches of 8."""
    frames = np.random.default_rng(0).integers(256, size=(32, 1, 640, 640, 3), dtype=np.uint8)
    return _rounds(harness, "detector", list(frames), 32, limit_rounds=100, max_batch=8)


def upscaler(harness, unlogged):
    """8 callers, with no batching."""
    frames = np.random.default_rng(0).random((16, 1, 3, 540, 960), np.float32).astype(np.float16)
    return _rounds(harness, "upscaler", list(frames), 8, limit_rounds=200)


CASES = (detector, upscaler)
ROWS = [
    Row("Detector, 32 callers / limit", ratio("detector", "detector limit"), ">=", 0.6, trio=None),
    Row(
        "Detector, from empty / limit",
        ratio("detector from empty", "detector limit"),
        ">=",
        0.9,
        trio=None,
    ),
    Row(
        "Detector, one frame / bare loop",
        ratio("detector one", "detector bare"),
        "<=",
        0.8,
        trio=NEAR,
    ),
    Row("Upscaler, 8 callers / limit", ratio("upscaler", "upscaler limit"), ">=", 0.85, trio=None),
    Row("Upscaler, from empty / limit", ratio("upscaler from empty", "upscaler limit")),
    Row(
        "Upscaler, one frame / bare loop",
        ratio("upscaler one", "upscaler bare"),
        "<=",
        0.6,
        trio=NEAR,
    ),
]
