"""Abuses one harness, checks every answer, and fails if anything grows or a gate does not pass.

python -m benchmarks.torture --requests 1000000 [--backend dry-run] [--loop trio]
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import os
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import anyio
import numpy as np

import trt_async
from benchmarks.meters import resident_mib
from trt_async.backends.sample import perceptron, save_perceptron

SHAPES = {"x": ((1, 256), (8, 256), (48, 256))}
ROWS = (1, 1, 1, 2, 3, 5, 8, 40)
CALLERS = 64
HOST_SLACK_MIB = 96  # The C allocator's arenas do not give everything back.


class Torture:
    def __init__(self, native):
        self.chance = random.Random(0)
        self.native = native
        self.refusing = False
        self.outcomes = Counter()
        numbers = np.random.default_rng(0)
        inputs = [numbers.normal(size=(n, 256)).astype("f") for n in ROWS * 128]
        self.cases = [(x, perceptron(x)) for x in inputs]

    def allow(self, request):
        return not self.refusing or self.chance.random() > 0.05

    async def request(self, engine):
        x, expected = self.chance.choice(self.cases)
        dice = self.chance.random()
        if dice < 0.02:
            with contextlib.suppress(trt_async.InvalidInput, trt_async.InvalidType):
                await engine.infer(self.chance.choice([{"x": x[:, :9]}, {"x": x > 0}, {"z": x}]))
                raise AssertionError("an invalid input was accepted")
            return "invalid"
        asking = engine.infer({"x": x}, device_outputs=dice > 0.98)
        if dice < 0.06 and self.native:
            task = asyncio.create_task(asking)
            asyncio.get_running_loop().call_later(self.chance.random() / 1000, task.cancel)
            await asyncio.wait([task])
            if task.cancelled():
                return "cancelled natively"
            outputs = task.result()
        elif dice < 0.10:
            with anyio.move_on_after(self.chance.random() / 1000) as scope:
                outputs = await asking
            if scope.cancelled_caught:
                return "timed out"
        else:
            outputs = await asking
        y = outputs["y"].numpy() if dice > 0.98 else outputs["y"]
        assert y.shape == expected.shape
        assert np.abs(y - expected).max() < 0.02, "a wrong answer"
        return "right"

    async def epoch(self, harness, model, requests):
        """Two engines, one of which is replaced under load. It ends with both closed."""

        async def load(max_batch):
            while True:
                with contextlib.suppress(trt_async.OutOfMemory):
                    return await harness.load(model, SHAPES, max_batch, lanes=3)

        async def caller():
            for turn in turns:
                if turn == requests // 2:
                    old, engines[1] = engines[1], await load(None)
                    await old.aclose()
                try:
                    engine = engines[turn % 8 == 0]
                    self.outcomes[await self.request(engine)] += 1
                except trt_async.OutOfMemory:
                    self.outcomes["refused memory"] += 1
                except trt_async.Closed:  # Its task started just after the engine was replaced.
                    assert engine not in engines
                    self.outcomes["closed"] += 1

        turns, engines = iter(range(requests)), [await load(32), await load(None)]
        self.refusing = True
        async with anyio.create_task_group() as tasks:
            for _ in range(CALLERS):
                tasks.start_soon(caller)
        self.refusing = False
        for engine in engines:
            await engine.aclose()


async def footprint(harness):
    gc.collect()
    await harness.trim()
    await anyio.sleep(0.2)
    ctypes.CDLL(None).malloc_trim(0)
    memory = harness.statistics()
    return {
        "live bytes": memory.live_bytes,
        "device MiB": (memory.pool_reserved_bytes + (memory.unattributed_bytes or 0)) >> 20,
        "host MiB": round(resident_mib()),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


async def main(arguments, folder):
    model, log = Path(folder, "model.onnx"), Path(folder, "run.jsonl")
    save_perceptron(model)
    torture, footprints, started = Torture(arguments.loop == "asyncio"), [], time.monotonic()
    async with trt_async.open_harness(
        log, backend=arguments.backend, on_allocate=torture.allow
    ) as harness:
        for _ in range(arguments.epochs):
            await torture.epoch(harness, model, arguments.requests // arguments.epochs)
            footprints.append(await footprint(harness))
            print(f"{time.monotonic() - started:5.0f} s", footprints[-1])
    report = trt_async.check(log)
    print(dict(torture.outcomes), f"{report.runs[0].events:,} events: {report}", sep="\n")
    assert report.verdict == harness.report().verdict == "passed"
    warm, last = footprints[1], footprints[-1]
    assert last["live bytes"] == 0
    for name, value in last.items():
        assert value <= warm[name] + HOST_SLACK_MIB * (name == "host MiB"), f"{name} grew"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--backend", default="tensorrt")
    parser.add_argument("--loop", default="asyncio")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, arguments, folder, backend=arguments.loop)
