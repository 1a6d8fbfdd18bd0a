"""Abuses eight engines on one harness. Fails on a wrong answer, on growth, or on a failed gate.

python -m benchmarks.torture --requests 1000000 [--backend dry-run] [--loop asyncio|trio|threads]
"""

import argparse
import contextlib
import ctypes
import gc
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import trt_async
from benchmarks import torture_frames
from benchmarks.meters import heap_mib, resident_mib
from benchmarks.torture_callers import ROWS, Callers, save_negate
from benchmarks.torture_frames import PINNED_LIMIT, FrameCallers
from benchmarks.torture_generate import GeneratingCallers, saved_model
from benchmarks.torture_loops import LOOPS
from benchmarks.torture_maps import MapCallers
from benchmarks.torture_sequences import SequenceCallers, saved_models
from trt_async import _heap
from trt_async.models.sample import save_perceptron

SHAPES = {"x": ((1, 256), (8, 256), (48, 256))}
STRETCHES = 7  # Of a tenth of the requests each. The rest go to the reloads.
# The steps of sequences, the frames and the maps come on top of the requests.
REQUESTS_PER_STEP, REQUESTS_PER_FRAME, REQUESTS_PER_MAP = 3, 8, 40

# The queues are short enough for the callers to fill them now and then.
BATCHED = {"shapes": SHAPES, "max_batch": 32, "lanes": 3, "graphs": 12, "max_queue": 58}
UNBATCHED = {"shapes": SHAPES, "lanes": 3, "graphs": 5, "max_queue": 2}
CHAINED = {"shapes": {"y": ((1, 16), (8, 16), (8, 16))}, "max_batch": 8, "lanes": 2, "max_queue": 4}

#: The heap swings by 2 MiB for each of six perceptron lanes, as contexts wear and are replaced.
NOISE = {"device MiB": 2, "heap MiB": 12, "host MiB": 16, "threads": 0, "descriptors": 0}
NOISE["pinned MiB in use"] = 1
M_MMAP_THRESHOLD = -3


async def load(loop, harness, model, options):
    while True:
        with contextlib.suppress(trt_async.OutOfMemory):
            return await loop.call(harness.load, model, **options)


async def warm(loop, callers):
    """Open every lane and make every graph."""
    batched, unbatched = callers.engines
    few = {"x": np.zeros((1, 256), "f")}
    sizes = [{"x": (rows, 256)} for rows in sorted(set(ROWS))]
    middle = await callers.infer(batched, few, device_outputs=True)
    for engine, examples in ((batched, [few]), (unbatched, sizes), (callers.negate, [middle])):
        await loop.call(engine.warmup, *examples)


async def until_idle(loop, harness):
    while any(each.queued or each.running for each in harness.statistics().engines.values()):
        await loop.sleep(0.01)


