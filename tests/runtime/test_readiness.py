"""A loaded engine answers without compiling, and its graphs then follow the traffic."""

import threading

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather, logged, settled, until
from trt_async.backends.dry_run.backend import DryRunBackend
from trt_async.backends.dry_run.model import DryRunContext
from trt_async.events import Declined, EngineLoaded, GraphCaptured, GraphEvicted, Inferred
from trt_async.execution.draft import Draft
from trt_async.execution.instance import Instance
from trt_async.owners.scope import failure
from trt_async.scheduling.graphs import Backoff

STATIC = "double (float[2, 4] x) => (float[2, 4] y) { y = Add(x, x) }"
TEXT = "text (float[n, t] x) => (float[n, t] y) { y = Add(x, x) }"


async def ask(engine, count, seed=0, **options):
    x = rows(count, seed)
    np.testing.assert_array_equal(np.asarray((await engine.infer({"x": x}, **options))["y"]), x + x)


def captured(harness, log):
    return [event.shapes["x"] for event in logged(harness, log, GraphCaptured)]


class Compiler:
    """Holds up every compilation from ``pause`` until ``resume``."""

    def __init__(self, monkeypatch):
        self.waiting, self._allowed, real = [], threading.Event(), Draft.compile
        self.pause, self.resume = self._allowed.clear, self._allowed.set
        self.resume()

        def compile(draft):
            self.waiting.append(draft)
            assert self._allowed.wait(60)
            self.waiting.remove(draft)
            real(draft)

        monkeypatch.setattr(Draft, "compile", compile)


@pytest.fixture
def compiler(monkeypatch, dry):
    yield (compiler := Compiler(monkeypatch))
    compiler.resume()


async def test_a_static_models_first_requests_are_replays_on_every_lane(harness, tmp_path, log):
    engine = await harness.load(save(tmp_path, STATIC), lanes=3)
    events = logged(harness, log, GraphCaptured | EngineLoaded)
    assert [type(event) for event in events] == [GraphCaptured, EngineLoaded]
    with anyio.fail_after(60):
        while engine.statistics().lanes < 3:
            assert not any(await gather(*(ask(engine, 2, seed) for seed in range(16))))
    assert {event.path for event in logged(harness, log, Inferred)} == {"replay"}


async def test_a_batching_model_replays_from_the_start_and_then_gets_smaller_graphs(
    harness, double, log
):
    engine = await harness.load(double, max_batch=8, lanes=1)
    assert captured(harness, log) == [(8, 4)]
    for count in (3, 3, 3, 3, 1, 1, 1, 1):
        await ask(engine, count)
        await settled(engine)
    assert captured(harness, log) == [(8, 4), (4, 4), (1, 4)]
    assert engine.statistics().replays == 8


async def test_every_length_bucket_is_ready(dry, tmp_path, log):
    lengths = trt_async.LengthBuckets(1, [4, 8], {"x": 0})
    engine = await dry.load(save(tmp_path, TEXT), None, 4, axes={"t": (1, 4, 8)}, lengths=lengths)
    assert captured(dry, log) == [(4, 8), (4, 4)]
    for length in (3, 7):
        assert (await engine.infer({"x": np.ones((1, length), "f")}))["y"].shape == (1, length)
    assert engine.statistics().replays == 2


async def test_an_example_says_which_shape_of_a_dynamic_model_to_prepare(dry, double, log):
    await dry.load(double, ROWS)
    assert captured(dry, log) == []
    await dry.load(double, ROWS, example={"x": rows(5)})
    assert captured(dry, log) == [(5, 4)]


async def test_with_no_graphs_every_batch_size_has_run_before_the_load_returns(
    dry, double, monkeypatch
):
    tried, real = [], Instance.try_out
    monkeypatch.setattr(Instance, "try_out", lambda *a: (tried.append((a[3], a[1].rows)), real(*a)))
    await dry.load(double, max_batch=8, graphs=0)
    assert [size for phase, size in tried if phase == "infer"] == [8, 4, 2, 1]


