"""Gives the five best scores of each row, and then their classes."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        scores = pb_utils.get_input_tensor_by_name(request, "x").as_numpy().astype(np.float32)
        best = np.argsort(-scores, kind="stable")[:, :5]
        y = np.stack([np.take_along_axis(scores, best, 1), best], axis=1, dtype=np.float32)
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])
