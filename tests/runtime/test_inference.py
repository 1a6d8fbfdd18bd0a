"""The contract of ``infer``, on both backends."""

import ml_dtypes
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.support import during_captures, gather, logged
from trt_async import InferenceError, InvalidInput, InvalidType
from trt_async.backends.dry_run.model import DryRunContext, DryRunModel
from trt_async.events import Declined, GraphCaptured, Inferred, OutputRequested, Submitted

pytestmark = pytest.mark.usefixtures("patient")

SUBTRACT = "subtract (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Sub(a, b) }"
BOTH = {"a": ROWS["x"], "b": ROWS["x"]}


@pytest.mark.both_loops
async def test_hundreds_of_concurrent_requests_each_get_their_own_answer(harness, double):
    engine = await harness.load(double, ROWS)
    inputs = [rows(1 + seed % 3, seed) for seed in range(300)]
    for _ in range(2):  # Once cold, and once on every lane's graphs.
        results = await gather(*(engine.infer({"x": x}) for x in inputs))
        for x, outputs in zip(inputs, results, strict=True):
            np.testing.assert_array_equal(outputs["y"], x + x)
        await engine.warmup(*({"x": x} for x in inputs[:3]))
    assert engine.statistics().lanes == 8
    assert engine.statistics().replays >= 300


async def test_inputs_bind_by_name_whatever_their_order_and_memory_layout(harness, tmp_path):
    engine = await harness.load(save(tmp_path, SUBTRACT), BOTH)
    a, b = rows(3, 1), rows(3, 2)
    read_only = a.copy()
    read_only.flags.writeable = False
    spellings = [
        np.asfortranarray(a),
        np.repeat(a, 2, axis=1)[:, ::2],
        a[::-1].copy()[::-1],
        a.astype(">f4"),
        read_only,
    ]
    for spelling in spellings * 2:  # Enough to take both the plain path and the graph.
        np.testing.assert_array_equal((await engine.infer({"b": b, "a": spelling}))["y"], a - b)
    assert engine.statistics().replays


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"a": rows(1)}, InvalidInput, r"missing \['b'\]; expected \['a', 'b'\]"),
        ({"a": rows(1), "b": rows(1), "c": rows(1)}, InvalidInput, r"unknown \['c'\]"),
        ([rows(1), rows(1)], InvalidType, r"a list, expected a dict of \['a', 'b'\]"),
        ({"a": rows(1), "b": np.ones((1, 4))}, InvalidType, "'b'.* float64, expected float32"),
        ({"a": rows(1), "b": [[1.0] * 4]}, InvalidType, "'b' is a list"),
        ({"a": rows(1), "b": rows(1)[0]}, InvalidInput, r"'b'.*\(4,\), expected \(1, 4\) to"),
        ({"a": rows(17), "b": rows(17)}, InvalidInput, r"\(17, 4\), expected .* to \(16, 4\)"),
        ({"a": rows(2), "b": rows(3)}, InvalidInput, "do not go together"),
    ],
)
async def test_a_bad_request_between_two_good_ones_is_named_and_harms_neither(
    harness, tmp_path, log, inputs, error, message
):
    engine = await harness.load(save(tmp_path, SUBTRACT), BOTH)
    good = {"a": rows(2, 1), "b": rows(2, 2)}
    before = await engine.infer(good)
    submitted = len(logged(harness, log, Submitted))
    with pytest.raises(error, match=message):
        await engine.infer(inputs)
    assert len(logged(harness, log, Submitted)) == submitted
    for outputs in (before, await engine.infer(good)):
        np.testing.assert_array_equal(outputs["y"], good["a"] - good["b"])


async def test_every_type_goes_in_and_comes_out(harness, tmp_path):
    types = {
        "bool": np.bool_,
        "uint8": np.uint8,
        "int8": np.int8,
        "int32": np.int32,
        "int64": np.int64,
        "float16": np.float16,
        "bfloat16": ml_dtypes.bfloat16,
        "float": np.float32,
    }
    text = "types ({}) => ({}) {{ {} }}".format(
        ", ".join(f"{name}[5] in_{name}" for name in types),
        ", ".join(f"{name}[5] out_{name}" for name in types),
        " ".join(f"out_{name} = Identity(in_{name})" for name in types),
    )
    engine = await harness.load(save(tmp_path, text))
    for shift in range(5):
        inputs = {f"in_{name}": (np.arange(5) * shift).astype(t) for name, t in types.items()}
        outputs = await engine.infer(inputs)
        for name, dtype in types.items():
            assert outputs[f"out_{name}"].dtype == engine.outputs[f"out_{name}"].dtype == dtype
            assert outputs[f"out_{name}"].tobytes() == inputs[f"in_{name}"].tobytes()


