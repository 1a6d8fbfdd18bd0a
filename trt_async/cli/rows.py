"""Sends a file's rows through an engine once, however many there are."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from trt_async import Engine, Error, Harness, InvalidInput
from trt_async.cli.archive import Archive
from trt_async.cli.progress import counting, working
from trt_async.cli.terminal import console
from trt_async.cli.workload import print_memory
from trt_async.tensors.settings import row_inputs

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Requests:
    """The inputs in ``cut`` go ``step`` rows at a time. Every request has the others whole."""

    arrays: Arrays
    cut: Collection[str] = ()
    rows: int = 1
    step: int = 1
    checked: bool = True  # The load has shown that to cut them changes no answer.

    @property
    def starts(self) -> range:
        return range(0, self.rows, self.step)

    def at(self, start: int) -> Arrays:
        rows = slice(start, start + self.step)
        return {name: x[rows] if name in self.cut else x for name, x in self.arrays.items()}

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.at, self.starts)


def requests_for(engine: Engine, arrays: Arrays, max_batch: int | None) -> Requests:
    """One request, unless the arrays have more rows than the engine runs at once."""
    cut = row_inputs(engine.inputs, engine.profiles)
    if not cut or not all(arrays[name].ndim for name in cut):
        return Requests(arrays)
    counts = {name: len(x) for name, x in arrays.items() if name in cut}
    spans = [
        (max(ranges[name][0][0] for name in cut), min(ranges[name][2][0] for name in cut))
        for ranges in engine.profiles
    ]
    step, rows = max_batch or max(most for _, most in spans), max(counts.values())
    fits = any(
        all(n <= ranges[name][2][0] for name, n in counts.items()) for ranges in engine.profiles
    )
    if not step or rows <= step or (fits and not max_batch):
        return Requests(arrays)
    if min(counts.values()) < rows:
        raise InvalidInput(f"the inputs must have the same number of rows, but they have {counts}")
    left = rows % step
    if left and not max_batch and not any(least <= left <= most for least, most in spans):
        raise InvalidInput(
            f"--inputs has {rows:,} rows. The model takes {step} at a time, and cannot take the "
            f"last {left}. Give a multiple of {step}, or a model that takes any number."
        )
    return Requests(arrays, cut, rows, step, checked=bool(max_batch))


async def send(
    harness: Harness, engine: Engine, requests: Requests, archive: Archive | None
) -> None:
    starts, rows = requests.starts, requests.rows
    if not requests.checked and requests.step > 1:
        console.print(
            f"The rows go {requests.step:,} at a time, and nothing has checked that they do not "
            "affect each other. If the model's first axis is dynamic, --max-batch checks that.\n"
        )
    with working("Warming up"):
        await engine.warmup(requests.at(starts[0]), requests.at(starts[-1]))
    with counting("Rows" if requests.cut else "Requests", rows) as advance:
        started, done = time.perf_counter(), 0
        try:
            async with engine.map(requests) as results:
                async for outputs in results:
                    count = min(requests.step, rows - done)
                    if archive:
                        archive.add(outputs, count if requests.cut else None)
                    done += count
                    advance(count)
        except Error as error:
            if requests.cut:
                error.args = (
                    f"in rows {done:,} to {min(done + requests.step, rows) - 1:,}: {error}",
                )
            raise
        elapsed = time.perf_counter() - started
    if requests.cut:
        rate = f"{rows / elapsed:,.0f} rows/s, {rows:,} in requests of {requests.step:,}"
        console.print(f"Throughput  {rate}")
    else:
        console.print(f"Latency     {elapsed * 1000:.3f} ms, for one request")
    print_memory(harness)
