"""Gives each text in capitals, and its length. It refuses the text "REFUSE"."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()[:, 0]
        if b"REFUSE" in list(texts):
            error = pb_utils.TritonError("no luck", pb_utils.TritonError.UNSUPPORTED)
            return pb_utils.InferenceResponse(error=error)
        upper = np.array([[text.upper()] for text in texts], object)
        length = np.array([[len(text)] * 4 for text in texts], np.float32)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("upper", upper), pb_utils.Tensor("length", length)]
        )