async def test_a_static_model_that_refuses_made_up_inputs_still_loads(dry, tmp_path):
    text = "pick (int64[1] x) => (float[1] y) { at = Sub(x, offset) y = Gather(table, at) }"
    path = save(tmp_path, text, offset=np.array([1000]), table=np.arange(3, dtype="f"))
    engine = await dry.load(path)
    assert (await engine.infer({"x": np.array([1002])}))["y"].tolist() == [2]


@pytest.mark.parametrize("max_batch", [None, 8])
@pytest.mark.parametrize("device_outputs", [False, True])
@pytest.mark.both_loops
async def test_the_only_lane_serves_while_a_graph_is_compiled(
    dry, double, log, compiler, max_batch, device_outputs
):
    engine = await dry.load(double, ROWS, max_batch, lanes=1)
    compiler.pause()
    with anyio.fail_after(30):
        while not compiler.waiting:
            await ask(engine, 2, device_outputs=device_outputs)
        for seed in range(20):
            await ask(engine, 1 + seed % 8, seed, device_outputs=device_outputs)
    assert (2, 4) not in captured(dry, log)
    compiler.resume()
    await settled(engine)
    assert captured(dry, log)[-1] == (2, 4)


@pytest.mark.both_loops
async def test_requests_are_served_during_a_warm_up_that_is_compiling(dry, double, compiler):
    engine = await dry.load(double, max_batch=8, lanes=1)
    compiler.pause()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.warmup, {"x": (1, 4)})
        await until(lambda: compiler.waiting)
        with anyio.fail_after(30):
            await ask(engine, 1)
        compiler.resume()
    assert engine.statistics().graphs == 4


@pytest.mark.both_loops
async def test_closing_during_a_compilation_frees_its_draft(dry, double, compiler):
    engine = await dry.load(double, max_batch=8, lanes=1)
    compiler.pause()
    while not compiler.waiting:
        await ask(engine, 2)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.aclose)
        await until(lambda: not engine.ready)
        compiler.resume()
    assert dry.statistics().live_bytes == 0


@pytest.mark.both_loops
async def test_a_load_that_is_cancelled_while_it_compiles_leaves_nothing(dry, double, compiler):
    compiler.pause()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(dry.load, double, None, 8)
        await until(lambda: compiler.waiting)
        tasks.cancel_scope.cancel()
    compiler.resume()
    await until(lambda: not dry.statistics().engines)
    assert dry.statistics().live_bytes == 0


async def test_a_graph_is_made_from_inputs_that_were_really_sent(dry, tmp_path, log):
    """Zeros, or the rows of a larger batch read at the wrong offsets, would be out of range."""
    text = """pick (float[n, 200] x, int64[n] i) => (float[n, 200] y, float[n] z) {
        y = Neg(x)  at = Sub(i, offset)  z = Gather(table, at) }"""
    path = save(tmp_path, text, offset=np.array([1000]), table=np.arange(3, dtype="f"))
    example = {"x": np.eye(2, 200, dtype="f"), "i": np.array([1000, 1002])}
    engine = await dry.load(path, max_batch=8, example=example, lanes=1)
    for _ in range(4):
        assert (await engine.infer(example))["z"].tolist() == [0, 2]
        await settled(engine)
    assert (captured(dry, log), logged(dry, log, Declined)) == ([(8, 200), (2, 200)], [])


async def test_graphs_move_to_the_shapes_that_are_now_in_use(harness, double, log, patient):
    engine = await harness.load(double, ROWS, graphs=2, lanes=1)
    for count in [1, 2] * 100 + [3, 2] * 150:
        await ask(engine, count)
    assert captured(harness, log) == [(1, 4), (2, 4), (3, 4)]
    assert [event.shapes for event in logged(harness, log, GraphEvicted)] == [{"x": (1, 4)}]
    assert engine.statistics().graphs == 2
    await ask(engine, 1)
    assert [event.path for event in logged(harness, log, Inferred)[-3:]] == [
        *("replay", "replay", "enqueue")
    ]


