"""Repositories of one model, which is named ``m``."""

from tests import models
from trt_async.serving.repository import Repository

RELU = "g (float[rows, 4] x) => (float[rows, 4] y) { y = Relu(x) }"
X = 'input { name: "x" data_type: TYPE_FP32 dims: 4 }\n'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: 4 }\n'
PLAIN = "max_batch_size: 8\n" + X + Y


def write(root, config=None, graph=RELU, versions=(1,), files=None):
    """With no graph, the model is a plan."""
    folder = root / "m"
    for version in versions:
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        if graph:
            models.save(folder / str(version), graph, "model.onnx")
        else:
            (folder / str(version) / "model.plan").write_bytes(b"ftrt" + bytes(60))
    for name, data in ({"config.pbtxt": config} | (files or {})).items():
        if data is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return Repository(root)


def read(root, *arguments, **options):
    (spec,) = write(root, *arguments, **options).read("m")
    return spec


def tensor(kind, name, *dims):
    return f'{kind} {{ name: "{name}" data_type: TYPE_FP32 dims: {list(dims)} }}\n'


def parameters(texts):
    return "".join(
        f"parameters {{ key: {key!r} value {{ string_value: {text!r} }} }}\n"
        for key, text in texts.items()
    )
