"""What each part of a ``config.pbtxt`` becomes, and what is refused."""

import hashlib
import io

import numpy as np
import pytest
from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.serving.repository.support import PLAIN, X, Y, parameters, read
from trt_async import InvalidModel, LengthBuckets
from trt_async.serving.models.spec import Control, DeclaredTensor, QueuePolicy
from trt_async.serving.repository import config as configs
from trt_async.serving.repository import fields

FLOAT = np.dtype(np.float32)


def schema(message=ModelConfig.DESCRIPTOR):
    """Each field that is not within a hint or a refused field, after its message's name."""
    kind = message.full_name.removeprefix("inference.")
    for field in message.fields:
        yield kind, field.name
        if (inner := field.message_type) and inner.GetOptions().map_entry:
            inner = inner.fields_by_name["value"].message_type
        if inner and field.name in fields.IMPLEMENTED.get(kind, "").split():
            yield from schema(inner)


def test_every_field_of_the_schema_has_exactly_one_decision():
    decided = [(kind, name) for kind, names in fields.REFUSED.items() for name in names]
    for table in (fields.IMPLEMENTED, fields.HINTS):
        decided += [(kind, name) for kind, names in table.items() for name in names.split()]
    assert sorted(decided) == sorted(set(schema()))


def test_a_field_with_no_decision_is_refused(monkeypatch):
    monkeypatch.delitem(fields.HINTS, "ModelInput")
    with pytest.raises(InvalidModel, match=r"input\[0\]\.format is refused: it is newer"):
        configs.parse("input { format: FORMAT_NCHW }")


def test_hints_change_nothing_but_the_reported_configuration(tmp_path):
    hints = """
        instance_group [{ count: 2 kind: KIND_GPU gpus: [0] }]
        optimization { cuda { graphs: true } graph { level: 1 } }
        response_cache { enable: true }
        model_transaction_policy { decoupled: false }
        dynamic_batching { preferred_batch_size: [2, 4] max_queue_delay_microseconds: 100 }
    """ + parameters({"metadata": "{'names': {0: 'person'}}"})
    plain, hinted = read(tmp_path, PLAIN + "dynamic_batching {}"), read(tmp_path, PLAIN + hints)
    assert vars(hinted) | {"config": None} == vars(plain) | {"config": None}
    assert hinted.config["parameters"] == {"metadata": {"string_value": "{'names': {0: 'person'}}"}}
    assert hinted.config["dynamic_batching"]["max_queue_delay_microseconds"] == 100
    assert hinted.config["input"][0]["dims"] == [4]
    assert configs.as_json(json_format.ParseDict(hinted.config, ModelConfig())) == hinted.config


def test_tensors_keep_their_dims_and_their_reshape(tmp_path):
    text = """
        input [{ name: "a" data_type: TYPE_INT64 dims: [1] reshape: { shape: [] } },
               { name: "b" data_type: TYPE_FP16 dims: [-1, 6] reshape { shape: [-1, 2, 3] } }]
    """
    spec = read(tmp_path, text + Y, graph=None)
    assert spec.inputs == (
        DeclaredTensor("a", np.dtype(np.int64), (1,), ()),
        DeclaredTensor("b", np.dtype(np.float16), (-1, 6), (-1, 2, 3)),
    )
    assert spec.outputs == (DeclaredTensor("y", FLOAT, (4,)),)
    assert (spec.max_batch_size, spec.joined) == (0, False)


@pytest.mark.parametrize(
    ("config", "graph", "expected"),
    [
        (PLAIN, "rows", (8, False)),
        (PLAIN + "dynamic_batching {}", "rows", (8, True)),
        ("max_batch_size: 8\n" + X, "rows", (8, None)),
        (PLAIN, None, (8, None)),
        (PLAIN.replace("8", "1"), None, (1, False)),
        (None, "rows", (4, None)),
        (None, "1", (None, False)),
        ("max_batch_size: 16", "rows", (16, None)),
        (parameters({"axes": "rows:1,8,32"}), "rows", (32, None)),
        (parameters({"minShapes": "x:1x4", "maxShapes": "x:6x4"}), "rows", (6, None)),
    ],
)
def test_batching_is_as_asked_or_else_completed_as_by_triton(tmp_path, config, graph, expected):
    graph = graph and f"g (float[{graph}, 4] x) => (float[{graph}, 4] y) {{ y = Relu(x) }}"
    spec = read(tmp_path, config, graph)
    assert (spec.max_batch_size, spec.joined) == expected