@pytest.mark.both_loops
async def test_results_outlive_later_requests_and_the_harness(backend, double):
    async with trt_async.open_harness(backend=backend) as harness:
        engine = await harness.load(double, ROWS)
        results = [await engine.infer({"x": rows(3, seed)}) for seed in range(8)]
    for seed, outputs in enumerate(results):
        assert outputs["y"].flags.owndata
        np.testing.assert_array_equal(outputs["y"], 2 * rows(3, seed))


async def test_the_profile_is_chosen_from_the_shapes(harness, double):
    profiles = [{"x": ((1, 4), (1, 4), (2, 4))}, {"x": ((8, 4), (8, 4), (16, 4))}]
    engine = await harness.load(double, profiles)
    for seed, count in enumerate([1, 12, 1] * 4):
        x = rows(count, seed)
        np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
    with pytest.raises(InvalidInput, match=r"\(1, 4\) to \(2, 4\) or \(8, 4\) to \(16, 4\)"):
        await engine.infer({"x": rows(5)})


async def test_the_values_of_a_shape_tensor_decide_the_output_shape(harness, tmp_path):
    text = "spread (float[1, 1] x, int64[2] size) => (float[h, w] y) { y = Expand(x, size) }"
    engine = await harness.load(save(tmp_path, text), {"size": ((1, 1), (2, 2), (8, 8))})
    assert engine.inputs["size"].is_shape_tensor
    for value, size in enumerate([(2, 3), (3, 2)] * 5):
        x = np.full((1, 1), value, np.float32)
        outputs = await engine.infer({"x": x, "size": np.array(size)})
        np.testing.assert_array_equal(outputs["y"], np.full(size, value, np.float32), strict=True)
    assert engine.statistics().replays
    with pytest.raises(InvalidInput, match=r"'size' has the values \(9, 1\)"):
        await engine.infer({"x": x, "size": np.array([9, 1])})


async def test_an_empty_output_has_the_right_rank_and_type(harness, double):
    engine = await harness.load(double, {"x": ((0, 4), (2, 4), (4, 4))})
    for count in (0, 2, 0, 0, 0, 0):
        outputs = await engine.infer({"x": rows(count)})
        np.testing.assert_array_equal(outputs["y"], 2 * rows(count), strict=True)


async def test_scalars_go_in_and_come_out(harness, tmp_path):
    engine = await harness.load(save(tmp_path, "square (float x) => (float y) { y = Mul(x, x) }"))
    for value in range(6):
        y = (await engine.infer({"x": np.float32(value)}))["y"]
        assert (type(y), y.shape, y) == (np.ndarray, (), value**2)


async def test_data_dependent_outputs_take_the_plain_path_and_the_log_says_why(dry, tmp_path, log):
    text = "where (float[6] x) => (int64[1, found] y) { y = NonZero(x) }"
    engine = await dry.load(save(tmp_path, text))
    for count in (2, 0, 6, 1, 0, 3):
        outputs = await engine.infer({"x": (np.arange(6) < count).astype(np.float32)})
        np.testing.assert_array_equal(outputs["y"], np.arange(count)[None], strict=True)
    assert engine.statistics().replays == 0
    assert ["depends on the data" in e.reason for e in logged(dry, log, Declined)] == [True]


@pytest.mark.parametrize(
    ("shape", "message"), [((-1, 4), "negative"), ((4096, 4), "needs"), (None, "no shape")]
)
async def test_a_wrong_notified_shape_is_an_error(double, monkeypatch, shape, message):
    notify = trt_async.owners.OutputOwner.notify_shape
    monkeypatch.setattr(
        trt_async.owners.OutputOwner,
        "notify_shape",
        lambda self, name, true: shape and notify(self, name, shape),
    )
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(double, ROWS)
        with pytest.raises(InferenceError, match=message):
            await engine.infer({"x": rows(1)})


@pytest.mark.parametrize("mebibytes", [31.9, 96])
async def test_a_first_output_around_32_mib_is_right(harness, double, mebibytes):
    count = int(mebibytes * 2**20 / 16)
    engine = await harness.load(double, {"x": ((1, 4), (count, 4), (count, 4))})
    x = rows(count)
    for _ in range(5):
        assert np.array_equal((await engine.infer({"x": x}))["y"], x + x)
    assert engine.statistics().replays


