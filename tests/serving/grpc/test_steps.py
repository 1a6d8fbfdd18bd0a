"""A step of a sequence can find out whether its client is still there."""

import asyncio
import time

import grpc
import pytest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.serving.grpc.support import request, serving
from tests.support import until

STEP = request(id="step", parameters={"sequence_id": {"int64_param": 1}})


def send(stub, streamed):
    return stub.ModelStreamInfer(iter([STEP])) if streamed else stub.ModelInfer(STEP)


async def test_only_a_step_has_the_question():
    async with serving() as server:
        await server.stub.ModelInfer(request())
        assert server.models.requests[0].client_waits is None


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("how", ["cancels", "disconnects"])
async def test_a_client_waits_until_it_leaves(streamed, how):
    async with serving() as server:
        server.models.gates["step"] = asyncio.Event()
        call = send(server.stub, streamed)
        await until(lambda: server.models.requests)
        (step,) = server.models.requests
        assert await step.client_waits()
        if how == "cancels":
            call.cancel()
        else:
            await server.channel.close()
        await until(lambda: server.models.cancelled)
        assert not await step.client_waits()


async def test_a_deadline_that_passed_while_our_loop_was_held_up_is_seen():
    options = [("grpc.enable_http_proxy", 0)]
    async with serving() as server:
        server.models.gates["step"] = asyncio.Event()
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", options) as channel:
            call = GRPCInferenceServiceStub(channel).ModelInfer.future(STEP, timeout=1)
            await until(lambda: server.models.requests)
            assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED  # This holds up the loop.
            time.sleep(0.05)
            assert not await server.models.requests[0].client_waits()


@pytest.mark.parametrize("then", ["is answered", "fails", "is cancelled"])
async def test_on_a_stream_the_client_waits_only_once_the_earlier_replies_are_written(then):
    async with serving() as server:
        gates = server.models.gates = {"slow": asyncio.Event(), "step": asyncio.Event()}
        sent = [request(id="slow"), *[request(model="FP64")] * (then == "fails"), STEP]
        stream = server.stub.ModelStreamInfer(iter(sent), metadata=[("triton_grpc_error", "true")])
        await until(lambda: len(server.models.requests) == 2)
        waits = asyncio.create_task(server.models.requests[1].client_waits())
        for _ in range(3):
            await server.client.is_server_live()
        assert not waits.done()
        if then == "is cancelled":
            stream.cancel()
        else:
            gates["slow"].set()
        assert await waits == (then == "is answered")