def test_priorities_have_their_queue_policies(tmp_path):
    text = """dynamic_batching {
        priority_levels: 3 default_priority_level: 2
        default_queue_policy { default_timeout_microseconds: 50 max_queue_size: 7 }
        priority_queue_policy {
            key: 1 value { timeout_action: DELAY allow_timeout_override: true }
        }
    }"""
    spec = read(tmp_path, PLAIN + text)
    assert (spec.priority_levels, spec.default_priority) == (3, 2)
    assert spec.queue_policy == QueuePolicy("reject", 50, False, 7)
    assert spec.priority_queue_policies == {1: QueuePolicy("delay", 0, True, 0)}


SEQUENCE = """sequence_batching {
    oldest { max_candidate_sequences: 1000 }
    control_input [
        { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [-1, 2] } },
        { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 } }
    ]
    state {
        input_name: "h" output_name: "next" data_type: TYPE_FP32 dims: 4
        initial_state { name: "first" data_type: TYPE_FP32 dims: 4 data_file: "h" }
    }
}"""


def test_a_sequence_has_its_controls_and_its_state(tmp_path):
    data = {"initial_state/h": np.arange(4, dtype=FLOAT).tobytes()}
    spec = read(tmp_path, PLAIN + SEQUENCE, graph=None, files=data)
    (state,) = spec.sequence_batching.states
    assert (state.input, state.output, state.dims) == ("h", "next", (4,))
    assert state.initial.tolist() == [0, 1, 2, 3]
    assert spec.sequence_batching.controls == (
        Control("start", "start", FLOAT, (-1, 2)),
        Control("id", "corrid", np.dtype(np.int64)),
    )
    assert spec.sequence_batching.idle_timeout_us == 1_000_000
    assert (spec.joined, spec.options) == (True, {"max_sequences": 1000})


def warmup(data, rows=1, dims="4", data_type="TYPE_FP32"):
    given = f'key: "x" value {{ data_type: {data_type} dims: [{dims}] {data} }}'
    return f'model_warmup {{ name: "w" batch_size: {rows} inputs {{ {given} }} }}\n'


def test_warm_up_samples_are_requests_of_whole_batches(tmp_path):
    text = warmup('input_data_file: "x"', 2) + warmup("zero_data: true", 0)
    text += warmup("random_data: true") + warmup("random_data: true", 1, "64", "TYPE_INT32")
    data = {"warmup/x": np.arange(5, dtype=FLOAT).tobytes()}
    stored, floats, ids = (s.inputs["x"] for s in read(tmp_path, PLAIN + text, files=data).warmup)
    assert stored.tolist() == [[0, 1, 2, 3]] * 2
    assert (floats.dtype, floats.shape) == (FLOAT, (1, 4))
    assert 0 <= floats.min() < floats.max() < 1
    assert (ids.dtype, set(ids.flat)) == (np.int32, {0, 1})
    (sample,) = read(tmp_path / "plan", X + warmup("zero_data: true"), graph=None).warmup
    assert sample.inputs["x"].tolist() == [0, 0, 0, 0]


def test_a_warm_up_samples_count_is_only_reported(tmp_path):
    text = warmup("zero_data: true").replace("batch_size", "count: 3 batch_size")
    spec = read(tmp_path, PLAIN + text)
    assert (len(spec.warmup), spec.config["model_warmup"][0]["count"]) == (1, 3)


def test_our_parameters_become_options_of_the_load(tmp_path):
    np.savez(file := io.BytesIO(), x=np.ones((1, 4), FLOAT))
    texts = {
        "Lanes": " 2 ",
        "max-queue": "9",
        "max_sequences": "3",
        "state": "past.*:present.*, h:next",
        "mask": "attention_mask",
        "lengths": '{"axis": 1, "sizes": [8, 16], "fill": {"x": 0}}',
        "example": "real.npz",
        "warmup": "false",
    }
    spec = read(tmp_path, parameters(texts), graph=None, files={"real.npz": file.getvalue()})
    assert spec.options.pop("example")["x"].tolist() == [[1, 1, 1, 1]]
    assert spec.options == {
        "lanes": 2,
        "max_queue": 9,
        "max_sequences": 3,
        "state": {"past.*": "present.*", "h": "next"},
        "mask": "attention_mask",
        "lengths": LengthBuckets(1, [8, 16], {"x": 0}),
    }
    assert spec.sequence_batching is not None
    assert not spec.warm_lanes


