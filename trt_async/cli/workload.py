"""What ``demo`` and ``run`` share: load with progress, send requests, print the figures."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import numpy as np

from trt_async import Engine, Error, Harness
from trt_async._tasks import unwrapping_task_group
from trt_async.cli.progress import working
from trt_async.cli.terminal import console
from trt_async.events import Shape
from trt_async.gates.results import format_bytes
from trt_async.models.signature import Profile
from trt_async.tensors.settings import row_inputs


async def load(harness: Harness, model: Any, **options: Any) -> Engine:
    with working(f"Loading {model}") as bars:
        async with harness.events() as events, unwrapping_task_group() as tasks:

            async def draw() -> None:
                async for event in events:
                    bars.show(event)

            tasks.start_soon(draw)
            try:
                return await harness.load(model, **options)
            finally:
                tasks.cancel_scope.cancel()


def usual_extents(engine: Engine, profile: Profile, batching: bool) -> dict[str, Shape]:
    """The shapes, or a shape tensor's values, that were tuned for. A batch has its fewest rows."""
    joined = row_inputs(engine.inputs, engine.profiles) if batching else ()
    return {
        name: (max(low[0], 1), *best[1:]) if name in joined else best
        for name, (low, best, _) in profile.items()
    }


async def drive(
    harness: Harness, request: Callable[[], Awaitable[object]], total: int, callers: int
) -> None:
    latencies: list[float] = []
    failures: list[Error] = []
    turns = iter(range(total))

    async def caller() -> None:
        try:
            for _ in turns:
                started = time.perf_counter()
                await request()
                latencies.append(time.perf_counter() - started)
        except Error as error:
            failures.append(error)
            tasks.cancel_scope.cancel()

    with working(f"Sending {total:,} requests"):
        started = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(min(callers, total)):
                tasks.start_soon(caller)
        elapsed = time.perf_counter() - started
    if failures:
        raise failures[0]

    median, tail = np.percentile(latencies, [50, 99]) * 1000
    console.print(f"Latency     median {median:.3f} ms, p99 {tail:.3f} ms")
    console.print(
        f"Throughput  {total / elapsed:,.0f} requests/s, {total:,} from {callers} callers"
    )
    print_memory(harness)


def print_memory(harness: Harness) -> None:
    memory = harness.statistics()
    console.print(
        f"Memory      {format_bytes(memory.live_bytes)} live, "
        f"{format_bytes(memory.pool_reserved_bytes or 0)} reserved by the pool\n"
    )
