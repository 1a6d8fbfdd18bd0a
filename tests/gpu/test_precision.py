"""BERT in fp16, against PyTorch in fp32."""

import numpy as np
import pytest

import trt_async
from benchmarks import models
from tests.gpu.test_real_models import assert_proven, by_pytorch
from trt_async.events import Converted

pytestmark = pytest.mark.gpu


async def test_bert_in_fp16_keeps_a_cosine_of_0_999(log):
    inputs = models.sentence(48, np.random.default_rng(0), rows=4)
    real = np.arange(48) < np.array([[48], [30], [9], [1]])
    inputs = {name: x * real for name, x in inputs.items()}
    (theirs,) = by_pytorch(models.bert(), [inputs])
    async with trt_async.open_harness(log) as harness:
        path, shapes = models.onnx_file("bert"), models.SHAPES["bert"]
        engine = await harness.load(path, shapes, precision="fp16", example=inputs)
        ours = (await engine.infer(inputs))["y"]
    assert ours.dtype == np.float32
    ours, theirs = ours[real], theirs[real]
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() > 0.999
    (event,) = (event for event in trt_async.read(log) if isinstance(event, Converted))
    assert (event.level, event.relative_error > 1e-4) == ("info", True)
    assert_proven(log)