def accelerator(key, value, name="tensorrt"):
    given = f'name: "{name}" parameters {{ key: "{key}" value: "{value}" }}'
    return (
        f"optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ {given} }} }} }}"
    )


@pytest.mark.parametrize(
    ("text", "precision"),
    [
        (accelerator("precision_mode", "FP16"), "fp16"),
        (accelerator("precision_mode", "FP32"), None),
        (accelerator("trt_bf16_enable", "1"), "bf16"),
        (accelerator("max_workspace_size_bytes", "1073741824"), None),
        (parameters({"fp16": "True"}), "fp16"),
        (parameters({"precision": "bf16", "fp16": "false"}), "bf16"),
    ],
)
def test_the_precision_comes_from_a_parameter_or_the_accelerator(tmp_path, text, precision):
    assert read(tmp_path, PLAIN + text).options.get("precision") == precision


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (accelerator("max_workspace_size_bytes", "1073741824"), 1 << 30),
        (accelerator("trt_max_workspace_size", "4096"), 4096),
        (accelerator("max_workspace_size_bytes", "0"), None),
        (parameters({"max-workspace": "4096"}), 4096),
        (parameters({"max-workspace": "2GiB"}), 2 << 30),
    ],
)
def test_so_does_the_workspace(tmp_path, text, size):
    assert read(tmp_path, PLAIN + text).options.get("max_workspace") == size


def with_x(text):
    return PLAIN.replace('"x"', f'"x" {text}')


def in_sequence(old, new):
    return PLAIN + SEQUENCE.replace('data_file: "h"', "zero_data: true").replace(old, new)


def agent(name, key, value):
    given = f'name: "{name}" parameters {{ key: "{key}" value: "{value}" }}'
    return f"model_repository_agents {{ agents {{ {given} }} }}"


def test_a_checksum_is_verified(tmp_path):
    text = agent("checksum", "MD5:1/notes", digest := hashlib.md5(b"sound").hexdigest())
    assert read(tmp_path, text, files={"1/notes": "sound"}).version == 1
    with pytest.raises(InvalidModel, match=f"checksum of .*notes is .*, expected '{digest}'"):
        read(tmp_path, text, files={"1/notes": "damaged"})