async def test_a_model_that_cannot_be_captured_is_found_out_once(
    dry, double, log, monkeypatch, patient
):
    def refuse(backend, submit):
        attempts.append(None)
        raise trt_async.InferenceError("CUDA answered CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")

    attempts = []
    monkeypatch.setattr(DryRunBackend, "capture", refuse)
    engine = await dry.load(double, ROWS)
    for count in [1, 2, 3, 4] * 10:
        await ask(engine, count)
    assert (len(attempts), len(logged(dry, log, Declined))) == (2, 1)  # Of one graph, twice.


async def test_so_is_a_model_that_allocates_during_an_enqueue(
    dry, double, log, monkeypatch, patient
):
    def allocating(context, stream):
        """As TensorRT does for a layer's temporary storage."""
        allocator = dry._device.allocator
        if not (address := allocator.deliver("allocate", 256, 256, stream.handle)):
            refusals.append(None)
            raise failure(trt_async.InferenceError, "TensorRT cannot run this request")
        enqueue(context, stream)
        allocator.deliver("deallocate", address, stream.handle)

    refusals, enqueue = [], DryRunContext.enqueue
    monkeypatch.setattr(DryRunContext, "enqueue", allocating)
    monkeypatch.setattr(Backoff, "FIRST", 0)  # So a shortage of memory would be retried at once.
    engine = await dry.load(double, ROWS)
    for count in [1, 2, 3, 4] * 10:
        await ask(engine, count)
        await settled(engine)
    (declined,) = logged(dry, log, Declined)
    assert declined.reason.endswith("this model: it allocates memory during an enqueue")
    assert len(refusals) == 2  # Of one graph, twice.


async def test_a_model_with_a_branch_is_right_whether_or_not_it_can_be_captured(
    harness, tmp_path, log, patient
):
    text = """branch (float[n, 4] x, bool flag) => (float[n, 4] y) {
        y = If(flag) <then_branch = a () => (float[n, 4] p) { p = Add(x, x) },
                      else_branch = b () => (float[n, 4] q) { q = Neg(x) }> }"""
    engine = await harness.load(save(tmp_path, text), ROWS)
    for turn in range(60):  # Each shape comes back, with the branch that it did not take before.
        x, flag = rows(1 + turn % 3, turn), np.bool_(turn % 2)
        y = (await engine.infer({"x": x, "flag": flag}))["y"]
        np.testing.assert_array_equal(y, x + x if flag else -x)
    assert len(logged(harness, log, Declined)) <= 1


async def test_a_sample_comes_from_the_graph_that_ran_though_its_buffer_was_outgrown(
    dry, tmp_path, monkeypatch, patient
):
    engine = await dry.load(save(tmp_path, TEXT), None, 8, axes={"t": (1, 4, 4096)}, lanes=1)
    samples, compile = [], Draft.compile

    def look(draft):
        samples.append(dry._device.backend.memory.view(draft.sample.address, 16).view("f").tolist())
        compile(draft)

    monkeypatch.setattr(Draft, "compile", look)
    for length, value in [(4096, 2), (4, 1), (4, 1), (4, 1)]:
        await engine.infer({"x": np.full((1, length), value, "f")})
    assert samples == [[1] * 4]


async def test_a_load_may_take_the_memory_that_another_engine_only_got_ready_with(tmp_path):
    wide = save(tmp_path, "wide (float[n, 65536] x) => (float[n, 65536] y) { y = Neg(x) }")
    text = "heavy (int64[1] x) => (float[1] y) { y = Gather(w, x) }"
    heavy = save(tmp_path, text, "heavy.onnx", w=np.zeros(10 << 18, "f"))
    async with trt_async.open_harness(backend="dry-run", memory_limit=24 << 20) as harness:
        first = await harness.load(wide, max_batch=32)
        assert harness.statistics().live_bytes > 16 << 20
        await harness.load(heavy)
        assert ((await first.infer({"x": np.ones((1, 65536), "f")}))["y"] == -1).all()


async def test_a_model_that_can_have_no_context_does_not_load(dry, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise trt_async.InferenceError("TensorRT cannot create an execution context")

    monkeypatch.setattr("trt_async.backends.dry_run.model.DryRunModel.context", refuse)
    with pytest.raises(trt_async.InferenceError, match="cannot create an execution context"):
        await dry.load(save(tmp_path, STATIC))
    assert dry.statistics().live_bytes == 0
