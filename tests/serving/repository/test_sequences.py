"""What a repository's sequences rely on Triton for: their first state, and where they run."""

import ctypes
from functools import partial

import numpy as np
import pytest

from tests.backends.conftest import compile_library  # noqa: F401
from tests.serving.models.support import SUM, ask, serving, step
from tests.serving.repository.support import X, Y, parameters, tensor, write
from tests.serving.repository.test_config import warmup
from tests.support import gather
from trt_async import InvalidInput, InvalidModel
from trt_async.serving.interface import Inference


def batching(*fields):
    return f"sequence_batching {{ max_sequence_idle_microseconds: 60000000 {' '.join(fields)} }}"


def state(dims, more=""):
    names = 'input_name: "before" output_name: "after"'
    return f"state {{ {names} data_type: TYPE_FP32 dims: {dims} {more} }}"


#: It drops the element that Triton starts it with, and adds up the rest.
HISTORY = """m (float[n, 4] x, float[n, past] before) => (float[n, 1] y, float[n, total] after)
    <int64[1] one = {1}, int64[1] end = {99}> {
    after = Concat <axis = 1> (before, x)
    real = Slice(after, one, end, one)
    y = ReduceSum(real, one) }"""
#: It gives the length of its past, by which to tell how that started.
LENGTH = """m (float[n, 4] x, float[n, past] before) => (float[n, 4] y, float[n, total] after) {
    after = Concat <axis = 1> (before, x)
    past = Shape <start = 1> (before)
    length = Cast <to = 1> (past)
    y = Mul(x, length) }"""


def growing(root, graph, sequences, axes="past:0,4,16", **more):
    return write(
        root, "max_batch_size: 2 " + X + sequences + parameters({"axes": axes, **more}), graph
    )


@pytest.mark.parametrize("axes", ["past:0,4,16", "past:1,4,16"])
async def test_an_open_axis_of_implicit_state_starts_with_one_element(harness, tmp_path, axes):
    repository = growing(tmp_path, HISTORY, batching(state(-1)), axes)
    async with serving(harness, source=repository) as served:
        for turn, flags in enumerate(["start", "", "end"], 1):
            sums = await gather(*(step(served, key, flags, x=key) for key in (1, 10)))
            assert sums == [4 * turn, 40 * turn]


THREE = 'initial_state { name: "three" data_type: TYPE_FP32 dims: 3 zero_data: true }'


@pytest.mark.parametrize(
    ("sequences", "more", "first"),
    [
        (batching(state(-1)), {}, 1),
        (batching(state(-1, THREE)), {}, 3),
        (batching(), {"state": "before:after"}, 0),
    ],
    ids=["implicit", "initial_state", "our own parameter"],
)
async def test_only_implicit_state_starts_at_one(dry, tmp_path, sequences, more, first):
    async with serving(dry, source=growing(tmp_path, LENGTH, sequences, **more)) as served:
        assert [await step(served, 1, flags) for flags in ("start", "end")] == [first, first + 4]


async def test_state_with_a_mask_starts_empty(dry, tmp_path):
    counting = """m (float[n, 4] x, float[n, past] before, float[n, total] mask)
        => (float[n, 1] y, float[n, total] after) <int64[1] one = {1}> {
        after = Concat <axis = 1> (before, x)  y = ReduceSum(mask, one) }"""
    axes = "past:0,4,12,total:4,8,16"
    repository = growing(tmp_path, counting, batching(state(-1)), axes, mask="mask")
    async with serving(dry, source=repository) as served:
        assert [await step(served, 1, flags) for flags in ("start", "end")] == [4, 8]


async def test_a_range_that_leaves_out_the_first_element_is_refused(dry, tmp_path):
    repository = growing(tmp_path, HISTORY, batching(state(-1)), "past:2,4,16")
    with pytest.raises(InvalidModel, match=r"'before' starts with one position.*begins at 2"):
        async with serving(dry, source=repository):
            pass


async def test_state_may_also_be_an_output(harness, tmp_path):
    config = "max_batch_size: 2 " + X + Y + tensor("output", "after", 4) + batching(state(4))
    source = write(tmp_path, config + warmup("zero_data: true"), SUM)
    async with serving(harness, source=source) as served:
        assert list(served.find("m").inputs) == ["x"]
        first = (step(served, key, "start", x=key, outputs=("y",)) for key in (1, 10))
        assert await gather(*first) == [1, 10]
        with pytest.raises(InvalidInput):
            await ask(served, np.ones((1, 5), "f"), sequence_id=10)
        answer = await served.infer(Inference("m", 0, {"x": np.ones((1, 4), "f")}, sequence_id=10))
        assert answer.outputs["after"].tolist() == [[11] * 4]
        assert await step(served, 10, "start") == 1


WIDE = """m (float[n, 1] x, float[n, width] before) => (float[n, 1] y, float[n, width] after)
    <int64[1] one = {1}> { after = Add(before, x)  y = ReduceSum(after, one) }"""


