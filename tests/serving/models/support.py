"""Served models with no transport, and a repository that is a dict."""

import contextlib
import uuid

import numpy as np

from tests import models
from trt_async import Error
from trt_async.serving.interface import Inference
from trt_async.serving.models import ModelSpec, ServedModels
from trt_async.serving.models.spec import DeclaredTensor

FLOAT = np.dtype("f")
X = models.rows(1)
SQUARE = models.DOUBLE.replace("Add", "Mul")

#: It adds up its inputs.
SUM = """m (float[n, 4] x, float[n, 4] before) => (float[n, 4] y, float[n, 4] after) {
    after = Add(before, x)  y = Identity(after) }"""


def spec_of(folder, text=models.DOUBLE, version=1, name="m", **fields):
    (folder := folder / name / str(version)).mkdir(parents=True, exist_ok=True)
    fields.setdefault("max_batch_size", 4)
    axes = {"n": (1, 4, 4)} | ({"t": (1, 4, 8)} if "[n, t]" in text else {})
    fields["options"] = {"axes": axes, **fields.get("options", {})}
    return ModelSpec(name, version, models.save(folder, text), **{"warm_lanes": False, **fields})


def declared(name, *dims, dtype=FLOAT, reshape=None):
    return (DeclaredTensor(name, dtype, dims, reshape),)


@contextlib.asynccontextmanager
async def serving(harness, *specs, **options):
    served = ServedModels(harness if isinstance(harness, list) else [harness], specs, **options)
    async with served.running():
        yield served


async def ask(served, x=X, version=0, model="m", **fields):
    return (await served.infer(Inference(model, version, {"x": x}, **fields))).outputs["y"]


async def step(served, key, flags="", x=1, **fields):
    """The flags may hold "start" and "end"."""
    flagged = {"sequence_start": "start" in flags, "sequence_end": "end" in flags}
    y = await ask(served, np.full((1, 4), x, "f"), sequence_id=key, **flagged, **fields)
    return y[0, 0]


def engine_of(harness):
    (engine,) = harness._engines()
    return engine


class Shelf(dict):
    """Each model's specs, or the error of reading them."""

    def names(self):
        return list(self)

    def read(self, name, override=""):
        if isinstance(self[name], Error):
            raise self[name]
        return self[name]

    def fingerprint(self, name):
        return str(uuid.uuid4())  # Each poll has to read it.
