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
from benchmarks.meters import heap_mib, resident_mib
from trt_async.backends.sample import perceptron, save_perceptron

SHAPES = {"x": ((1, 256), (8, 256), (48, 256))}
ROWS = (1, 1, 1, 2, 3, 5, 8) * 9 + (33, 40)  # The last two get no batch and no graph.
CALLERS = 64
STRETCHES = 7  # Of a tenth of the requests each. The rest go to the reloads.

#: The heap rises and falls by 2 MiB for each of six lanes, as contexts wear and are replaced.
NOISE = {"device MiB": 2, "heap MiB": 12, "host MiB": 16, "threads": 0, "descriptors": 0}


class Torture:
    def __init__(self, native):
        self.chance = random.Random(0)
        self.native = native
        self.refusing = False
        self.outcomes = Counter()
        numbers = np.random.default_rng(0)
        inputs = [numbers.normal(size=(n, 256)).astype("f") for n in ROWS * 16]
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

    async def load(self, harness, model, max_batch):
        while True:
            with contextlib.suppress(trt_async.OutOfMemory):
                return await harness.load(
                    model, SHAPES, max_batch, lanes=3, graphs=12 if max_batch else 5
                )

    async def stretch(self, engines, requests, meanwhile=None):
        """Most requests go to the first engine, which batches."""

        async def caller():
            for turn in turns:
                if meanwhile and turn == requests // 4:
                    await meanwhile()
                try:
                    engine = engines[turn % 16 == 0]
                    self.outcomes[await self.request(engine)] += 1
                except trt_async.OutOfMemory:
                    self.outcomes["refused memory"] += 1
                except trt_async.Closed:  # Its task started just after the engine was replaced.
                    assert engine not in engines
                    self.outcomes["closed"] += 1

        turns, self.refusing = iter(range(requests)), True
        async with anyio.create_task_group() as tasks:
            for _ in range(CALLERS):
                tasks.start_soon(caller)
        self.refusing = False


async def footprint(harness):
    gc.collect()
    await harness.trim()
    await anyio.sleep(0.2)
    ctypes.CDLL(None).malloc_trim(0)
    memory = harness.statistics()
    return {
        "live bytes": memory.live_bytes,
        "device MiB": (memory.pool_reserved_bytes + (memory.unattributed_bytes or 0)) >> 20,
        "heap MiB": round(heap_mib(), 1),
        "host MiB": round(resident_mib()),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def compare(label, before, after):
    print(f"{label}:", ", ".join(f"{name} {before[name]} -> {after[name]}" for name in NOISE))
    for name, noise in NOISE.items():
        assert after[name] <= before[name] + noise, f"{name} grew"


async def main(arguments, folder):
    model, log = Path(folder, "model.onnx"), Path(folder, "run.jsonl")
    save_perceptron(model)
    torture, started = Torture(arguments.loop == "asyncio"), time.monotonic()
    share = arguments.requests // 10
    rest = (arguments.requests - STRETCHES * share) // arguments.reloads
    options = {"backend": arguments.backend, "on_allocate": torture.allow}
    async with trt_async.open_harness(log, **options) as harness:
        engines = [await torture.load(harness, model, size) for size in (32, None)]
        await engines[0].warmup({"x": (1, 256)})
        await engines[1].warmup(*({"x": (rows, 256)} for rows in sorted(set(ROWS))))
        await engines[0].warmup({"x": (1, 256)}, device_outputs=True)
        full = await footprint(harness)  # Every lane is open, and every graph made.

        steady = []
        for _ in range(STRETCHES):
            await torture.stretch(engines, share)
            steady.append(await footprint(harness))
            print(f"{time.monotonic() - started:4.0f} s", steady[-1])

        async def reload():
            old, engines[1] = engines[1], await torture.load(harness, model, None)
            await old.aclose()

        closed = []
        for _ in range(arguments.reloads):
            await torture.stretch(engines, rest, reload)
            await engines[1].aclose()
            closed.append(await footprint(harness))
            print(f"{time.monotonic() - started:4.0f} s", closed[-1])
            engines[1] = await torture.load(harness, model, None)

    report = trt_async.check(log)
    print(dict(torture.outcomes), f"{report.runs[0].events:,} events: {report}", sep="\n")
    assert report.verdict == harness.report().verdict == "passed"
    assert report.runs[0].live_bytes == 0
    ceiling = {name: max(full[name], steady[1][name]) for name in full}
    compare("With no reloads", ceiling, steady[-1])
    # Each of malloc's arenas keeps free pages from the compiler, so the resident size swings by
    # about 90 MiB before it settles. The heap in use does not, and is held to the first reading.
    swing = max(reading["host MiB"] for reading in closed[: len(closed) // 2])
    ceiling = closed[0] | {"threads": full["threads"], "host MiB": swing}
    compare(f"Over {2 * (len(closed) - 1)} loads", ceiling, closed[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--reloads", type=int, default=24, help="at least 2; each makes two loads")
    parser.add_argument("--backend", default="tensorrt")
    parser.add_argument("--loop", default="asyncio")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, arguments, folder, backend=arguments.loop)
