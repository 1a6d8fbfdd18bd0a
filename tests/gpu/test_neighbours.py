"""Living in one process with PyTorch and CuPy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.support import during_captures, gather, python

pytestmark = [
    pytest.mark.usefixtures("patient"),
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["tensorrt"]),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("max_batch", [None, 8])
async def test_a_slow_producer_is_waited_for_and_its_tensor_held(harness, double, torch, max_batch):
    engine = await harness.load(double, ROWS, max_batch)
    side, unfinished = torch.cuda.Stream(), []

    async def ask(seed):
        source = torch.from_numpy(rows(3, seed)).cuda()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x = torch.zeros_like(source)
            torch.cuda._sleep(40_000_000)  # Some 20 ms.
            x += source
            unfinished.append(not side.query())
            y = (await engine.infer({"x": x}))["y"]
        np.testing.assert_array_equal(y, 2 * rows(3, seed))

    # The producer may finish first, while PyTorch loads its kernels or the machine is busy.
    while sum(unfinished) < 5:
        assert len(unfinished) < 50, "the producer was hardly ever slower than its caller"
        await ask(len(unfinished))
    assert engine.statistics().replays


async def test_managed_memory_goes_in(harness, double):
    cupy = pytest.importorskip("cupy")
    engine = await harness.load(double, ROWS)
    x = rows(4)
    given = cupy.ndarray(x.shape, x.dtype, cupy.cuda.malloc_managed(x.nbytes))
    given.set(x)
    for _ in range(8):  # With a plain enqueue, and perhaps with a graph.
        np.testing.assert_array_equal((await engine.infer({"x": given}))["y"], x + x)


async def test_tensors_go_in_and_come_out_without_the_host(harness, double, torch):
    cupy = pytest.importorskip("cupy")
    engine = await harness.load(double, ROWS)
    x = rows(4)
    for given in (torch.from_numpy(x).cuda().T, cupy.asarray(x).T, torch.from_numpy(x).T):
        y = (await engine.infer({"x": given}, device_outputs=True))["y"]
        in_torch = torch.from_dlpack(y)
        with cupy.cuda.Stream():
            in_cupy = cupy.from_dlpack(y)
        assert in_torch.is_cuda
        assert in_torch.data_ptr() == in_cupy.data.ptr
        del y
        np.testing.assert_array_equal(in_torch.cpu().numpy(), 2 * x.T)
    with pytest.raises(trt_async.InvalidType, match="cannot be shared"):
        await engine.infer({"x": torch.ones(1, 4, device="cuda").to_sparse()})


async def test_bf16_passes_both_ways_and_outlives_the_harness(backend, tmp_path, torch):
    model = save(tmp_path, "twice (bfloat16[4] x) => (bfloat16[4] y) { y = Add(x, x) }")
    x = torch.arange(4, dtype=torch.bfloat16, device="cuda")
    async with trt_async.open_harness() as harness:
        engine = await harness.load(model)
        y = torch.from_dlpack((await engine.infer({"x": x}, device_outputs=True))["y"])
    assert torch.equal(y, x + x)


async def test_capture_does_not_break_pytorch_on_another_thread(harness, double, torch):
    stop, failures, rounds = threading.Event(), [], []

    def neighbour():
        try:
            while not stop.is_set():
                assert torch.ones(1000 + len(rounds), device="cuda").sum() == 1000 + len(rounds)
                rounds.append(None)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=neighbour)
    thread.start()
    try:
        engine = await harness.load(double, ROWS)
        await engine.warmup(*({"x": (count, 4)} for count in (1, 2, 3)))
        results = await gather(*(engine.infer({"x": rows(2, seed)}) for seed in range(32)))
    finally:
        stop.set()
        thread.join()
    assert (failures, engine.statistics().graphs) == ([], 24)
    assert rounds
    assert all(np.array_equal(r["y"], 2 * rows(2, seed)) for seed, r in enumerate(results))


async def test_an_output_that_pytorch_is_changing_is_waited_for(harness, double, torch):
    engine = await harness.load(double, ROWS)
    for _ in range(2):  # The first time, compiling would outlast the sleep.
        y = (await engine.infer({"x": rows(3)}, device_outputs=True))["y"]
        with torch.cuda.stream(torch.cuda.Stream()):
            shared = torch.from_dlpack(y)
            torch.cuda._sleep(100_000_000)
            shared.mul_(2)
        np.testing.assert_array_equal((await engine.infer({"x": y}))["y"], 8 * rows(3))


async def test_pytorch_can_wait_for_the_whole_device_during_a_capture(
    harness, double, torch, monkeypatch
):
    def wait_on_another_thread():
        with ThreadPoolExecutor(1) as pool:
            outcomes.append(pool.submit(torch.cuda.synchronize).exception())

    outcomes = []
    torch.cuda.synchronize()
    during_captures(monkeypatch, harness, wait_on_another_thread)
    engine = await harness.load(double, ROWS, lanes=2)
    await engine.warmup({"x": (2, 4)})
    np.testing.assert_array_equal((await engine.infer({"x": rows(2)}))["y"], 2 * rows(2))
    assert (outcomes, engine.statistics().replays) == ([None, None], 1)


RELOADS = """
import gc, sys, numpy as np, torch, trt_async
from benchmarks.meters import heap_mib
from trt_async.backends.nvidia import leaks
leaks.GRAPH_ALLOWANCE = 24
shapes, heap = {"x": ((1, 4), (2, 4), (16, 4))}, []
with trt_async.open_blocking(cache=False) as harness:
    for _ in range(9):
        with harness.load(sys.argv[1], shapes, lanes=8) as engine:
            engine.warmup({"x": (2, 4)})
            assert (engine.infer({"x": np.ones((2, 4), "f")})["y"] == 2).all()
            assert engine.statistics().graphs == 8
        gc.collect()
        heap.append(heap_mib())
