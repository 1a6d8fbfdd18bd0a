"""Repositories of Python models, served with no transport."""

import contextlib
import os
import textwrap
from pathlib import Path

import numpy as np

from tests.support import until
from trt_async.serving.interface import Inference
from trt_async.serving.models import ServedModels
from trt_async.serving.python import PythonModels
from trt_async.serving.repository import Repository

TENSORS = """
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""

#: It is ten lines, so the first line of a model's methods is line 11.
PRELUDE = """\
import asyncio, json, os, pathlib, threading, time
import numpy as np, triton_python_backend_utils as pb
SIGNALS, FINAL = pathlib.Path(pb.get_model_dir()).parents[2], 1
def x_of(request): return pb.get_input_tensor_by_name(request, "x").as_numpy()
def answer(y, **more): return pb.InferenceResponse([pb.Tensor("y", np.float32(y))], **more)
def call(name, x, **more): return pb.InferenceRequest("", 0, [pb.Tensor("x", x)], [], name, **more)
def tell(name): (SIGNALS / name).touch()
def wait(name):
    while not (SIGNALS / name).exists(): time.sleep(0.002)
class TritonPythonModel:
"""
DOUBLE = """
def execute(self, requests):
    return [answer(2 * x_of(request)) for request in requests]
"""


class Folder:
    """A test and its models signal to each other with files beside the repository."""

    def __init__(self, path):
        self.path = path
        path.mkdir()

    def add(self, name, methods=DOUBLE, config="", tensors=TENSORS, version=1):
        (folder := self.path / name / str(version)).mkdir(parents=True, exist_ok=True)
        body = textwrap.indent(textwrap.dedent(methods).lstrip("\n"), "    ")
        (folder / "model.py").write_text(PRELUDE + body)
        if config is not None:
            (folder.parent / "config.pbtxt").write_text(f'backend: "python" {config} {tensors}')
        return folder

    def tell(self, name):
        (self.path.parent / name).touch()

    async def wait(self, name):
        await until((self.path.parent / name).exists)

    @contextlib.asynccontextmanager
    async def serving(self, harness, gpus=(), **options):
        source = Repository(self.path, allow_python=True)
        async with PythonModels(harness, gpus) as python:
            served = ServedModels([harness], source=source, python=python, **options)
            async with served.running():
                yield served


async def ask(served, x=(1,), model="m", **fields):
    answer = await served.infer(Inference(model, 0, {"x": np.float32(x)}, **fields))
    return answer.outputs["y"].tolist()


def statistics(served, model="m"):
    return served.version(model, 0).engines[0].statistics()


def is_running(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def open_files():
    return len(os.listdir("/proc/self/fd"))