async def footprint(loop, harness):
    gc.collect()
    await loop.call(harness.trim)
    await loop.sleep(0.2)
    _heap.trim()
    memory = harness.statistics()
    return {
        "live bytes": memory.live_bytes,
        "device MiB": (memory.pool_reserved_bytes + (memory.unattributed_bytes or 0)) >> 20,
        "pinned MiB in use": memory.pinned_used_bytes >> 20,
        "heap MiB": round(heap_mib(), 1),
        "host MiB": round(resident_mib()),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def compare(label, before, after):
    print(f"{label}:", ", ".join(f"{name} {before[name]} -> {after[name]}" for name in NOISE))
    for name, noise in NOISE.items():
        assert after[name] <= before[name] + noise, f"{name} grew"


async def main(loop, arguments, folder):
    model, negate, log = (folder / name for name in ("model.onnx", "negate.onnx", "run.jsonl"))
    save_perceptron(model)
    save_negate(negate)
    callers, started = Callers(loop), time.monotonic()
    engines, sequences, maps = callers.engines, SequenceCallers(callers), MapCallers(callers)
    share = arguments.requests // 10
    rest = (arguments.requests - STRETCHES * share) // arguments.reloads
    options = {"backend": arguments.backend, "cache": arguments.cache and folder / "cache"}
    async with loop.open(
        log, on_allocate=callers.allow, pinned_limit=PINNED_LIMIT, **options
    ) as harness:
        engines += [await load(loop, harness, model, options) for options in (BATCHED, UNBATCHED)]
        callers.negate = await load(loop, harness, negate, CHAINED)
        sequences.engines = [await load(loop, harness, *each) for each in saved_models(folder)]
        generating = GeneratingCallers(callers, await load(loop, harness, *saved_model(folder)))
        frames = FrameCallers(callers, harness)
        for each in torture_frames.saved_models(folder):
            frames.engines.append(await load(loop, harness, *each))
        await warm(loop, callers)
        await frames.warm()
        await sequences.warm()
        await generating.warm()
        full = await footprint(loop, harness)

        async def stretch(number, turns, meanwhile=None):
            """Every other one has no requests that go unseen, and so can be counted exactly."""
            others = sequences.callers(turns // REQUESTS_PER_STEP)
            others += frames.callers(turns // REQUESTS_PER_FRAME)
            others += maps.callers(turns // REQUESTS_PER_MAP, leaving=number % 2 == 0)
            others += generating.callers(turns // REQUESTS_PER_MAP) if number % 2 == 0 else []
            await callers.stretch(turns, others, meanwhile)
            await until_idle(loop, harness)
            frames.check_hoard()

        steady = []
        for number in range(STRETCHES):
            await stretch(number, share)
            steady.append(await footprint(loop, harness))
            print(f"{time.monotonic() - started:4.0f} s", steady[-1])
            sequences.check_all_ended(harness)
            callers.compare_with(harness.report().requests)

        async def reload():
            old, engines[1] = engines[1], await load(loop, harness, model, UNBATCHED)
            await loop.close(old)

        closed = []
        for number in range(arguments.reloads):
            await stretch(number, rest, reload)
            await loop.close(engines[1])
            closed.append(await footprint(loop, harness))
            print(f"{time.monotonic() - started:4.0f} s", closed[-1])
            sequences.check_all_ended(harness)
            callers.compare_with(harness.report().requests)
            engines[1] = await load(loop, harness, model, UNBATCHED)

    frames.check_hoard()  # The oldest outputs have now outlived their harness.
    report = trt_async.check(log)
    print(dict(callers.outcomes))
    print(f"Sequences: {dict(sequences.outcomes)}")
    print(f"Maps: {dict(maps.outcomes)}")
    print(f"Generated: {dict(generating.outcomes)}")
    print(f"Frames: {dict(frames.outcomes)}")
    if not loop.concurrent:
        print(f"{callers.displaced:,} were displaced from a queue by more urgent requests")
    print(f"The callers saw {dict(callers.ends)}")
    print(f"{report.runs[0].events:,} events: {report}")
    assert report.verdict == harness.report().verdict == "passed"
    assert report.runs[0].gates["ledger"].checks["slot"] == "passed"
    assert report.runs[0].live_bytes == 0
    assert report.requests == harness.report().requests
    callers.compare_with(report.requests)
    ceiling = {name: max(full[name], steady[1][name]) for name in full}
    compare("With no reloads", ceiling, steady[-1])
    # Each of malloc's arenas keeps free pages from the compiler, so the resident size swings by
    # about 90 MiB before it settles. The heap in use does not, and is held to the first reading.
    swing = max(reading["host MiB"] for reading in closed[: len(closed) // 2])
    ceiling = closed[0] | {"threads": full["threads"], "host MiB": swing}
    compare(f"Over {2 * (len(closed) - 1)} loads", ceiling, closed[-1])


def run_command(main, parser):
    """Call ``main(loop, arguments, folder)`` on the loop that the command line names."""
    parser.add_argument("--loop", choices=LOOPS, default="asyncio")
    arguments = parser.parse_args()
    # Once it has seen a frame freed, glibc would keep free memory of that size in every thread's
    # arena, where it looks like growth. Setting its threshold, here to the default, prevents that.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    loop = LOOPS[arguments.loop]()
    with tempfile.TemporaryDirectory() as folder:
        loop.run(main, loop, arguments, Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--reloads", type=int, default=40, help="at least 2; each makes two loads")
    parser.add_argument("--backend", default="tensorrt")
    parser.add_argument("--cache", action=argparse.BooleanOptionalAction, default=True)
    run_command(main, parser)
