import asyncio
import copy
import gc

import ml_dtypes
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather, logged, until
from trt_async.backends.dry_run import device
from trt_async.events import Allocated, GraphCaptured, Inferred, Released, Synchronized
from trt_async.models.signature import TensorSpec
from trt_async.tensors import dlpack
from trt_async.tensors.inputs import Importer

pytestmark = pytest.mark.usefixtures("patient")

SUBTRACT = "subtract (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Sub(a, b) }"


class Foreign:
    """A tensor from a library that speaks only DLPack."""

    def __init__(self, array, device=(1, 0)):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = lambda: device


@pytest.mark.parametrize("max_batch", [None, 8])
async def test_device_outputs_feed_another_engine_beside_host_inputs(
    harness, double, tmp_path, max_batch
):
    first = await harness.load(double, ROWS, max_batch, lanes=2)
    both = dict.fromkeys("ab", ROWS["x"])
    second = await harness.load(save(tmp_path, SUBTRACT), both, max_batch, lanes=2)
    await first.warmup({"x": (1, 4)}, device_outputs=True)

    async def chain(seed):
        x, b = rows(1 + seed % 3, seed), rows(1 + seed % 3, seed + 1000)
        doubled = (await first.infer({"x": x}, device_outputs=True))["y"]
        assert (doubled.shape, doubled.dtype) == (x.shape, x.dtype)
        np.testing.assert_array_equal((await second.infer({"a": doubled, "b": b}))["y"], x + x - b)

    for _ in range(3):
        assert await gather(*map(chain, range(11))) == [None] * 11
    assert first.statistics().replays


async def test_a_device_output_is_in_the_ledger_while_it_lives(harness, double):
    engine = await harness.load(double, ROWS, graphs=0)
    await engine.infer({"x": rows(8)})
    before = harness.statistics().live_bytes
    outputs = await engine.infer({"x": rows(8)}, device_outputs=True)
    assert harness.statistics().live_bytes == before + 8 * 4 * 4
    del outputs
    gc.collect()
    await harness.trim()
    assert harness.statistics().live_bytes == before


async def test_a_device_output_stays_valid_after_the_harness_closes(backend, double):
    async with trt_async.open_harness(backend=backend) as harness:
        engine = await harness.load(double, ROWS)
        y = (await engine.infer({"x": rows(3)}, device_outputs=True))["y"]
    report = harness.report()
    del harness, engine
    gc.collect()
    np.testing.assert_array_equal(y.numpy(), 2 * rows(3))
    assert report.verdict == "passed"
    assert report.runs[0].gates["ledger"].notes == ("held by the program: 48 B in 1 allocations",)


async def test_a_consumer_keeps_a_device_output_alive(dry, double):
    engine = await dry.load(double, ROWS)
    shared = np.from_dlpack((await engine.infer({"x": rows(3)}, device_outputs=True))["y"])
    await engine.aclose()
    gc.collect()
    await dry.trim()
    assert dry.statistics().live_bytes == 48
    np.testing.assert_array_equal(shared, 2 * rows(3))


async def test_any_host_tensor_with_dlpack_goes_in(harness, double):
    engine = await harness.load(double, ROWS)
    for x in (rows(3), rows(4).T, rows(6)[::2]):
        np.testing.assert_array_equal((await engine.infer({"x": Foreign(x)}))["y"], x + x)
    with pytest.raises(trt_async.InvalidInput, match=r"on the DLPack device \(2, 5\)"):
        await engine.infer({"x": Foreign(rows(1), (2, 5))})
    with pytest.raises(trt_async.InvalidType, match="float64, expected float32"):
        await engine.infer({"x": Foreign(np.ones((1, 4)))})


def test_managed_memory_is_read_where_it_is_by_any_gpu_after_its_producer():
    x, asked = rows(3), []
    managed = Foreign(x, (dlpack.MANAGED, 0))
    managed.__dlpack__ = lambda stream: asked.append(stream) or x.__dlpack__()
    spec = TensorSpec("x", x.dtype, (-1, 4))
    tensor = Importer(None, (dlpack.CUDA, 1), lambda: 7, None, None).convert(spec, managed)
    assert (tensor.address, tensor.shape) == (x.ctypes.data, (3, 4))
    assert (asked, tensor.streams) == ([7], (7,))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16, ml_dtypes.bfloat16])
