"""Averages the states of a text's real tokens, and scales the result to length 1."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        states = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        ids = pb_utils.get_input_tensor_by_name(request, "ids").as_numpy()
        total = np.einsum("rt,rtw->rw", (ids > 0).astype(np.float32), states)
        total /= np.sqrt((total * total).sum(axis=1, keepdims=True))
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", total)])
