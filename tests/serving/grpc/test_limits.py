"""No client holds more than its share, or for longer than its deadline."""

import asyncio
import socket
import sys

import anyio
import grpc
import pytest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.serving.grpc.support import (
    INFER,
    MIB,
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
from trt_async.serving.grpc import peers, serving_grpc, streams


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
async def test_the_limit_on_a_message_comes_from_the_models(compression):
    async with serving(fixed_models=True) as server:
        await server.stub.ModelInfer(of_size(2 * MIB), compression=compression)
        call = server.stub.ModelInfer(of_size(3 * MIB), compression=compression)
        assert (await refusal(call))[0] == "RESOURCE_EXHAUSTED"
        assert len(server.models.requests) == 1
        await until(lambda: server.models.refusals)
        assert server.models.refusals == ["invalid"]  # gRPC does not tell us why it never came.


async def test_a_request_that_the_budget_has_no_room_for_is_refused():
    async with serving(3 * MIB) as server:
        gate = server.models.gates["first"] = asyncio.Event()
        first = server.stub.ModelInfer(of_size(2 * MIB, id="first"))
        await until(lambda: server.models.requests)
        code, details = await refusal(server.stub.ModelInfer(of_size(2 * MIB)))
        assert (code, "budget" in details) == ("UNAVAILABLE", True)
        gate.set()
        await first
        assert server.models.refusals == ["overloaded"]


async def test_room_for_a_large_answer_is_taken_before_a_small_request_runs():
    async with serving(3 * MIB) as server:
        server.models.width = MIB // 2  # Two MiB of FP32.
        gate = server.models.gates["held"] = asyncio.Event()
        stream = server.stub.ModelStreamInfer(iter([request(id="held")] * 9))
        await until(lambda: server.models.requests)
        assert (await refusal(server.stub.ModelInfer(request())))[0] == "UNAVAILABLE"
        assert len(server.models.requests) == 1
        assert 2 * MIB <= server.budget.used < 2 * MIB + 1024  # The next may have been read.
        gate.set()
        assert [reply.error_message async for reply in stream] == [""] * 9


async def test_senders_of_unknown_size_get_half_the_budget_until_their_deadline(clock, monkeypatch):
    monkeypatch.setattr(peers, "descriptors_of", lambda port, addresses: {})  # As on Windows.
    async with serving(9 * MIB, max_body=MIB, read_timeout=10) as server:
        stalled = [server.channel.stream_unary(INFER)() for _ in range(200)]
        await server.stub.ModelInfer(request())  # It is behind them all, on the same connection.
        await clock.advance_until(lambda: server.budget.used == 4 * MIB)
        await server.stub.ModelInfer(request())
        await clock.advance_until(lambda: all(call.done() for call in stalled))
        codes = [(await refusal(call))[0] for call in stalled]
        assert (codes.count("DEADLINE_EXCEEDED"), codes.count("UNAVAILABLE")) == (4, 196)
        await until(lambda: len(server.models.refusals) >= 200)
        assert sorted(server.models.refusals) == ["overloaded"] * 196 + ["too-slow"] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/fd")
@pytest.mark.parametrize("method", [INFER, INFER.replace("ModelInfer", "ModelStreamInfer")])
@pytest.mark.parametrize("options", [{"write_timeout": 1}, {"limit": 5 * MIB // 2}])
async def test_a_client_that_never_reads_loses_its_connection_and_no_other_does(
    clock, method, options, caplog
):
    async with serving(**options) as server, channel_to(server.port) as channel:
        other = server.stub.ModelStreamInfer()
        deaf = channel.stream_stream(method)()
        await deaf.write(of_size(2 * MIB).SerializeToString())
        await until(lambda: server.models.requests)
        await clock.advance_until(lambda: server.budget.used == 0)
        assert (await refusal(deaf))[0] == "UNAVAILABLE"
        await other.write(request(id="other"))
        assert (await other.read()).infer_response.id == "other"
        await other.done_writing()  # Left open, it could end late, and be logged in the next test.
        assert await other.read() is grpc.aio.EOF
    assert not caplog.records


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


@pytest.mark.parametrize(("size", "most"), [(4, 5), (MIB // 2, 2)])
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
