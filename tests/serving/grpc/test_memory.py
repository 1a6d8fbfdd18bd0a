"""A real server's memory, and its other clients, while 200 misbehave."""

import asyncio

import pytest
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests import models
from tests.serving.grpc.http2 import framed, raw_call
from tests.serving.grpc.support import INFER, MIB, STREAM, channel_to, of_size, request
from tests.serving.processes import started
from trt_async.serving.heap import allocated

pytestmark = pytest.mark.skipif(not allocated(), reason="it needs /proc, and glibc's mallinfo2")

BUDGET = 256 * MIB
ON_DEVICE = 'trt_async_device_bytes{kind="live"}'
LARGEST = "largest (float[1, n] x) => (float[1, 1] y) { y = ReduceMax(x) }"
WIDEN = """widen (float[1, 4] x) => (float[262144, 4] y) <int64[2] shape = {262144, 4}> {
    y = Expand(x, shape) }"""


def to(model, message):
    message.model_name = model
    return framed(message)


SMALL, LARGE = to("largest", request()), to("largest", of_size(4 * MIB))
FOR_4_MIB = to("widen", request())


async def stalled(call):
    await call.send(LARGE[:-1])


async def stalled_later(call):
    """A stream that has brought a small message is read without room for a large one."""
    await call.send(SMALL)
    await stalled(call)


async def slow(call):
    for start in range(0, len(LARGE), MIB // 4):
        await call.send(LARGE[start : start + MIB // 4])
        await asyncio.sleep(0.1)
    await call.finish()


async def greedy(call):
    await call.send(LARGE)
    await call.finish()


async def deaf(call):
    await call.send(FOR_4_MIB)
    await asyncio.sleep(0.5)


@pytest.mark.parametrize(
    ("behave", "method", "workers"),
    [
        *((each, way, 1) for each in (stalled, slow, greedy, deaf) for way in (INFER, STREAM)),
        (stalled_later, STREAM, 1),
        *((each, STREAM, 0) for each in (stalled, stalled_later, slow)),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value).rpartition("/")[2],
)
async def test_200_bad_clients_stay_within_the_budget_and_harm_no_other(
    behave, method, workers, tmp_path
):
    graphs = {"FP32": models.DOUBLE, "largest": LARGEST, "widen": WIDEN}
    flags = [f"{name}={models.save(tmp_path, graphs[name], f'{name}.onnx')}" for name in graphs]
    flags += ["--grpc-port=0", f"--workers={workers}", f"--budget={BUDGET}"]
    flags += [f"--max-body={8 * MIB}"] if workers else []
    flags += [f"--axes=largest=n:1,4,{MIB}", "--max-batch=FP32=4"]
    finished, leave, peaks = [], asyncio.Event(), []

    async def misbehave():
        async with raw_call(server.grpc_port, method, 0 if behave is deaf else MIB) as call:
            await behave(call)
            finished.append(call)
            await leave.wait()

    async def watch():
        while not leave.is_set():
            peaks.append(await asyncio.to_thread(server.proportional_bytes))
            await asyncio.sleep(0.02)

    with started(*flags) as server:
        async with channel_to(server.grpc_port) as channel, asyncio.TaskGroup() as tasks:
            healthy = GRPCInferenceServiceStub(channel)
            await healthy.ModelInfer(request(), wait_for_ready=True)
            before, on_device = server.proportional_bytes(), server.metric(ON_DEVICE)
            tasks.create_task(watch())
            for _ in range(200):
                tasks.create_task(misbehave())
            while len(finished) < 200:
                x = models.rows(1, len(peaks))
                answer = await healthy.ModelInfer(request(x))
                assert answer.raw_output_contents == [(2 * x).tobytes()]
                assert (await healthy.ServerLive(service_pb2.ServerLiveRequest())).live
                await asyncio.sleep(0.01)
            peaks.append(server.proportional_bytes())
            leave.set()
        # The dry-run's device memory is on the host, and grows with each lane that opens.
        lanes = server.metric(ON_DEVICE) - on_device
    assert max(peaks) - before - lanes < 1.5 * BUDGET  # Their messages come to 800 MiB.