REFUSALS = {
    "ensemble_scheduling needs platform": "ensemble_scheduling { step {} }",
    "backend 'vllm' is refused": 'backend: "vllm"',
    "platform 'pytorch_libtorch' is refused": 'platform: "pytorch_libtorch"',
    "is not of backend": 'platform: "tensorrt_plan" backend: "onnxruntime"',
    "input[0].allow_ragged_batch is refused": with_x("allow_ragged_batch: true"),
    "input[0].optional is refused": with_x("optional: true"),
    "is_shape_tensor of input 'x' is refused": with_x("is_shape_tensor: true"),
    "batch_input is refused": 'batch_input { target_name: "n" }',
    "model_transaction_policy.decoupled is refused": "model_transaction_policy { decoupled: true }",
    "data_type TYPE_STRING of input 'x' is refused": PLAIN.replace("FP32", "STRING"),
    "data_type cannot be 99": PLAIN.replace("TYPE_FP32", "99"),
    "state 'h' has no data_type": in_sequence('"next" data_type: TYPE_FP32', '"next"'),
    "input 'x' has a reshape, so it needs dims": PLAIN.replace("dims: 4", "reshape { shape: 4 }"),
    "`torch.onnx.export(": 'backend: "pytorch"',
    "`python -m tf2onnx.convert": 'platform: "tensorflow_savedmodel"',
    "agent 'relocation' is refused": agent("relocation", "a", "b"),
    "spelt MD5:1/model.onnx, got 'SHA1:x'": agent("checksum", "SHA1:x", "0"),
    "must name a file within": agent("checksum", "MD5:../x", "0"),
    "cannot read": agent("checksum", "MD5:1/none", "0"),
    "or -1 for any size, got [-2]": PLAIN.replace("dims: 4", "dims: -2"),
    "input 'x' is declared 2 times": PLAIN + X,
    "cannot be reshaped from [4] to [2, 3]": with_x("reshape { shape: [2, 3] }"),
    "make it [-1, 1, 4]": PLAIN.replace("dims: 4", "dims: [1, 4]"),
    "name is 'other'": 'name: "other"',
    "max_batch_size cannot be -1": "max_batch_size: -1",
    'no field named "max_batch"': "max_batch: 8",
    "line 4, column": PLAIN + "max_batch_size: 4",
    "default_priority_level must be from 1": "dynamic_batching { priority_levels: 2 }",
    "each key of priority_queue_policy": "dynamic_batching { priority_levels: 2 "
    "default_priority_level: 1 priority_queue_policy { key: 3 value {} } }",
    "'start' needs two values": in_sequence("[-1, 2]", "[1]"),
    "fp32_false_true cannot be nan": in_sequence("[-1, 2]", "[0, nan]"),
    "TYPE_UINT64 of control_input 'id'": in_sequence("TYPE_INT64", "TYPE_UINT64"),
    "state 'x' is declared 2 times": in_sequence('"h"', '"x"'),
    "which do not fit [4]": in_sequence("4 zero", "5 zero"),
    "needs zero_data or a data_file": in_sequence("zero_data: true", ""),
    "has batch_size 9": PLAIN + warmup("zero_data: true", 9),
    "must be fixed sizes": PLAIN + warmup("zero_data: true", 1, "-1"),
    "needs 16 bytes": PLAIN + warmup('input_data_file: "short"'),
    "is an .npy file": PLAIN + warmup('input_data_file: "x.npy"'),
    "own data is over": PLAIN + warmup("random_data: true", 8, "1000000, 1000000"),
    "parameter 'lanes' cannot be 'two'": parameters({"lanes": "two"}),
    "parameter 'max_error' cannot be 'small'": parameters({"max_error": "small"}),
    "parameter 'max-error' cannot be '0'": parameters({"max-error": "0"}),
    "parameter 'maxError' cannot be 'nan'": parameters({"maxError": "nan"}),
    "an axis is spelt": parameters({"axes": "rows=8"}),
    "is spelt input:output": parameters({"state": "h"}),
    "needs sequence_batching": parameters({"state": "x:y"}) + "dynamic_batching {}",
    "cannot ask for code": parameters({"plugin": "custom.so"}),
    "as an .npz file": parameters({"example": "warmup/short"}),
    "Keep one": accelerator("precision_mode", "FP16") + parameters({"precision": "bf16"}),
    "'precision_mode' cannot be 'INT8'": accelerator("precision_mode", "INT8"),
    "'trt_int8_enable' cannot be 'true'": accelerator("trt_int8_enable", "true"),
    "'auto_mixed_precision' is refused": accelerator("a", "b", "auto_mixed_precision"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_model_the_file_and_the_cause(tmp_path, cause):
    with pytest.raises(InvalidModel) as caught:
        read(tmp_path, REFUSALS[cause], files={"warmup/short": "1", "warmup/x.npy": b"\x93NUMPY"})
    assert str(caught.value).startswith(f"model 'm', in {tmp_path / 'm' / 'config.pbtxt'}: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize("text", [{"axes": "rows:1,8"}, {"precision": "fp16"}])
def test_a_plan_refuses_what_only_a_build_can_do(tmp_path, text):
    with pytest.raises(InvalidModel, match="fixed when it was built"):
        read(tmp_path, parameters(text), graph=None)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("axis", "axes"),
        ("lane", "lanes"),
        ("percision", "precision"),
        ("max_batch_size", "max_batch"),
        ("max-qeue", "max_queue"),
        ("Length", "lengths"),
    ],
)
def test_a_key_that_is_close_to_one_of_ours_is_an_error(tmp_path, key, meant):
    with pytest.raises(InvalidModel, match=f"parameter '{key}' .* Did you mean '{meant}'"):
        read(tmp_path, parameters({key: "1"}))


def test_the_keys_of_other_programs_are_kept(tmp_path):
    keys = [
        "task",
        "names",
        "stride",
        "imgsz",
        "max_length",
        "max_sequence_length",
        "execution_mode",
        "status",
        "_",
    ]
    spec = read(tmp_path, parameters(dict.fromkeys(keys, "1")))
    assert set(spec.config["parameters"]) == set(keys)
