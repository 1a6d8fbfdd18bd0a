"""Which tensors stay on the GPU between two steps, as the log has it."""

import anyio
import numpy as np
import pytest

from tests.serving.ensembles.support import ADD, PLAIN, ROWS, X, chain, step
from tests.serving.ensembles.test_control import EXPLICIT
from tests.serving.ensembles.test_requests import Gate
from tests.serving.ensembles.test_sequences import SUMMING
from tests.serving.models import support
from tests.serving.models.support import SUM, ask
from tests.serving.repository.support import parameters, tensor
from tests.support import gather, logged, until
from trt_async import check, open_harness
from trt_async.events import Allocated, EngineOpened, Submitted

BATCHED = ROWS + "dynamic_batching {}"
ANY_LENGTH = ROWS + tensor("input", "x", -1) + tensor("output", "y", -1)


def on_device(harness, log):
    """The outputs that engines have left on the GPU, each as "model.output"."""
    names = {event.engine: event.name for event in logged(harness, log, EngineOpened)}
    return {
        f"{names[event.engine]}.{event.origin.removeprefix('device output ')}"
        for event in logged(harness, log, Allocated)
        if event.origin.startswith("device output")
    }


async def test_a_tensor_between_two_engines_stays_there(harness, log, repository):
    repository.engine("a", config=BATCHED)
    repository.engine("b", config=BATCHED)
    repository.ensemble(*chain("a", "b"))
    async with repository.serving(harness) as served:
        answers = await gather(*[ask(served, X * i) for i in range(32)])
        assert (await served.statistics("b"))[0]["execution_count"] < 32
    np.testing.assert_array_equal(answers, [X * i for i in range(32)])
    assert {type(answer) for answer in answers} == {np.ndarray}
    assert on_device(harness, log) == {"a.y"}
    kept = {e.allocation for e in logged(harness, log, Allocated) if "device output" in e.origin}
    read = {a for e in logged(harness, log, Submitted) for a in e.uses if a not in e.writes}
    assert kept <= read


async def test_it_goes_to_the_host_if_it_is_wanted_there_too(harness, log, repository):
    for name in "abc":
        repository.engine(name)
    repository.engine("add", ADD)
    repository.function("f")
    steps = [step("a", "x", "ta"), step("f", "ta", "tf"), step("b", "ta", "z")]
    steps += [step("c", "z", "tc"), step("add", "a=tf b=tc", "y")]
    repository.ensemble(*steps, config=PLAIN + tensor("output", "z", 4))
    async with repository.serving(harness) as served:
        np.testing.assert_array_equal(await ask(served, X), -2 * X)
        assert on_device(harness, log) == {"c.y"}
        await ask(served, X, outputs=("y",))
        assert on_device(harness, log) == {"b.y", "c.y"}


async def test_it_is_reshaped_there(harness, log, repository):
    square = 'output { name: "y" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: 4 } }'
    repository.engine("a", config=ROWS + tensor("input", "x", 4) + square)
    repository.engine("b", "g (float[2, 2] x) => (float[2, 2] y) { y = Transpose(x) }", "")
    repository.engine("c", config=ROWS + square.replace("out", "in").replace('"y"', '"x"'))
    repository.ensemble(*chain("a", "b", "c"))
    async with repository.serving(harness) as served:
        assert (await ask(served, X)).tolist() == [[1, 3, 2, 4]]
    assert on_device(harness, log) == {"a.y", "b.y"}


async def test_it_is_padded_and_cut_there(harness, log, repository):
    lengths = '{"axis": 1, "sizes": [4, 8], "fill": {"x": 0}}'
    config = ANY_LENGTH + "dynamic_batching {}"
    config += parameters({"lengths": lengths, "axes": "length:1,4,8"})
    for name in "ab":
        repository.engine(
            name, "g (float[n, length] x) => (float[n, length] y) { y = Neg(x) }", config
        )
    repository.ensemble(*chain("a", "b"), config=ANY_LENGTH)
    given = [np.arange(2 * n, dtype="f").reshape(2, n) for n in (1, 3, 4, 5, 7, 3)]
    async with repository.serving(harness) as served:
        answers = await gather(*[ask(served, x) for x in given])
    assert [y.tolist() for y in answers] == [x.tolist() for x in given]
    assert on_device(harness, log) == {"a.y"}


async def test_its_shape_may_follow_the_data(dry, log, repository):
    """TensorRT-RTX has no operator whose output's shape follows the data."""
    find = "g (float[1, 4] x) => (int64[2, ?] y) { y = NonZero(x) }"
    repository.engine("a", find, "")
    cast = "g (int64[2, k] x) => (float[2, k] y) { y = Cast<to=1>(x) }"
    repository.engine("b", cast, parameters({"axes": "k:0,2,4"}))
    repository.ensemble(
        *chain("a", "b"), config=tensor("input", "x", 1, 4) + tensor("output", "y", 2, -1)
    )
    async with repository.serving(dry) as served:
        for x in X, X - 2, X * 0:
            np.testing.assert_array_equal(await ask(served, x), np.nonzero(x))
    assert on_device(dry, log) == {"a.y"}


