"""Mistakes and mishaps that must end in an error, and never in a hang."""

import asyncio
import threading

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows
from tests.support import gather, logged, python
from trt_async import CallbackError, InvalidInput, InvalidType, LengthBuckets
from trt_async.events import Declined


@pytest.mark.both_loops
async def test_a_call_from_another_event_loop_is_refused(dry, double):
    engine = await dry.load(double, ROWS)
    for call in (engine.infer({"x": rows(1)}), engine.aclose(), dry.load(double, ROWS)):
        with pytest.raises(InvalidInput, match="another event loop"):
            await anyio.to_thread.run_sync(asyncio.run, call)
    assert engine.ready


@pytest.mark.parametrize(
    "options", [{"max_queue": None}, {"debug": 1}, {"debug": "y"}, {"plugins": [1]}, {"lengths": 8}]
)
async def test_an_option_of_the_wrong_type_is_refused_and_starts_nothing(dry, double, options):
    before = set(threading.enumerate())
    with pytest.raises(InvalidType, match=next(iter(options))):
        await dry.load(double, ROWS, **options)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "arguments", [("1", [8], {"x": 0}), (1, 8, {"x": 0}), (1, [0], {"x": 0}), (1, [8], {"x": None})]
)
def test_malformed_length_buckets_are_refused(arguments):
    with pytest.raises((InvalidType, InvalidInput)):
        LengthBuckets(*arguments)


async def test_malformed_arguments_to_trace_and_events_are_refused(dry, double):
    engine = await dry.load(double, ROWS, debug=True)
    for options in ({"copy": None}, {"max_bytes": None}):
        with pytest.raises(InvalidType):
            await engine.trace({"x": rows(1)}, **options)
    with pytest.raises(InvalidType):
        dry.events(None)
    with pytest.raises(InvalidInput, match="async with"):
        await anext(dry.events())


@pytest.mark.both_loops
async def test_with_no_queue_a_lone_caller_is_never_overloaded(dry, double, patient):
    engine = await dry.load(double, ROWS, max_queue=0, lanes=1)
    for _ in range(6):
        await engine.infer({"x": rows(1)})
    assert engine.statistics().replays == 3


@pytest.mark.both_loops
async def test_with_no_more_threads_an_engine_makes_do_with_its_lanes(
    dry, double, log, monkeypatch
):
    def refuse(name):
        raise RuntimeError("can't start new thread")

    engine = await dry.load(double, ROWS)
    monkeypatch.setattr(dry._device, "new_worker", refuse)
    results = await gather(*(engine.infer({"x": rows(1)}) for _ in range(8)))
    await engine.warmup({"x": (1, 4)})
    assert all(np.array_equal(outputs["y"], 2 * rows(1)) for outputs in results)
    (declined,) = logged(dry, log, Declined)
    assert "can't start new thread" in declined.reason


@pytest.mark.both_loops
async def test_one_engines_error_at_close_fails_no_request_of_another(double):
    results = []

    async def ask(engine):
        results.extend(await gather(*(engine.infer({"x": rows(1)}) for _ in range(200))))

    async def body(tasks):
        async with trt_async.open_harness(backend="dry-run") as harness:
            first, second = [await harness.load(double, ROWS, lanes=1) for _ in range(2)]
            first._schedule.instances.unclaimed = CallbackError("in the background")
            tasks.start_soon(ask, second)
            while not second.statistics().queued + second.statistics().requests >= 199:
                await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as tasks:
        with pytest.raises(CallbackError, match="in the background"):
            await body(tasks)
    assert [type(result) for result in results] == [dict] * 200


@pytest.mark.both_loops
async def test_an_interrupt_that_strands_a_job_does_not_hang_the_engines_close(dry, double):
    class Interrupt(BaseException):
        pass

    def interrupt(batch):
        raise Interrupt

    engine = await dry.load(double, ROWS)
    dry._dispatcher._flight = interrupt
    with anyio.fail_after(30), pytest.raises(Interrupt):
        async with engine:
            await engine.infer({"x": rows(1)})
    assert dry.statistics().live_bytes == 0


FORK = """
import os, sys, anyio, numpy as np, trt_async

async def main():
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(sys.argv[1], max_batch=2)
        await engine.infer({"x": np.ones((1, 4), "f")}, device_outputs=True)
    print(harness.report().verdict, flush=True)

anyio.run(main)
if os.fork():
    os.wait()
else:
    anyio.run(main)
    os._exit(0)
"""


def test_a_forked_child_can_have_a_harness_of_its_own(double):
    assert python("-c", FORK, double).stdout.split() == ["passed", "passed"]


def test_a_second_loop_on_the_same_thread_is_refused_and_leaves_no_lane_stuck(double):
    async def load():
        harness = await opening.__aenter__()
        return await harness.load(double, ROWS, lanes=1)

    opening, first = trt_async.open_harness(backend="dry-run"), asyncio.new_event_loop()
    engine = first.run_until_complete(load())
    for other in ("asyncio", "trio"):
        with pytest.raises(InvalidInput, match="another event loop"):
            anyio.run(engine.infer, {"x": rows(1)}, backend=other)
    outputs = first.run_until_complete(engine.infer({"x": rows(1)}))
    first.run_until_complete(opening.__aexit__(None, None, None))
    first.close()
    np.testing.assert_array_equal(outputs["y"], 2 * rows(1))
