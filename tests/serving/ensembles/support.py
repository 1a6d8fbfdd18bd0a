"""Repositories with ensembles. A Python member is a function that runs in the test's own loop."""

import shutil

import numpy as np

from tests import models
from tests.serving.models.support import serving
from tests.serving.repository.support import tensor
from trt_async.serving.models.declared import Declared
from trt_async.serving.repository import Repository

ROWS = "max_batch_size: 4 "
XY = tensor("input", "x", 4) + tensor("output", "y", 4)
PLAIN = ROWS + XY
DECOUPLED = PLAIN + "model_transaction_policy { decoupled: true }"
SEQUENCES = PLAIN + "sequence_batching { max_sequence_idle_microseconds: 600000000 oldest {} }"
NEGATE = "g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"
ADD = "g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Add(a, b) }"
X = np.float32([[1, 2, 3, 4]])


def step(model, inputs, outputs, version=-1):
    """Each map is "key=value ...". A bare value has the key x among inputs, and y among outputs."""
    entries = [
        f"{field} {{ key: {key or usual!r} value: {value!r} }}"
        for field, text, usual in (("input_map", inputs, "x"), ("output_map", outputs, "y"))
        for key, _, value in (entry.rpartition("=") for entry in text.split())
    ]
    return f"step {{ model_name: {model!r} model_version: {version} {' '.join(entries)} }}"


def chain(*names):
    tensors = ["x", *[f"t{number}" for number in range(1, len(names))], "y"]
    return [step(name, tensors[i], tensors[i + 1]) for i, name in enumerate(names)]


async def echo(inputs, request):
    return {"y": inputs["x"]}


class Function(Declared):
    max_sequences = 8
    ready = True
    closed = False

    def __init__(self, spec, function):
        super().__init__(spec)
        self._function = function

    def infer(self, inputs, request, **options):
        assert not self.closed
        return self._function(inputs, request)

    def sequence(self, initial):
        return None

    async def aclose(self):
        self.closed = True


class Folder:
    """It is also the ``PythonHost``."""

    def __init__(self, path):
        self.path = path
        self._functions = {}
        path.mkdir()

    def _configure(self, name, config, version):
        (folder := self.path / name / str(version)).mkdir(parents=True, exist_ok=True)
        (folder.parent / "config.pbtxt").write_text(config)
        return folder

    def engine(self, name, graph=NEGATE, config=ROWS, version=1):
        models.save(self._configure(name, config, version), graph, "model.onnx")

    def function(self, name, function=echo, config=PLAIN, version=1):
        (self._configure(name, f'backend: "python" {config}', version) / "model.py").touch()
        self._functions[name, version] = function

    def ensemble(self, *steps, name="m", config=PLAIN):
        scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }}"
        self._configure(name, f'platform: "ensemble" {config} {scheduling}', 1)

    def remove(self, name):
        shutil.rmtree(self.path / name)

    def serving(self, harness, **options):
        source = Repository(self.path, allow_python=True)
        return serving(harness, source=source, python=self, **options)

    async def load(self, spec, models):
        return spec, Function(spec, self._functions[spec.name, spec.version])

    def collect(self):
        return []
