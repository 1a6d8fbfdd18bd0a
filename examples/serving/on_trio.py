"""The inference app on trio, under Hypercorn.

pip install hypercorn trio
MODEL=model.onnx BACKEND=dry-run hypercorn --worker-class trio examples/serving/on_trio:app
"""

import os

from trt_async.serving import InferenceApp


async def load(harness):
    return {"model": await harness.load(os.environ["MODEL"], max_batch=16)}


app = InferenceApp(
    load, log=os.getenv("LOG", "run.jsonl"), backend=os.getenv("BACKEND", "tensorrt")
)
