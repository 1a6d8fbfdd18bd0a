"""Keeps a total for each sequence, and says which control inputs it was given."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.totals = {}

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        key, x = request.correlation_id(), inputs.pop("x")
        self.totals[key] = x + (0 if inputs["start"].item() else self.totals[key])
        seen = {name: [a.dtype.name, a.shape, str(a.item())] for name, a in inputs.items()}
        said = np.array([[json.dumps([key, request.flags(), seen], sort_keys=True)]], object)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("y", self.totals[key]), pb_utils.Tensor("said", said)]
        )
