"""A scalar or a setting beside batched inputs."""

import gc

import anyio
import numpy as np
import pytest

from tests.models import rows, save
from tests.support import gather, logged, until
from trt_async import InvalidInput, InvalidModel, LengthBuckets
from trt_async.events import GraphCaptured
from trt_async.scheduling.work import Group
from trt_async.testing.foreign import ForeignStream

pytestmark = pytest.mark.usefixtures("patient")

# The shift has as many elements as a batch may have rows, so that it could be taken for some.
AFFINE = """affine (float gain, float[n, 4] x, float[4] shift) => (float[n, 4] y) {
    scaled = Mul(x, gain)  y = Add(scaled, shift) }"""
SWITCH = """switch (float[n, 4] x, bool a, bool b) => (float[n, 4] y) {
    mean = ReduceMean(x, first)  centred = Sub(x, mean)  %s  y = Where(on, centred, x) }"""
FIRST = {"first": np.array([0])}


def request(seed, count=1, gain=2, shift=0):
    x, shifts = rows(count, seed), np.arange(4, dtype="f") + shift
    return {"x": x, "gain": np.array(gain, "f"), "shift": shifts}


def check(inputs, outputs):
    expected = inputs["x"] * inputs["gain"] + inputs["shift"]
    np.testing.assert_allclose(np.asarray(outputs["y"]), expected, rtol=1e-5, strict=True)


@pytest.fixture
def affine(tmp_path):
    return save(tmp_path, AFFINE)


async def test_each_request_gets_its_own_settings_from_graphs_that_all_share(
    harness, affine, tmp_path, log
):
    engine = await harness.load(affine, max_batch=4, lanes=1)
    await engine.warmup(request(0))
    requests = [request(i, 1 + i % 2, gain=2 + i % 3, shift=i % 5) for i in range(120)]
    requests += [request(1, 11, gain=7), request(2, 4, gain=8), request(3, 3, gain=9)]
    for inputs, outputs in zip(requests, await gather(*map(engine.infer, requests)), strict=True):
        check(inputs, outputs)
    statistics = engine.statistics()
    assert statistics.replays == statistics.executions < 100
    assert len(logged(harness, log, GraphCaptured)) == 3

    text = "copy (float[n, 4] a, float[4] b) => (float[n, 4] x, float[4] shift) "
    source = await harness.load(
        save(tmp_path, text + "{ x = Neg(a)  shift = Neg(b) }", "source.onnx"),
        axes={"n": (1, 4, 16)},
        lanes=1,
    )

    async def on_device(seed, names):
        inputs = request(seed, (1, 3, 4, 9)[seed % 4], shift=seed)
        made = await source.infer({"a": -inputs["x"], "b": -inputs["shift"]}, device_outputs=names)
        check(inputs, await engine.infer(inputs | made, device_outputs=bool(seed % 3)))

    for names in (["shift"], ["x"], True):
        assert await gather(*(on_device(seed, names) for seed in range(12))) == [None] * 12


async def batches(engine, paused, requests):
    """How many executions these take, when they all wait behind another."""
    results = {}

    async def send(index, inputs):
        results[index] = await engine.infer(inputs)

    before = engine.statistics().executions
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(engine.infer, requests[0])
            await until(lambda: engine.statistics().running)
            for index, inputs in enumerate(requests):
                tasks.start_soon(send, index, inputs)
            await until(lambda: engine.statistics().queued == len(requests))
    return engine.statistics().executions - before - 1, [results[i] for i in range(len(requests))]


async def test_equal_values_share_a_batch_however_they_are_stored(dry, affine, paused):
    engine = await dry.load(affine, max_batch=4, lanes=1)
    requests = [request(seed) for seed in range(4)]
    requests[1]["gain"] = np.float32(2)
    requests[2]["shift"] = np.arange(4, dtype=">f4")
    requests[3]["shift"] = np.array([3, 2, 1, 0], "f")[::-1]
    count, results = await batches(engine, paused, requests)
    assert count == 1
    for inputs, outputs in zip(requests, results, strict=True):
        check(inputs, outputs)


async def test_values_that_differ_at_all_never_share_a_batch(dry, affine, paused):
    engine = await dry.load(affine, max_batch=4, lanes=1)
    gains = (0.0, -0.0, 1, np.nextafter(np.float32(1), 2))
    assert (await batches(engine, paused, [request(0, gain=gain) for gain in gains]))[0] == 4


@pytest.mark.both_loops
async def test_a_batch_is_safe_from_a_caller_that_gave_up_and_reused_its_setting(dry, affine):
    engine = await dry.load(affine, max_batch=4)
    inputs = request(0)
    call = engine._admission.admit(0, inputs)
    inputs["gain"][...] = 99
    assert call.tensors[0] == 2


async def test_a_new_value_in_every_request_leaves_nothing_behind(dry, affine):
    def groups():
        gc.collect()
        return sum(type(thing) is Group for thing in gc.get_objects())

    engine = await dry.load(affine, max_batch=4, lanes=1)
    await engine.warmup(request(0))
    before = groups()
    for gain in range(300):
        check(inputs := request(0, gain=gain), await engine.infer(inputs))
    assert groups() - before < 5
    assert (engine.statistics().graphs, engine.statistics().replays) == (3, 300)


@pytest.mark.both_loops
async def test_a_setting_that_is_still_being_written_is_waited_for(dry, affine):
    engine = await dry.load(affine, max_batch=4)
    inputs, results = request(0, 7, gain=5), []

    async def send(gain):
        results.append(await engine.infer(inputs | {"gain": gain}))

    with ForeignStream(dry) as stream:
        async with anyio.create_task_group() as tasks:
            with stream.paused():
                tasks.start_soon(send, stream.produce(inputs["gain"]))
                await until(lambda: engine.statistics().running)
    check(inputs, *results)


