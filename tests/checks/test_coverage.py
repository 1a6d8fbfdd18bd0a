"""The trials span what a model can be sent: each place, each size, each id and each magnitude."""

import numpy as np
import pytest

import trt_async
from tests.checks.test_soundness import OTHER_ROWS, PLACE, PLACES, ROW_COUNT, SIZE, model
from tests.models import rows, save
from tests.support import gather, logged
from trt_async import InvalidModel, LengthBuckets
from trt_async.backends.dry_run.backend import DryRunBackend
from trt_async.backends.dry_run.model import DryRunModel
from trt_async.backends.dry_run.reference import open_reference
from trt_async.events import CacheUsed, Declined, GraphEvicted
from trt_async.execution.instance import Instance
from trt_async.models.dataflow import Dataflow

TABLE = np.random.default_rng(0).normal(size=(1000, 4)).astype("f")


def refused(cause):
    return pytest.raises(InvalidModel, match=f"'y' cannot be batched: .* depends on {cause}")


@pytest.mark.parametrize("place", [0, 4, 17, 31])
async def test_each_place_of_the_largest_batch_is_tried(harness, tmp_path, place):
    body = f"{PLACES}  bad = Equal(column, place)  minus = Neg(x)  y = Where(bad, minus, x)"
    with refused(PLACE):
        await harness.load(model(tmp_path, body, place=np.array(place)), max_batch=32)


@pytest.mark.parametrize("size", [2, 8, 24])
async def test_each_size_of_batch_is_tried(dry, tmp_path, size):
    body = f"{ROW_COUNT}  bad = Equal(n, size)  minus = Neg(x)  y = Where(bad, minus, x)"
    with refused(SIZE):
        await dry.load(model(tmp_path, body, size=np.array(size)), max_batch=24)


async def test_a_detector_that_fills_only_its_first_rows_is_refused(dry, tmp_path):
    """It finds nothing in noise, and in the example it finds one thing of the 300 that it could."""
    body = f"""{PLACES}  traced = Less(column, four)  gap = Sub(x, object)
        far = ReduceL2(gap, second)  near = Less(far, tiny)  found = And(near, traced)
        score = Cast <to = 1> (found)  y = Mul(score, best)"""
    thing, best = rows(1, seed=5), np.eye(1, 300, dtype="f")
    signature = "(float[n, 4] x) => (float[n, 300] y)"
    path = model(tmp_path, body, signature, four=np.array(4), object=thing, best=best)
    with pytest.raises(InvalidModel, match=r"outputs never change.*example="):
        await dry.load(path, max_batch=32)
    example = {"x": np.concatenate([rows(3), thing])}
    with refused(PLACE):
        await dry.load(path, max_batch=32, example=example)
    assert (await dry.load(path, max_batch=4, example=example)).ready


@pytest.mark.parametrize("example", [None, {"x": rows(2)}])
@pytest.mark.parametrize(
    "body",
    [
        # A floor 80 dB under the loudest row.
        "power = Mul(x, x)  top = ReduceMax(power)  floor = Mul(top, decibels)  "
        "kept = Max(power, floor)  y = Log(kept)",
        # A branch that is taken if any row is silent.
        "size = ReduceL1(x, second)  least = ReduceMin(size)  silent = Equal(least, nothing)  "
        "minus = Neg(x)  y = Where(silent, minus, x)",
    ],
)
async def test_silence_and_rows_of_very_different_sizes_are_tried(harness, tmp_path, body, example):
    numbers = {"decibels": np.array(1e-8, "f"), "nothing": np.array(0, "f")}
    with refused(OTHER_ROWS):
        await harness.load(model(tmp_path, body, **numbers), max_batch=8, example=example)


async def test_the_last_id_of_a_table_is_tried(harness, tmp_path):
    body = """found = Gather(table, x)  top = ReduceMax(x)  special = Equal(top, last)
        minus = Neg(found)  y = Where(special, minus, found)"""
    path = model(tmp_path, body, "(int64[n] x) => (float[n, 4] y)", table=TABLE, last=np.array(999))
    with refused(OTHER_ROWS):
        await harness.load(path, max_batch=8, example={"x": np.array([5, 6])})


