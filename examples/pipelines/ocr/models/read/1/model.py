"""Crops the lines that the detector found, and has them recognised. It is for upright text."""

import asyncio
import itertools
import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image

HEIGHT, WIDTH = 48, 640  # Of the strip that the recogniser takes.
THRESHOLD = 0.3  # A pixel with more heat than this is in the core of a line.
GROWTH = 1.6  # The margin round a core is this many times its area over its perimeter.
SCORES = "softmax_11.tmp_0"


def runs(flags):
    """The start and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def cores(text, left=0, top=0):
    """Cut the page at its empty rows and columns, again and again, until only boxes remain."""
    for y0, y1 in runs(text.any(axis=1)):
        for x0, x1 in runs(text[y0:y1].any(axis=0)):
            if (y1 - y0, x1 - x0) != text.shape:
                yield from cores(text[y0:y1, x0:x1], left + x0, top + y0)
            elif min(text.shape) >= 3:
                yield left, top, left + x1, top + y1


def find_boxes(heat, size):
    """In the pixels of the image, which has that width and height."""
    for left, top, right, bottom in cores(heat > THRESHOLD):
        width, height = right - left, bottom - top
        margin = GROWTH * width * height / (2 * (width + height))
        box = np.array([left - margin, top - margin, right + margin, bottom + margin])
        box = (box * max(size) / len(heat)).round().clip(0, size * 2).astype(int)
        if (box[:2] < box[2:]).all():
            yield box.tolist()


def strip(line):
    width = min(max(HEIGHT * line.width // line.height, 1), WIDTH)
    x = np.zeros((1, 3, HEIGHT, WIDTH), np.float32)
    x[0, :, :, :width] = (
        np.asarray(line.resize((width, HEIGHT))).transpose(2, 0, 1)[::-1] / 127.5 - 1
    )
    return x


class TritonPythonModel:
    def initialize(self, args):
        self.alphabet = json.loads(Path(__file__).with_name("alphabet.json").read_text())

    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        image = Image.fromarray(pb_utils.get_input_tensor_by_name(request, "image").as_numpy())
        heat = pb_utils.get_input_tensor_by_name(request, "heat").as_numpy()[0, 0]
        boxes = list(find_boxes(heat, image.size))
        # The lines are all sent at once, so that the server can batch them.
        lines = await asyncio.gather(*(self.recognize(image.crop(box)) for box in boxes))
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("lines", np.array(lines, object)),
                pb_utils.Tensor("boxes", np.array(boxes, np.int32).reshape(-1, 4)),
            ]
        )

    async def recognize(self, line):
        response = await pb_utils.InferenceRequest(
            model_name="recognize",
            inputs=[pb_utils.Tensor("x", strip(line))],
            requested_output_names=[SCORES],
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU),
        ).async_exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        best = pb_utils.get_output_tensor_by_name(response, SCORES).as_numpy()[0].argmax(axis=1)
        # A character spans several columns, so its repeats count once.
        return "".join(self.alphabet[index] for index, _ in itertools.groupby(best)).strip()
