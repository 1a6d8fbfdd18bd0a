"""Each input that is given comes back, as the output of the same type."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor("o" + x.name()[1:], x.as_numpy()) for x in request.inputs()]
            )
            for request in requests
        ]
