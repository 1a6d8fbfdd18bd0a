import gc

import ml_dtypes
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather
from trt_async.tensors import dlpack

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


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16, ml_dtypes.bfloat16])
def test_a_capsule_keeps_its_type(dtype):
    array = np.arange(6).astype(dtype).reshape(2, 3)
    lent = dlpack.Borrowed(array.dtype, array.shape, None, array.ctypes.data, array)
    back = dlpack.borrow(dlpack.lend(lent, (1, 0)))
    np.testing.assert_array_equal(np.asarray(back).view(back.dtype), array, strict=True)
