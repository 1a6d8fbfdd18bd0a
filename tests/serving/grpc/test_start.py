"""The server listens while its models are still loading."""

import asyncio
import sys

import pytest
from tritonclient.grpc.service_pb2 import ServerLiveRequest, ServerReadyRequest

from tests.serving.grpc.support import MIB, Echoes, of_size, refusal, request, serving
from trt_async.serving.interface import still_starting


class Loading(Echoes):
    def __init__(self):
        super().__init__()
        self.started, self.ready = asyncio.Event(), False

    def finish(self):
        self.ready = True
        self.started.set()

    def find(self, name, version=0):
        if not self.started.is_set():
            raise still_starting(name)
        return super().find(name, version)

    async def until_started(self):
        await self.started.wait()


async def test_it_is_live_at_once_and_ready_later():
    async with serving(models=Loading(), fixed_models=True) as server:
        assert (await server.stub.ServerLive(ServerLiveRequest())).live
        assert not (await server.stub.ServerReady(ServerReadyRequest())).ready
        code, details = await refusal(server.stub.ModelInfer(request()))
        assert (code, "still loading" in details) == ("UNAVAILABLE", True)
        server.models.finish()
        assert (await server.stub.ServerReady(ServerReadyRequest())).ready
        await server.stub.ModelInfer(of_size(2 * MIB))


@pytest.mark.parametrize("shared", [False, True] if sys.platform == "linux" else [False])
async def test_the_limit_rises_to_what_the_models_need(shared, monkeypatch):
    monkeypatch.setattr("trt_async.serving.grpc.server._SHARES_PORTS", shared)
    async with serving(16 * MIB, models=Loading(), fixed_models=True, drain=0.2) as server:
        stream = server.stub.ModelStreamInfer()
        await stream.write(request())
        assert "still loading" in (await stream.read()).error_message
        assert (await refusal(server.stub.ModelInfer(of_size(2 * MIB))))[0] == "RESOURCE_EXHAUSTED"
        server.models.finish()
        assert (await refusal(stream))[0] == "UNAVAILABLE"
        await server.stub.ModelInfer(of_size(2 * MIB), wait_for_ready=True)
        assert (await refusal(server.stub.ModelInfer(of_size(3 * MIB))))[0] == "RESOURCE_EXHAUSTED"
