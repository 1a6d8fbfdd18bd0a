"""One request is too large for the memory limit. It fails alone, and the next one is served."""

import tempfile
from pathlib import Path

import anyio
import numpy as np

import trt_async
from trt_async.models.sample import save_perceptron


async def main(model: Path) -> None:
    save_perceptron(model)
    async with trt_async.open_harness(backend="dry-run", memory_limit=2 << 20) as harness:
        engine = await harness.load(model, shapes={"x": ((1, 256), (8, 256), (4096, 256))})
        for rows in (8, 4096, 8):
            try:
                outputs = await engine.infer({"x": np.ones((rows, 256), np.float32)})
                print(f"{rows} rows: answered with {outputs['y'].shape}")
            except trt_async.OutOfMemory as error:
                print(f"{rows} rows: {error}")

    print(harness.report())


with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, Path(folder, "model.onnx"))
