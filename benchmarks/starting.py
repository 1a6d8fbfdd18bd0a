"""Measures how soon ResNet-50 is ready, from its ONNX file: python -m benchmarks.starting.

Each case is a new process, with ``max_batch=32``. The first has an empty cache, both ours and
CUDA's own, and the next ones have what it left. The peer of a cached start is that first one, and
the peer of ``precision="fp16"`` is the same file in fp32.
"""

import argparse
import os
import tempfile
from time import perf_counter

import anyio
import numpy as np

import trt_async
from benchmarks import models, runner, targets
from benchmarks.cases.support import resnet_work
from benchmarks.meters import REFUSED, loop_lags, open_loop, throughput
from benchmarks.targets import Row
from benchmarks.work import Work


async def cold(harness, figures, work):
    """Poisson arrivals at 2,000 a second for 8 s, from the moment that ``load`` returns."""
    path = models.onnx_file("resnet50")
    async with loop_lags() as lags:
        started = perf_counter()
        engine = await harness.load(path, max_batch=32)
        figures["load, s"] = perf_counter() - started
    figures["stall loading, ms"] = max(lags)
    async with loop_lags() as lags:
        latencies = await open_loop(engine.infer, work, 2000, seconds=8, ramp=0)
        await engine.warmup()
    figures["stall serving, ms"] = max(lags)
    figures["refused"] = latencies.count(REFUSED)
    figures["p50, ms"], figures["p99, ms"] = np.percentile(latencies, [50, 99])
    figures["slowest, ms"] = max(latencies)


async def cached(harness, figures, work):
    path = models.onnx_file("resnet50")
    async with loop_lags() as lags:
        started = perf_counter()
        engine = await harness.load(path, max_batch=32)
        outputs = await engine.infer(work.requests[0])
        figures["first answer, s"] = perf_counter() - started
        await engine.warmup()
        figures["fully warm, s"] = perf_counter() - started
    work.check(work.requests[0], outputs)
    figures["stall, ms"] = max(lags)
    figures["graphs"] = engine.statistics().graphs


async def precision(harness, figures, work):
    path = models.onnx_file("resnet50-fp32")
    async with loop_lags() as lags:
        engines = {"fp16": await harness.load(path, max_batch=32, precision="fp16")}
    figures["stall converting, ms"] = max(lags)
    engines["fp32"] = await harness.load(path, max_batch=32)
    for name, engine in engines.items():
        await throughput(engine.infer, work, 256, 2)  # Its lanes open meanwhile.
        rates = [await throughput(engine.infer, work, 256, 0.6) for _ in range(5)]
        figures[f"{name}, images/s"] = np.median(rates)
        await engine.aclose()
    figures["fp16 / fp32"] = figures["fp16, images/s"] / figures["fp32, images/s"]


CASES = {case.__name__: case for case in (cold, cached, precision)}

#: A start may be no slower than it has been on the slower of two hosts.
ROWS = [
    Row("Cold: load, s", "load, s", "<=", 8.5),
    Row("Cold: refused", "refused", "<=", 0),
    Row("Cold: p50, ms", "p50, ms", "<=", 7),
    Row("Cold: p99, ms", "p99, ms", "<=", 13),
    Row("Cold: stall while serving, ms", "stall serving, ms", "<=", 4),
    Row("Cold: stall while loading, ms", "stall loading, ms", "<=", 26),
    Row("Cached: first answer, s", "first answer, s", "<=", 1.1),
    Row("Cached: fully warm, s", "fully warm, s", "<=", 3.2),
    Row("Cached: stall, ms", "stall, ms", "<=", 2),
    Row("Converted: fp16 / fp32", "fp16 / fp32", ">=", 1.7),
    Row("Converted: stall, ms", "stall converting, ms", "<=", 31),
]


def _send_answers(pipe):
    """In a process of its own, so that it warms nothing for the cases."""
    pipe.send(resnet_work()[0].answers)


def _send_figures(pipe, name, loop, folder, answers):
    async def measure():
        figures = {}
        async with trt_async.open_harness(f"{folder}/run.jsonl", cache=f"{folder}/ours") as harness:
            await CASES[name](harness, figures, work)
        assert harness.report().verdict == "passed", harness.report()
        return figures

    os.environ["CUDA_CACHE_PATH"] = f"{folder}/cuda"
    dtype = np.float32 if name == "precision" else np.float16
    work = Work([{"x": x.astype(dtype)} for x in models.images(len(answers))], answers)
    pipe.send(anyio.run(measure, backend=loop))


def _result_of(function, *arguments):
    child = runner.Child(function, *arguments)
    result = child.receive(120)
    child.kill()
    return result


def main(names, loop):
    results, answers = runner.Results(), _result_of(_send_answers)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            try:
                figures = _result_of(_send_figures, name, loop, folder, answers)
            except runner.Lost as lost:
                results.complain(f"{name} on {loop} {lost}")
            else:
                results.add(f"{name} on {loop}", loop, figures)
    targets.show(results.figures, ROWS)
    results.exit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["cold", "cached", "cached", "precision"])
    parser.add_argument("--loop", choices=runner.LOOPS, default="asyncio")
    arguments = parser.parse_args()
    main(arguments.cases, arguments.loop)
