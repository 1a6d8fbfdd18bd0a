"""Abuses more engines than fit. Fails on a wrong answer, on growth, or on a failed gate.

python -m benchmarks.torture_paging [--backend dry-run] [--loop asyncio|trio|threads]
"""

import argparse
import random
import threading
from collections import Counter

import numpy as np
import onnx

import trt_async
from benchmarks.torture import compare, footprint, run_command, until_idle
from benchmarks.torture_callers import PRIORITIES, TIMEOUTS

ENGINES, CALLERS, STRETCHES = 5, 24, 6
#: The bytes of each model's weights. On a GPU they have to outweigh its contexts.
WEIGHTS = {"dry-run": 2 << 20, "tensorrt": 128 << 20}
ROOM = 2.9  # For the weights of two, and everything else.

#: The first looks its inputs up in its weights, and the second keeps a running total of that.
LOOKUP = """
<ir_version: 10, opset_import: ["" : 21]>
lookup (int64[rows, 8] x) => (float[rows, 8] y) { y = Gather(table, x) }"""
TOTAL = """
<ir_version: 10, opset_import: ["" : 21]>
total (int64[rows, 8] x, float[rows, 8] before) => (float[rows, 8] y, float[rows, 8] after) {
    found = Gather(table, x)  after = Add(before, found)  y = Neg(after) }"""


def save(text, table, path):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, path)
    return path


class Callers:
    """Every answer is exact, and can come from any part of its own model's weights."""

    def __init__(self, loop, folder, nbytes):
        self.loop, self.chance, self.outcomes = loop, random.Random(0), Counter()
        self.refusing = False
        self.engines = []
        self._numbers = np.random.default_rng(0).integers(1 << 16, size=nbytes // 4 + ENGINES)
        self._numbers = self._numbers.astype(np.float32)
        self._tables = [self._numbers[n : n - ENGINES] for n in range(ENGINES)]
        self._lock = threading.Lock()
        options = {"max_batch": 8, "lanes": 2, "graphs": 4}
        self.models = [
            (save(LOOKUP, table, folder / f"lookup{n}.onnx"), options)
            for n, table in enumerate(self._tables[:-1])
        ]
        stateful = options | {"state": {"before": "after"}}
        self.models.append((save(TOTAL, self._tables[-1], folder / "total.onnx"), stateful))

    def allow(self, request):
        share = 0.3 if request.phase == "infer" else 0.05  # Few requests meet the allocator.
        return not self.refusing or self.chance.random() > share

    async def stretch(self, turns, meanwhile):
        async def caller():
            for turn in left:
                if turn == turns // 4:
                    await meanwhile()
                outcome = await self._turn()
                with self._lock:
                    self.outcomes[outcome] += 1

        left, self.refusing = iter(range(turns)), True
        await self.loop.together([caller] * CALLERS)
        self.refusing = False

    async def _turn(self):
        chance, number = self.chance, self.chance.randrange(ENGINES)
        asking = self._attempt(self._ask if number < ENGINES - 1 else self._step, number)
        if self.loop.cancellers and chance.random() < 0.15:
            return await chance.choice(self.loop.cancellers)(asking, chance.random() * 0.01)
        return await asking

    async def _attempt(self, ask, number):
        try:
            return await ask(number)
        except trt_async.OutOfMemory as error:
            check_vetoed(error)
            return "refused memory"
        except trt_async.Expired:
            return "expired"
        except trt_async.Closed:
            assert number == 0, "only the first engine is ever closed"
            return "closed"

    def _case(self, number, rows):
        table = self._tables[number]
        x = np.array([self.chance.randrange(len(table)) for _ in range(8 * rows)]).reshape(rows, 8)
        return {"x": x}, table[x]

    async def _ask(self, number):
        chance = self.chance
        inputs, expected = self._case(number, chance.choice((1, 1, 2, 5, 19)))
        options = {"priority": chance.choice(PRIORITIES), "device_outputs": chance.random() < 0.2}
        if chance.random() < 0.1:
            options["timeout"] = chance.choice(TIMEOUTS)
        y = (await self.loop.call(self.engines[number].infer, inputs, **options))["y"]
        assert np.array_equal(y.numpy() if options["device_outputs"] else y, expected), (
            "it is wrong"
        )
        return "right"

    async def _step(self, number):
        engine, total = self.engines[number], 0
        sequence, page_ins = engine.sequence(), set()
        try:
            for _ in range(3):
                inputs, found = self._case(number, 1)
                total, y = total + found, (await self.loop.call(sequence.infer, inputs))["y"]
                assert np.array_equal(-y, total), "a sequence has lost its state"
                page_ins.add(engine.statistics().page_ins)
        finally:
            sequence.close()
        return "paged between steps" if len(page_ins) > 1 else "stepped"


async def load(loop, harness, model, options):
    while True:
        try:
            return await loop.call(harness.load, model, **options)
        except trt_async.OutOfMemory as error:
            check_vetoed(error)


def check_vetoed(error):
    """Each engine fits alone, so whatever needs room has to wait and not fail."""
    if "handler refused" not in str(error):
        raise error


async def main(loop, arguments, folder):
    weights, log = WEIGHTS[arguments.backend], folder / "run.jsonl"
    callers, limit = Callers(loop, folder, weights), int(ROOM * weights)
    options = {"backend": arguments.backend, "cache": folder / "cache", "memory_limit": limit}
    # Only some of the copies of the weights can be pinned.
    options |= {"on_allocate": callers.allow, "pinned_limit": 4 * weights}
    async with loop.open(log, **options) as harness:
        engines = callers.engines
        engines += [await load(loop, harness, *model) for model in callers.models]

        async def reload():
            await loop.close(engines[0])
            engines[0] = await load(loop, harness, *callers.models[0])

        readings = []
        for _ in range(STRETCHES):
            await callers.stretch(arguments.requests // STRETCHES, reload)
            await until_idle(loop, harness)
            for engine in engines:  # So that each reading has the same graphs, and the same copies.
                await loop.call(engine.warmup)
            readings.append(await footprint(loop, harness))
            print(readings[-1])
        page_ins = sum(engine.statistics().page_ins for engine in engines)

    report = trt_async.check(log)
    (run,) = report.runs
    print(f"Paging: {dict(callers.outcomes)}")
    print(f"{page_ins:,} page-ins, and {run.events:,} events: {report}")
    assert report.verdict == run.gates["ledger"].checks["paging"] == "passed"
    assert (run.live_bytes, run.peak_bytes <= limit) == (0, True)
    early = readings[: STRETCHES // 2]
    ceiling = {name: max(reading[name] for reading in early) for name in readings[0]}
    # Which engines are resident at a reading is down to chance.
    compare(
        "With paging",
        ceiling | {"device MiB": ceiling["device MiB"] + (weights >> 20)},
        readings[-1],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--backend", choices=WEIGHTS, default="tensorrt")
    run_command(main, parser)
