"""A configuration is checked against its engine, and completed from it."""

import ast
from pathlib import Path

import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.models.support import SQUARE, X, ask, declared, engine_of, serving, spec_of
from trt_async import InvalidInput, InvalidModel
from trt_async.serving.interface import Inference, NotFound
from trt_async.serving.models import of_engines
from trt_async.serving.models.spec import WarmupSample

FREE = "m (float[n, t] x) => (float[n, t] y, float[n, t] z) { y = Add(x, x)  z = Neg(x) }"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": declared("w", 4)}, r"input 'w' is declared, .* \['x'\]"),
        ({"outputs": declared("y", 5)}, r"output 'y' .* \[-1, 5\], counting .* \[-1, 4\]"),
        ({"inputs": declared("x", 2, 2)}, r"input 'x' .* \[-1, 2, 2\]"),
        ({"inputs": declared("x", 4, dtype=np.dtype("i"))}, "as int32, but the engine has float32"),
        ({"max_batch_size": 5}, "at most 4 rows"),
        ({"options": {"lanes": 0}}, "lanes"),
        ({"options": {"colour": 0}}, "colour"),
        ({"warmup": (WarmupSample("wide", {"x": models.rows(5)}),)}, "sample 'wide'.* 1 to 4"),
    ],
)
async def test_a_load_that_fails_names_the_model_and_leaves_no_engine(dry, tmp_path, fields, cause):
    bad = spec_of(tmp_path, config_file=Path("config.pbtxt"), **fields)
    with pytest.raises(
        (InvalidModel, InvalidInput), match=rf"^model 'm', version 1 \(config.pbtxt\): .*({cause})"
    ):
        async with serving(dry, spec_of(tmp_path, name="good"), bad):
            pass
    assert dry.statistics().engines == {}


async def test_requests_are_held_to_the_declared_dims_and_batch_size(dry, tmp_path):
    async with serving(dry, spec_of(tmp_path, FREE, inputs=declared("x", 4))) as served:
        assert served.find("m").max_input_bytes == 4 * 4 * 4
        np.testing.assert_array_equal(await ask(served, x := models.rows(4)), 2 * x)
        for shape, cause in [((5, 4), "from 1 to 4, got 5"), ((1, 3), r"expected \[-1, 4\]")]:
            with pytest.raises(InvalidInput, match=f"^model 'm': .*{cause}"):
                await ask(served, np.zeros(shape, "f"))


async def test_only_the_outputs_that_are_declared_and_wanted_come_back(dry, tmp_path):
    one = spec_of(tmp_path, FREE, name="one", outputs=declared("y", -1))
    async with serving(dry, spec_of(tmp_path, FREE), one) as served:

        async def names(model, wanted):
            return list((await served.infer(Inference(model, 0, {"x": X}, wanted))).outputs)

        assert await names("m", None) == await names("m", ("y", "z")) == ["y", "z"]
        assert await names("m", ("z",)) == ["z"]
        assert await names("one", None) == await names("one", ("y",)) == ["y"]
        with pytest.raises(InvalidInput, match=r"model 'one': unknown outputs \['z'\]"):
            await names("one", ("z",))


async def test_tensors_are_reshaped_both_ways(dry, tmp_path):
    tensors = {
        "inputs": declared("x", 1, -1, reshape=(-1,)),
        "outputs": declared("y", -1, 1, 1, reshape=(-1,)),
    }
    spec = spec_of(tmp_path, FREE, joined=True, **tensors)
    async with serving(dry, spec) as served:
        assert served.find("m").outputs["y"].shape == (-1, -1, 1, 1)
        y = await ask(served, (x := models.rows(3))[:, None])
    np.testing.assert_array_equal(y, 2 * x[:, :, None, None], strict=True)


async def test_a_sample_makes_the_graph_that_the_first_request_replays(dry, tmp_path):
    x = np.zeros((3, 5), "f")
    options = {"lanes": 1}
    spec = spec_of(tmp_path, FREE, options=options, warmup=(WarmupSample("odd", {"x": x}),))
    async with serving(dry, spec) as served:
        await ask(served, x)
        assert engine_of(dry).statistics().replays == 1
        assert (await served.statistics())[0]["execution_count"] == 1


async def test_a_request_gets_its_version_or_the_latest(dry, tmp_path):
    async with serving(dry, spec_of(tmp_path, SQUARE, 10), spec_of(tmp_path, version=2)) as served:
        assert served.versions("m") == [info.version for info in served.table()] == [2, 10]
        np.testing.assert_array_equal(await ask(served), X * X)
        np.testing.assert_array_equal(await ask(served, version=2), 2 * X)
        with pytest.raises(NotFound, match="'m' has version 2, 10 and no other"):
            await ask(served, version=1)
        assert [await served.is_ready("m", version) for version in (1, 2)] == [False, True]


async def test_with_no_configuration_it_comes_from_the_engine(dry, double):
    engine = await dry.load(double, max_batch=4)
    engine.metadata = {"task": "detect", "names": {"0": "it's"}, "nms": False}
    served = of_engines(dry, {"m": engine})
    config = served.find("m").config
    assert (config["max_batch_size"], config["dynamic_batching"]) == (4, {})
    for key, name in (("input", "x"), ("output", "y")):
        (tensor,) = config[key]
        assert (tensor["name"], tensor["data_type"], tensor["dims"]) == (name, "TYPE_FP32", [4])
    assert ast.literal_eval(config["parameters"]["metadata"]["string_value"]) == engine.metadata
    x = models.rows(50)
    assert served.find("m").max_input_bytes > x.nbytes
    np.testing.assert_array_equal(await ask(served, x), 2 * x)


@pytest.mark.parametrize(("axis", "joined"), [(1, True), (0, False)])
@pytest.mark.parametrize("fields", [{"max_batch_size": None}, {"joined": None}])
async def test_a_repositorys_model_is_joined_by_default_unless_it_mixes_rows(
    dry, tmp_path, axis, joined, fields
):
    text = models.DOUBLE.replace("Add(x, x)", f"Softmax<axis = {axis}>(x)")
    spec = spec_of(tmp_path, text, config={"name": "m"}, **fields)
    async with serving(dry, spec) as served:
        config = served.find("m").config
        assert (config["max_batch_size"], "dynamic_batching" in config) == (4, joined)
        assert engine_of(dry).ready


async def test_a_live_dict_is_followed_at_once(dry, tmp_path, double):
    served = of_engines(dry, engines := {})
    for path, answer in ((double, 2 * X), (models.save(tmp_path, SQUARE), X * X)):
        engines["m"] = await dry.load(path, models.ROWS)
        np.testing.assert_array_equal(await ask(served), answer)
    await engines["m"].aclose()
    assert not await served.is_ready()
    with pytest.raises(trt_async.Closed, match=r"^model 'm': "):
        await ask(served)
    del engines["m"]
    with pytest.raises(NotFound, match="unknown model 'm'"):
        await ask(served)
