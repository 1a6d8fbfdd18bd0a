"""The parameters that make a model generate, at load and under ``--check``."""

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from tests.serving.generation.support import (
    DECODER,
    ENSEMBLE,
    STEPPED,
    generated,
    inputs,
    repository,
    tokens,
    with_ensemble,
)
from tests.serving.models.support import serving
from tests.serving.repository.support import RELU, write
from tests.serving.test_check import check
from trt_async import Error
from trt_async.serving.interface import Inference
from trt_async.serving.models.spec import Generation

SAMPLE = "model_warmup {{ batch_size: 2 name: 'w' {} }}".format(
    " ".join(
        f"inputs {{ key: '{name}' value {{ data_type: TYPE_INT64 dims: 1 zero_data: true }} }}"
        for name in ("ids", "at", "bias")
    )
)
DELAY = "dynamic_batching { default_queue_policy { timeout_action: DELAY } }"
BROKEN = {
    "also needs the parameter 'steps'": {"steps": None},
    "parameter 'steps' cannot be '0'": {"steps": "0"},
    "parameter 'feedback' cannot be 'ids': it is spelt input:output": {"feedback": "ids"},
    "parameter 'stop' cannot be 'next:end': it is spelt": {"stop": "next:end"},
    "Did you mean 'positions'": {"position": "at"},
    "Did you mean 'steps'": {"steps": None, "step": "12"},
    "Did you mean 'constants'": {"constants": None, "constant": "bias"},
    "needs the parameter 'state'": {"state": None, "mask": None, "constants": None},
    "cannot go with sequence_batching": {"config": "sequence_batching {}"},
    "timeout_action cannot be DELAY": {"config": DELAY},
    "needs a range": {"axes": "p:0,8,39,total:1,9,40"},
    "constants names ['cross.*']": {"constants": "cross.*"},
    "'tokens'": {"feedback": "tokens:next"},
    "'logits'": {"feedback": "ids:logits"},
    "'bias'": {"feedback": "bias:next"},
    "'past'": {"positions": "past"},
    "'present'": {"stop": "present:1"},
}


def test_the_parameters_are_the_arguments_of_generate(tmp_path):
    (spec,) = repository(tmp_path, stop="next:1,-2,'a:b':3,next:4").read("m")
    assert spec.generation == Generation(
        12, {"ids": "next"}, "at", {"next": [1, -2, 4], "a:b": [3]}
    )
    assert spec.options["constants"] == ["bi*"]
    assert check(f"--model-repository={repository(tmp_path).path}")[0] == 0


@pytest.mark.parametrize("cause", BROKEN)
async def test_a_mistake_is_named_by_the_check_and_by_the_load(dry, tmp_path, cause):
    source = repository(tmp_path, **BROKEN[cause])
    status, said = check(f"--model-repository={tmp_path}")
    assert (status, cause in said) == (2, True), said
    with pytest.raises(Error, match="model 'm'") as caught:
        await serving(dry, source=source).__aenter__()
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"steps": "50", "stop": "</s>", "positions": "absolute"}),
        ({}, {"feedback": "ask the vision team"}),
        ({}, {"step": "2", "top": "5", "position": "left", "constraints": "none"}),
        (STEPPED, {"stop": "</s>", "step": "2"}),
    ],
)
def test_a_model_that_does_not_generate_keeps_such_keys_for_other_programs(tmp_path, ours, theirs):
    (spec,) = repository(tmp_path, ours | theirs, DECODER if ours else RELU).read("m")
    assert (spec.generation, spec.decoupled) == (None, False)
    assert {key: spec.config["parameters"][key]["string_value"] for key in theirs} == theirs


@pytest.mark.parametrize(
    ("name", "status", "verdict"),
    [("at", 0, "ok: model 'both'"), ("mask", 2, "has no input 'mask'")],
)
def test_the_check_knows_what_an_ensemble_must_give_it(tmp_path, name, status, verdict):
    with_ensemble(tmp_path, ENSEMBLE.replace('key: "at"', f'key: "{name}"'))
    found, said = check(f"--model-repository={tmp_path}")
    assert (found, verdict in said) == (status, True), said


async def test_clients_see_a_decoupled_model_whose_configuration_can_be_saved(dry, tmp_path):
    async with serving(dry, source=repository(tmp_path / "first")) as served:
        info = served.find("m")
    assert ([*info.inputs], [*info.outputs]) == (["ids", "at", "bias"], ["next", "place"])
    assert info.config["model_transaction_policy"] == {"decoupled": True}
    assert "sequence_batching" not in info.config
    saved = text_format.MessageToString(
        json_format.ParseDict(info.config, model_config_pb2.ModelConfig())
    )
    async with serving(dry, source=write(tmp_path / "second", saved, DECODER)) as served:
        assert await generated(served, inputs([1, 2], 3)) == tokens([1, 2], 3)


@pytest.mark.parametrize("samples", ["", SAMPLE], ids=["zeros", "a sample"])
async def test_it_is_warmed_up_and_may_hide_what_it_feeds_back(dry, tmp_path, samples):
    found = []

    async def respond(answer):
        found.append({name: x.item() for name, x in answer.outputs.items()})

    stop = f"next:{tokens([1, 2], 3)[1]}"
    config = f'output {{ name: "place" }} {samples}'
    async with serving(
        dry, source=repository(tmp_path, config=config, warmup=None, stop=stop)
    ) as served:
        await served.infer(Inference("m", 0, inputs([1, 2], 3), respond=respond))
    assert found == [{"place": 1}, {"place": 2}]


async def test_constants_alone_are_enough_to_generate(dry, tmp_path):
    graph = "m (float[n, 1] x, float[n, 1] by) => (float[n, 1] next) { next = Mul(x, by) }"
    source = repository(tmp_path, {"constants": "by", "feedback": "x:next", "steps": "3"}, graph)
    async with serving(dry, source=source) as served:
        given = {"x": np.float32([[1]]), "by": np.float32([[3]])}
        assert await generated(served, given) == [3, 9, 27]
