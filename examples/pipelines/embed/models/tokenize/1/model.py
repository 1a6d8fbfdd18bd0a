"""Turns texts into tokens, padded to one of a few lengths so that requests can share a batch."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer, Truncation

LENGTHS = (16, 32, 64, 128)


class TritonPythonModel:
    def initialize(self, args):
        vocabulary = Path(__file__).with_name("tokenizer.json")
        self.tokenizer = Tokenizer.from_file(str(vocabulary)).compile()

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()[:, 0]
        try:
            rows = [self.tokenize(text.decode()) for text in texts]
        except UnicodeDecodeError as error:  # To raise would fail the other requests as well.
            refusal = pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        length = next(size for size in LENGTHS if size >= max(map(len, rows)))
        ids, mask, types = np.zeros((3, len(rows), length), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        outputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])

    def tokenize(self, text):
        return self.tokenizer.encode(text, padding=None, truncation=Truncation(LENGTHS[-1])).ids