async def test_an_example_of_another_shape_adds_to_the_opt_shape(dry, tmp_path):
    body = """size = Shape <start = 1> (x)  long = Greater(size, one)  mean = ReduceMean(x, first)
        leaked = Add(x, mean)  y = Where(long, leaked, x)"""
    path = model(tmp_path, body, "(float[n, t] x) => (float[n, t] y)")
    with refused(OTHER_ROWS):
        await dry.load(path, max_batch=4, axes={"t": (1, 8, 8)}, example={"x": rows(2)[:, :1]})


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("y = Gather(table, x)", 1000),
        ("y = Gather <axis = -1> (table, x)", 4),
        ("i = Cast <to = 6> (x)  j = Transpose(i)  t = Identity(table)  y = Gather(t, j)", 1000),
        ("a = Gather(table, x)  b = Gather(small, x)  y = Add(a, b)", 2),
        ("c = Constant <value = float[3] {1, 2, 3}> ()  y = Gather(c, x)", 3),
        ("i = Mul(x, x)  y = Cast <to = 1> (i)", np.inf),
        # These may reach memory in ways that the size of no table bounds.
        ("i = Add(x, x)  y = Gather(table, i)", 0),
        ("a = Gather(table, x)  y = ScatterElements(a, x, a)", 0),
        ("y = Expand(table, x)", 0),
        ("f = Cast <to = 1> (x)  g = Sqrt(f)  i = Cast <to = 7> (g)  y = Gather(table, i)", 0),
        (
            "i = If (c) <then_branch = a () => (int64[2] p) { p = Identity(x) }, "
            "else_branch = b () => (int64[2] q) { q = Neg(x) }>  y = Gather(table, i)",
            0,
        ),
    ],
)
def test_integers_are_only_as_large_as_is_known_to_be_safe(tmp_path, body, limit):
    text = f"m (int64[2] x) => (float y) {{ {body} }}"
    path = save(tmp_path, text, table=TABLE, small=TABLE[:2])
    assert Dataflow(path).limit("x") == limit


@pytest.mark.parametrize(
    ("declared", "body", "is_small"),
    [
        ("float", "i = Cast <to = 7> (x)", True),
        ("float", "c = Ceil(x)  i = Cast <to = 7> (c)", True),
        ("int8", "j = Cast <to = 7> (x)  i = Add(j, j)", True),
        ("float", "s = Sigmoid(x)  i = Cast <to = 7> (s)", False),
        ("float", "b = Cast <to = 9> (x)  i = Cast <to = 7> (b)", False),
        ("float", "top, j = TopK(x, second)  i = Cast <to = 7> (j)", False),
        ("int8", "j = Cast <to = 7> (x)  k = Greater(j, one)  i = Cast <to = 7> (k)", False),
    ],
)
async def test_an_input_that_is_cast_to_an_index_stays_small(
    dry, tmp_path, monkeypatch, declared, body, is_small
):
    compute, sent = DryRunModel.compute, []

    def watched(self, inputs):
        sent.extend(inputs["x"].ravel().tolist())
        return compute(self, inputs)

    monkeypatch.setattr(DryRunModel, "compute", watched)
    signature = f"({declared}[n, 3] x) => (float[n, k, 4] y, {declared}[n, 3] z)"
    path = model(tmp_path, f"{body}  y = Gather(table, i)  z = Identity(x)", signature, table=TABLE)
    await dry.load(path, max_batch=2)
    assert (min(sent) >= 0 and max(sent) <= 4) == is_small


async def test_a_mask_may_mark_what_to_leave_out(dry, tmp_path):
    signature = "(float[n, 4] x, bool[n, 4] padding_mask) => (float[n, 4] y)"
    body = "h = Where(padding_mask, never, x)  y = Softmax(h)"
    path = model(tmp_path, body, signature, never=np.array(-np.inf, "f"))
    assert (await dry.load(path, max_batch=2)).ready


