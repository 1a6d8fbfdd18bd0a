"""Tensors that a configuration declares loosely or not at all, as clients come to see them."""

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.serving.models.support import SUM, ask, serving
from tests.serving.repository.support import PLAIN, RELU, parameters, read, tensor, write
from trt_async import InvalidModel
from trt_async.serving.interface import Inference
from trt_async.serving.repository import Repository

GAIN = (
    "g (float[n, 2] x, float gain) => (float y) { z = Mul(x, gain)  y = ReduceSum<keepdims=0>(z) }"
)
LABEL = "g (float[n, 2] x) => (int64[n] y) { y = ArgMax<axis=1, keepdims=0>(x) }"
PER_ROW = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
NAMES_ONLY = 'max_batch_size: 8 input { name: "x" } output { name: "y" }'


async def test_a_scalar_may_be_declared_as_one_element(harness, tmp_path):
    config = tensor("input", "x", 1, 2) + tensor("input", "gain", 1) + tensor("output", "y", 1)
    async with serving(harness, source=write(tmp_path, config, GAIN)) as served:
        inputs = {"x": np.float32([[1, 2]]), "gain": np.float32([3])}
        assert (await served.infer(Inference("m", 0, inputs))).outputs["y"].tolist() == [9]


async def test_a_scalar_is_not_two_elements(dry, tmp_path):
    config = tensor("input", "x", 1, 2) + tensor("input", "gain", 2)
    with pytest.raises(InvalidModel, match=r"'gain' is declared with the shape \[2\]"):
        async with serving(dry, source=write(tmp_path, config, GAIN)):
            pass


@pytest.mark.parametrize("config", [None, NAMES_ONLY])
async def test_an_output_of_one_value_a_row_has_an_axis_for_it(harness, tmp_path, config):
    async with serving(harness, source=write(tmp_path, config, LABEL)) as served:
        assert (await ask(served, np.float32([[0, 1], [1, 0]]))).tolist() == [[1], [0]]
        info = served.find("m")
    assert (info.inputs["x"].shape, info.outputs["y"].shape) == ((-1, 2), (-1, 1))


def test_a_plan_needs_no_dims_unless_completion_is_disabled(tmp_path):
    assert read(tmp_path, NAMES_ONLY, graph=None).inputs[0].dims == ()
    with pytest.raises(InvalidModel, match="needs the dims and data_type of 'x'"):
        Repository(tmp_path, auto_complete=False).read("m")


async def test_two_inputs_may_share_the_name_of_an_axis_but_not_its_size(harness, tmp_path):
    graph = "g (float[n, w] x, float[n, w] z) => (float[n, ?] y) { y = Concat<axis=1>(x, z) }"
    config = "max_batch_size: 8 " + tensor("input", "x", 1) + tensor("input", "z", 2)
    async with serving(harness, source=write(tmp_path, config, graph)) as served:
        inputs = {"x": np.float32([[1]]), "z": np.float32([[2, 3]])}
        assert (await served.infer(Inference("m", 0, inputs))).outputs["y"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("config", "graph"),
    [
        (None, RELU),
        (PLAIN, RELU),
        (None, LABEL),
        (NAMES_ONLY, LABEL),
        (None, PER_ROW),
        (None, GAIN.replace("[n,", "[1,")),
        (parameters({"state": "before:after"}), SUM),
    ],
    ids=["nothing", "declared", "label", "names only", "input a row", "scalars", "state"],
)
async def test_a_served_configuration_can_be_saved_and_loaded(dry, tmp_path, config, graph):
    async with serving(dry, source=write(tmp_path, config, graph)) as served:
        first = json_format.ParseDict(served.find("m").config, ModelConfig())
    write(tmp_path, text_format.MessageToString(first), graph)
    async with serving(dry, source=Repository(tmp_path, auto_complete=False)) as served:
        assert json_format.ParseDict(served.find("m").config, ModelConfig()) == first
