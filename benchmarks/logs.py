"""How the log commands scale: ``python -m benchmarks.logs [--events N]``. Needs no GPU.

The logs are a real dry-run with its middle repeated, and each step runs in a process of its own.
Times are CPU time, start-up included. The larger log takes about 2 GB of temporary space.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
import numpy as np
from msgspec.structs import replace

import trt_async
from trt_async.events import Allocated, Event, Inferred, Resumed
from trt_async.events.writer import encode
from trt_async.models.sample import save_perceptron

BARE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"

# Linux starts a child's peak at its parent's size, so a small process does the measuring.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
"""


async def record(folder: Path) -> list[Event]:
    """Sixteen callers on graph replays and, one time in eight, on the plain path's callbacks."""
    save_perceptron(folder / "model.onnx", rows=8)
    inputs = {"x": np.ones((8, 256), np.float32)}

    async def call() -> None:
        for turn in range(200):
            await (fast if turn % 8 else plain).infer(inputs)

    async with trt_async.open_harness(folder / "seed.jsonl", backend="dry-run") as harness:
        fast = await harness.load(folder / "model.onnx", name="graphs")
        plain = await harness.load(folder / "model.onnx", name="plain", graphs=0)
        for _ in range(3):  # Between rounds nothing is in flight, so the last can be repeated.
            async with anyio.create_task_group() as tasks:
                for _ in range(16):
                    tasks.start_soon(call)
    return list(trt_async.read(folder / "seed.jsonl"))


def stretch(seed: list[Event], events: int, path: Path) -> None:
    ends = [n + 1 for n, event in enumerate(seed) if isinstance(event, Inferred)]
    start, end = ends[len(ends) * 2 // 3 - 1], ends[-1]
    # The last callers of a round resume after its last execution.
    start, end = (_past_resumptions(seed, place) for place in (start, end))
    assert not any(isinstance(event, Allocated) for event in seed[start:end]), "still warming up"
    period = seed[end - 1].timestamp - seed[start - 1].timestamp
    repeats = (events - len(seed)) // (end - start) + 2
    parts = [
        (seed[:start], 0),
        *((seed[start:end], n) for n in range(repeats)),
        (seed[end:], repeats - 1),
    ]
    seq = itertools.count(1)
    with path.open("wb") as file:
        for part, n in parts:
            moved = [replace(e, seq=next(seq), timestamp=e.timestamp + n * period) for e in part]
            file.write(encode(moved))


def _past_resumptions(seed: list[Event], place: int) -> int:
    while isinstance(seed[place], Resumed):
        place += 1
    return place


def measure(*arguments: object) -> tuple[float, float]:
    """CPU seconds and peak megabytes of a Python command, which must exit 0."""
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *map(str, arguments)])
    seconds, peak = map(float, output.split())
    return seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000_000, help="in the larger log")
    most = parser.parse_args().events
    print(
        "| Events | Log | `json.loads` | `check` | Ratio | Memory "
        "| `explain` | Ratio to `check` | Memory | `report` | Memory | Page |"
    )
    print("|---" * 12 + "|")
    with tempfile.TemporaryDirectory() as name:
        log, page = Path(name, "big.jsonl"), Path(name, "report.html")
        seed = anyio.run(record, Path(name))
        for events in (most // 10, most):
            stretch(seed, events, log)
            bare, _ = measure("-c", BARE, log)
            check, check_peak = measure("-m", "trt_async", "check", log)
            explain, explain_peak = measure("-m", "trt_async", "explain", log)
            report, report_peak = measure("-m", "trt_async", "report", log, "-o", page)
            print(
                f"| {events:,} | {log.stat().st_size / 1e6:,.0f} MB | {bare:.1f} s "
                f"| {check:.1f} s | {check / bare:.2f} | {check_peak:.0f} MB "
                f"| {explain:.1f} s | {explain / check:.2f} | {explain_peak:.0f} MB "
                f"| {report:.1f} s | {report_peak:.0f} MB | {page.stat().st_size / 1e6:.1f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