@pytest.mark.parametrize("texts", [{}, {"axes": "width:1,4,8"}], ids=["no range", "a range"])
async def test_an_initial_state_gives_an_open_axis_its_size(harness, tmp_path, texts):
    config = "max_batch_size: 2 " + tensor("input", "x", 1) + batching(state(-1, THREE))
    async with serving(harness, source=write(tmp_path, config + parameters(texts), WIDE)) as served:
        assert list(served.find("m").outputs) == ["y"]
        for start, total in (True, 3), (False, 6):
            y = await ask(served, np.ones((1, 1), "f"), sequence_id=1, sequence_start=start)
            assert y.tolist() == [[total]]


@pytest.mark.parametrize("axis", ["t", "kept"], ids=["by its name", "by what the model does"])
async def test_the_shape_of_state_may_follow_the_input(harness, tmp_path, axis):
    graph = f"""m (float[n, t] x, float[n, {axis}] before) => (float[n, t] y, float[n, t] after)
        <int64[1] one = {{1}}> {{
        most = ReduceMax(before, one)  after = Add(most, x)  y = Identity(after) }}"""
    axes = parameters({"axes": ",".join({"t:1,4,8", f"{axis}:1,4,8"})})
    config = "max_batch_size: 2 " + tensor("input", "x", -1) + batching(state(-1)) + axes
    async with serving(harness, source=write(tmp_path, config, graph)) as served:
        for total in 1, 2, 3:
            for size in 2, 5:
                x = np.ones((1, size), "f")
                y = await ask(served, x, sequence_id=size, sequence_start=total == 1)
                assert y.tolist() == [[total] * size]


async def test_state_that_grows_needs_a_range_beside_its_initial_state(dry, tmp_path):
    source = write(tmp_path, "max_batch_size: 2 " + X + batching(state(-1, THREE)), HISTORY)
    with pytest.raises(InvalidModel, match="'before' grows on axis 1"):
        async with serving(dry, source=source):
            pass


def test_state_on_the_host_cannot_go_with_a_mask(tmp_path):
    config = SUMMING + tensor("output", "after", 4) + batching(state(4)) + parameters({"mask": "x"})
    with pytest.raises(InvalidModel, match="kept on the host"):
        write(tmp_path, config, SUM).read("m")


SUMMING = "max_batch_size: 2 " + X + Y
WITH_ID = """m (float[n, 4] x, int64[n, 1] id) => (float[n, 4] y) {
    f = Cast <to = 1> (id)  y = Add(x, f) }"""
CORRID = """control_input { name: "id"
    control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 } }"""


def loading_with(**more):
    """As ``serve --plugin`` does. The dry-run backend does not open the library."""

    async def load(harness, file, **options):
        return await harness.load(file, **options, **more)

    return load


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "libremembers.so").touch()
    return loading_with(plugins=[path])


@pytest.mark.parametrize(
    ("graph", "sequences", "cause"),
    [
        (SUM, batching(state(4)), "direct strategy"),
        (SUM, batching(state(4), "direct {}"), "direct strategy"),
        (WITH_ID, batching(CORRID, "oldest {}"), "CONTROL_SEQUENCE_CORRID"),
    ],
    ids=["default", "direct", "by id"],
)
async def test_a_plugin_that_could_keep_state_in_one_place_is_refused(
    dry, tmp_path, plugin, graph, sequences, cause
):
    serve = partial(serving, dry, source=write(tmp_path / "models", SUMMING + sequences, graph))
    with pytest.raises(InvalidModel, match=rf"{cause}.*libremembers\.so.*oldest {{}}"):
        async with serve(load=plugin):
            pass
    with pytest.raises(InvalidModel, match="host code"):
        async with serve(load=loading_with(allow_host_code=True)):
            pass
    assert not dry._engines()
    async with serve() as served:  # Without plugins, nothing can depend on the place.
        await step(served, 1, "start")


@pytest.mark.parametrize(
    "sequences", [batching(state(4), "oldest {}"), parameters({"state": "before:after"})]
)
async def test_plugins_are_served_where_triton_promises_no_place(dry, tmp_path, plugin, sequences):
    repository = write(tmp_path / "models", SUMMING + sequences, SUM)
    async with serving(dry, source=repository, load=plugin) as served:
        y = await ask(served, np.ones((1, 4), "f"), sequence_id=1, sequence_start=True)
        assert y.tolist() == [[1] * 4]


async def test_a_preloaded_library_counts_only_if_it_has_plugins(
    dry,
    tmp_path,
    monkeypatch,
    compile_library,  # noqa: F811
):
    other = compile_library("liballocator.so", "void allocate(void) {}")
    plugins = compile_library("libpreloaded.so", "void getCreators(void) {}")
    for library in (other, plugins):
        ctypes.CDLL(library)
    serve = partial(serving, dry, source=write(tmp_path, SUMMING + batching(state(4)), SUM))
    monkeypatch.setenv("LD_PRELOAD", f"{other} {tmp_path}/missing.so")
    async with serve() as served:
        assert await step(served, 1, "start") == 1
    monkeypatch.setenv("LD_PRELOAD", f"{other}:{plugins}")
    with pytest.raises(InvalidModel, match=rf"a plugin from {plugins} that"):
        async with serve():
            pass
