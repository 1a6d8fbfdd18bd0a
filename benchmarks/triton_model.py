"""A model for Triton's Python backend, which runs each instance in a process of its own."""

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
            zeros = np.zeros((MAX_BATCH, *MODELS[name].y), MODELS[name].dtype)
            self._run = lambda batches: zeros

    def execute(self, requests):
        batches = [triton.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        y, start, responses = self._run(batches), 0, []
        for x in batches:  # Triton copies each answer before it calls this again.
            responses.append(
                triton.InferenceResponse([triton.Tensor("y", y[start : start + len(x)])])
            )
            start += len(x)
        return responses
