"""No client holds more than its share, or for longer than its deadline."""

import asyncio
import socket
import weakref

import anyio
import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.serving.grpc.support import (
    INFER,
    MIB,
    STREAM,
    Echoes,
    channel_to,
    of_size,
    refusal,
    request,
    serving,
)
from tests.support import until
from trt_async import Unavailable
from trt_async.serving.budget import Budget
from trt_async.serving.grpc import serving_grpc, streams


@pytest.mark.parametrize("compression", grpc.Compression)
async def test_the_limit_on_a_message_comes_from_the_models(compression):
    async with serving(16 * MIB) as server:
        await server.stub.ModelInfer(of_size(2 * MIB), compression=compression)
        call = server.stub.ModelInfer(of_size(3 * MIB), compression=compression)
        assert (await refusal(call))[0] == "RESOURCE_EXHAUSTED"
        assert len(server.models.requests) == 1
        await until(lambda: server.models.refusals)
        assert server.models.refusals == ["too-large"]


@pytest.mark.parametrize("compression", grpc.Compression)
async def test_max_body_replaces_that_limit(compression):
    async with serving(max_body=MIB) as server:
        await server.stub.ModelInfer(of_size(MIB // 2), compression=compression)
        call = server.stub.ModelInfer(of_size(2 * MIB), compression=compression)
        assert (await refusal(call))[0] == "RESOURCE_EXHAUSTED"


async def test_a_compressed_message_is_inflated_only_as_far_as_the_limit(monkeypatch):
    async with serving(64 * MIB) as server:
        used, charge = [], server.budget.charge
        stream = server.stub.ModelStreamInfer(compression=grpc.Compression.Gzip)
        await stream.write(request())
        await stream.read()  # From now on it takes no room for a turn.
        monkeypatch.setattr(
            server.budget, "charge", lambda *how: (charge(*how), used.append(server.budget.used))
        )
        await stream.write(of_size(32 * MIB))
        assert (await refusal(stream))[0] == "RESOURCE_EXHAUSTED"
        assert 4 * MIB < max(used) < 5 * MIB


async def test_a_large_answer_counts_three_times_until_it_has_been_sent(clock):
    async with serving(16 * MIB) as server:
        server.models.width = MIB // 4  # One MiB of FP32.
        gate = server.models.gates["held"] = asyncio.Event()
        held = server.stub.ModelInfer(request(id="held"))
        await until(lambda: server.budget.used == 3 * MIB)
        gate.set()
        await held
        deaf = server.channel.stream_stream(INFER)()
        await deaf.write(of_size(MIB).SerializeToString())
        await until(lambda: len(server.models.requests) == 2)
        assert server.budget.used == pytest.approx(3 * MIB, abs=1024)


async def test_a_request_that_the_budget_has_no_room_for_is_refused():
    async with serving(3 * MIB) as server:
        gate = server.models.gates["first"] = asyncio.Event()
        first = server.stub.ModelInfer(of_size(MIB // 2, id="first"))
        await until(lambda: server.models.requests)
        code, details = await refusal(server.stub.ModelInfer(of_size(MIB // 2)))
        assert (code, "budget" in details) == ("UNAVAILABLE", True)
        gate.set()
        await first
        assert server.models.refusals == ["overloaded"]


async def test_room_for_a_large_answer_and_its_copy_is_taken_before_a_small_request_runs():
    async with serving(3 * MIB) as server:
        server.models.width = MIB // 4  # One MiB of FP32.
        gate = server.models.gates["held"] = asyncio.Event()
        stream = server.stub.ModelStreamInfer(iter([message := request(id="held")] * 9))
        await until(lambda: server.models.requests)
        assert (await refusal(server.stub.ModelInfer(request())))[0] == "UNAVAILABLE"
        assert len(server.models.requests) == 1
        await until(lambda: server.budget.used == 2 * MIB + message.ByteSize())
        gate.set()
        assert [reply.error_message async for reply in stream] == [""] * 9


async def test_a_request_whose_answer_could_never_fit_is_too_large_and_does_not_run():
    async with serving(3 * MIB) as server:
        server.models.width = MIB // 2
        code, details = await refusal(server.stub.ModelInfer(request()))
        assert (code, "budget is 3,145,728" in details) == ("RESOURCE_EXHAUSTED", True)
        (reply,) = [each async for each in server.stub.ModelStreamInfer(iter([request()]))]
        assert reply.error_message == details
        assert (server.models.requests, server.models.refusals) == ([], ["too-large"] * 2)


@pytest.mark.parametrize(
    ("options", "size"), [({"limit": 16 * MIB}, MIB // 4), ({"max_calls": 16}, 4)]
)
async def test_an_overloaded_model_leaves_a_share_for_the_others(options, size):
    async with serving(**options) as server:
        models, flood = server.models, []
        gate = models.gates["held"] = asyncio.Event()
        for _ in range(30):
            flood.append(server.stub.ModelInfer(of_size(size, id="held")))
            await until(lambda: len(models.requests) + len(models.refusals) == len(flood))
        assert len(models.requests) >= 12
        assert set(models.refusals) == {"overloaded"}
        await server.stub.ModelInfer(request(np.ones((1, 4), np.int8), "INT8"))
        gate.set()


async def test_health_is_answered_when_nothing_else_can_be():
    async with serving(MIB, max_calls=1, max_streams=1) as server:
        server.models.gates["held"] = asyncio.Event()
        held = [server.stub.ModelInfer(request(id="held"))]
        async with channel_to(server.port) as other, channel_to(server.port) as probes:
            held.append(
                GRPCInferenceServiceStub(other).ModelStreamInfer(iter([request(id="held")]))
            )
            await until(lambda: len(server.models.requests) == 2)
            server.budget.charge(MIB)
            assert await server.client.is_server_live()
            assert await server.client.is_server_ready()
            health, ask = health_pb2_grpc.HealthStub(probes), health_pb2.HealthCheckRequest()
            answers = await health.Check(ask), await health.Watch(ask).read()
            assert {each.status for each in answers} == {health_pb2.HealthCheckResponse.SERVING}
            server.budget.give_back(MIB)


@pytest.mark.parametrize("method", [INFER, STREAM])
@pytest.mark.parametrize("options", [{"write_timeout": 1}, {"limit": 5 * MIB}])
async def test_a_call_whose_client_never_reads_is_reset_and_its_connection_goes_on(
    clock, method, options, caplog
):
    async with serving(**options) as server:
        await (other := server.stub.ModelStreamInfer()).write(request())
        await other.read()
        await until(lambda: server.budget.used == 0)
        deaf = server.channel.stream_stream(method)()
        await deaf.write(of_size(3 * MIB // 2).SerializeToString())
        await until(lambda: len(server.models.requests) == 2)
        server.budget.charge(MIB)
        await clock.advance_until(lambda: server.budget.used == MIB)
        server.budget.give_back(MIB)
        await server.client.is_server_live()  # gRPC refers to its latest call until the next comes.
        with pytest.raises(grpc.aio.AioRpcError, match="CANCELLED"):
            await deaf.read()
        await other.write(request(id="other"))
        assert (await other.read()).infer_response.id == "other"
        await other.done_writing()  # Left open, it could end late, and be logged in the next test.
        assert await other.read() is grpc.aio.EOF
    assert not caplog.records


async def test_an_answer_that_outlives_its_reset_is_still_counted(clock, heap):
    """That is so if its client has stopped reading the socket itself."""
    async with serving(write_timeout=1) as server:
        deaf = server.channel.stream_stream(INFER)()
        await deaf.write(of_size(2 * MIB).SerializeToString())
        await until(lambda: server.models.requests)
        heap.allocated += 2 * MIB
        await clock.advance_until(lambda: server.budget.used == 2 * MIB)
        heap.allocated -= 2 * MIB
        await clock.advance_until(lambda: server.budget.used == 0)


async def test_an_answers_tensors_are_let_go_once_they_are_encoded():
    async with serving() as server:
        deaf = server.channel.stream_stream(INFER)()
        await deaf.write(of_size(2 * MIB).SerializeToString())
        await until(lambda: server.models.requests)
        echoed = weakref.ref(server.models.requests.pop().inputs["x"])
        assert echoed() is None
        assert server.budget.used > 4 * MIB  # The answer is still on its way.


async def test_calls_and_streams_are_limited_in_number():
    async with serving(max_calls=1, max_streams=1) as server, channel_to(server.port) as channel:
        server.models.gates["held"] = asyncio.Event()
        held = [server.stub.ModelInfer(request(id="held"))]
        await until(lambda: server.models.requests)
        stub = GRPCInferenceServiceStub(channel)
        assert "1 calls open" in (await refusal(stub.ModelInfer(request())))[1]
        held[0].cancel()
        held.append(server.stub.ModelStreamInfer(iter([request(id="held")])))
        await until(lambda: len(server.models.requests) == 2)
        assert "1 streams open" in (await refusal(stub.ModelStreamInfer()))[1]
        assert server.models.refusals == ["overloaded"] * 2


@pytest.mark.parametrize(("size", "most"), [(4, 5), (MIB // 4, 2)])
async def test_a_stream_is_not_read_while_it_has_too_much_pending(monkeypatch, size, most):
    monkeypatch.setattr(streams, "MAX_PENDING", 5)
    async with serving(16 * MIB) as server:
        gate = server.models.gates[""] = asyncio.Event()
        stream = server.stub.ModelStreamInfer(iter([of_size(size)] * 9))
        await until(lambda: len(server.models.requests) >= most)
        for _ in range(20):  # Time enough to read more, if it would.
            await server.client.is_server_live()
        assert len(server.models.requests) == most
        gate.set()
        assert [reply.error_message async for reply in stream] == [""] * 9


async def test_a_drain_answers_what_is_running_and_closes_idle_streams(clock):
    models, gate = Echoes(), asyncio.Event()
    models.gates["running"] = gate

    async def finish():
        await clock.advance_until(idle.done)
        assert await refusal(idle) == ("UNAVAILABLE", "the server is shutting down")
        gate.set()
        assert (await running).id == "running"

    with anyio.fail_after(60):
        async with serving_grpc(models, Budget(), "127.0.0.1", 0, drain=60) as port:
            channel = channel_to(port)
            stub = GRPCInferenceServiceStub(channel)
            running, idle = stub.ModelInfer(request(id="running")), stub.ModelStreamInfer()
            await idle.write(request())
            await idle.read()
            await until(lambda: len(models.requests) == 2)
            finishing = asyncio.create_task(finish())
        await finishing
    await channel.close()


async def test_a_port_that_is_in_use_is_told():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Unavailable, match="gRPC"):
        async with serving_grpc(Echoes(), Budget(), *taken.getsockname()):
            pass