print(len(leaks.closed_graphs), heap[-1] - heap[3])
"""


def test_graphs_that_are_made_beside_pytorch_do_not_leak_without_end(backend, double, torch):
    result = python("-c", RELOADS, double)
    assert result.returncode == 0, result.stderr[-3000:]
    closed, grown = map(float, result.stdout.split())
    assert closed == 24
    assert grown < 3  # The last 40 graphs would have leaked 6 MiB.


HOST_CALLBACKS = """
import ctypes, faulthandler, sys, threading, time, anyio, numpy as np, trt_async
from cuda.bindings import driver as cu
from trt_async.backends.nvidia.driver import Device, check
faulthandler.dump_traceback_later(60, exit=True)
stop, called = False, []

def neighbour():
    # To free memory waits for the host callback, with the driver's lock held.
    Device(0).adopt_thread()
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: called.append(time.sleep(1e-3)))
    stream, driver = check(cu.cuStreamCreate(1)), ctypes.CDLL("libcuda.so.1")
    while not stop:
        memory = check(cu.cuMemAlloc(1 << 20))
        assert not driver.cuLaunchHostFunc(ctypes.c_void_p(int(stream)), callback, None)
        check(cu.cuMemFree(memory))

async def main():
    global stop
    async with trt_async.open_harness() as harness:
        engine = await harness.load(sys.argv[1], max_batch=4)
        await engine.warmup({"x": (1, 100_000)})

        async def caller(value):
            x = np.full((1, 100_000), value, "f")
            while len(called) < 500:
                assert (await engine.infer({"x": x}))["y"] == value

        (thread := threading.Thread(target=neighbour)).start()
        async with anyio.create_task_group() as tasks:
            for value in range(32):
                tasks.start_soon(caller, value)
        stop = True
        thread.join()
    print(harness.report().verdict)

anyio.run(main)
"""


def test_large_batches_do_not_deadlock_with_python_in_a_host_callback(backend, tmp_path):
    text = "wide (float[n, 100000] x) => (float[n, 1] y) { y = ReduceMax(x, axes) }"
    result = python("-c", HOST_CALLBACKS, save(tmp_path, text, axes=np.array([1])))
    assert result.stdout == "passed\n", result.stderr[-3000:]
