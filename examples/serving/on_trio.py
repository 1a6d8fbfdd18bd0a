"""The inference app on trio, under Hypercorn.

pip install hypercorn trio
MODEL=model.onnx BACKEND=dry-run hypercorn --worker-class trio examples/serving/on_trio:app
"""

import os

import hypercorn.trio.tcp_server

from trt_async.serving import InferenceApp

# Hypercorn reads 64 KiB at a time, and has no setting for it. Each read costs the loop about
# 0.1 ms, so a server of images gains about half again from larger ones.
hypercorn.trio.tcp_server.MAX_RECV = 1 << 19


async def load(harness):
    return {"model": await harness.load(os.environ["MODEL"], max_batch=16)}


app = InferenceApp(
    load, log=os.getenv("LOG", "run.jsonl"), backend=os.getenv("BACKEND", "tensorrt")
)
