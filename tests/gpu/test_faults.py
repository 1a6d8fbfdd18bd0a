import json

import pytest

import trt_async
from tests.support import python, sanitized

pytestmark = pytest.mark.gpu

FAULT = """
import json, sys, anyio, cupy, numpy as np, trt_async
from tests.models import ROWS, rows
from tests.support import gather

async def main(log, model):
    wild = cupy.RawKernel('extern "C" __global__ void wild() { *(volatile int*)8 = 1; }', "wild")
    wild.compile()
    async with trt_async.open_harness(log) as harness:
        engine, other = [await harness.load(model, ROWS, lanes=2) for _ in range(2)]
        await engine.warmup({"x": (1, 4)})

        async def caller(number):
            for turn in range(10**6):
                if (number, turn) == (0, 20):
                    wild((1,), (1,), ())
                await (other if number % 4 else engine).infer({"x": rows(1)})

        errors = await gather(*map(caller, range(32)))
        states = [harness.healthy, engine.ready, other.ready]
    print(json.dumps([sorted({f"{type(e).__name__}: {e}" for e in errors}), states]))

anyio.run(main, *sys.argv[1:3], backend=sys.argv[3])
"""


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_an_illegal_address_fails_every_waiter_with_the_first_cause(log, double, loop):
    result = python("-c", FAULT, log, double, loop)
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout[-1000:]
    cause = "DeviceFault: the GPU failed with CUDA_ERROR_ILLEGAL_ADDRESS. Restart the process."
    assert json.loads(result.stdout.splitlines()[-1]) == [[cause], [False] * 3]
    report = trt_async.check(log)
    assert (report.runs[0].ended, [f.check for f in report.findings]) == (True, ["device"])


SANITIZED = """
import sys, anyio, numpy as np, trt_async
from trt_async.models.sample import perceptron, save_perceptron
from tests.support import gather

async def main(model):
    save_perceptron(model)
    async with trt_async.open_harness() as harness:
        engine = await harness.load(model, {"x": ((1, 256), (4, 256), (64, 256))}, 4, lanes=2)

        async def caller(seed):
            for rows in (1, 1, 1, 1, 2, 64, 1):
                x = np.random.default_rng(seed).random((rows, 256), np.float32)
                with anyio.move_on_after(1e-4 if seed == 0 else 600):
                    y = (await engine.infer({"x": x}, device_outputs=seed % 3 == 1))["y"]
                    y = y.numpy() if seed % 3 == 1 else y
                    assert np.allclose(y, perceptron(x), atol=0.02)

        assert await gather(*map(caller, range(9))) == [None] * 9
        assert engine.statistics().replays
    print(harness.report().verdict)

anyio.run(main, sys.argv[1])
"""


def test_compute_sanitizer_finds_no_stream_ordered_race(tmp_path):
    assert sanitized("-c", SANITIZED, tmp_path / "model.onnx") == "passed"
