import gc
from itertools import groupby

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather, logged
from trt_async import CallbackError, InferenceError, OutOfMemory
from trt_async.backends.dry_run.model import DryRunContext
from trt_async.events import Allocated, Declined, Expecting
from trt_async.execution.streams import RecordedStream

WEIGHTED = "weighted (float[n, 4] x) => (float[n, 4096] y) { y = MatMul(x, w) }"


@pytest.fixture
def weighted(tmp_path):
    return save(tmp_path, WEIGHTED, w=np.random.default_rng(0).random((4, 4096), np.float32))


async def test_every_allocation_is_attributed_and_the_pool_agrees(harness, weighted, log):
    engine = await harness.load(weighted, ROWS)
    await engine.infer({"x": rows(2)})
    blocks = logged(harness, log, Allocated)
    assert {(b.engine, b.phase, b.request, b.callback) for b in blocks} == {
        (1, "load", 0, True),
        (1, "lane", 0, False),
        (1, "infer", 1, False),
    }
    statistics = harness.statistics()
    assert statistics.live_bytes == statistics.pool_used_bytes == sum(b.size for b in blocks)
    await engine.aclose()
    await harness.trim()
    assert (harness.statistics().live_bytes, harness.statistics().pool_reserved_bytes) == (0, 0)


async def test_a_load_past_the_limit_is_refused_and_leaves_nothing(backend, weighted):
    async with trt_async.open_harness(backend=backend, memory_limit=1000) as harness:
        with pytest.raises(OutOfMemory, match="would pass memory_limit=1,000"):
            await harness.load(weighted, ROWS)
        assert harness.statistics().live_bytes == 0
    assert harness.report().runs[0].gates["ledger"].passed


async def test_a_request_past_the_limit_fails_alone(backend, double):
    async with trt_async.open_harness(backend=backend, memory_limit=1 << 20) as harness:
        engine = await harness.load(double, {"x": ((1, 4), (1, 4), (1 << 17, 4))})
        for count in (1 << 17, 40_000):  # No room for the input, then none for the output.
            with pytest.raises(OutOfMemory, match="memory_limit"):
                await engine.infer({"x": rows(count)})
        np.testing.assert_array_equal((await engine.infer({"x": rows(2)}))["y"], 2 * rows(2))
    assert harness.report().verdict == "passed"


async def test_lanes_and_graphs_stay_within_the_limit_and_fail_no_request(double, log):
    limit = 1_000_000
    async with trt_async.open_harness(log, backend="dry-run", memory_limit=limit) as harness:
        engine = await harness.load(double, {"x": ((1, 4), (1, 4), (20_000, 4))})
        await engine.warmup({"x": (1, 4)})
        assert 1 < engine.statistics().lanes < 8
        assert {e.what for e in logged(harness, log, Declined)} == {"lane"}
        await engine.warmup(*({"x": (count, 4)} for count in range(2, 6)))
        assert {e.what for e in logged(harness, log, Declined)} == {"lane", "graph"}
        inputs = [rows(20_000, seed) for seed in range(12)]  # Only one of these fits at a time.
        results = await gather(*(engine.infer({"x": x}) for x in inputs))
    for x, outputs in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(outputs["y"], x + x)
    assert harness.report().verdict == "passed"
    assert harness.report().runs[0].peak_bytes <= limit


@pytest.mark.parametrize("phase", ["load", "lane", "infer"])
@pytest.mark.both_loops
async def test_a_handlers_exception_is_raised_in_the_task_that_awaits(backend, weighted, phase):
    def handler(request):
        if request.phase == phase:
            raise ZeroDivisionError("mine")
        return True

    async with trt_async.open_harness(backend=backend, on_allocate=handler) as harness:
        with pytest.raises(CallbackError, match="ZeroDivisionError: mine") as caught:
            await (await harness.load(weighted, ROWS)).infer({"x": rows(1)})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert harness.report().runs[0].gates["ledger"].passed


async def test_an_owner_that_withholds_a_release_fails_the_gate(backend, weighted, monkeypatch):
    monkeypatch.setattr(trt_async.owners.AllocatorOwner, "deallocate", lambda *arguments: True)
    async with trt_async.open_harness(backend=backend) as harness:
        await harness.load(weighted, ROWS)
    report = harness.report()
    assert (report.verdict, {finding.check for finding in report.findings}) == ("failed", {"leak"})
    assert "model.onnx, phase load" in report.findings[0].message


async def test_without_the_wait_for_tensorrts_own_stream_the_gate_fails(backend, weighted):
    async with trt_async.open_harness(backend=backend) as harness:
        harness._device.allocator.settle = False
        await (await harness.load(weighted, ROWS)).infer({"x": rows(1)})
    assert "use-order" in {finding.check for finding in harness.report().findings}


async def test_without_the_wait_for_a_lane_the_gate_fails(weighted, monkeypatch):
    monkeypatch.setattr(RecordedStream, "synchronize", lambda self: None)
    async with trt_async.open_harness(backend="dry-run") as harness:
        await (await harness.load(weighted, ROWS)).infer({"x": rows(1)})
    checks = {finding.check for finding in harness.report().findings}
    assert checks == {"release-order", "lease-order"}