def test_a_capsule_keeps_its_type(dtype):
    array = np.arange(6).astype(dtype).reshape(2, 3)
    lent = dlpack.Borrowed(array.dtype, array.shape, None, array.ctypes.data, array)
    back = dlpack.borrow(dlpack.lend(lent, (1, 0)))
    np.testing.assert_array_equal(np.asarray(back).view(back.dtype), array, strict=True)


THREE = """three (float[n, 4] x) => (float[n, 4] twice, float[n, 4] minus, float[n, 4] square) {
    twice = Add(x, x)  minus = Neg(x)  square = Mul(x, x) }"""


@pytest.mark.parametrize("max_batch", [None, 4])
async def test_each_request_gets_the_outputs_that_it_names_where_it_names(
    harness, tmp_path, max_batch
):
    engine = await harness.load(save(tmp_path, THREE), ROWS, max_batch, lanes=1)
    choices = [
        ({"outputs": ["square", "twice"]}, {"twice", "square"}, set()),
        ({"outputs": ["minus"], "device_outputs": True}, set(), {"minus"}),
        ({"device_outputs": ["twice"]}, {"minus", "square"}, {"twice"}),
        ({"outputs": []}, set(), set()),
    ]

    async def ask(seed):
        x, (options, on_host, on_device) = rows(2, seed), choices[seed % 4]
        outputs = await engine.infer({"x": x}, **options)
        assert {n for n, y in outputs.items() if type(y) is np.ndarray} == on_host
        assert {n for n, y in outputs.items() if type(y) is trt_async.DeviceArray} == on_device
        for name, y in outputs.items():
            np.testing.assert_array_equal(y, {"twice": x + x, "minus": -x, "square": x * x}[name])

    for _ in range(5):
        assert await gather(*map(ask, range(12))) == [None] * 12
    assert engine.statistics().replays


async def test_an_output_that_is_not_named_is_not_copied(dry, tmp_path, monkeypatch):
    def move_rows(view, moves, table, rows, clock):
        for move in (move for move in moves if not move.inward):
            addresses = view(table + (move.address_column - 1) * rows * 8, rows * 8).view(np.int64)
            copied.append(np.count_nonzero(addresses) * move.row_size)
        real(view, moves, table, rows, clock)

    engine, copied, real = await dry.load(save(tmp_path, THREE), ROWS), [], device.move_rows
    monkeypatch.setattr(device, "move_rows", move_rows)
    for _ in range(5):
        await engine.infer({"x": rows(2)}, outputs=["minus"])
    assert (list(filter(None, copied)), engine.statistics().replays) == ([2 * 4 * 4] * 5, 2)


async def test_numpy_gets_a_copy_of_a_device_array_and_never_an_object_array(harness, double):
    engine = await harness.load(double, ROWS)
    y = (await engine.infer({"x": rows(3)}, device_outputs=True))["y"]
    np.testing.assert_array_equal(np.asarray(y), 2 * rows(3), strict=True)
    assert np.array(y, np.float64).dtype == np.float64
    with pytest.raises(ValueError, match="only have a copy"):
        np.asarray(y, copy=False)
    assert copy.copy(y) is y
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(y)


async def test_a_dropped_output_is_used_again_and_a_kept_one_never_is(harness, double, log):
    engine, kept = await harness.load(double, ROWS, graphs=0), {}
    with harness._device.outputs._sweeping:  # The janitor is kept from freeing the spare ones.
        for seed in range(30):
            y = (await engine.infer({"x": rows(2, seed)}, device_outputs=True))["y"]
            if seed % 10 == 0:
                kept[seed] = y
            del y
    for seed, y in kept.items():
        np.testing.assert_array_equal(y, 2 * rows(2, seed))
    made = [e for e in logged(harness, log, Allocated) if e.origin == "device output y"]
    assert 4 <= len(made) <= 6  # A worker may let go of a request just after the next has begun.


