"""Ordinary models pass the checks at load in fp16, and give each caller PyTorch's answer."""

from functools import partial

import numpy as np
import pytest

import trt_async
from benchmarks.models import FOLDER
from tests.gpu.architectures import ARCHITECTURES
from tests.gpu.test_real_models import by_pytorch, error
from tests.support import gather, python
from trt_async.backends.nvidia.library import find_library

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_it_is_batched_in_fp16_and_matches_pytorch(log, name):
    if not (path := FOLDER / f"transformers-{name}.onnx").exists():
        FOLDER.mkdir(exist_ok=True)
        exported = python("-m", "tests.gpu.architectures", name, path)
        assert exported.returncode == 0, exported.stderr[-2000:]
    architecture, random = ARCHITECTURES[name], np.random.default_rng(0)
    requests = [architecture.request(random, length=int(n)) for n in random.integers(3, 65, 40)]
    expected = by_pytorch(architecture.module(), requests)
    options = {}
    if "input_ids" in requests[0]:
        lengths = trt_async.LengthBuckets(1, [32, 64], dict.fromkeys(requests[0], 0))
        options = {"axes": {"length": (1, 32, 64)}, "lengths": lengths}

    async with trt_async.open_harness(log) as harness:
        load = partial(harness.load, path, max_batch=16, lanes=1, **options)
        if name.startswith("segformer") and find_library().version.startswith("1.6."):
            # In fp16 it computes a depthwise convolution from the values of other rows.
            with pytest.raises(trt_async.InvalidModel, match=r"TensorRT .* computes this model wr"):
                await load(precision="fp16")
            engine = await load()
        else:
            engine = await load(precision="fp16")
        answers = await gather(*map(engine.infer, requests))
        assert engine.statistics().executions < len(requests) / 2
    errors = [error(ours["y"], theirs) for ours, theirs in zip(answers, expected, strict=True)]
    print(f"{name}: the worst relative error is {max(errors):.2g}")
    assert max(errors) < 0.012
    report = trt_async.check(log)
    assert (report.verdict, report.runtime_proof) == ("passed", True), str(report)
