"""A model for Triton's Python backend, which runs each instance in a process of its own.

Tensors cross by DLPack. Triton 2.51 was built for NumPy 1, and under NumPy 2 its other way gives
wrong inputs and empty outputs, with no error.
"""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

from benchmarks.serving_models import MAX_BATCH, MODELS, samples, stand_in

BATCH_SIZES = (1, 2, 4, 8, 16, MAX_BATCH)


class TritonPythonModel:
    def initialize(self, arguments):
        parameters = json.loads(arguments["model_config"])["parameters"]
        name, file = (parameters[key]["string_value"] for key in ("model", "file"))
        if file.endswith(".plan"):
            from benchmarks.peers import BareGraphs

            self._run = BareGraphs(Path(file), samples(name)[0], BATCH_SIZES).run
        elif file.endswith(".onnx"):
            self._run = lambda batches: stand_in(name, np.concatenate(batches)).copy()
        else:
            ones = np.ones((MAX_BATCH, *MODELS[name].y), MODELS[name].dtype)
            self._run = lambda batches: ones

    def execute(self, requests):
        batches = [_array(triton.get_input_tensor_by_name(each, "x")) for each in requests]
        y, start, responses = self._run(batches), 0, []
        for x in batches:  # Triton copies each answer before it calls this again.
            tensor = triton.Tensor.from_dlpack("y", y[start : start + len(x)].__dlpack__())
            responses.append(triton.InferenceResponse([tensor]))
            start += len(x)
        return responses


def _array(tensor):
    return np.from_dlpack(_Exported(tensor.to_dlpack()))


class _Exported:
    """NumPy's offer of a newer DLPack would cost an exception in the backend's own method."""

    def __init__(self, capsule):
        self._capsule = capsule

    def __dlpack__(self, **offers):
        return self._capsule
