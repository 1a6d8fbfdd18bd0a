"""Tiny models, each both as an ONNX file for us and in NumPy for Triton's Python backend."""

from typing import NamedTuple

import numpy as np

from tests import models

#: The types that both can carry, by their names in the protocol, in NumPy and in ONNX.
TYPES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "FP32": "float32",
}


class Twin(NamedTuple):
    config: str
    graph: str  # VERSION stands for the version's number, here and in ``outputs``.
    outputs: str  # A Python expression over the inputs.
    versions: tuple[int, ...] = (1,)


def tensor(side, name, datatype="FP32", dims="4", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: [{dims}] {more} }}\n'


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def _typed(prefix):
    return ", ".join(
        f"{kind.replace('float32', 'float')}[2] {prefix}{n}" for n, kind in TYPES.items()
    )


def _slow(policy):
    """It takes long enough that of several requests sent at once, some have to wait."""
    return Twin(
        tensor("input", "x")
        + tensor("output", "y")
        + parameter("lanes", 1)
        + f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}",
        """(float[4] x) => (float[4] y)
        <int64[3] size = {400, 1600, 4}, int64[2] square = {1600, -1}> {
            wide = Expand(x, size)
            a = Reshape(wide, square)
            b = MatMul(a, a)
            most = ReduceMax<keepdims = 0>(b)
            y = Min(x, most)
        }""",
        "time.sleep(0.2) or dict(y=x)",
    )


_SCALE = Twin(
    "max_batch_size: 8 dynamic_batching {}\n" + tensor("input", "x") + tensor("output", "y"),
    "(float[n, 4] x) => (float[n, 4] y) <float k = {VERSION}> { y = Mul(x, k) }",
    "dict(y=x * VERSION)",
)

