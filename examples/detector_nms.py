"""How many boxes a detector keeps depends on the data, so its output allocator sizes the answer."""

import tempfile
from pathlib import Path

import anyio
import numpy as np
import onnx

import trt_async

DETECTOR = """
<ir_version: 10, opset_import: ["" : 21]>
detector (float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[count, 3] kept)
<int64[1] most = {10}, float[1] overlap = {0.5}, float[1] threshold = {0.3}> {
    kept = NonMaxSuppression(boxes, scores, most, overlap, threshold)
}"""
BOXES = np.float32([[[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]]])  # Two of them overlap.


async def main(model: Path) -> None:
    onnx.save(onnx.parser.parse_model(DETECTOR), model)
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(model)
        for scores in ([0.9, 0.8, 0.7], [0.1, 0.8, 0.1], [0.1, 0.1, 0.1]):
            outputs = await engine.infer({"boxes": BOXES, "scores": np.float32([[scores]])})
            print(f"scores {scores} keep the boxes {outputs['kept'][:, 2].tolist()}")

    print(harness.report().runs[0].gates["output"])
    print(harness.report())


with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, Path(folder, "detector.onnx"))
