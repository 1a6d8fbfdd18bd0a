"""A model for Triton's Python backend, which runs each instance in a process of its own.

Triton 2.51 was built for NumPy 1. Under NumPy 2 it takes a dtype's flags for its size, and so gives
wrong inputs and empty outputs, with no error. Inputs go round that by DLPack. Outputs could too,
but that costs it 20 times as long, so they get a dtype whose flags equal its size.
"""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

from benchmarks.serving.models import MODELS, samples, stand_in

BATCH_SIZES = (1, 2, 4, 8, 16, 32)


class TritonPythonModel:
    def initialize(self, arguments):
        parameters = json.loads(arguments["model_config"])["parameters"]
        name, file = (parameters[key]["string_value"] for key in ("model", "file"))
        _, max_batch, _, y = MODELS[name]
        self._dtype = _with_size_as_flags(y.dtype)
        if file.endswith(".plan"):
            from benchmarks.peers import BareGraphs

            sizes = [size for size in BATCH_SIZES if size <= max_batch]
            self._run = BareGraphs(Path(file), samples(name)[0], sizes).run
        elif file.endswith(".onnx"):
            self._run = lambda batches: stand_in(name, np.concatenate(batches))
        else:
            ones = np.ones((max_batch, *y.shape), y.dtype)
            self._run = lambda batches: ones
        self._run(samples(name))

    def execute(self, requests):
        batches = [_array(triton.get_input_tensor_by_name(each, "x")) for each in requests]
        y, start, responses = self._run(batches), 0, []
        y = np.ndarray(y.shape, self._dtype, y)
        for x in batches:  # Triton copies each answer before it calls this again.
            tensor = triton.Tensor("y", y[start : start + len(x)])
            responses.append(triton.InferenceResponse([tensor]))
            start += len(x)
        return responses


def _with_size_as_flags(kind):
    dtype = np.dtype(kind, copy=True)
    *state, _ = dtype.__reduce__()[2]
    dtype.__setstate__((*state, dtype.itemsize))
    return dtype


def _array(tensor):
    return np.from_dlpack(_Exported(tensor.to_dlpack()))


class _Exported:
    """NumPy's offer of a newer DLPack would cost an exception in the backend's own method."""

    def __init__(self, capsule):
        self._capsule = capsule

    def __dlpack__(self, **offers):
        return self._capsule
