"""Each cause of a slow request is planted in turn, and ``explain`` must name it first."""

import ctypes
import threading
import time

import anyio
import numpy as np
import pytest
from msgspec.structs import asdict, astuple

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather, logged, until
from trt_async.backends.dry_run.model import DryRunContext
from trt_async.backends.nvidia.model import TensorRTContext
from trt_async.backends.pages import HostPages
from trt_async.events import Delayed, Dropped, HostSampled, Inferred, LoopStalled, Resumed
from trt_async.events.latency import parts_of

STALL = 0.4
X = {"x": np.ones((1, 1), "f")}


def products(folder, width, depth=4):
    """Matrix products, with next to nothing to copy."""
    steps = " ".join(f"p{i} = MatMul(h{i}, w) h{i + 1} = Tanh(p{i})" for i in range(depth))
    text = f"slow (float[1, 1] x) => (float[1, 1] y) {{ h0 = Mul(x, w) {steps} y = ReduceMean(h{depth}) }}"  # noqa: E501
    w = np.random.default_rng(0).standard_normal((width, width), np.float32) / 64
    return save(folder, text, f"slow{width}.onnx", w=w)


@pytest.fixture
def slow(backend, tmp_path):
    """It takes a few milliseconds on a GPU, and is large enough for either device to time it."""
    return products(tmp_path, *((1100, 1) if backend == "dry-run" else (4096, 4)))


def parts_by_request(harness, log):
    late = {}
    for event in logged(harness, log, Resumed):
        late |= zip(event.requests, event.late_us, strict=True)
    found = {}
    for event in logged(harness, log, Inferred):
        assert sum(astuple(event.parts_us)) == event.run_us
        assert min(astuple(event.parts_us)) >= 0
        for index, request in enumerate(event.requests):
            found[request] = asdict(parts_of(event, index, late.get(request, 0)))
    return found


def slowest(harness, log, request=None):
    """The cause that ``explain`` names first, with evidence and a remedy."""
    parts_by_request(harness, log)  # It waits for the log, and checks that the parts add up.
    explanation = trt_async.explain(log, request=request)
    print(explanation.summary, *explanation.evidence, sep="\n")
    assert explanation.evidence
    assert explanation.remedy
    assert next(iter(explanation.causes)) == explanation.cause
    return explanation.cause


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


async def quiet(harness):
    """Wait until the monitor has stopped watching, as it does when nothing happens."""
    bridge = harness._recording._bridge
    await until(lambda: bridge._listening and bridge._asleep and bridge._wakeups.empty())


@pytest.mark.parametrize("stall", [time.sleep, spin, hold_the_gil])
@pytest.mark.parametrize("size", ["tiny", "slow"])
@pytest.mark.both_loops
async def test_a_stalled_loop_is_not_taken_for_the_gpu(harness, log, tmp_path, slow, size, stall):
    engine = await harness.load(slow if size == "slow" else products(tmp_path, 8))
    await engine.infer(X)
    await quiet(harness)
    started = time.time()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.infer, X)
        while not engine.statistics().running and engine.statistics().requests < 2:
            await anyio.lowlevel.checkpoint()
        missed = engine.statistics().requests == 2 and size == "tiny"
        stall(3 * STALL)

    def stalls():
        events = logged(harness, log, LoopStalled)
        return [e for e in events if e.timestamp > started + STALL / 2 and e.lag_us > STALL / 2e-6]

    await until(stalls)
    assert stalls()[0].every_thread == (stall is hold_the_gil)
    if not missed:  # Trio may give the request two turns running, in which a tiny one is over.
        assert slowest(harness, log, 2) == "loop"


@pytest.mark.parametrize(("graphs", "earlier"), [(None, 2), (0, 2), (0, 1)])
@pytest.mark.parametrize("wait", ["idle", "blocked"])
async def test_a_freeze_that_begins_long_after_the_last_event_is_not_the_gpus(
    dry, log, double, paused, graphs, earlier, wait
):
    """A shape's first run is not measured, so after only one it has no usual time."""
    engine = await dry.load(double, ROWS, example={"x": rows(1)}, graphs=graphs)
    for _ in range(earlier):
        await engine.infer({"x": rows(3 - earlier)})
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(engine.infer, {"x": rows(3 - earlier)})
            await until(lambda: engine.statistics().running)
            await anyio.sleep(0.02)
            if wait == "idle":
                await anyio.sleep(0.15)
            else:  # The timer has called on the loop, and is waiting for it.
                time.sleep(0.12)
            hold_the_gil(3 * STALL)
    assert slowest(dry, log, earlier + 1) == "loop"
    await quiet(dry)


