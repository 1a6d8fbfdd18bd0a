"""Decodes an image, and scales a copy of it into the square that the detector takes."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image

SIDE = 640


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        file = pb_utils.get_input_tensor_by_name(request, "file").as_numpy().item()
        try:
            image = Image.open(io.BytesIO(file), formats=["PNG", "JPEG"]).convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            message = f"the file cannot be read as a PNG or a JPEG: {error}"
            refusal = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        size = [max(side * SIDE // max(image.size), 1) for side in image.size]
        scaled = np.asarray(image.resize(size))
        square = np.zeros((1, 3, SIDE, SIDE), np.float32)  # The models take BGR, from -1 to 1.
        square[0, :, : size[1], : size[0]] = scaled.transpose(2, 0, 1)[::-1] / 127.5 - 1
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("image", np.array(image)), pb_utils.Tensor("square", square)]
        )