@pytest.mark.both_loops
async def test_a_recurring_shape_gets_a_graph_and_a_replay_logs_no_callback(harness, double, log):
    engine = await harness.load(double, ROWS)
    for seed in range(10):
        await engine.infer({"x": rows(2, seed)})
    assert [e.path for e in logged(harness, log, Inferred)] == ["enqueue"] * 3 + ["replay"] * 7
    assert [e.kind for e in logged(harness, log, OutputRequested)] == ["reallocate", "notify"] * 3
    assert engine.statistics().lanes == 1


async def test_graphs_stay_right_when_the_buffers_grow_under_them(harness, double):
    engine = await harness.load(double, {"x": ((1, 4), (2, 4), (9000, 4))}, lanes=1)
    for seed, count in enumerate([2] * 4 + [3000] * 4 + [9000, 2, 3000, 2]):
        x = rows(count, seed)
        np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
    assert engine.statistics().graphs == 2


async def test_shapes_in_equal_use_do_not_evict_each_other(harness, double, log):
    engine = await harness.load(double, ROWS, graphs=2, lanes=1)
    for count in [1, 2, 3, 4] * 100:
        np.testing.assert_array_equal(
            (await engine.infer({"x": rows(count)}))["y"], 2 * rows(count)
        )
    assert engine.statistics().graphs == len(logged(harness, log, GraphCaptured)) == 2
    assert [e.reason for e in logged(harness, log, Declined)] == [
        "the cache is full, with 2 shapes"
    ]


async def test_a_failed_capture_is_ended_and_falls_back_to_a_plain_enqueue(
    harness, double, log, monkeypatch
):
    def spoil():
        raise InferenceError("spoilt")

    during_captures(monkeypatch, harness, spoil)
    engine = await harness.load(double, ROWS)
    for seed in range(10):
        x = rows(2, seed)
        np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
    assert engine.statistics().replays == 0
    assert [e.reason for e in logged(harness, log, Declined)] == [
        "CUDA cannot capture this model: spoilt"
    ]


@pytest.mark.parametrize("max_batch", [None, 4])
@pytest.mark.parametrize("device_outputs", [False, True])
async def test_an_input_that_is_also_an_output_is_right_under_its_own_name(
    harness, tmp_path, max_batch, device_outputs
):
    text = "m (float[n, 4] x, float[n, 4] s) => (float[n, 4] y, float[n, 4] s) { y = Add(x, s) }"
    engine = await harness.load(save(tmp_path, text), dict.fromkeys("xs", ROWS["x"]), max_batch)
    assert (list(engine.inputs), list(engine.outputs)) == (["x", "s"], ["y", "s"])
    for seed in range(100):
        x, s = rows(3, seed), rows(3, seed + 100)
        outputs = await engine.infer({"x": x, "s": s}, device_outputs=device_outputs)
        y, same = (outputs[name].numpy() if device_outputs else outputs[name] for name in "ys")
        np.testing.assert_array_equal(y, x + s)
        np.testing.assert_array_equal(same, s)
    assert engine.statistics().replays > 90


async def test_a_loop_is_right_whatever_its_count_and_shape(harness, tmp_path):
    text = """repeat (float[n, 4] x, int64 count) => (float[n, 4] y) {
        y = Loop(count, yes, x) <
            body = step (int64 i, bool c, float[n, 4] v) => (bool d, float[n, 4] w) {
            d = Identity(c)  w = Add(v, v) }> }"""
    engine = await harness.load(save(tmp_path, text, yes=np.array(True)), ROWS)
    for turn in range(30):
        x, count = rows(1 + turn % 3, turn), np.int64(turn % 2 * (1 + turn % 4))
        np.testing.assert_array_equal(
            (await engine.infer({"x": x, "count": count}))["y"], x * 2 ** int(count)
        )


async def test_where_each_shape_needs_a_context_a_lane_keeps_the_latest(dry, double, monkeypatch):
    def bind(context, shapes, addresses):
        seen.setdefault(context, set()).add(shapes["x"])
        real(context, shapes, addresses)

    seen, real = {}, DryRunContext.bind
    monkeypatch.setattr(DryRunModel, "context_for_each_shape", True)
    monkeypatch.setattr(DryRunContext, "bind", bind)
    engine = await dry.load(double, axes={"n": (1, 1, 64)}, graphs=0)
    for count in [count for other in range(2, 30) for count in (1, other)] + [29, 2]:
        np.testing.assert_array_equal(
            (await engine.infer({"x": rows(count)}))["y"], 2 * rows(count)
        )
    assert list(seen.values()) == [{(n, 4)} for n in [*range(1, 30), 2]]
    assert len(engine._served.replica.instances[0]._plain.kept) == 16
