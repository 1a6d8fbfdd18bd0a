"""Declares its own tensors and batching. Its configuration may contradict it, or ask it to fail."""

import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [4]})
        config.add_input({"name": "z", "data_type": "TYPE_FP32", "dims": [-1], "optional": True})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [4]})
        return config

    def initialize(self, args):
        config = json.loads(args["model_config"])
        if "fail" in config["parameters"]:
            raise ValueError("no luck")
        self.factor = config["max_batch_size"]

    def execute(self, requests):
        xs = (pb_utils.get_input_tensor_by_name(each, "x").as_numpy() for each in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * self.factor)]) for x in xs]
