"""A real server neither refuses nor holds up clients that do nothing wrong."""

import asyncio
from collections import Counter

import numpy as np
import pytest
from tritonclient.grpc.service_pb2 import ServerLiveRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests import models
from tests.serving.grpc.support import channel_to, request
from tests.serving.processes import started

pytest.importorskip("httptools")

SUM = """sum (float[1, 4] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] g) {
    y = Add(x, h) g = Add(x, h) }"""


async def test_no_call_of_a_burst_is_dropped_while_it_waits_to_be_taken_up(tmp_path):
    model = f"FP32={models.save(tmp_path, models.DOUBLE)}"
    with started(model, "--max-batch=4", "--grpc-port=0", "--workers=0") as server:
        async with channel_to(server.grpc_port) as channel:
            stub = GRPCInferenceServiceStub(channel)
            await stub.ModelInfer(request())
            calls = [
                stub.ModelInfer(request()) if n % 10 else stub.ServerLive(ServerLiveRequest())
                for n in range(3000)
            ]
            assert Counter([(await call.code()).name for call in calls]) == {"OK": 3000}


@pytest.mark.parametrize("workers", [0, 1])
async def test_steps_of_sequences_that_cross_between_streams_do_not_deadlock(tmp_path, workers):
    def step(sequence, *, start=False):
        given = {"sequence_id": {"int64_param": sequence}, "sequence_start": {"bool_param": start}}
        return request(parameters=given)

    async def sums(order):
        stream = stub.ModelStreamInfer(step(sequence) for sequence in order * 20)
        answers = [reply.infer_response.raw_output_contents[0] async for reply in stream]
        return [np.frombuffer(answer, np.float32)[0] for answer in answers]

    model = f"FP32={models.save(tmp_path, SUM)}"
    with started(model, "--state=h:g", "--grpc-port=0", f"--workers={workers}") as server:
        async with channel_to(server.grpc_port) as channel:
            stub = GRPCInferenceServiceStub(channel)
            for sequence in 1, 2:
                await stub.ModelInfer(step(sequence, start=True))
            one, other = await asyncio.gather(sums([1, 2]), sums([2, 1]))
    assert sorted(one[::2] + other[1::2]) == sorted(one[1::2] + other[::2]) == [*range(2, 42)]
