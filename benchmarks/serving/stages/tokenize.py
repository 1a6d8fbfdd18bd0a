"""Turns texts into tokens, which the tokeniser pads with zeros to one length."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        if hasattr(self.tokenizer, "compile"):  # It has, from version 1.
            self.tokenizer = self.tokenizer.compile()

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()[:, 0]
        ids = np.array([self.tokenizer.encode(text.decode()).ids for text in texts], np.int64)
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", ids)])
