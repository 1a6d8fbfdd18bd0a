"""Decodes JPEGs, crops their middles, and normalises them as ImageNet's models expect."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image

SIDE = 224
MEAN, DEVIATION = np.array([[0.485], [0.456], [0.406]]), np.array([[0.229], [0.224], [0.225]])

#: What each level of each channel becomes. NumPy would be slow to compute that in fp16.
LEVELS = ((np.arange(256) / 255 - MEAN) / DEVIATION).astype(np.float16)


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()[:, 0]
        images = np.empty((len(files), 3, SIDE, SIDE), np.float16)
        for file, planes in zip(files, images, strict=True):
            image = Image.open(io.BytesIO(file), formats=["JPEG"])
            left, top = ((side - SIDE) // 2 for side in image.size)
            channels = image.crop((left, top, left + SIDE, top + SIDE)).split()
            for levels, channel, plane in zip(LEVELS, channels, planes, strict=True):
                levels.take(np.asarray(channel), out=plane, mode="clip")
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", images)])
