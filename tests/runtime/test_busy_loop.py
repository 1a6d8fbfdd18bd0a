"""Work goes on beside a task that never lets the event loop sleep.

Such a loop lets go of the GIL too briefly for a thread to take it. Here the worst case is made
certain: the loop's polls keep the GIL, and no thread may demand it.
"""

import asyncio
import selectors
import sys
import time

import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.models import ROWS, rows
from trt_async import _worker

_TURNS = 500_000  # The loop gives up after so many, and lets the work finish.


class Greedy(selectors.DefaultSelector):
    """It makes no system call unless it is to sleep. Threads' callbacks are found without one."""

    def select(self, timeout=None):
        return [] if timeout == 0 else super().select(timeout)


async def beside_a_busy_task(work):
    task, interval = asyncio.ensure_future(work), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        time.sleep(2 * interval)  # Threads that are waiting already have the old interval.
        for _ in range(_TURNS):
            if task.done():
                return task.result()
            await asyncio.sleep(0)
    finally:
        sys.setswitchinterval(interval)
    await task
    pytest.fail("the work ended only once the loop could sleep")


def test_loads_and_requests_finish(double, monkeypatch):
    # The loop has a core to itself, whatever else the machine is running.
    monkeypatch.setattr(time, "thread_time", time.perf_counter)

    async def map_all(engine):
        async with engine.map([{"x": rows(1)}] * 20) as results:
            return [outputs["y"] async for outputs in results]

    async def main():
        async with trt_async.open_harness(backend="dry-run") as harness:
            await harness.load(double, ROWS, lanes=1)  # This imports all that a load needs.
            for graphs in (0, None):
                engine = await beside_a_busy_task(harness.load(double, ROWS, 4, graphs=graphs))
                outputs = await beside_a_busy_task(engine.infer({"x": rows(3)}))
                assert_array_equal(outputs["y"], 2 * rows(3))
                assert_array_equal(await beside_a_busy_task(map_all(engine)), [2 * rows(1)] * 20)
                await beside_a_busy_task(engine.aclose())

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Greedy())) as runner:
        runner.run(main())


def test_a_job_that_will_never_run_does_not_keep_the_loop_pausing():
    (worker := _worker.Worker("test")).join()
    for _ in range(1000):
        worker.submit(print)
    assert len(_worker.unfinished) < 1000