@pytest.mark.parametrize(
    ("kind", "reader", "options"),
    [
        ("float", "(float[n, 4] y) { y = Mul(x, s) }", {"axes": "n:1,1,4", "max-batch": "4"}),
        (
            "int64",
            "(float[?, ?] y) { y = Expand(x, s) }",
            {"axes": "n:1,1,4", "min-shapes": "s:1", "max-shapes": "s:4", "opt-shapes": "s:1"},
        ),
    ],
    ids=["a setting", "a shape tensor"],
)
async def test_what_the_host_reads_goes_to_the_host(
    harness, log, repository, kind, reader, options
):
    outputs = f"(float[1, 4] y, {kind}[1] s)"
    one = f"Constant<value={kind}[1] {{1}}>()"
    repository.engine("a", f"g (float[1, 4] x) => {outputs} {{ y = Neg(x) s = {one} }}", "")
    config = tensor("input", "x", -1, 4) + parameters(options)
    repository.engine("b", f"g (float[n, 4] x, {kind}[1] s) => {reader}", config)
    tensors = tensor("input", "x", 1, 4) + tensor("output", "y", 1, 4)
    repository.ensemble(step("a", "x", "t s=s"), step("b", "t s=s", "y"), config=tensors)
    async with repository.serving(harness) as served:
        np.testing.assert_array_equal(await ask(served, X), -X)
    assert on_device(harness, log) == {"a.y"}


@pytest.mark.parametrize("output", ["y", "after"], ids=["state on the GPU", "state on the host"])
async def test_it_goes_into_and_out_of_a_sequence(harness, log, repository, output):
    repository.engine("a")
    repository.engine("b")
    repository.engine("sum", SUM, SUMMING.replace('"y"', f'"{output}"'))
    repository.ensemble(step("a", "x", "t"), step("sum", "t", f"{output}=u"), step("b", "u", "y"))
    async with repository.serving(harness) as served:
        assert [await support.step(served, 1, flags) for flags in ("start", "", "end")] == [1, 2, 3]
    assert on_device(harness, log) == {"a.y", "sum.y"} - {"sum.y" * (output == "after")}


async def test_it_goes_into_and_out_of_an_inner_ensemble(harness, log, repository):
    for name in "abcd":
        repository.engine(name)
    repository.function("f")
    repository.ensemble(*chain("b"), name="engines")
    repository.ensemble(*chain("f"), name="python")
    repository.ensemble(*chain("a", "engines", "c", "python", "d"))
    async with repository.serving(harness) as served:
        np.testing.assert_array_equal(await ask(served, X), X)
    assert on_device(harness, log) == {"a.y", "b.y"}


async def test_an_inner_engine_may_be_replaced_by_python_meanwhile(dry, log, repository):
    """The first request's plan has a tensor on the GPU, which Python could not read."""

    async def gets(y):
        answer = await ask(served, X)
        np.testing.assert_array_equal(answer, y, strict=True)
        assert type(answer) is np.ndarray

    repository.function("first", first := Gate())
    repository.engine("a")
    repository.engine("b")
    repository.ensemble(*chain("b"), name="inner")
    repository.ensemble(*chain("first", "a", "inner"))
    async with repository.serving(dry, **EXPLICIT) as served, anyio.create_task_group() as tasks:
        tasks.start_soon(gets, X)
        await until(lambda: first.requests)
        repository.remove("b")
        repository.function("b")
        await served.load("b")
        tasks.start_soon(gets, -X)
        await until(lambda: first.requests[1:])
        first.open.set()
    assert on_device(dry, log) == {"a.y"}


async def test_with_several_devices_a_request_keeps_to_one(backend, tmp_path, repository):
    for name in "abc":
        repository.engine(name)
    repository.engine("sum", SUM, SUMMING)
    repository.ensemble(*chain("b"), name="inner")
    repository.ensemble(*chain("a", "inner", "c", "sum"))
    logs = [tmp_path / "0.jsonl", tmp_path / "1.jsonl"]
    async with (
        open_harness(logs[0], backend=backend) as first,
        open_harness(logs[1], backend=backend) as second,
        repository.serving([first, second]) as served,
    ):
        # Now the least busy replica of "b" is not on the device that the next request is given.
        served.version("b", 0).replicas[0].sequences += 1
        sums = await gather(*[support.step(served, key, "start end", key) for key in range(1, 9)])
        assert sums == [-key for key in range(1, 9)]
        for harness, log in zip((first, second), logs, strict=True):
            assert on_device(harness, log) == {"a.y", "b.y"}
    assert [check(log).verdict for log in logs] == ["passed"] * 2
