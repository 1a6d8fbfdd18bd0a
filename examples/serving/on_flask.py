"""A Flask app whose threads share one harness, and so share batches.

    pip install flask gunicorn
    export MODEL=model.onnx BACKEND=dry-run
    gunicorn --pythonpath examples/serving --threads 32 on_flask:app
    curl localhost:8000/infer --json '{"x": [[1, 2, 3, 4]]}'

Neither CUDA nor the harness's threads survive a fork, and with ``--preload`` gunicorn imports this
file before it forks. So the harness is opened after the fork, by each worker's first request, and
never on import. That request waits for the load, so send one before the real traffic.

A thread has one request at a time, so a batch can only fill if there are that many threads.
"""

import atexit
import os
import threading

import numpy as np
from flask import Flask, abort, request

import trt_async

TIMEOUT = float(os.getenv("TIMEOUT", "1"))  # The seconds that a request may wait to start.
MAX_QUEUE = int(os.getenv("MAX_QUEUE", "16"))  # With more than the threads, it would never fill.

app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 16 << 20

opening = threading.Lock()
harness = engine = None


def get_engine():
    global harness, engine
    with opening:
        if harness is None:
            harness = trt_async.open_blocking(
                os.getenv("LOG", "run.jsonl"), backend=os.getenv("BACKEND", "tensorrt")
            )
            atexit.register(harness.close)
        if engine is None:
            engine = harness.load(os.environ["MODEL"], max_batch=16, max_queue=MAX_QUEUE)
        return engine


@app.post("/infer")
def infer():
    engine = get_engine()
    try:
        inputs = {name: np.array(request.json[name], x.dtype) for name, x in engine.inputs.items()}
    except (KeyError, OverflowError, TypeError, ValueError):
        abort(400, f"Send a JSON object with an array for each of {list(engine.inputs)}.")
    outputs = engine.infer(inputs, timeout=TIMEOUT)
    return {name: output.tolist() for name, output in outputs.items()}


@app.errorhandler(trt_async.Overloaded)
@app.errorhandler(trt_async.Expired)
def busy(error):
    """The request never ran, so the client can safely send it again."""
    return {"error": str(error)}, 503, {"Retry-After": "1"}


@app.errorhandler(trt_async.InvalidInput)
def invalid(error):
    return {"error": str(error)}, 400
