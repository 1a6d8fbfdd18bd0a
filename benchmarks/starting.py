"""Measures how soon ResNet-50 is ready, from its ONNX file: python -m benchmarks.starting.

Each case is a new process, with ``max_batch=32``. The first has an empty cache, both ours and
CUDA's own, and the next ones have what it left. The peer of a cached start is that first one, and
the peer of ``precision="fp16"`` is the same file in fp32.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import anyio
import numpy as np

import trt_async
from benchmarks import models
from benchmarks.meters import REFUSED, loop_lags, open_loop, throughput


async def cold(harness, figures):
    """Poisson arrivals at 2,000 a second for 8 s, from the moment that ``load`` returns."""
    path, requests = models.onnx_file("resnet50"), [{"x": x} for x in models.images(64)]
    async with loop_lags() as lags:
        started = perf_counter()
        engine = await harness.load(path, max_batch=32)
        figures["load, s"] = perf_counter() - started
    figures["stall loading, ms"] = max(lags)
    async with loop_lags() as lags:
        latencies = await open_loop(engine.infer, requests, 2000, seconds=8, ramp=0)
        await engine.warmup()
    figures["stall serving, ms"] = max(lags)
    figures["refused"] = latencies.count(REFUSED)
    figures["p50, ms"], figures["p99, ms"] = np.percentile(latencies, [50, 99])
    figures["slowest, ms"] = max(latencies)


async def cached(harness, figures):
    path, (x,) = models.onnx_file("resnet50"), models.images(1)
    async with loop_lags() as lags:
        started = perf_counter()
        engine = await harness.load(path, max_batch=32)
        await engine.infer({"x": x})
        figures["first answer, s"] = perf_counter() - started
        await engine.warmup()
        figures["fully warm, s"] = perf_counter() - started
    figures["stall, ms"] = max(lags)
    figures["graphs"] = engine.statistics().graphs


async def precision(harness, figures):
    path = models.onnx_file("resnet50-fp32")
    requests = [{"x": x.astype(np.float32)} for x in models.images(256)]
    async with loop_lags() as lags:
        engines = {"fp16": await harness.load(path, max_batch=32, precision="fp16")}
    figures["stall converting, ms"] = max(lags)
    engines["fp32"] = await harness.load(path, max_batch=32)
    half, full = [(await engine.infer(requests[0]))["y"] for engine in engines.values()]
    assert np.linalg.norm(half - full) < 0.02 * np.linalg.norm(full)
    for name, engine in engines.items():
        await throughput(engine.infer, requests, 256, 2)  # Its lanes open meanwhile.
        rates = [await throughput(engine.infer, requests, 256, 0.6) for _ in range(5)]
        figures[f"{name}, images/s"] = np.median(rates)
        await engine.aclose()
    figures["fp16 / fp32"] = figures["fp16, images/s"] / figures["fp32, images/s"]


CASES = {case.__name__: case for case in (cold, cached, precision)}


async def _measure(name, folder):
    figures = {}
    async with trt_async.open_harness(f"{folder}/run.jsonl", cache=f"{folder}/ours") as harness:
        await CASES[name](harness, figures)
    assert harness.report().verdict == "passed", harness.report()
    return figures


def _child(name, loop, folder):
    os.environ["CUDA_CACHE_PATH"] = f"{folder}/cuda"
    return anyio.run(_measure, name, folder, backend=loop)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["cold", "cached", "cached", "precision"])
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        for case in arguments.cases:
            with ProcessPoolExecutor(1, spawn) as process:
                found = process.submit(_child, case, arguments.loop, scratch).result()
            print(f"{case} on {arguments.loop}")
            for label, value in found.items():
                print(f"  {label:24}{value:12,.2f}", flush=True)