async def test_spare_outputs_are_freed_unasked(harness, double):
    engine = await harness.load(double, ROWS, graphs=0)
    await engine.infer({"x": rows(8)})
    before = harness.statistics().live_bytes
    await engine.infer({"x": rows(8)}, device_outputs=True)
    await until(lambda: harness.statistics().live_bytes == before)
    assert harness.report().runs[0].gates["ledger"].notes == ()


MASKED = """masked (float16[n, t, 3] x, int64[n, t] mask, bool[n, t] keep)
        => (float16[n, t, 3] y, int64[n] low, int64[n] kept) {
    y = Neg(x)  low = ReduceMin <keepdims = 0> (mask, axes)
    ones = Cast <to = 7> (keep)  kept = ReduceSum <keepdims = 0> (ones, axes) }"""
SAME = """same (float16[n, t, 3] x, int64[n, t] mask, bool[n, t] keep)
        => (float16[n, t, 3] x2, int64[n, t] mask2, bool[n, t] keep2) {
    x2 = Identity(x)  mask2 = Identity(mask)  keep2 = Identity(keep) }"""


@pytest.mark.parametrize("max_batch", [None, 4])
async def test_device_inputs_are_padded_batched_and_replayed(harness, tmp_path, log, max_batch):
    flat = ((1, 1), (2, 8), (16, 8))
    shapes = {"x": tuple((*bound, 3) for bound in flat), "mask": flat, "keep": flat}
    upload = await harness.load(save(tmp_path, SAME, "same.onnx"), shapes, lanes=1, graphs=0)
    lengths = trt_async.LengthBuckets(1, [8], {"x": np.nan, "mask": (1 << 33) + 7, "keep": 0})
    model = save(tmp_path, MASKED, axes=np.array([1]))
    engine = await harness.load(model, shapes, max_batch, lengths=lengths, lanes=1)

    async def ask(seed):
        random, size = np.random.default_rng(seed), (2 if seed % 5 else 9, 1 + seed % 8)
        x, mask = random.random((*size, 3)).astype("e"), random.integers(9, 1 << 20, size)
        inputs = {"x": x, "mask": mask, "keep": mask > 0}
        there = await upload.infer(inputs, device_outputs=True)
        given = {name: there[name + "2"] for name in inputs} | ({"mask": mask} if seed % 7 else {})
        await everyone.wait()
        outputs = await engine.infer(given, device_outputs=["y"])
        np.testing.assert_array_equal(np.asarray(outputs["y"]), -x, strict=True)
        np.testing.assert_array_equal(outputs["low"], mask.min(axis=1))
        assert outputs["kept"].tolist() == [size[1]] * size[0]

    for _ in range(2):
        everyone = asyncio.Barrier(40)
        assert await gather(*map(ask, range(40))) == [None] * 40
    assert engine.statistics().replays
    assert {e.shapes["x"][1] for e in logged(harness, log, GraphCaptured)} == {
        8,
        4,
    }  # For the audit.
    assert any(len(e.requests) > 1 for e in logged(harness, log, Inferred)) == bool(max_batch)


async def test_chaining_and_sharing_on_the_default_stream_never_wait_for_the_whole_device(
    harness, double, log
):
    engine, y = await harness.load(double, ROWS), rows(2)
    for _ in range(8):
        y = (await engine.infer({"x": y}, device_outputs=True))["y"]
        y.__dlpack__()
    np.testing.assert_array_equal(y, 256 * rows(2))
    await harness.trim()
    waits = logged(harness, log, Synchronized) + logged(harness, log, Released)
    assert None not in {event.stream for event in waits}


async def test_a_reshaped_device_output_shares_its_memory_and_keeps_it_alive(harness, double):
    engine = await harness.load(double, ROWS, graphs=0)
    await engine.infer({"x": rows(3)})
    before = harness.statistics().live_bytes
    y = (
        (await engine.infer({"x": rows(3)}, device_outputs=True))["y"]
        .reshape((2, 6))
        .reshape((12,))
    )
    await harness.trim()
    assert harness.statistics().live_bytes == before + 48
    np.testing.assert_array_equal(y.numpy(), 2 * rows(3).ravel())
    with pytest.raises(trt_async.InvalidInput, match=r"cannot reshape \[12\] to \[-3, -4\]"):
        y.reshape((-3, -4))
    del y
    await harness.trim()
    assert harness.statistics().live_bytes == before