TWINS = {
    "scale": Twin(
        "max_batch_size: 8\n"
        + tensor("input", "x")
        + tensor("output", "y", more='label_filename: "labels.txt"')
        + tensor("output", "negative")
        + parameter("metadata", "{'task': 'classify'}")
        + """version_policy { latest { num_versions: 2 } }
        dynamic_batching {
            priority_levels: 2 default_priority_level: 2
            default_queue_policy { allow_timeout_override: true }
        }
        model_warmup {
            name: "zeros" batch_size: 2
            inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 zero_data: true } }
        }""",
        """(float[n, 4] x) => (float[n, 4] y, float[n, 4] negative) <float k = {VERSION}> {
            y = Mul(x, k)
            negative = Neg(x)
        }""",
        "dict(y=x * VERSION, negative=-x)",
        versions=(1, 2, 3),
    ),
    "types": Twin(
        "".join(
            tensor("input", f"i{n}", n, "2") + tensor("output", f"o{n}", n, "2") for n in TYPES
        ),
        f"({_typed('i')}) => ({_typed('o')}) {{"
        + " ".join(f"o{name} = Identity(i{name})" for name in TYPES)
        + "}",
        "dict(" + ", ".join(f"o{name}=i{name}" for name in TYPES) + ")",
    ),
    "ragged": Twin(
        tensor("input", "x", dims="-1")
        + tensor("output", "y", dims="-1")
        + parameter("axes", "length:0,4,16"),
        "(float[length] x) => (float[length] y) { y = Neg(x) }",
        "dict(y=-x)",
    ),
    "single": Twin(
        tensor("input", "x", dims="1") + tensor("output", "y", dims="1"),
        "(float[1] x) => (float[1] y) { y = Neg(x) }",
        "dict(y=-x)",
    ),
    "reshaped": Twin(
        "max_batch_size: 4\n"
        + tensor("input", "x", more="reshape { shape: [2, 2] }")
        + tensor("input", "gain", dims="1", more="reshape { }")
        + tensor("output", "y", dims="1, 4", more="reshape { shape: [2, 2] }"),
        """(float[n, 2, 2] x, float[n] gain) => (float[n, 2, 2] y) <int64[2] axes = {1, 2}> {
            turned = Transpose<perm = [0, 2, 1]>(x)
            gains = Unsqueeze(gain, axes)
            y = Mul(turned, gains)
        }""",
        "dict(y=x.transpose(0, 2, 1) * gain[:, None, None])",
    ),
    "total": Twin(
        "max_batch_size: 4\n"
        + tensor("input", "x")
        + tensor("output", "y")
        + tensor("output", "flags", "INT32", "3")
        + """sequence_batching {
            max_sequence_idle_microseconds: 60000000
            oldest { max_candidate_sequences: 16 }
            control_input [
                { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } },
                { name: "end" control { kind: CONTROL_SEQUENCE_END int32_false_true: [5, 7] } },
                { name: "key" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } }
            ]
            state {
                input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 4
                initial_state { name: "tens" data_type: TYPE_FP32 dims: 4 data_file: "tens" }
            }
        }""",
        """(float[n, 4] x, float[n, 4] before, int32[n, 1] start, int32[n, 1] end, int32[n, 1] key)
        => (float[n, 4] y, float[n, 4] after, int32[n, 3] flags) {
            y = Add(x, before)
            after = Add(x, before)
            flags = Concat<axis = 1>(start, end, key)
        }""",
        "dict(y=x + before, after=x + before, flags=np.hstack([start, end, key]).reshape(-1, 3))",
    ),
    "sum": Twin(
        "max_batch_size: 4\n"
        + tensor("input", "x")
        + tensor("output", "y")
        + """sequence_batching {
            max_sequence_idle_microseconds: 60000000
            state {
                input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 4
                initial_state { name: "zeros" data_type: TYPE_FP32 dims: 4 zero_data: true }
            }
        }""",
        """(float[n, 4] x, float[n, 4] before) => (float[n, 4] y, float[n, 4] after) {
            y = Add(x, before)
            after = Add(x, before)
        }""",
        "dict(y=x + before, after=x + before)",
    ),
    "hurried": _slow("allow_timeout_override: true default_timeout_microseconds: 60000000"),
    "crowded": _slow("max_queue_size: 1"),
    "http": _SCALE,  # Each transport has one of its own to load, count and unload.
    "grpc": _SCALE,
    "broken": _SCALE._replace(config="max_batch_size: many"),
}
AT_START = [name for name in TWINS if name not in ("http", "grpc", "broken")]

#: Triton's Python backend is given a sequence's initial state but cannot store the next, so the
#: model keeps that itself.
_PYTHON = """
import time
import numpy as np
import triton_python_backend_utils as triton

states = {{}}

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {{tensor.name(): tensor.as_numpy() for tensor in request.inputs()}}
        starts = request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        if "before" in inputs and not starts:
            inputs["before"] = states[request.correlation_id()]
        outputs = eval({outputs!r}, globals() | inputs)
        states[request.correlation_id()] = outputs.pop("after", None)
        return triton.InferenceResponse(
            [triton.Tensor(name, array.copy()) for name, array in outputs.items()]
        )
"""


class Twins:
    """A repository of them all, for Triton or for us."""

    def __init__(self, path, for_triton):
        self.path, self._for_triton = path, for_triton
        backend = "python" if for_triton else "onnxruntime"
        for name, twin in TWINS.items():
            for version in twin.versions:
                self.add(name, version)
            (path / name / "config.pbtxt").write_text(f'backend: "{backend}"\n{twin.config}')
        (path / "scale/labels.txt").write_text("cat\ndog\nsea lion\n")
        (path / "total/initial_state").mkdir()
        np.full(4, 10, np.float32).tofile(path / "total/initial_state/tens")

    def add(self, name, version):
        twin, folder = TWINS[name], self.path / name / str(version)
        folder.mkdir(parents=True)
        if self._for_triton:
            outputs = twin.outputs.replace("VERSION", str(version))
            (folder / "model.py").write_text(_PYTHON.format(outputs=outputs))
        else:
            models.save(folder, twin.graph.replace("VERSION", str(version)))
