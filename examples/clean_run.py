"""Twenty callers share one engine, and the stored log shows that nothing went wrong."""

import tempfile
from pathlib import Path

import anyio
import numpy as np

import trt_async
from trt_async.models.sample import perceptron, save_perceptron


async def main(folder: Path) -> None:
    model, log = folder / "model.onnx", folder / "run.jsonl"
    save_perceptron(model, rows=8)
    right = []

    async def call(seed: int) -> None:
        x = np.random.default_rng(seed).random((8, 256), np.float32)
        outputs = await engine.infer({"x": x})
        right.append(np.allclose(outputs["y"], perceptron(x), atol=1e-2))

    async with trt_async.open_harness(log, backend="dry-run") as harness:
        engine = await harness.load(model)
        async with anyio.create_task_group() as callers:
            for seed in range(20):
                callers.start_soon(call, seed)

    print(f"{sum(right)} of {len(right)} callers got their own answer")
    print(trt_async.check(log))


with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, Path(folder))
