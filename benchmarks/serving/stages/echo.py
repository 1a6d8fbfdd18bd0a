"""Does nothing: its input is its output."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        xs = (pb_utils.get_input_tensor_by_name(each, "x").as_numpy() for each in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]) for x in xs]
