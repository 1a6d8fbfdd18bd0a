"""The apps and the two servers that ``benchmarks.serving`` compares."""

import json
import signal
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.serving_load import IMAGE, JSON_SIZE, PATH
from trt_async.serving import InferenceApp
from trt_async.serving.server import keep_heap_warm


def ours(model, dry_run, log):
    async def load(harness):
        engine = await harness.load(model, max_batch=32)
        await engine.warmup({"x": IMAGE})
        return {"resnet": engine}

    keep_heap_warm()  # As ``trt-async serve`` does.
    return InferenceApp(load, log=log, backend="dry-run" if dry_run else "tensorrt")


def peer(model, dry_run, log):
    """What one would write by hand: the same wire format, no checks, and a runner in a thread."""
    lock = threading.Lock()  # A runner has one context, and reuses its output buffers.

    @asynccontextmanager
    async def lifespan(app):
        with _stand_in(model) if dry_run else _polygraphy(model) as app.state.runner:
            for _ in range(100):
                run(np.zeros(IMAGE, np.float16))
            yield

    def run(x):
        with lock:
            y = app.state.runner.infer({"x": x})["y"]
            return y.shape, y.tobytes()

    async def infer(request):
        body, size = await request.body(), int(request.headers[JSON_SIZE])
        x = np.frombuffer(body, np.float16, offset=size)
        x = x.reshape(json.loads(body[:size])["inputs"][0]["shape"])
        shape, data = await run_in_threadpool(run, x)
        y = {"name": "y", "datatype": "FP16", "shape": shape}
        y["parameters"] = {"binary_data_size": len(data)}
        head = json.dumps({"model_name": "resnet", "outputs": [y]}).encode()
        return Response(head + data, 200, {JSON_SIZE: str(len(head))}, "application/octet-stream")

    app = Starlette(routes=[Route(PATH, infer, methods=["POST"])], lifespan=lifespan)
    return app


def empty(model, dry_run, log):
    """Reads the body and sends zeros: the most that the server allows any app."""
    keep_heap_warm()
    headers = [(b"content-length", b"2000"), (JSON_SIZE.encode(), b"0")]

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return await Starlette()(scope, receive, send)
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send({"type": "http.response.body", "body": bytes(2000)})

    return app


def _polygraphy(plan):
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner

    return TrtRunner(EngineFromBytes(Path(plan).read_bytes()))


def _stand_in(model):
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx

    return OnnxrtRunner(SessionFromOnnx(model, providers=["cpu"]))


def uvicorn_asyncio(app, listener):
    import uvicorn

    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    uvicorn.Server(config).run([listener])


def hypercorn_trio(app, listener):
    import hypercorn.trio
    import trio

    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.loglevel = "WARNING"
    config.keep_alive_max_requests = 10**9

    async def terminated():
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            await anext(signals)

    trio.run(lambda: hypercorn.trio.serve(app, config, shutdown_trigger=terminated))


def hypercorn_large_reads(app, listener):
    """As in examples/serving/on_trio.py."""
    import hypercorn.trio.tcp_server

    hypercorn.trio.tcp_server.MAX_RECV = 1 << 19
    hypercorn_trio(app, listener)


def serve(server, make_app, listener, *arguments):
    server(make_app(*arguments), listener)
