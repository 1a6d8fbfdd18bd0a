"""The server listens while its models are still loading."""

from tritonclient.grpc.service_pb2 import ServerLiveRequest, ServerReadyRequest

from tests.serving.grpc.support import MIB, Echoes, of_size, refusal, request, serving
from trt_async.errors import Unavailable
from trt_async.serving.interface import still_starting


class Loading(Echoes):
    def __init__(self):
        super().__init__()
        self.ready = False

    def find(self, name, version=0):
        if not self.ready:
            raise still_starting(name)
        return super().find(name, version)

    def table(self):
        return super().table() if self.ready else []


async def test_it_is_live_at_once_and_ready_later():
    async with serving(models=Loading()) as server:
        assert (await server.stub.ServerLive(ServerLiveRequest())).live
        assert not (await server.stub.ServerReady(ServerReadyRequest())).ready
        code, details = await refusal(server.stub.ModelInfer(request()))
        assert (code, "still loading" in details) == ("UNAVAILABLE", True)
        server.models.ready = True
        assert (await server.stub.ServerReady(ServerReadyRequest())).ready
        await server.stub.ModelInfer(of_size(2 * MIB))


async def test_the_limit_rises_to_what_the_models_need_and_no_call_notices(clock):
    async with serving(16 * MIB, models=Loading()) as server:
        stream = server.stub.ModelStreamInfer()
        await stream.write(request())
        assert "still loading" in (await stream.read()).error_message
        assert (await refusal(server.stub.ModelInfer(of_size(2 * MIB))))[0] == "RESOURCE_EXHAUSTED"
        server.models.ready = True
        await stream.write(of_size(2 * MIB))
        assert (await stream.read()).error_message == ""
        await server.stub.ModelInfer(of_size(2 * MIB))
        assert (await refusal(server.stub.ModelInfer(of_size(3 * MIB))))[0] == "RESOURCE_EXHAUSTED"


async def test_a_model_may_take_more_than_64_mib():
    async with serving(models=Loading()) as server:
        server.models.max_input_bytes, server.models.ready = 65 * MIB, True
        answer = await server.stub.ModelInfer(of_size(65 * MIB))
        assert len(answer.raw_output_contents[0]) == 65 * MIB


async def test_it_starts_while_the_repository_cannot_be_listed():
    class Away(Echoes):
        async def index(self, *, ready_only=False):
            raise Unavailable("the repository is away")

    async with serving(16 * MIB, models=Away()) as server:
        await server.stub.ModelInfer(of_size(2 * MIB))
