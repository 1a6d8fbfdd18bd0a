"""More engines than fit under a memory limit, or on the GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import trt_async
from tests import models
from tests.models import ROWS, rows
from tests.support import gather, logged, until
from trt_async import Closed, DeviceFault, Expired, InferenceError, OutOfMemory
from trt_async.backends.dry_run import device as dry_run_device
from trt_async.backends.dry_run.backend import DryRunBackend
from trt_async.events import Declined, Inferred, Leased, PagedIn, PagedOut, Submitted
from trt_async.execution.weights import Weights
from trt_async.scheduling.instances import Instances
from trt_async.scheduling.states import WeightsState

MIB = 1 << 20
COUNTER = """count (float[n, 1] x, float[n, 1024] total) => (float[n, 1024] y, float[n, 1024] next)
    <float low = {0}, float high = {1000}> {
    near = Clip(x, low, high)  places = Cast <to = 7> (near)  found = Gather(w, places)
    next = Add(total, found)  y = Mul(next, x) }"""

dry_run_only = pytest.mark.parametrize("backend", ["dry-run"])


class Models:
    """Makes models with weights of one unit, which on a GPU has to dwarf a context."""

    def __init__(self, backend, folder, log):
        self.backend, self.folder, self.log = backend, folder, log
        self.unit = 2 * MIB if backend == "dry-run" else 128 * MIB

    def open(self, units=2.9, **options):
        limit = units and int(units * self.unit)
        return trt_async.open_harness(self.log, backend=self.backend, memory_limit=limit, **options)

    async def load(self, harness, number, units=1, **options):
        model = models.heavy(self.folder, number, int(units * self.unit))
        return await harness.load(model, ROWS, **options)

    async def fill(self, harness, count, **options):
        return [await self.load(harness, number, **options) for number in range(count)]

    def faults(self):
        return {finding.check for finding in trt_async.check(self.log).findings}

    def passes(self):
        (run,) = trt_async.check(self.log).runs
        assert (run.verdict, run.findings, run.live_bytes) == ("passed", (), 0)
        assert run.runtime_proof == (self.backend == "tensorrt")
        return run


@pytest.fixture
def heavy(backend, tmp_path, log):
    return Models(backend, tmp_path, log)


async def ask(engines, number, seed=0, **options):
    x = rows(1 + seed % 3, seed)
    outputs = await engines[number].infer({"x": x}, **options)
    np.testing.assert_array_equal(outputs["y"], x + np.float32(number))


def resident(engines):
    return [number for number, engine in enumerate(engines) if engine.statistics().resident]


async def test_engines_whose_weights_nearly_fill_the_limit_still_get_their_graphs(heavy):
    async with heavy.open(3.9) as harness:
        engines = await heavy.fill(harness, 3, max_batch=4, lanes=1)
        for engine in engines:
            await engine.warmup()
        assert [engine.statistics().graphs for engine in engines] == [3, 3, 3]
        assert resident(engines) == [0, 1, 2]
    heavy.passes()


async def test_nothing_moves_while_there_is_room(heavy):
    async with heavy.open(3.9) as harness:
        engines = await heavy.fill(harness, 3, max_batch=16)
        assert await gather(*(ask(engines, n % 3, n) for n in range(60))) == [None] * 60
        assert not logged(harness, heavy.log, PagedOut)
    assert heavy.passes().gates["ledger"].checks["paging"] == "not-applicable"


@pytest.mark.both_loops
@pytest.mark.parametrize("graphs", [None, 0])
async def test_every_caller_gets_its_own_models_answer_within_the_limit(heavy, graphs):
    async def caller(seed):
        for number in np.random.default_rng(seed).integers(5, size=12):
            await ask(engines, number, seed)

    async with heavy.open() as harness:
        engines = await heavy.fill(harness, 5, max_batch=16, graphs=graphs)
        assert all(engine.ready for engine in engines)
        assert await gather(*map(caller, range(24))) == [None] * 24
        page_ins = {event.engine for event in logged(harness, heavy.log, PagedIn)}
        assert page_ins == {engine.id for engine in engines if engine.statistics().page_ins}
        assert len(page_ins) == 5
    assert heavy.passes().peak_bytes <= 2.9 * heavy.unit


@pytest.mark.parametrize("foreign_code", [False, True])
async def test_an_engine_keeps_its_graph_and_is_saved_again_only_with_foreign_code(
    heavy, foreign_code
):
    async with heavy.open(1.9) as harness:
        engines = await heavy.fill(harness, 2, graphs=1, allow_host_code=foreign_code)
        for engine in engines:
            await engine.warmup({"x": (1, 4)})
        await ask(engines, 0), await ask(engines, 1)
        since = len(logged(harness, heavy.log, object))
        for number in (0, 1) * 3:
            await ask(engines, number)
            assert resident(engines) == [number]
        later = logged(harness, heavy.log, object)[since:]
    weights = {event.allocation for event in later if isinstance(event, PagedOut)}
    copies = [e for e in later if isinstance(e, Submitted) and e.kind == "copy"]
    restores = [bool(weights.intersection(e.writes)) for e in copies]
    assert (restores.count(True), restores.count(False)) == (
        3 * len(weights),
        3 * len(weights) * foreign_code,
    )
    assert [e.path for e in later if isinstance(e, Inferred)] == ["replay"] * 6
    heavy.passes()


async def test_copies_past_the_pinned_limit_are_pageable(heavy):
    async with heavy.open(1.9, pinned_limit=2 * heavy.unit) as harness:
        engines = await heavy.fill(harness, 3)
        for number in (0, 1, 2) * 2:
            await ask(engines, number)
        leases = [e for e in logged(harness, heavy.log, Leased) if e.purpose == "weights"]
        assert len(leases) == 1
        await engines[0].aclose()
        assert harness.statistics().pinned_bytes < heavy.unit
    heavy.passes()


async def test_a_request_takes_the_room_of_idle_weights(heavy, double):
    x = np.tile(rows(16), (heavy.unit // 512, 1))
    async with heavy.open() as harness:
        engines = await heavy.fill(harness, 2)
        greedy = await harness.load(double, {"x": ((1, 4), (1, 4), x.shape)})
        np.testing.assert_array_equal((await greedy.infer({"x": x}))["y"], x + x)
        assert len(resident(engines)) == 1
        await ask(engines, 0), await ask(engines, 1)
    heavy.passes()


@dry_run_only
async def test_the_checks_at_load_take_that_room_too_and_so_keep_the_whole_batch(heavy, tmp_path):
    text = "wide (float[n, 16384] x) => (float[n, 16384] y) { y = Neg(x) }"
    async with heavy.open(2.2) as harness:
        await heavy.fill(harness, 2)
        await harness.load(models.save(tmp_path, text), max_batch=16)
        assert not [e for e in logged(harness, heavy.log, Declined) if "check" in e.reason]


@pytest.mark.both_loops
async def test_a_load_needs_no_room_beside_an_engine_that_is_busy(heavy):
    async def caller(seed):
        while len(engines) < 2:
            await ask(engines, 0, seed)

    async def load():
        engines.extend(await gather(heavy.load(harness, 1, max_batch=16)))

    async with heavy.open(1.9) as harness:
        engines = await heavy.fill(harness, 1, max_batch=16)
        assert await gather(load(), *map(caller, range(8))) == [None] * 9
        await ask(engines, 1)
    heavy.passes()


@dry_run_only
@pytest.mark.both_loops
async def test_loads_that_each_fit_alone_can_run_at_once(heavy):
    async def load(number):
        await anyio.sleep(number // 3 * 0.02)
        return await heavy.load(harness, number, max_batch=16)

    async with heavy.open(1.9) as harness:
        engines = await gather(*map(load, range(9)))
        assert [each for each in engines if isinstance(each, Exception)] == []
        for number in range(9):
            await ask(engines, number)
    heavy.passes()


@dry_run_only
async def test_a_model_that_can_never_fit_is_refused_and_the_others_go_on(heavy):
    async with heavy.open() as harness:
        engines = await heavy.fill(harness, 3)
        with pytest.raises(OutOfMemory, match="memory_limit"):
            await heavy.load(harness, 3, units=3)
        for number in range(3):
            await ask(engines, number)


async def test_sequences_keep_their_state_and_are_not_limited_by_idle_weights(heavy, tmp_path):
    model = models.save(tmp_path, COUNTER, w=np.ones(heavy.unit // 4, np.float32))
    async with heavy.open(2.9) as harness:
        engines = await heavy.fill(harness, 2)
        counter = await harness.load(model, max_batch=4, state={"total": "next"})
        sequences = [counter.sequence() for _ in range(256)]
        for step in range(1, 4):
            for sequence in sequences[:2]:
                y = (await sequence.infer({"x": np.ones((1, 1), np.float32)}))["y"]
                assert y.tolist() == [[step] * 1024]
            while counter.statistics().resident:
                await ask(engines, 0), await ask(engines, 1)
        for sequence in sequences:
            sequence.close()
    heavy.passes()


@dry_run_only
async def test_with_no_limit_the_gpu_itself_is_the_limit(heavy, monkeypatch):
    monkeypatch.setattr(dry_run_device, "CAPACITY", int(2.9 * heavy.unit))
    async with heavy.open(None) as harness:
        engines = await heavy.fill(harness, 4)
        for number in range(4):
            await ask(engines, number)
        assert len(resident(engines)) == 2
    heavy.passes()


@dry_run_only
async def test_where_the_gpu_cannot_page_the_error_says_why(heavy, monkeypatch):
    reason = property(lambda _: "this GPU is too simple", lambda *_: None)
    monkeypatch.setattr(DryRunBackend, "virtual_memory", reason, raising=False)
    async with heavy.open() as harness:
        engines = await heavy.fill(harness, 2)
        with pytest.raises(OutOfMemory, match="cannot be paged out, since this GPU is too simple"):
            await heavy.load(harness, 2)
        await ask(engines, 0), await ask(engines, 1)


@dry_run_only
async def test_an_engine_stays_if_the_host_has_no_room_for_it(heavy, monkeypatch):
    def no_room(*_):
        raise MemoryError

    async with heavy.open() as harness:
        engines = await heavy.fill(harness, 2)
        engines[0]._served.replica.weights._save = no_room
        engines.append(await heavy.load(harness, 2))
        assert resident(engines) == [0, 2]
        assert "paging" in {event.what for event in logged(harness, heavy.log, Declined)}
        for number in range(3):
            await ask(engines, number)


@dry_run_only
async def test_weights_that_cannot_be_unmapped_are_a_fault_of_the_device(heavy, monkeypatch):
    def refuse(_):
        raise InferenceError("the driver refused")

    async with heavy.open(1.9) as harness:
        engines = await heavy.fill(harness, 2)
        monkeypatch.setattr(engines[1]._served.replica._device.allocator._virtual, "unmap", refuse)
        for number in (0, 1):
            with pytest.raises(DeviceFault, match="cannot be unmapped: the driver refused"):
                await ask(engines, number, timeout=30)


@pytest.fixture
async def held(heavy):
    """Engine 0 is paged out, and cannot come back until the event is set."""
    async with heavy.open(1.9) as harness:
        engines, go_on = await heavy.fill(harness, 2), threading.Event()
        engines[0]._served.replica.worker.submit(lambda: go_on.wait(60))
        yield harness, engines, go_on
        go_on.set()
    assert heavy.faults() <= {"device"}


@dry_run_only
@pytest.mark.both_loops
async def test_a_request_that_waits_for_weights_can_expire_or_be_cancelled(held, log):
    harness, engines, go_on = held
    with pytest.raises(Expired):
        await ask(engines, 0, timeout=0.05)
    with anyio.move_on_after(0.01):
        await ask(engines, 0)
    await ask(engines, 1)
    go_on.set()
    await ask(engines, 0)
    assert (engines[0].statistics().expired, engines[0].statistics().cancelled) == (1, 1)
    logged(harness, log, object)
    assert trt_async.explain(log, request=1).cause == "paging"


@dry_run_only
@pytest.mark.both_loops
@pytest.mark.parametrize("ending", ["drain", "abort", "fault"])
async def test_an_engine_can_end_while_requests_and_warm_ups_wait_for_it(held, ending):
    harness, engines, go_on = held
    dispatcher = harness._dispatcher

    async def end():
        await until(
            lambda: engines[0].statistics().queued and engines[0]._schedule.residence.pending
        )
        if ending == "fault":
            dispatcher.step(dispatcher.scheduler.failed, DeviceFault("it broke"))
        else:
            dispatcher.close(engines[0]._served, drain=ending == "drain")
        go_on.set()
        await engines[0].aclose()

    asked, warmed, _ = await gather(ask(engines, 0), engines[0].warmup({"x": (3, 4)}), end())
    expected = {"drain": type(None), "abort": Closed, "fault": DeviceFault}[ending]
    assert type(asked) is expected
    assert isinstance(warmed, Closed | DeviceFault | expected)


@dry_run_only
@pytest.mark.both_loops
@pytest.mark.parametrize("ending", ["copied", "failed", "drain", "abort", "fault", "interrupt"])
async def test_others_are_paged_in_and_loaded_beside_a_copy_however_it_ends(heavy, ending):
    def copy():
        go_on.wait(60)
        if ending == "failed":
            raise InferenceError("the copy failed")

    async def end():
        try:
            await until(lambda: engines[0]._schedule.residence.state is WeightsState.COPYING)
            await ask(engines, 1)
            engines.append(await heavy.load(harness, 4))
            if ending == "fault":
                dispatcher.step(dispatcher.scheduler.failed, DeviceFault("it broke"))
            elif ending == "interrupt":
                dispatcher._give_up(KeyboardInterrupt())
            elif ending in ("drain", "abort"):
                dispatcher.close(engines[0]._served, drain=ending == "drain")
            assert 0 not in resident(engines)
        finally:
            go_on.set()

    async with heavy.open() as harness:
        engines, go_on = await heavy.fill(harness, 4), threading.Event()
        dispatcher = harness._dispatcher
        engines[0]._served.replica.weights._on_stream().raw.put(copy)
        asked, ended = await gather(ask(engines, 0), end())
        errors = {"failed": InferenceError, "fault": DeviceFault, "abort": Closed}
        errors["interrupt"] = Closed
        assert (type(asked), ended) == (errors.get(ending, type(None)), None)
        if ending not in ("fault", "interrupt"):
            for number in range(ending in ("drain", "abort"), 5):
                await ask(engines, number)
    assert heavy.faults() == ({"device"} if ending == "fault" else set())
    if ending == "copied":
        assert trt_async.explain(heavy.log, request=1).cause == "paging"


@dry_run_only
@pytest.mark.both_loops
async def test_a_load_that_waits_for_room_can_be_cancelled(heavy):
    async with heavy.open(1.9) as harness:
        engines, go_on = await heavy.fill(harness, 1), threading.Event()
        paging = harness._dispatcher.scheduler.paging
        engines[0]._served.replica.worker.submit(lambda: go_on.wait(60))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(heavy.load, harness, 1)
            await until(lambda: paging.claims)
            tasks.cancel_scope.cancel()
        await until(lambda: not paging.claims)
        go_on.set()
        await ask(engines, 0)
    assert not heavy.faults()


def test_threads_share_engines_that_do_not_fit(heavy):
    limit = int(1.9 * heavy.unit)
    with trt_async.open_blocking(heavy.log, backend=heavy.backend, memory_limit=limit) as harness:
        engines = [harness.load(models.heavy(heavy.folder, n, heavy.unit), ROWS) for n in range(3)]
        with ThreadPoolExecutor(6) as threads:
            answers = threads.map(lambda n: engines[n % 3].infer({"x": rows(1, n)})["y"], range(60))
            for n, y in enumerate(answers):
                np.testing.assert_array_equal(y, rows(1, n) + np.float32(n % 3))
    heavy.passes()


@dry_run_only
async def test_loads_at_once_keep_the_batch_that_each_would_have_alone(heavy, tmp_path):
    text = """wide (float[n, 16384] x) => (float[n, 16384] y) {
        places = Cast <to = 7> (x)  zero = Sub(places, places)  found = Gather(w, zero)
        y = Add(x, found) }"""
    weights = [np.full(heavy.unit // 4, number, np.float32) for number in range(2)]
    files = [models.save(tmp_path, text, f"{n}.onnx", w=w) for n, w in enumerate(weights)]
    async with heavy.open(2.3) as harness:
        engines = await gather(*(harness.load(file, max_batch=8) for file in files))
        assert [engine._served.replica.loaded.max_batch for engine in engines] == [8, 8]


@dry_run_only
async def test_a_load_takes_the_buffers_of_an_engine_that_is_paged_out(heavy):
    x = np.tile(rows(16), (heavy.unit // 400, 1))
    async with heavy.open(2.5) as harness:
        model = models.heavy(heavy.folder, 0, heavy.unit)
        engines = [await harness.load(model, {"x": ((1, 4), (1, 4), x.shape)})]
        await engines[0].infer({"x": x})
        engines.append(await heavy.load(harness, 1, units=2))
        await ask(engines, 1), await ask(engines, 0)


# Each of these breaks one rule. The dry-run device must fail, and the gate must say why.


@dry_run_only
async def test_paging_out_under_a_running_batch_fails(heavy, monkeypatch):
    async with heavy.open(1.9) as harness:
        engines = await heavy.fill(harness, 2)
        for engine in engines:
            await engine.warmup({"x": (1, 4)})
        await ask(engines, 0), await ask(engines, 1)
        monkeypatch.setattr(Instances, "is_working", False)
        (running := harness._device.backend.memory.running).clear()

        async def resume():
            await until(lambda: 1 not in resident(engines) and harness.report().findings)
            running.set()

        failure, *_ = await gather(ask(engines, 1), ask(engines, 0), resume())
    assert type(failure) is DeviceFault
    assert "paging" in heavy.faults()


@dry_run_only
@pytest.mark.parametrize(("fault", "check"), [("not waited for", "race"), ("missing", "paging")])
async def test_launching_before_the_copy_back_fails(heavy, monkeypatch, fault, check):
    restore, go_on = Weights._restore, threading.Event()

    def carelessly(weights, block, stream):
        monkeypatch.setattr(stream, "synchronize", lambda: None)
        if fault == "not waited for":
            stream.raw.follow(go_on)
            restore(weights, block, stream)

    async with heavy.open(1.9) as harness:
        engines = await heavy.fill(harness, 2)
        monkeypatch.setattr(Weights, "_restore", carelessly)
        with pytest.raises(DeviceFault, match="not the model's"):
            await ask(engines, 0)
        go_on.set()
    assert check in heavy.faults()


@dry_run_only
async def test_leaving_without_saving_what_tensorrt_wrote_fails(heavy, monkeypatch):
    page_out = Weights.page_out
    monkeypatch.setattr(Weights, "page_out", lambda it, save: page_out(it, save=not it._copies))
    async with heavy.open(1.9) as harness:
        engines = await heavy.fill(harness, 2)
        await engines[0].warmup({"x": (3, 4)})
        await ask(engines, 1)
        with pytest.raises(DeviceFault, match="not the model's"):
            await ask(engines, 0)
    assert "paging" in heavy.faults()
