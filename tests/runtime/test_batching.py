import gc
import weakref

import anyio
import numpy as np
import pytest

from tests.models import ROWS, rows, save
from tests.support import gather, logged, until
from trt_async import InferenceError, InvalidInput, InvalidModel, LengthBuckets, Overloaded
from trt_async.events import GraphCaptured, Inferred

TEXT = """
    text (float[n, length] x, int32[n, length] mask) => (float[n, length] each, float[n] sum) {
        kept = Cast <to = 1> (mask)
        each = Mul(x, kept)
        axes = Constant <value = int64[1] {1}> ()
        sum = ReduceSum <keepdims = 0> (each, axes)
    }"""
TEXT_SHAPES = dict.fromkeys(["x", "mask"], ((1, 1), (4, 8), (8, 20)))
BUCKETS = LengthBuckets(1, (8, 16), fill={"x": 7, "mask": 0}, cut=["each"])


@pytest.mark.both_loops
async def test_concurrent_requests_are_joined_and_split_again(harness, double, log):
    engine = await harness.load(double, ROWS, max_batch=8)
    await engine.warmup({"x": (1, 4)})
    inputs = [rows(1 + seed % 3, seed) for seed in range(200)] + [rows(12)]
    for x, outputs in zip(
        inputs, await gather(*(engine.infer({"x": x}) for x in inputs)), strict=True
    ):
        np.testing.assert_array_equal(outputs["y"], x + x, strict=True)
    statistics = engine.statistics()
    assert statistics.executions < 100
    assert statistics.replays == statistics.executions
    assert {e.shapes["x"][0] for e in logged(harness, log, GraphCaptured)} == {1, 2, 4, 8}


async def test_large_rows_are_joined_whatever_their_layout(harness, tmp_path):
    text = "wide (float[n, 2, 40000] x) => (float[n, 1, 40000] y) { y = ReduceMax(x, axes) }"
    engine = await harness.load(save(tmp_path, text, axes=np.array([1])), max_batch=16, lanes=1)
    await engine.warmup({"x": (1, 2, 40000)})
    inputs = list(np.random.default_rng(0).random((40, 1, 2, 40000), np.float32))
    for first in (7, 30):  # Before a full batch is waiting, and after.
        inputs[first] = inputs[first][..., ::-1]
        inputs[first + 2] = inputs[first + 2].astype(">f4")
    results = await gather(*(engine.infer({"x": x}) for x in inputs))
    for x, outputs in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(outputs["y"], x.max(axis=1, keepdims=True))
    assert engine.statistics().executions < 20


@pytest.mark.both_loops
async def test_a_lone_request_does_not_wait(dry, double, paused):
    engine = await dry.load(double, ROWS, max_batch=8)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(engine.infer, {"x": rows(1)})
            await anyio.wait_all_tasks_blocked()
            assert (engine.statistics().running, engine.statistics().queued) == (1, 0)


async def test_max_batch_implies_the_range_of_the_first_axis(harness, double):
    engine = await harness.load(double, max_batch=6)
    assert engine.profiles == ({"x": ((1, 4), (6, 4), (6, 4))},)


@pytest.mark.both_loops
async def test_a_request_that_fails_on_its_values_harms_no_other_in_its_batch(dry, tmp_path, log):
    text = "look (int64[n, 1] i) => (float[n, 1] y) { y = Gather(table, i) }"
    engine = await dry.load(save(tmp_path, text, table=np.arange(10, dtype="f")), max_batch=8)
    indices = [1, 2, 3, 4, 5, 99, 99]  # The first to arrive runs alone, and may be any.
    results = await gather(*(engine.infer({"i": np.array([[i]])}) for i in indices))
    assert [type(results.pop()) for _ in range(2)] == [InferenceError] * 2
    assert [outputs["y"].item() for outputs in results] == [1, 2, 3, 4, 5]
    assert any(len(e.others) > 1 and e.status != "ok" for e in logged(dry, log, Inferred))


@pytest.mark.parametrize(
    "text",
    [
        "flat (float[n, 4] x) => (float[m, 2] y) "
        "{ s = Constant <value = int64[2] {-1, 2}> () y = Reshape(x, s) }",
        "pairs (float[n, 4] x) => (float[n, n] y) { t = Transpose(x) y = MatMul(x, t) }",
        "total (float[n, 4] x) => (float[1, 1] y) { y = ReduceSum(x) }",
    ],
)
async def test_a_model_that_cannot_be_split_by_row_is_refused_at_load(harness, tmp_path, text):
    with pytest.raises(InvalidModel, match="'y' cannot be split by row"):
        await harness.load(save(tmp_path, text), ROWS, max_batch=8)
    assert harness.statistics().live_bytes == 0


