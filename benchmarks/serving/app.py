"""``InferenceApp`` under uvicorn, in one process. The arguments are PORT BACKEND LOG NAME=FILE…"""

import gc
import sys

import uvicorn

from benchmarks.serving.clients import HOST
from benchmarks.serving.models import MODELS, samples
from trt_async.serving import InferenceApp


def serve(app, port):
    gc.set_threshold(20_000)  # As the manual advises, and as ``trt-async serve`` does.
    uvicorn.run(app, host=HOST, port=int(port), loop="uvloop", http="httptools", access_log=False)


def main(port, backend, log, *files):
    async def load(harness):
        engines = {}
        for name, file in (each.split("=", 1) for each in files):
            engines[name] = await harness.load(file, name=name, max_batch=MODELS[name].max_batch)
            await engines[name].warmup({"x": samples(name)[0]})
        return engines

    serve(InferenceApp(load, backend=backend, log=log), port)


if __name__ == "__main__":
    main(*sys.argv[1:])
