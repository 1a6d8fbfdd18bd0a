"""Callers give up. Queued work is dropped, and running work keeps its memory until it ends."""

import tempfile
from pathlib import Path

import anyio
import numpy as np

import trt_async
from trt_async.models.sample import perceptron, save_perceptron


async def main(model: Path) -> None:
    save_perceptron(model, rows=8)
    x = np.ones((8, 256), np.float32)

    async def impatient() -> None:
        await engine.infer({"x": x})
        callers.cancel_scope.cancel()  # The first answer is enough.

    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(model, lanes=1)
        async with anyio.create_task_group() as callers:
            for _ in range(100):
                callers.start_soon(impatient)
        print(f"{engine.statistics().cancelled} of 100 requests were cancelled")

        outputs = await engine.infer({"x": 2 * x})
        print("The next answer is right:", np.allclose(outputs["y"], perceptron(2 * x), atol=1e-2))

    print(harness.report())


with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, Path(folder, "model.onnx"))