async def test_detections_are_refused_unless_each_row_has_its_own(dry, tmp_path):
    ragged = "n6 (float[n, 4] x) => (int64[k, 2] y) { z = NonZero(x) y = Transpose(z) }"
    with pytest.raises(InvalidModel, match=r"cannot be split by row.*\(-1, 2\)"):
        await dry.load(save(tmp_path, ragged), ROWS, max_batch=8)
    fixed = """top (float[n, 4] x) => (float[n, 2] y) {
        k = Constant <value = int64[1] {2}> ()  y, where = TopK(x, k) }"""
    assert (await dry.load(save(tmp_path, fixed), ROWS, max_batch=8)).ready


async def test_max_batch_must_be_within_the_model(dry, double):
    with pytest.raises(InvalidInput, match="max_batch is 32, but the model takes 16"):
        await dry.load(double, ROWS, max_batch=32)


@pytest.mark.parametrize("max_batch", [None, 4])
async def test_any_length_is_padded_to_a_bucket_and_cut_back(harness, tmp_path, log, max_batch):
    model = save(tmp_path, TEXT)
    engine = await harness.load(model, TEXT_SHAPES, max_batch, lengths=BUCKETS, lanes=2)
    await engine.warmup(*({"x": (1, size), "mask": (1, size)} for size in (8, 16)))
    texts = [np.arange(length, dtype="f")[None] + length for length in range(1, 19)]
    results = await gather(*(engine.infer({"x": x, "mask": np.ones_like(x, "i")}) for x in texts))
    for x, outputs in zip(texts, results, strict=True):
        np.testing.assert_array_equal(outputs["each"], x, strict=True)
        np.testing.assert_array_equal(outputs["sum"], x.sum(axis=1), strict=True)
    statistics = engine.statistics()
    assert statistics.replays == statistics.executions - 2  # 17 and 18 are past the last bucket.
    assert {e.shapes["x"][1] for e in logged(harness, log, GraphCaptured)} == {8, 16}
    with pytest.raises(InvalidInput, match="must agree on axis 1"):
        await engine.infer({"x": texts[2], "mask": np.ones((1, 5), "i")})


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        (LengthBuckets(1, (8, 64), {"x": 0, "mask": 0}), "bucket 64 is outside"),
        (LengthBuckets(1, (8,), {"z": 0}), r"name \['z'\]"),
        (LengthBuckets(2, (8,), {"x": 0}), "axis 2 of input 'x' is not dynamic"),
        (LengthBuckets(1, (8,), {"x": 0, "mask": 0.5}), "does not fit 'mask'"),
        (LengthBuckets(1, (8,), {"x": 0, "mask": 2**70}), "does not fit 'mask'"),
        (LengthBuckets(1, (8,), {"x": -1e39, "mask": 0}), "does not fit 'x'"),
        (LengthBuckets(1, (8,), {"x": 0, "mask": 0}, ["sum"]), "'sum' cannot be cut back"),
    ],
)
async def test_wrong_length_buckets_are_refused_at_load(dry, tmp_path, buckets, message):
    with pytest.raises(InvalidInput, match=message):
        await dry.load(save(tmp_path, TEXT), TEXT_SHAPES, lengths=buckets)


@pytest.mark.both_loops
async def test_a_full_queue_refuses_at_once_and_recovers(dry, double, paused):
    engine = await dry.load(double, ROWS, lanes=1, max_queue=2)
    async with anyio.create_task_group() as tasks:
        with paused():
            for _ in range(3):
                tasks.start_soon(engine.infer, {"x": rows(1)})
            await until(lambda: engine.statistics().queued == 2)
            with pytest.raises(Overloaded, match="2 requests are waiting"):
                await engine.infer({"x": rows(1)})
    await engine.infer({"x": rows(1)})
    assert (engine.statistics().requests, engine.statistics().overloaded) == (4, 1)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 20])
@pytest.mark.parametrize("on_device", [False, True])
async def test_an_example_of_any_number_of_rows_warms_every_size(harness, double, count, on_device):
    engine, x = await harness.load(double, max_batch=8, lanes=1), rows(count)
    example = (await engine.infer({"x": x}, device_outputs=on_device))["y"]
    before = engine.statistics()
    await engine.warmup({"x": example})
    np.testing.assert_array_equal((await engine.infer({"x": example}))["y"], 4 * x)
    after = engine.statistics()
    assert after.replays - before.replays == after.executions - before.executions


async def test_a_staged_batch_that_falls_in_a_small_bucket_keeps_no_input_alive(dry, tmp_path):
    wide = save(tmp_path, "d (float[n, 160000] x) => (float[n, 160000] y) { y = Add(x, x) }")
    engine, sent = await dry.load(wide, max_batch=8, lanes=1, graphs=1), []

    async def ask(count):
        sent.append(weakref.ref(x := np.full((count, 160000), count, "f")))
        assert ((await engine.infer({"x": x}))["y"] == 2 * count).all()

    for _ in range(5):
        await ask(8)
    for _ in range(3):
        assert not any(await gather(*map(ask, [6, 3] * 10)))
    await engine.aclose()
    gc.collect()
    assert not any(reference() is not None for reference in sent)