async def test_the_form_of_some_arrays_has_the_layouts_of_requests_like_them(dry, affine):
    admission = (await dry.load(affine, max_batch=4))._admission
    form = admission.forms.of_arrays(request(0, 3))
    layout = form.group.bucket_for(form.rows)
    assert (form.rows, layout.shapes) == (3, {"gain": (), "x": (4, 4), "shift": (4,)})
    assert admission.admit(0, request(1, gain=5)).group.buckets == form.group.buckets
    with pytest.raises(InvalidInput, match=r"missing \['gain', 'shift'\]"):
        admission.forms.of_arrays({"x": rows(1)})


async def test_a_setting_of_the_wrong_shape_is_named(dry, affine):
    engine = await dry.load(affine, max_batch=4)
    for name, shape in (("gain", (2,)), ("shift", (2,)), ("shift", ())):
        with pytest.raises(InvalidInput, match=f"input '{name}' has the shape"):
            await engine.infer(request(0, 2) | {name: np.ones(shape, "f")})


async def test_a_shape_tensor_is_a_setting(harness, tmp_path):
    text = "head (int64[1] k, float[n, 4] x) => (float[n, m] y) { y = Slice(x, zero, k, one) }"
    path = save(tmp_path, text, zero=np.array([0]), one=np.array([1]))
    engine = await harness.load(path, {"k": ((1,), (2,), (4,))}, 4, lanes=1, graphs=0)
    requests = [{"x": rows(1 + i % 6, i), "k": np.array([1 + i % 4])} for i in range(24)]
    for inputs, outputs in zip(requests, await gather(*map(engine.infer, requests)), strict=True):
        np.testing.assert_array_equal(outputs["y"], inputs["x"][:, : inputs["k"][0]], strict=True)


async def test_a_dynamic_input_that_is_given_one_shape_is_a_setting(dry, tmp_path):
    path = save(tmp_path, AFFINE.replace("float[4] shift", "float[k] shift"))
    engine = await dry.load(path, max_batch=4, axes={"k": (4, 4, 4)})
    check(inputs := request(0, 6), await engine.infer(inputs))


async def test_rows_are_padded_beside_a_setting(dry, tmp_path, paused):
    text = "gain (float[n, t] x, float g) => (float[n, t] y) { y = Mul(x, g) }"
    lengths = LengthBuckets(1, [8], {"x": 0})
    engine = await dry.load(
        save(tmp_path, text), max_batch=4, axes={"t": (1, 8, 8)}, lengths=lengths, lanes=1
    )
    requests = [{"x": np.ones((1, t), "f"), "g": np.float32(t % 2 + 2)} for t in range(1, 9)]
    count, results = await batches(engine, paused, requests)
    assert count == 2
    for inputs, outputs in zip(requests, results, strict=True):
        np.testing.assert_array_equal(outputs["y"], inputs["x"] * inputs["g"], strict=True)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("on = And(a, b)", "^output 'y' cannot be batched"),
        ("on = Xor(a, b)", "^when 'a' is False, 'b' is True, output 'y' cannot be batched"),
        ("either = Or(a, b)  on = Not(either)", "^when 'a' is False, 'b' is False, output 'y'"),
    ],
)
async def test_a_switch_that_makes_rows_depend_on_each_other_is_found(
    dry, tmp_path, condition, message
):
    path = save(tmp_path, SWITCH % condition, **FIRST)
    for example in (None, {"x": rows(3), "a": np.True_, "b": np.True_}):
        with pytest.raises(InvalidModel, match=message):
            await dry.load(path, max_batch=8, example=example)


async def test_a_switch_that_makes_the_fill_count_is_found(dry, tmp_path):
    text = """pool (float[n, t] x, bool add) => (float[n, 1] y) {
        sum = ReduceSum(x, last)  mean = ReduceMean(x, last)  y = Where(add, sum, mean) }"""
    path, lengths = save(tmp_path, text, last=np.array([1])), LengthBuckets(1, [8], {"x": 0})
    example = {"x": rows(2), "add": np.True_}
    with pytest.raises(InvalidModel, match="the fill changes output 'y'"):
        await dry.load(path, max_batch=4, axes={"t": (1, 8, 8)}, lengths=lengths, example=example)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            """g (float[n] x, int32[8] each) => (float[n] y) { n = Shape(x)
                own = Slice(each, first, n)  add = Cast <to = 1> (own)  y = Add(x, add) }""",
            "depends on its place in the batch",
        ),
        (
            "g (float[n] x, float[2, n] state) => (float[2, n] y) { y = Add(x, state) }",
            r"input 'state' varies from \(2, 1\) to \(2, 8\), but not on its first axis",
        ),
        (
            "g (float[n] x, float t) => (float[n] y, float u) { y = Neg(x)  u = Neg(t) }",
            "output 'u' cannot be split by row",
        ),
        (
            "g (float[4] x, float t) => (float[4] y) { y = Mul(x, t) }",
            "max_batch needs an input with a dynamic first axis",
        ),
    ],
)
async def test_what_only_looks_like_a_setting_is_refused(dry, tmp_path, text, message):
    with pytest.raises(InvalidModel, match=message):
        await dry.load(save(tmp_path, text, **FIRST), max_batch=8)


async def test_a_static_model_of_one_row_still_splits(dry, tmp_path):
    path = save(tmp_path, AFFINE.replace("[n, 4]", "[1, 4]"))
    engine = await dry.load(path, max_batch=1)
    check(inputs := request(0, 3), await engine.infer(inputs))