async def test_a_freeze_before_a_requests_first_event_is_not_copying(dry, log, double, monkeypatch):
    """NumPy lets go of the GIL while it copies, so another thread can take it there."""
    engine = await dry.load(double, ROWS, example={"x": rows(1)})
    await quiet(dry)
    write = HostPages.write
    monkeypatch.setattr(HostPages, "write", lambda *a, **k: (hold_the_gil(STALL), write(*a, **k)))
    await engine.infer({"x": rows(1)})
    assert slowest(dry, log, 1) == "loop"


@pytest.mark.both_loops
async def test_a_long_execution_with_no_freeze_stays_the_gpus(dry, log, double, paused):
    engine = await dry.load(double, ROWS, example={"x": rows(1)}, graphs=0)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(engine.infer, {"x": rows(1)})
            await anyio.sleep(STALL)
            spin(STALL)  # This blocks the loop, but other threads still run.
    assert slowest(dry, log, 1) == "gpu"


@pytest.mark.both_loops
async def test_a_caller_who_holds_up_the_rest_of_its_batch_is_the_loops_time(harness, log, double):
    engine = await harness.load(double, ROWS, max_batch=8, lanes=1)
    stalls = [STALL]

    async def ask():
        await engine.infer({"x": rows(1)})
        if stalls and engine.statistics().requests > 2:
            time.sleep(stalls.pop())

    await gather(*(ask() for _ in range(9)))
    assert slowest(harness, log) == "loop"


async def test_a_long_queue_is_named(harness, log, slow, backend):
    engine = await harness.load(slow, lanes=1)
    await gather(*(engine.infer(X) for _ in range(12 if backend == "dry-run" else 100)))
    assert slowest(harness, log) == "queue"


@pytest.mark.parametrize("graphs", [None, 0])
async def test_a_slow_model_is_the_gpus_time(harness, log, slow, graphs):
    engine = await harness.load(slow, graphs=graphs)
    for _ in range(9):
        await engine.infer(X)
    causes = [max(parts, key=parts.get) for parts in parts_by_request(harness, log).values()]
    assert causes.count("gpu") > 4
    assert slowest(harness, log, causes.index("gpu") + 1) == "gpu"


async def test_large_tensors_are_copying(harness, log, tmp_path):
    text = "wide (float[1, 32000000] x) => (float[1, 1] y) { y = Gather<axis=1>(x, first) }"
    engine = await harness.load(save(tmp_path, text, first=np.array([0])))
    for _ in range(3):
        await engine.infer({"x": np.ones((1, 32_000_000), "f")})
    assert slowest(harness, log) == "copy"


@pytest.fixture
def compiling(backend, monkeypatch):
    """The dry-run backend is made to take time over each new shape, as TensorRT-RTX does."""
    if backend == "dry-run":
        enqueue, seen = DryRunContext.enqueue, set()

        def compile_first(context, stream):
            context._model.compiles = True
            if (shapes := tuple(context._shapes.values())) not in seen:
                time.sleep(STALL * bool(seen))
                seen.add(shapes)
            enqueue(context, stream)

        monkeypatch.setattr(DryRunContext, "enqueue", compile_first)


async def load_convolution(harness, folder):
    text = "conv (float[1, 8, h, w] x) => (float[1, 8, a, b] y) { c = Conv(x, k) y = Tanh(c) }"
    model = save(folder, text, k=np.ones((8, 8, 3, 3), "f"))
    shapes = {"x": ((1, 8, 4, 4), (1, 8, 16, 16), (1, 8, 64, 64))}
    engine = await harness.load(model, shapes, lanes=1)
    if harness.backend == "dry-run":
        await engine.infer({"x": np.ones((1, 8, 4, 4), "f")})
    return engine


async def test_a_new_shape_and_those_behind_it_are_compiling(
    harness, log, tmp_path, compiling, monkeypatch
):
    """The compilation lasts until the others wait, and then for longer than a busy machine lags."""
    engine, x = await load_convolution(harness, tmp_path), np.ones((1, 8, 33, 21), "f")
    kind = DryRunContext if harness.backend == "dry-run" else TensorRTContext
    enqueue, times, may_end = kind.enqueue, [], threading.Event()

    def held(context, stream):
        times.append(time.perf_counter())
        may_end.wait()
        enqueue(context, stream)
        times.append(time.perf_counter())

    monkeypatch.setattr(kind, "enqueue", held)
    async with anyio.create_task_group() as tasks:
        try:
            for _ in range(3):
                tasks.start_soon(engine.infer, {"x": x})
            await until(lambda: times and engine.statistics().queued == 2)
            await anyio.sleep(STALL)
        finally:
            may_end.set()
    assert [max(p, key=p.get) for p in parts_by_request(harness, log).values()][-3:] == [
        "compile"
    ] * 3
    assert slowest(harness, log) == "compile"
    compiled = max(logged(harness, log, Inferred), key=lambda event: event.parts_us.compile)
    assert compiled.shapes == {"x": (1, 8, 33, 21)}
    assert compiled.parts_us.compile >= 0.99e6 * (times[1] - times[0])


