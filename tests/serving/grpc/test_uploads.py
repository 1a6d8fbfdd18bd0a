"""A message that stalls is counted and timed, and an idle stream is left alone."""

import asyncio
import os
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import grpc
import pytest

from tests.serving.grpc.support import (
    INFER,
    MIB,
    Echoes,
    of_size,
    refusal,
    relayed,
    request,
    serving,
    upload,
)
from tests.support import until
from trt_async import InvalidInput
from trt_async.serving.budget import Budget
from trt_async.serving.grpc import calls, connections, serving_grpc, streams
from trt_async.serving.grpc.call import Call

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's TCP_INFO"),
    pytest.mark.usefixtures("clock"),
]


@asynccontextmanager
async def busy(**options):
    """A server with enough of its budget in use for a stream's deadline to hold."""
    async with serving(read_timeout=10, **options) as server:
        server.budget.charge(load := server.budget.limit // 3)
        yield server
        server.budget.give_back(load)


async def outlast_the_deadline(server, clock):
    """Move the clock until a stalled upload that begins now has been refused."""
    async with relayed(server.port, MIB) as client:
        stream = upload(client, streamed=True)
        await clock.advance_until(stream.done)
        assert (await refusal(stream))[0] == "DEADLINE_EXCEEDED"


async def stall(server, stack, count, streamed):
    """So many uploads, each of which has sent half of itself on a connection of its own."""
    clients = [await stack.enter_async_context(relayed(server.port, MIB)) for _ in range(count)]
    uploads = [upload(client, streamed) for client in clients]
    await until(lambda: all(client.sizes["up"] >= MIB for client in clients))
    return uploads


def complaints(caplog):
    """What was logged, apart from the calls of an earlier test's server, which may end late."""
    return [message for message in caplog.messages if "due to server stop" not in message]


async def still_works(stream):
    await stream.write(request(id="again"))
    return (await stream.read()).infer_response.id == "again"


@pytest.mark.parametrize("whole", [0, 3])
async def test_a_stalled_message_counts_for_what_has_arrived_until_it_is_whole(clock, whole):
    async with serving() as server, relayed(server.port, (2 * whole + 1) * MIB) as client:
        stream = client.stub.ModelStreamInfer()
        for _ in range(whole):
            await stream.write(of_size(2 * MIB))
            await stream.read()
        writing = asyncio.create_task(stream.write(of_size(2 * MIB)))
        await until(lambda: client.sizes["up"] >= (2 * whole + 1) * MIB)
        await clock.advance_until(lambda: 0.8 * MIB < server.budget.used < 1.1 * MIB)
        assert len(server.models.requests) == whole
        client.resume.set()
        await writing
        assert (await stream.read()).error_message == ""
        await until(lambda: server.budget.used == 0)


async def test_stalled_streams_leave_room_and_after_their_deadline_keep_a_quarter(clock, caplog):
    async with serving(9 * MIB, read_timeout=10) as server, AsyncExitStack() as stack:
        stalled = await stall(server, stack, 24, streamed=True)
        while sum(not stream.done() for stream in stalled) > 2:
            await clock.advance(calls.ROUND)
            assert server.budget.used <= 6.8 * MIB
            await server.stub.ModelInfer(request(), timeout=60)
        codes = [(await refusal(stream))[0] for stream in stalled if stream.done()]
        assert set(codes) == {"DEADLINE_EXCEEDED", "UNAVAILABLE"}
        assert not complaints(caplog)


@pytest.fixture
def never_slow(monkeypatch):
    """Every upload stays in its first second."""
    monkeypatch.setattr(calls, "SLOW", 1 << 30)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_burst_of_uploads_gets_three_quarters_of_the_budget(clock, streamed, never_slow):
    async with serving(9 * MIB) as server, AsyncExitStack() as stack:
        stalled = await stall(server, stack, 24, streamed)
        with anyio.fail_after(60):
            while sum(not call.done() for call in stalled) > 6:
                await clock.advance(calls.ROUND)
                assert server.budget.used <= 6.8 * MIB
                await server.stub.ModelInfer(request())
        assert {(await refusal(call))[0] for call in stalled if call.done()} == {"UNAVAILABLE"}
        await clock.advance_until(lambda: server.budget.used > 5.5 * MIB)


async def test_slow_streams_get_half_of_the_budget(clock):
    async with serving(9 * MIB) as server, AsyncExitStack() as stack:
        stalled = await stall(server, stack, 6, streamed=True)
        await clock.advance_until(lambda: sum(not stream.done() for stream in stalled) == 4)
        await clock.advance_until(lambda: 3.5 * MIB < server.budget.used <= 4.5 * MIB)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_upload_that_makes_progress_takes_the_room_of_a_stalled_one(
    clock, streamed, never_slow
):
    async with (
        serving(8 * MIB) as server,
        relayed(server.port, 5 * MIB) as stalling,
        relayed(server.port, MIB // 4, clock) as steady,
    ):
        stalled = upload(stalling, streamed, 6 * MIB)
        await until(lambda: stalling.sizes["up"] >= 5 * MIB)
        await clock.advance_until(lambda: server.budget.used > 4.8 * MIB)
        call = steady.stub.ModelInfer(of_size(4 * MIB), timeout=60)
        await clock.advance_until(lambda: server.budget.used > 5.15 * MIB)  # Both are counted.
        steady.resume.set()
        await call
        assert (await refusal(stalled))[0] == "UNAVAILABLE"


async def test_slow_requests_count_for_no_more_than_their_connection_has_sent(clock):
    async with serving(64 * MIB) as server, relayed(server.port, 4 * MIB) as client:
        waiting = [client.stub.ModelInfer(of_size(MIB // 2)) for _ in range(32)]
        await until(lambda: client.sizes["up"] >= 4 * MIB)
        await clock.advance_until(lambda: server.budget.used > 0)
        await clock.advance(3 * calls.SLOW * calls.ROUND)
        assert server.budget.used < 8.2 * MIB  # The answers to any that were whole count too.
        client.resume.set()
        assert len(await asyncio.gather(*waiting)) == 32


async def test_other_calls_on_its_connection_do_not_hide_a_slow_request(clock):
    async with serving() as server, relayed(server.port, 3 * MIB) as client:
        await client.stub.ModelInfer(of_size(32 * MIB), compression=grpc.Compression.Gzip)
        stalled = upload(client, streamed=False, size=4 * MIB)
        await until(lambda: client.sizes["up"] >= 3 * MIB)
        await clock.advance_until(lambda: 2.9 * MIB < server.budget.used < 3.2 * MIB)
        client.resume.set()
        await stalled


@pytest.mark.parametrize("earlier", ["small", "compressed", "stream"])
async def test_the_earlier_calls_of_a_connection_do_not_hide_a_stall(clock, earlier):
    async with serving() as server, relayed(server.port, 8 * MIB) as client:
        for _ in range(600 if earlier == "small" else 0):
            await client.stub.ModelInfer(request())
        if earlier == "compressed":
            await client.stub.ModelInfer(of_size(9 * MIB), compression=grpc.Compression.Gzip)
        if earlier == "stream":
            assert len([each async for each in upload(client, streamed=True, size=4)]) == 1
        stream = client.stub.ModelStreamInfer()
        assert await still_works(stream)
        writing = asyncio.create_task(stream.write(of_size(12 * MIB)))
        await until(lambda: client.sizes["up"] >= 8 * MIB)  # All of it before the first round.
        await clock.advance_until(lambda: server.budget.used > 7 * MIB)
        client.resume.set()
        await writing


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
async def test_an_idle_stream_is_not_blamed_for_other_traffic_on_its_connection(clock, compression):
    async def other_traffic():
        for size in [2 * MIB] * 4 + [4] * 100:
            call = server.stub.ModelInfer(of_size(size), compression=compression)
            if size > MIB:  # So that a round may find a message on its way.
                await clock.advance(calls.ROUND)
            await call

    async with busy() as server:
        await other_traffic()
        idle = server.stub.ModelStreamInfer()
        assert await still_works(idle)
        await other_traffic()
        await outlast_the_deadline(server, clock)
        assert await still_works(idle)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_idle_stream_is_not_blamed_for_a_message_that_was_discarded(clock, streamed):
    async with busy(max_body=2 * MIB + 1024) as server:
        idle = server.stub.ModelStreamInfer()
        assert await still_works(idle)
        call = upload(server, streamed, 3 * MIB)
        assert (await refusal(call))[0] == "RESOURCE_EXHAUSTED"
        await outlast_the_deadline(server, clock)
        assert await still_works(idle)


async def test_an_idle_stream_is_not_blamed_for_a_call_to_an_unknown_method(clock):
    async with busy() as server:
        idle = server.stub.ModelStreamInfer()
        assert await still_works(idle)
        call = server.channel.unary_unary("/unknown.Service/Method")(bytes(MIB))
        assert await refusal(call) == ("UNIMPLEMENTED", "the server has no such method")
        await outlast_the_deadline(server, clock)
        assert await still_works(idle)


async def test_a_stalled_stream_outlives_its_deadline_while_there_is_room(clock):
    async with serving(read_timeout=10) as server, relayed(server.port, MIB) as client:
        stream = upload(client, streamed=True)
        await clock.advance_until(lambda: server.budget.used > MIB // 2)
        silent = server.channel.stream_unary(INFER)()
        await clock.advance_until(silent.done)
        assert (await refusal(silent))[0] == "DEADLINE_EXCEEDED"
        await clock.advance(1)
        client.resume.set()
        assert (await stream.read()).error_message == ""


@pytest.mark.parametrize("answered", [False, True])
async def test_a_stall_behind_a_running_request_is_found(clock, answered, caplog):
    async with busy() as server, relayed(server.port, MIB) as client:
        gate, load = server.models.gates.setdefault("held", asyncio.Event()), server.budget.used
        stream = client.stub.ModelStreamInfer(iter([request(id="held"), of_size(2 * MIB)]))
        await until(lambda: server.models.requests)  # Or it would excuse what a round had counted.
        await clock.advance_until(lambda: server.budget.used > load + MIB // 2 or stream.done())
        if answered:
            gate.set()
            assert (await stream.read()).infer_response.id == "held"
        await clock.advance_until(stream.done)
        assert (await refusal(stream))[0] == "DEADLINE_EXCEEDED"
        assert server.models.cancelled == ([] if answered else ["held"])
    assert not complaints(caplog)


async def test_deadlines_hold_after_the_process_has_run_out_of_descriptors(clock, monkeypatch):
    def listdir(path):
        monkeypatch.setattr(os, "listdir", real)
        raise OSError("Too many open files")

    async with busy() as server:
        real = os.listdir
        monkeypatch.setattr(os, "listdir", listdir)
        await outlast_the_deadline(server, clock)
        assert os.listdir is real


def test_the_search_for_a_connection_leaves_other_sockets_as_they_are():
    one, other = socket.socketpair()
    socket.setdefaulttimeout(60)
    try:
        assert connections.descriptors_of(0, []) == {}
    finally:
        socket.setdefaulttimeout(None)
    with one, other:
        assert os.get_blocking(one.fileno())


async def test_a_stream_that_we_are_not_reading_has_no_deadline(clock, monkeypatch):
    monkeypatch.setattr(streams, "MAX_PENDING", 1)
    async with busy() as server:
        gate = server.models.gates["held"] = asyncio.Event()
        idle = server.stub.ModelStreamInfer()
        stream = server.stub.ModelStreamInfer(iter([of_size(MIB, id="held")] * 3))
        await until(lambda: server.models.requests)
        await outlast_the_deadline(server, clock)
        gate.set()
        assert [reply.error_message async for reply in stream] == [""] * 3
        assert await still_works(idle)


async def test_the_time_for_which_we_did_not_read_is_not_held_against_a_stream(clock, monkeypatch):
    monkeypatch.setattr(streams, "MAX_PENDING", 1)
    async with busy() as server, relayed(server.port, 30 * MIB) as client:
        gate = server.models.gates["held"] = asyncio.Event()
        server.models.errors["large"] = InvalidInput("so that its answer is small")
        idle = client.stub.ModelStreamInfer()
        # The first widens the connection's window, and the last does not fit in it.
        messages = [of_size(2 * MIB, id="large"), request(id="held"), of_size(32 * MIB, id="large")]
        stream = client.stub.ModelStreamInfer(iter(messages))
        await until(lambda: len(server.models.requests) == 2)
        await outlast_the_deadline(server, clock)
        gate.set()
        await until(lambda: client.sizes["up"] >= 30 * MIB)
        await clock.advance(5)
        client.resume.set()
        assert [reply.infer_response.id async for reply in stream] == ["large", "held", "large"]
        assert await still_works(idle)


async def test_a_refusal_that_meets_a_streams_first_answer_is_still_told(clock, monkeypatch):
    async with busy() as server, relayed(server.port, MIB) as client:
        gate, refuse = server.models.gates.setdefault("held", asyncio.Event()), Call.refuse
        monkeypatch.setattr(Call, "refuse", lambda *both: (gate.set(), refuse(*both)))
        stream = client.stub.ModelStreamInfer(iter([request(id="held"), of_size(2 * MIB)]))
        await until(lambda: server.models.requests)  # Or it would excuse what a round had counted.
        await clock.advance_until(stream.done)
        assert (await refusal(stream))[0] == "DEADLINE_EXCEEDED"


async def test_a_drain_waits_for_a_stream_in_mid_upload(clock):
    async with AsyncExitStack() as stack:
        async with serving_grpc(Echoes(), Budget(), "127.0.0.1", 0) as port:
            client = await stack.enter_async_context(relayed(port, 8 * MIB, clock))
            stream = upload(client, streamed=True, size=12 * MIB)
            answer = asyncio.create_task(stream.read())
            await until(lambda: client.sizes["up"] >= 8 * MIB)
            client.resume.set()
        assert (await answer).error_message == ""