async def test_a_masked_image_is_no_mask(dry, tmp_path):
    signature = "(float[n, 4] masked) => (float[n, 4] y)"
    body = "low = ReduceMin(masked)  under = Less(low, floor)  y = Where(under, floor, masked)"
    with refused(OTHER_ROWS):
        await dry.load(model(tmp_path, body, signature, floor=np.array(-1, "f")), max_batch=2)


async def test_made_up_lengths_reach_the_padding(dry, tmp_path):
    """Each position takes in the next one, and only then are those past the length zeroed."""
    body = """t = Shape <start = 1> (x)  end = Squeeze(t)  at = Range(zero, end, one)
        each = Unsqueeze(lengths, second)  real = Less(at, each)  f = Cast <to = 1> (real)
        raised = Exp(x)  following = Pad(raised, shift)  y = Mul(following, f)"""
    signature = "(float[n, t] x, int64[n] lengths) => (float[n, t] y)"
    path = model(tmp_path, body, signature, shift=np.array([0, -1, 0, 1]))
    with pytest.raises(InvalidModel, match="the fill changes output 'y'"):
        await dry.load(path, lengths=LengthBuckets(1, [8], {"x": 0}), **TEXTS)


POOLED = """e = Gather(table, x)  pad = Equal(x, padding)  real = Not(pad)  f = Cast <to = 1> (real)
    m = Unsqueeze(f, third)  w = Mul(e, m)  s = ReduceSum <keepdims = 0> (w, second)
    c = ReduceSum <keepdims = 0> (m, second)  y = Div(s, c)"""
TEXTS = {"max_batch": 4, "axes": {"t": (1, 8, 32)}}


@pytest.mark.parametrize("padding", [0, 1, 999])
async def test_the_fill_has_to_be_the_id_that_the_model_ignores(harness, tmp_path, padding):
    numbers = {"table": TABLE, "padding": np.array(padding), "third": np.array([2])}
    path = model(tmp_path, POOLED, "(int64[n, t] x) => (float[n, 4] y)", **numbers)
    with pytest.raises(InvalidModel, match="the fill changes output 'y'"):
        await harness.load(path, lengths=LengthBuckets(1, [8], {"x": int(not padding)}), **TEXTS)
    engine = await harness.load(path, lengths=LengthBuckets(1, [8], {"x": padding}), **TEXTS)
    y = (await engine.infer({"x": np.array([[5, 7, 900]])}))["y"]
    np.testing.assert_allclose(y[0], TABLE[[5, 7, 900]].mean(0), rtol=1e-5)


@pytest.mark.parametrize(
    "condition",
    [
        "bad = Equal(size, sixteen)",
        # Only one position of padding, which is how a model that drops the last one shows.
        "pads = Equal(x, nothing)  f = Cast <to = 7> (pads)  c = ReduceSum(f, second)  "
        "bad = Equal(c, one)",
    ],
)
async def test_each_bucket_is_tried_with_much_padding_and_with_little(dry, tmp_path, condition):
    body = f"size = Shape <start = 1> (x)  {condition}  minus = Neg(x)  y = Where(bad, minus, x)"
    numbers = {"sixteen": np.array(16), "nothing": np.array(0, "f")}
    path = model(tmp_path, body, "(float[n, t] x) => (float[n, t] y)", **numbers)
    lengths = LengthBuckets(1, [8, 16, 32], {"x": 0})
    with pytest.raises(InvalidModel, match="the fill changes output 'y'"):
        await dry.load(path, lengths=lengths, example={"x": rows(2)}, **TEXTS)


async def test_a_fill_trial_whose_outputs_never_change_has_shown_nothing(dry, tmp_path):
    body = "mean = ReduceMean(x, second)  over = Greater(mean, huge)  y = Cast <to = 1> (over)"
    path = model(tmp_path, body, "(float[1, t] x) => (float[1, 1] y)")
    with pytest.raises(InvalidModel, match=r"lengths cannot be shown .* outputs never change"):
        await dry.load(path, axes=TEXTS["axes"], lengths=LengthBuckets(1, [8], {"x": 0}))


