"""The timer of a bundle's deadline."""

import asyncio

from tests.support import until
from trt_async.serving.models import timer


async def test_it_waits_on_if_the_loop_calls_it_early(monkeypatch):
    readings, fired = [1, 0.0009, 0, 0], asyncio.Event()
    monkeypatch.setattr(timer, "perf_counter", readings.pop)
    timer.Timer(0.001, fired.set)
    await until(fired.is_set)
    assert readings == []
