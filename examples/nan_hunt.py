"""The output is NaN. A trace summarises every tensor on the way, and names the first bad one."""

import tempfile
from pathlib import Path

import anyio
import numpy as np
import onnx

import trt_async

NETWORK = """
<ir_version: 10, opset_import: ["" : 21]>
network (float[4] x) => (float[4] y) <float one = {1}> {
    [shift] shifted = Sub(x, one)
    [root] rooted = Sqrt(shifted)
    [squash] y = Tanh(rooted)
}"""


async def main(model: Path) -> None:
    onnx.save(onnx.parser.parse_model(NETWORK), model)
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(model, debug=True)
        trace = await engine.trace({"x": np.float32([5, 2, 0, 1])}, copy=["shifted"])

    for seen in trace.tensors:
        print(f"{seen.tensor}: {seen.minimum:.2f} to {seen.maximum:.2f}, {seen.nans} NaN")
    print(f"It starts in the layer {trace.first_bad.layer!r}, given {trace.copies['shifted']}")
    print(harness.report())


with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, Path(folder, "network.onnx"))
