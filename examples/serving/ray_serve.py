"""More than one GPU or machine: Ray Serve places the replicas, and each has its own harness.

    pip install "ray[serve]"
    serve run --app-dir examples/serving ray_serve:build model=$PWD/model.onnx logs=$PWD/logs
    trt-async check logs/*.jsonl

Add ``backend=dry-run`` to try it with no GPU. Every machine needs the model at that path.
"""

import socket
from pathlib import Path

from ray import serve

from trt_async.serving import InferenceApp


def build(arguments):
    backend = arguments.get("backend", "tensorrt")

    def make_app():
        """Runs in each replica. Ray shows it one GPU, which is therefore device 0."""

        async def load(harness):
            return {"model": await harness.load(arguments["model"], max_batch=16)}

        logs = Path(arguments["logs"])
        logs.mkdir(parents=True, exist_ok=True)
        return InferenceApp(
            load, log=logs / f"{socket.gethostname()}-{{pid}}.jsonl", backend=backend
        )

    @serve.deployment(
        num_replicas=int(arguments.get("replicas", 2)),
        max_ongoing_requests=64,  # Ray's default would never let a batch fill.
        ray_actor_options={"num_gpus": int(backend == "tensorrt")},
    )
    @serve.ingress(make_app)
    class Replica:
        def check_health(self):
            """After a fault of the GPU, Ray replaces the replica."""
            if not self.app.harness.healthy:
                raise RuntimeError("the GPU has failed")

    return Replica.bind()