async def test_an_examples_lengths_follow_it_to_each_bucket(dry, tmp_path):
    body = """t = Shape <start = 1> (x)  end = Squeeze(t)  at = Range(zero, end, one)
        each = Unsqueeze(lengths, second)  real = Less(at, each)  f = Cast <to = 1> (real)
        raised = Exp(x)  kept = Mul(raised, f)  y = ReduceSum(kept, second)"""
    path = model(tmp_path, body, "(float[n, t] x, int64[n] lengths) => (float[n, 1] y)")
    example = {"x": np.ones((2, 20), "f"), "lengths": np.array([20, 11])}
    lengths = LengthBuckets(1, [8, 32], {"x": 0})
    engine = await dry.load(path, lengths=lengths, example=example, **TEXTS)
    np.testing.assert_allclose((await engine.infer(example))["y"], [[20 * np.e], [11 * np.e]], 1e-5)


@pytest.fixture
def miscomputed(monkeypatch):
    """Alter what the backend computes, as other kernels would. The reference stays right."""

    def patch(change):
        compute = DryRunModel.compute

        def altered(self, inputs):
            outputs = compute(self, inputs)
            return change(outputs) if hasattr(self, "weights") else outputs

        monkeypatch.setattr(DryRunModel, "compute", altered)
        monkeypatch.setattr(DryRunBackend, "reference", lambda _, *model: open_reference(*model))

    return patch


async def test_a_fault_of_the_librarys_is_not_blamed_on_the_model(dry, tmp_path, miscomputed):
    miscomputed(lambda outputs: {"y": outputs["y"] + np.roll(outputs["y"], 1, 0) / 1000})
    with pytest.raises(InvalidModel, match=r"computes this model wrongly: .*not at fault"):
        await dry.load(model(tmp_path, "y = Neg(x)"), max_batch=8)
    with pytest.raises(InvalidModel, match=r"^output 'y' cannot be batched.*treats each row alone"):
        await dry.load(model(tmp_path, "y = CumSum(x, zero)"), max_batch=8)


async def test_a_batch_that_there_was_no_memory_to_try_is_not_run(dry, double, log, monkeypatch):
    try_out = Instance.try_out

    def short(instance, layout, call, phase):
        if layout.shapes["x"][0] > 4:
            raise trt_async.OutOfMemory("no room")
        try_out(instance, layout, call, phase)

    with monkeypatch.context() as patch:
        patch.setattr(Instance, "try_out", short)
        engine = await dry.load(double, max_batch=16)
    assert (await engine.infer({"x": rows(16)}))["y"].tolist() == (rows(16) * 2).tolist()
    assert list(engine.statistics().batches) == [4]
    assert "more than 4 rows" in logged(dry, log, Declined)[0].reason

    engine = await dry.load(double, max_batch=16)
    await engine.infer({"x": rows(16)})
    assert list(engine.statistics().batches) == [16]
    assert "hit" not in {event.outcome for event in logged(dry, log, CacheUsed)}


async def test_a_graph_whose_shapes_do_not_hold_for_other_values_is_given_up(dry, tmp_path, log):
    text = "m (float[3, 2, 2] x, int64[1] axes) => (float[3, 2, 1] y) { y = ReduceSum(x, axes) }"
    engine, x = await dry.load(save(tmp_path, text)), np.arange(12, dtype="f").reshape(3, 2, 2)
    await engine.warmup()
    axes = [1, 2, 0] * 20
    answers = await gather(*(engine.infer({"x": x, "axes": np.array([axis])}) for axis in axes))
    for axis, outputs in zip(axes, answers, strict=True):
        np.testing.assert_array_equal(outputs["y"], x.sum(axis, keepdims=True), strict=True)
    assert "depends on the data" in logged(dry, log, Declined)[0].reason
    assert logged(dry, log, GraphEvicted)
    assert engine.statistics().graphs == 0
