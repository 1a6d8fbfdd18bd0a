"""A load request may bring a configuration, but cannot change which files are read."""

import json

import pytest
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

from tests.serving.models.support import serving
from tests.serving.processes import started
from tests.serving.repository.support import PLAIN, write
from tests.serving.repository.test_config import agent
from trt_async import InvalidModel

DATA = {"data_type": "TYPE_FP32", "dims": [4]}
LABELLED = {"output": [{"name": "y", **DATA, "label_filename": "labels"}]}
OTHER_FILES = {
    "2/other.onnx": {"default_model_filename": "other.onnx"},
    "2/model.onnx": {"backend": "onnxruntime"},
    "1/model.plan": {"version_policy": {"all": {}}},
    "labels": LABELLED,
    "real.npz": {"parameters": {"Ex_ample": {"string_value": "real.npz"}}},
    "warmup/x": {"model_warmup": [{"inputs": {"x": {**DATA, "input_data_file": "x"}}}]},
    "initial_state/h": {"sequence_batching": {"state": [{"initial_state": [{"data_file": "h"}]}]}},
    "notes": {
        "model_repository_agents": {
            "agents": [{"name": "checksum", "parameters": {"MD5:notes": ""}}]
        }
    },
}
REFUSALS = {f"would read {name},": json.dumps(config) for name, config in OTHER_FILES.items()} | {
    "backend 'vllm' is refused": '{"backend": "vllm"}',
    "cannot ask for code": '{"parameters": {"plugin": {"string_value": "a.so"}}}',
    "op_library_filename is refused": '{"model_operations": {"op_library_filename": ["a.so"]}}',
    "not a ModelConfig in JSON": "max_batch_size: 8",
    'no field named "max_batch"': '{"max_batch": 8}',
    "JSON": "[" * 50_000,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_cause(tmp_path, cause):
    source = write(tmp_path, PLAIN, None, (1, 2), dict.fromkeys(OTHER_FILES, ""))
    with pytest.raises(InvalidModel, match=f"^model 'm', in the load request's .*{cause}"):
        source.read("m", REFUSALS[cause])


@pytest.mark.parametrize(
    "text",
    ["5", "null", "[1]", '"a"', '{"name": "\\ud800"}', '{"input": 5}', '{"max_batch_size": 1e999}'],
)
def test_json_of_the_wrong_form_is_refused(tmp_path, text):
    with pytest.raises(InvalidModel, match="not a ModelConfig in JSON"):
        write(tmp_path, PLAIN).read("m", text)


def test_it_may_name_the_files_that_the_repository_does(tmp_path):
    config = PLAIN.replace('"y"', '"y" label_filename: "labels"')
    (spec,) = write(tmp_path, config, files={"labels": "a\nb"}).read(
        "m", json.dumps(LABELLED | {"max_batch_size": 2})
    )
    assert (spec.max_batch_size, spec.labels) == (2, {"y": ("a", "b")})


def test_it_cannot_leave_out_a_checksum(tmp_path):
    with pytest.raises(InvalidModel, match="MD5 checksum"):
        write(tmp_path, agent("checksum", "MD5:1/model.onnx", "0")).read("m", "{}")


async def test_it_lasts_until_the_next_load_and_a_refusal_is_no_rollout(dry, tmp_path):
    async with serving(dry, source=write(tmp_path, PLAIN), mode="explicit") as served:
        await served.load("m", '{"max_batch_size": 16}')
        with pytest.raises(InvalidModel, match="cannot be -1"):
            await served.load("m", '{"max_batch_size": -1}')
        assert await served.index() == [{"name": "m", "version": "1", "state": "READY"}]
        assert served.find("m").max_batch_size == 16
        await served.load("m")
        assert served.find("m").max_batch_size == 8


def test_both_transports_take_one(tmp_path):
    flags = ("--model-control-mode=explicit", "--workers=1", "--grpc-port=0")
    with (
        started(f"--model-repository={write(tmp_path, PLAIN).path}", *flags) as server,
        http.InferenceServerClient(f"127.0.0.1:{server.port}") as by_http,
        grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as by_grpc,
    ):
        for rows, client in (2, by_http), (3, by_grpc):
            config = by_http.get_model_config("m") if rows == 3 else {}
            client.load_model("m", config=json.dumps(config | {"max_batch_size": rows}))
            assert by_http.get_model_config("m")["max_batch_size"] == rows
            with pytest.raises(InferenceServerException, match="would read labels"):
                client.load_model("m", config=json.dumps(LABELLED))
