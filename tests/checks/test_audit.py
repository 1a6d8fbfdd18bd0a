"""What the audit catches, how soon, and what it lets pass."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.audited import (
    RARE,
    ROW_FAULTS,
    TEXTS,
    answer_to,
    leaky,
    mixed,
    of_rows,
    rare_row,
    text,
    together,
    unmasked,
)
from tests.models import ROWS, rows, save
from tests.support import gather, logged, settled
from trt_async.backends.dry_run.model import DryRunContext
from trt_async.checks.probe import Scale
from trt_async.checks.samples import is_float
from trt_async.checks.suspects import Judge
from trt_async.events import Audited, GraphCaptured, Inferred, Mismatched, Submitted
from trt_async.execution import contexts
from trt_async.execution.instance import Instance
from trt_async.scheduling import audits
from trt_async.tensors.dlpack import Borrowed


@pytest.fixture
async def failing(backend, log):
    """A harness whose log must fail the answers gate, and no other."""
    async with trt_async.open_harness(log, backend=backend) as harness:
        yield harness
    assert trt_async.check(log) == harness.report()
    gates = harness.report().runs[0].gates
    assert [name for name, gate in gates.items() if gate.verdict == "failed"] == ["answers"]


def gate(harness):
    return harness.report().runs[0].gates["answers"]


@pytest.mark.parametrize("graphs", [None, 0])
@pytest.mark.parametrize("fault", ["others", "itself"])
async def test_rows_that_depend_on_each_other_get_no_wrong_answer(
    failing, log, tmp_path, fault, graphs
):
    engine = await failing.load(leaky(tmp_path, fault), max_batch=8, graphs=graphs)
    inputs = mixed(40, rare=range(3, 40, 4))
    for x, outputs in zip(inputs, await together(engine, inputs), strict=True):
        assert_array_equal(outputs["y"], x)
    finding = gate(failing).findings[0]
    assert "output 'y' of rows.onnx changed with the other rows of its batch" in finding.message
    assert {len(event.requests) for event in logged(failing, log, Inferred)} == {1}
    assert engine.statistics().requests == failing.report().requests.answered == 40


async def test_without_the_audit_those_answers_are_wrong(harness, tmp_path):
    engine = await harness.load(leaky(tmp_path), max_batch=8, audit=False)
    answers = await together(engine, inputs := mixed(8))
    assert_array_equal(answers[0]["y"], inputs[0] + 1)
    assert gate(harness).verdict == "not-applicable"


async def test_a_lone_request_is_not_taken_for_alone_among_its_own_copies(failing, tmp_path):
    engine = await failing.load(leaky(tmp_path, "itself"), max_batch=8)
    assert_array_equal((await engine.infer({"x": rare_row()}))["y"], rare_row())


async def test_the_one_harmed_request_of_a_large_first_batch_is_found(
    failing, tmp_path, monkeypatch
):
    monkeypatch.setattr(audits, "FIRST_SECONDS", 1e6)  # However slow this machine is.
    engine = await failing.load(leaky(tmp_path), max_batch=64)
    inputs = mixed(64, rare=set(range(64)) - {41})
    assert_array_equal((await together(engine, inputs))[41]["y"], inputs[41])


async def test_it_is_found_if_the_output_is_a_label(failing, tmp_path, monkeypatch):
    monkeypatch.setattr(audits, "FIRST_SECONDS", 1e6)
    body = f"{ROW_FAULTS['others']}  sum = Add(x, leak)  y = Greater(sum, far)"
    path = of_rows(tmp_path, body, "bool[n, 4]", far=np.float32(50))
    engine, inputs = await failing.load(path, max_batch=32), [rare_row()] * 32
    inputs[21] = np.full((1, 4), 49.5, "f")
    assert not (await together(engine, inputs))[21]["y"].any()


@pytest.mark.parametrize(("culprit", "victim"), [(0, 31), (31, 0), (7, 8)])
async def test_harm_that_needs_one_rare_row_to_meet_another_is_found(
    failing, tmp_path, monkeypatch, culprit, victim
):
    monkeypatch.setattr(audits, "FIRST_SECONDS", 1e6)
    body = """any = ReduceMax(flag, first)  odd = Equal(x, other)  prone = Cast <to = 1> (odd)
        big = Mul(prone, rare)  leak = Mul(any, big)  y = Add(x, leak)"""
    engine = await failing.load(of_rows(tmp_path, body, other=np.float32(55)), max_batch=32)
    inputs = mixed(32, rare=[culprit])
    inputs[victim][0, 1] = 55
    assert_array_equal((await together(engine, inputs))[victim]["y"], inputs[victim])


async def test_a_large_first_batch_is_copied_once_for_all_its_runs(
    harness, log, tmp_path, monkeypatch
):
    monkeypatch.setattr(audits, "FIRST_SECONDS", 1e6)
    body = f"m (float16[n, {1 << 16}] x) => (float16[n, 4] y) {{ y = Slice(x, start, end, axis) }}"
    path = save(tmp_path, body, start=np.array([0]), end=np.array([4]), axis=np.array([1]))
    engine, kinds, launch = await harness.load(path, max_batch=32, lanes=1), set(), Instance.launch

    def looking(instance, job, **how):
        kinds.update(type(tensor) for call, _, _ in job.parts for tensor in call.tensors)
        return launch(instance, job, **how)

    (inputs := harness.empty((32, 1, 1 << 16), "e"))[:] = np.arange(32)[:, None, None]
    monkeypatch.setattr(Instance, "launch", looking)
    assert [outputs["y"][0, 0] for outputs in await together(engine, inputs)] == list(range(32))
    (event,) = logged(harness, log, Audited)
    assert (event.requests, event.excused) == (32, 0)
    assert event.runs > 32
    assert kinds == {Borrowed}  # The GPU has read every row in place.


@pytest.mark.parametrize("count", [2, 8])
async def test_the_size_of_a_batch_is_varied_in_graphs_that_exist(failing, log, tmp_path, count):
    engine = await failing.load(leaky(tmp_path, "size"), max_batch=8, lanes=1)
    await engine.warmup()
    inputs = mixed(count, rare=[count - 1])
    assert_array_equal((await together(engine, inputs))[-1]["y"], inputs[-1])
    assert [event.cause for event in logged(failing, log, Mismatched)] == ["size"]


@pytest.mark.parametrize("max_batch", [None, 4])
@pytest.mark.parametrize(("length", "place"), [(1, 0), (5, 2), (11, 10), (20, 0), (31, 30)])
async def test_padding_that_matters_only_for_real_text_gets_no_wrong_answer(
    failing, tmp_path, max_batch, length, place
):
    options = TEXTS if max_batch else TEXTS | {"axes": {"t": (1, 8, 32), "n": (1, 1, 1)}}
    engine = await failing.load(unmasked(tmp_path), max_batch=max_batch, **options)
    inputs = [text(length, place), text(length), text(7, 1), text(16, 1), text(30, 1)]
    for x in inputs:
        outputs = await engine.infer({"x": x})
        assert outputs["y"].tolist() == answer_to(x)
        assert_array_equal(outputs["each"], x)
    (finding,) = gate(failing).findings
    assert "output 'y' of texts.onnx changed with its padding" in finding.message
    assert finding.request == 1


def lengths(*sizes):
    return TEXTS | {"lengths": trt_async.LengthBuckets(1, sizes, {"x": 0})}


@pytest.fixture
def new_shapes(monkeypatch):
    """The shapes that have run for the first time, and so were compiled, since it was cleared."""
    found, seen, bind = [], set(), contexts.bind

    def binding(context, loaded, layout, *buffers):
        found.extend({layout.shape} - seen)
        seen.add(layout.shape)
        return bind(context, loaded, layout, *buffers)

    monkeypatch.setattr(contexts, "bind", binding)
    monkeypatch.setattr("trt_async.execution.instance.bind", binding)
    return found


@pytest.mark.parametrize("length", [5, 20])
@pytest.mark.parametrize(
    "options",
    [lengths(32), lengths(32) | {"graphs": 0}, TEXTS | {"graphs": 0}, TEXTS | {"graphs": 1}],
    ids=["one length", "one length and no graph", "no graph", "one graph"],
)
async def test_padding_is_audited_with_no_graph_of_another_bucket(
    failing, log, tmp_path, new_shapes, options, length
):
    engine, x = await failing.load(unmasked(tmp_path), max_batch=2, **options), text(length, 1)
    new_shapes.clear()
    assert (await engine.infer({"x": x}))["y"].tolist() == answer_to(x)
    assert [event.cause for event in logged(failing, log, Mismatched)] == ["padding"]
    assert new_shapes == [(x.shape,)]  # That is the request's own, after the mismatch.


async def test_padding_is_audited_in_a_shape_that_the_load_did_not_prepare(failing, tmp_path):
    path = unmasked(tmp_path, "float[n, w] unused")
    axes = TEXTS["axes"] | {"w": (1, 2, 4)}
    engine, x = await failing.load(path, max_batch=2, **TEXTS | {"axes": axes}), text(5, 1)
    assert (await engine.infer({"x": x, "unused": rows(1)}))["y"].tolist() == answer_to(x)


async def test_the_last_bucket_is_audited_if_an_input_is_not_padded(failing, tmp_path, new_shapes):
    path, x = unmasked(tmp_path, "float[n, 4] unused", weight=1e4), text(7, 1)
    engine = await failing.load(path, max_batch=2, **lengths(4, 10) | {"axes": {"t": (1, 4, 10)}})
    new_shapes.clear()
    assert (await engine.infer({"x": x, "unused": rows(1)}))["y"].tolist() == answer_to(x, 1e4)
    assert new_shapes == [(x.shape, (1, 4))]


async def test_a_length_that_the_model_refuses_fails_no_request(dry, log, tmp_path, monkeypatch):
    def bind(context, shapes, addresses):
        if shapes["x"][1] == 31:
            raise trt_async.InvalidInput("the shapes do not go together")
        original(context, shapes, addresses)

    original = DryRunContext.bind
    monkeypatch.setattr(DryRunContext, "bind", bind)
    engine = await dry.load(unmasked(tmp_path, "float[n, 4] unused"), max_batch=2, **TEXTS)
    x = text(20)
    assert (await engine.infer({"x": x, "unused": rows(1)}))["y"].tolist() == answer_to(x)
    assert len(logged(dry, log, Audited)) == 1


async def test_no_further_length_is_prepared_without_the_audit(dry, tmp_path):
    engine = await dry.load(unmasked(tmp_path), max_batch=2, audit=False, **lengths(32))
    assert engine.statistics().graphs == 1


async def test_the_log_has_the_size_of_the_difference_and_no_value(failing, log, tmp_path):
    engine = await failing.load(unmasked(tmp_path), max_batch=4, **TEXTS)
    await engine.infer({"x": text(5, 0)})
    (event,) = logged(failing, log, Mismatched)
    assert (event.output, event.difference) == ("y", 100 * (16 - 8))
    assert 0 < event.tolerance < event.difference
    assert f"{RARE}.0" not in log.read_text()


@pytest.mark.parametrize("begins", [4, 8, 30, 100])
async def test_a_fault_that_begins_at_a_later_batch_is_caught_by_four_times_that(
    failing, tmp_path, begins
):
    engine = await failing.load(leaky(tmp_path), max_batch=4, lanes=1)
    for _ in range(begins - 1):
        await together(engine, mixed(4, rare=()))
    assert gate(failing).passed
    inputs, right = mixed(4), []
    while len(right) < 3 * begins + 2:
        right.append(((await together(engine, inputs))[0]["y"] == inputs[0]).all())
        if right[-2:] == [True, True]:
            break
    assert right == sorted(right)
    assert right[-2:] == [True, True]


async def test_a_sound_model_passes_and_its_audits_are_not_requests(harness, log, tmp_path):
    engine = await harness.load(unmasked(tmp_path), max_batch=4, lanes=1, **TEXTS)
    await engine.warmup()
    before = len(logged(harness, log, Submitted)), len(logged(harness, log, GraphCaptured))
    for length in (3, 9, 20):
        await together(engine, [text(length + more) for more in range(4)])
    found = logged(harness, log, Audited)
    assert [event.requests for event in found] == [4, 4, 4]
    assert min(event.comparisons for event in found) >= 3 * 4  # Neighbours, padding and size.
    work = [event.kind for event in logged(harness, log, Submitted)[before[0] :]]
    assert work == ["replay"] * (3 + sum(event.runs for event in found))
    assert len(logged(harness, log, GraphCaptured)) == before[1]
    counts = engine.statistics()
    assert (counts.requests, counts.executions, harness.report().requests.total) == (12, 3, 12)
    assert (gate(harness).verdict, gate(harness).notes) == ("passed", ("12 requests were audited",))


async def test_what_is_neither_joined_nor_padded_is_not_audited(harness, double):
    plain, batching = await harness.load(double, ROWS), await harness.load(double, max_batch=4)
    await batching.warmup()
    for engine, count in [(plain, 3), (batching, 1), (batching, 4), (batching, 8)]:
        await engine.infer({"x": rows(count)})
    assert gate(harness).verdict == "not-applicable"


async def test_no_step_of_a_sequence_is_run_twice(harness, tmp_path):
    body = "m (float[n, 4] x, float[n, 4] a) => (float[n, 4] y, float[n, 4] b) {{ {} }}"
    path = save(tmp_path, body.format("b = Add(a, x)  y = Identity(b)"))
    engine = await harness.load(path, max_batch=4, state={"a": "b"})

    async def count():
        async with engine.sequence() as sequence:
            ones = {"x": np.ones((1, 4), "f")}
            return [(await sequence.infer(ones))["y"][0, 0] for _ in range(3)]

    assert await gather(count(), count(), count()) == [[1, 2, 3]] * 3
    assert gate(harness).verdict == "not-applicable"


@pytest.mark.parametrize("option", ["debug", "profile"])
async def test_traces_and_profiles_are_of_the_callers_runs_alone(dry, double, option):
    engine = await dry.load(double, max_batch=4, **{option: True})
    await together(engine, mixed(4))
    assert gate(dry).verdict == "not-applicable"


async def test_audit_is_true_or_false(dry, double):
    with pytest.raises(trt_async.InvalidType, match="audit is True or False"):
        await dry.load(double, max_batch=4, audit="no")


# What must not fail the gate

ROUNDED = """size = Shape(x)  n = Gather(size, first)  number = Cast <to = 1> (n)
    error = Mul(number, slight)  scores = Add(x, error)"""


async def excused(harness, log, engine, inputs):
    await engine.warmup()
    for _ in range(audits.FIRST):
        await together(engine, inputs)
        await settled(engine)
    assert gate(harness).passed
    return sum(event.excused for event in logged(harness, log, Audited))


async def test_rounding_is_within_the_tolerance(dry, log, tmp_path):
    path = of_rows(tmp_path, f"{ROUNDED}  y = Identity(scores)", slight=np.float32(2e-6))
    assert not await excused(dry, log, await dry.load(path, max_batch=8), mixed(8, rare=()))
    assert 0 < max(event.share for event in logged(dry, log, Audited)) < 1


@pytest.mark.parametrize("tie", [[0.5, 0.5 - 6e-7, 0, 0], [0, -6e-7, -1, -1]])
async def test_a_tie_that_rounding_tips_is_no_fault(dry, log, tmp_path, tie):
    body = f"{ROUNDED}  y = ArgMax <axis = 1> (scores)"
    path = of_rows(tmp_path, body, "int64[n, 1]", slight=np.array([0, 1e-7, 0, 0], "f"))
    engine = await dry.load(path, max_batch=8)
    assert await excused(dry, log, engine, [np.array([tie], "f")] * 8)


@pytest.mark.parametrize("amount", ["one", "flag"])  # Always, or only where the load does not see.
async def test_a_random_model_is_no_fault(dry, log, tmp_path, amount):
    body = f"noise = RandomNormalLike(x)  some = Mul(noise, {amount})  y = Add(x, some)"
    engine = await dry.load(of_rows(tmp_path, body), max_batch=8)
    assert bool(await excused(dry, log, engine, mixed(8))) is (amount == "flag")


def confirmed(x, one, other, scale=None):
    """What the judge makes of two ways to run an input, on a GPU."""
    judge = Judge(2.0**-8, {"y": scale or Scale()})
    ways = (lambda inputs: {"y": one(inputs["x"])}, lambda inputs: {"y": other(inputs["x"])})
    answers = ways[0]({"x": x}), ways[1]({"x": x})
    assert judge.gaps(*answers)["y"].places.any()
    return judge.confirm({"x": x}, ["x"], ways, answers) is not None


def test_a_label_that_depends_on_one_id_may_be_tied():
    def tipped(by, spreads=False):
        return lambda x: x + by * ((x == 10).any() if spreads else x == 10)

    assert not confirmed(text(4), tipped(0), tipped(100))
    assert not confirmed(text(1), tipped(0), tipped(100))
    assert confirmed(text(4), tipped(0), tipped(100, spreads=True))


def test_one_label_of_several_may_be_tied_at_a_threshold():
    x = np.array([[0.5, 0.1, 0.9, 0.2]], "f")
    assert not confirmed(x, lambda x: x > 0.5, lambda x: x >= 0.5)


def test_floats_that_depend_on_one_id_are_a_fault_only_if_no_tie_can_move_them():
    def tipped(by, spreads=False):
        return lambda x: (x + by * ((x == 10).any() if spreads else x == 10)).astype("f")

    assert not confirmed(text(8), tipped(0), tipped(100))
    assert not confirmed(text(8), tipped(0), tipped(2), Scale(smooth=True))
    assert confirmed(text(8), tipped(0), tipped(100), Scale(smooth=True))
    assert confirmed(text(16), tipped(0), tipped(100, spreads=True))


@pytest.mark.parametrize(("chosen", "smooth"), [("x", True), ("scores", False)])
async def test_the_load_measures_rounding_and_knows_what_it_can_tip(dry, tmp_path, chosen, smooth):
    body = f"""{ROUNDED}  high = Greater({chosen}, rare)  step = Cast <to = 1> (high)
        y = Add(scores, step)"""
    engine = await dry.load(of_rows(tmp_path, body, slight=np.float32(2e-6)), max_batch=8)
    scale = engine._served.replica.auditor._judge._scales["y"]
    assert scale.smooth is smooth
    assert scale.noise > 4 * 7 * 1.9e-6


def test_rounding_is_no_fault_where_the_load_saw_too_little_change():
    def score(error):
        return lambda x: (x.sum(keepdims=True) - text(8).sum() + error).astype("f")

    assert not confirmed(text(8), score(0), score(0.01))
    assert confirmed(text(8), score(0), score(100))


def test_rounding_is_no_fault_where_a_nudge_changes_as_much():
    def steep(error):
        return lambda x: 100 * (x - 1).sum(keepdims=True) + np.float32(error)

    assert not confirmed(np.ones((1, 64), "f"), steep(0), steep(30))
    assert confirmed(np.ones((1, 64), "f"), steep(0), steep(1000))


def test_rounding_is_no_fault_where_other_ids_change_far_more():
    def scores(error):
        return lambda x: np.array([[100 * (x == text(8)).all() + x.mean() / 100 + error]], "f")

    assert not confirmed(text(8), scores(0), scores(5))


def test_a_difference_that_is_not_the_same_each_time_is_chance():
    random = np.random.default_rng(0)

    def noisy(x):
        return random.standard_normal((1, 4096), np.float32)

    assert not confirmed(text(1), noisy, noisy)


def test_large_values_and_masked_scores_may_be_further_apart():
    judge, y = Judge(2.0**-8, {}), np.zeros((1, 4096), "f")
    y[0, :3] = 100, -1e9, 1
    near = y * np.float32(1.02)
    near[0, 1] = -65504
    assert not judge.gaps({"y": y}, {"y": near})["y"].places.any()


async def test_a_request_is_not_cut_into_pieces_if_another_input_may_index_it(dry, log, tmp_path):
    body = """m (int64[n, t] x, int64[n, 1] at) => (int64[n, 1] y)
        { y = GatherElements <axis = 1> (x, at) }"""
    example = {"x": text(4), "at": np.array([[0]])}
    options = TEXTS | {"axes": {"t": (4, 8, 32)}, "example": example}
    engine = await dry.load(save(tmp_path, body), max_batch=1, **options)
    await engine.infer({"x": text(20), "at": np.array([[19]])})
    assert [event.comparisons for event in logged(dry, log, Audited)] == [1]  # It ran whole.


def test_the_tolerance_rests_on_what_the_load_measured():
    answers = ({"y": np.zeros((1, 1), "f")}, {"y": np.full((1, 1), 0.05, "f")})
    for scale, is_suspect in [(Scale(), True), (Scale(signal=1), False), (Scale(noise=0.1), False)]:
        assert Judge(2.0**-8, {"y": scale}).gaps(*answers)["y"].places.any() == is_suspect


async def test_a_load_from_the_cache_has_the_same_scales(dry, double):
    engines = [await dry.load(double, max_batch=4) for _ in range(2)]
    first, second = (engine._served.replica.auditor._judge._scales for engine in engines)
    assert first == second
    assert first["y"].signal > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(), (1, 1), (2, 5)])
@pytest.mark.parametrize("dtype", ["f", "e", ml_dtypes.bfloat16, "B", "b", "i", "q", "?"])
def test_any_type_and_rank_can_be_judged(dtype, shape):
    def plus(error):
        return lambda x: np.full(shape, error, dtype)

    for x in (np.arange(6).reshape(2, 3).astype(dtype), np.ones((), dtype), np.ones((1, 0), dtype)):
        found = confirmed(x, plus(0), plus(1), Scale(smooth=True))
        assert found or not is_float(x)