@pytest.mark.parametrize("backend", ["dry-run"])
@pytest.mark.both_loops
async def test_a_request_that_expires_behind_a_compilation_says_so(
    harness, log, tmp_path, compiling
):
    engine, x = await load_convolution(harness, tmp_path), np.ones((1, 8, 9, 9), "f")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.infer, {"x": x})
        await until(lambda: engine.statistics().running)
        with pytest.raises(trt_async.Expired):
            await engine.infer({"x": x}, timeout=STALL / 4, priority=3)
    (event,) = logged(harness, log, Dropped)
    assert (event.priority, event.parts_us.compile > event.parts_us.queue) == (3, True)


async def test_a_slow_allocation_is_memory(backend, log, double):
    delay = [0]

    def allow(request):
        time.sleep(delay[0])
        return True

    async with trt_async.open_harness(log, backend=backend, on_allocate=allow) as harness:
        engine = await harness.load(double, ROWS, example={"x": rows(2)})
        await engine.warmup(device_outputs=True)
        delay[0] = STALL
        await engine.infer({"x": rows(2)}, device_outputs=True)
        delay[0] = 0
        assert slowest(harness, log) == "memory"


async def test_waiting_for_another_engine_to_give_up_memory_is_memory(backend, log, tmp_path):
    """The engines share a buffer for inputs, but there is no room for each to keep its outputs."""
    unit = (1 << 20) * (1 if backend == "dry-run" else 32)
    model = save(tmp_path, "twice (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }")
    shapes, x = {"x": ((1, 4), (1, 4), (unit, 4))}, np.ones((10 * unit // 16, 4), "f")
    async with trt_async.open_harness(log, backend=backend, memory_limit=28 * unit) as harness:
        first, second = [await harness.load(model, shapes, lanes=1, graphs=0) for _ in range(2)]
        await second.infer({"x": x[:1]})
        await first.infer({"x": x})
        (instance,) = first._served.replica.instances
        evict = instance.evict
        instance.evict = lambda: (time.sleep(8 * STALL), evict())
        await second.infer({"x": x})
        del instance.evict
        assert slowest(harness, log, 3) == "memory"
        assert {event.cause for event in logged(harness, log, Delayed)} == {"memory"}


async def test_the_parts_of_a_split_request_cover_all_of_its_time(harness, log, double):
    engine = await harness.load(double, ROWS, max_batch=4)
    x, started = rows(1000), time.perf_counter()
    await engine.infer({"x": x}, priority=-(10**5000))
    elapsed = time.perf_counter() - started
    events = logged(harness, log, Inferred)
    (parts,) = parts_by_request(harness, log).values()
    assert (events[-1].rows, events[-1].priorities) == ((1000,), (-(2**63),))
    assert events[-1].timestamp - events[0].timestamp < sum(parts.values()) / 1e6 + 0.01
    assert sum(parts.values()) / 1e6 <= elapsed
    assert parts["gpu"] > events[-1].parts_us.gpu


async def test_the_hosts_memory_is_on_record(dry, log, double):
    engine = await dry.load(double, ROWS)
    await until(lambda: logged(dry, log, HostSampled))
    before, hoard = logged(dry, log, HostSampled)[-1].resident, np.ones(200 << 20, np.uint8)
    await engine.infer({"x": rows(1)})
    await until(lambda: logged(dry, log, HostSampled)[-1].resident > before + hoard.nbytes / 2)


@pytest.mark.parametrize("graphs", [None, 0])
async def test_the_time_of_a_batch_that_fails_on_the_gpu_is_the_gpus(
    dry, log, double, monkeypatch, graphs
):
    engine = await dry.load(double, ROWS, example={"x": rows(1)}, graphs=graphs)
    await engine.infer({"x": rows(1)})

    def fail(*arguments):
        time.sleep(STALL)
        raise trt_async.InferenceError("it went wrong")

    monkeypatch.setattr(DryRunContext, "_write", fail)
    with pytest.raises(trt_async.InferenceError):
        await engine.infer({"x": rows(1)})
    parts = parts_by_request(dry, log)[2]
    assert max(parts, key=parts.get) == "gpu"