@pytest.mark.both_loops
async def test_loading_and_closing_one_engine_fails_no_request_of_another(
    harness, double, weighted
):
    engine = await harness.load(double, ROWS)
    churning, answered = True, 0

    async def caller(seed):
        nonlocal answered
        while churning:
            x = rows(2, seed)
            np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
            answered += 1
            await anyio.sleep(0.002)

    async def churn():
        nonlocal churning
        try:
            for _ in range(3):
                async with await harness.load(weighted, ROWS, lanes=2) as other:
                    await other.warmup({"x": (1, 4)})
        finally:
            churning = False

    assert await gather(churn(), *map(caller, range(8))) == [None] * 9
    assert answered >= 8


@pytest.mark.both_loops
async def test_the_collector_may_run_anywhere(harness, double):
    engine = await harness.load(double, ROWS)
    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10, 10**6)
    try:
        for _ in range(5):
            cycle = await gather(
                *(engine.infer({"x": rows(1)}, device_outputs=True) for _ in "abcd")
            )
            assert all(np.array_equal(outputs["y"].numpy(), 2 * rows(1)) for outputs in cycle)
            cycle.append(cycle)
    finally:
        gc.set_threshold(*thresholds)


async def test_a_veto_fails_its_request_and_costs_no_lane_or_graph(harness, double):
    engine = await harness.load(double, ROWS, lanes=2)
    await engine.warmup({"x": (1, 4)})
    harness._device.allocator.handler = lambda request: False
    with pytest.raises(OutOfMemory, match="the handler refused"):
        await engine.infer({"x": rows(1)}, device_outputs=True)
    assert (engine.statistics().lanes, engine.statistics().graphs) == (2, 2)


async def test_a_context_is_replaced_once_it_has_changed_shape_too_often(harness, double, log):
    engine = await harness.load(double, ROWS, graphs=0)
    engine._served.replica.loaded.model.reshapes = 4
    live = []
    for count in [1] * 10 + [2, 1] * 6:
        x = rows(count, len(live))
        np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
        live.append(harness.statistics().live_bytes)
    owners = [event.owner for event in logged(harness, log, Expecting)]
    assert [len(list(run)) for _, run in groupby(owners)] == [13, 4, 4, 1]
    assert live[-1] == live[-9]


async def test_what_a_new_context_allocates_is_the_lanes_and_not_a_requests(dry, double, log):
    engine = await dry.load(double, ROWS, graphs=0)
    model, allocator = engine._served.replica.loaded.model, dry._device.allocator
    make = model.context

    def hungry_context(profile, scratch, stream, **how):
        allocator.deallocate(allocator.allocate(12345, 512, stream.handle), stream.handle)
        return make(profile, scratch, stream, **how)

    model.context, model.reshapes = hungry_context, 1
    for count in (1, 2, 1):
        await engine.infer({"x": rows(count)})
    blocks = [block for block in logged(dry, log, Allocated) if block.size == 12345]
    assert [(block.phase, block.request) for block in blocks] == [("lane", 0)] * 2


async def test_a_failed_replacement_is_tried_again_with_the_same_care(dry, double):
    engine = await dry.load(double, ROWS, graphs=0, lanes=1)
    await engine.infer({"x": rows(1)})
    model, busy = engine._served.replica.loaded.model, []
    make = model.context

    def context_at_the_third_try(*arguments, **how):
        busy.append(bool(dry._device.driver_busy))
        if len(busy) < 3:
            raise InferenceError("no context")
        return make(*arguments, **how)

    model.context, model.reshapes = context_at_the_third_try, 1
    x = rows(2)
    for _ in range(2):
        with pytest.raises(OutOfMemory, match="cannot be replaced: no context"):
            await engine.infer({"x": x})
    np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
    assert busy == [True] * 3


async def test_a_lane_that_cannot_replace_its_context_leaves_its_work_to_others(dry, double):
    engine = await dry.load(double, ROWS, graphs=0, lanes=2)
    await engine.warmup()
    await engine.infer({"x": rows(1)})

    def no_context(*arguments, **how):
        raise InferenceError("no context")

    model = engine._served.replica.loaded.model
    model.context, model.reshapes = no_context, 1
    np.testing.assert_array_equal((await engine.infer({"x": rows(2)}))["y"], 2 * rows(2))
    assert (engine.statistics().lanes, engine.statistics().failed) == (1, 0)


async def test_the_driver_counts_as_busy_while_contexts_are_destroyed(dry, double, monkeypatch):
    engine = await dry.load(double, ROWS, lanes=1)
    await engine.warmup({"x": (1, 4)})
    busy = []
    monkeypatch.setattr(DryRunContext, "close", lambda _: busy.append(len(dry._device.driver_busy)))
    await engine.aclose()
    assert len(busy) == 2  # The plain one, and the graph's.
    assert all(busy)
    assert not dry._device.driver_busy


async def test_the_gates_forget_the_owners_of_replaced_contexts(dry, double, monkeypatch):
    monkeypatch.setattr("trt_async.gates.lifecycle._REMEMBERED", 3)
    engine = await dry.load(double, ROWS, graphs=0, profile=True)
    engine._served.replica.loaded.model.reshapes = 1
    known = []
    for turn in range(12):
        await engine.infer({"x": rows(1 + turn % 2)})
        assert dry.report().verdict != "failed"
        known.append(len(dry._recording._judge._lifecycle.owners))
    assert known[0] < known[3] == known[-1]
