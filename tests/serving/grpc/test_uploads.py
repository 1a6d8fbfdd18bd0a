"""A message is read when there is room for it, and an idle stream is left alone."""

import asyncio
from unittest.mock import Mock

import grpc
import pytest
from msgspec.structs import replace
from tritonclient.grpc.service_pb2 import ServerLiveRequest

from tests.serving.grpc.http2 import framed, raw_call
from tests.serving.grpc.support import INFER, MIB, Echoes, of_size, refusal, request, serving
from tests.support import until
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.sizes import Sizes
from trt_async.serving.grpc.uploads import ROUND, SLOW, Uploads
from trt_async.serving.heap import allocated, trim_under_pressure

pytestmark = pytest.mark.usefixtures("clock")

WINDOW = 64 << 10  # For the small budgets of these tests.
LONG = 2 * SLOW * ROUND


async def settle(server):
    """When this returns, the server has taken up every call that was started before it."""
    for _ in range(3):
        await server.stub.ServerLive(ServerLiveRequest())


async def silent(server, count):
    calls = []
    for _ in range(count):
        calls.append(server.channel.stream_unary(INFER)())
        await settle(server)  # So that they arrive in this order.
    return calls


async def used_stream(server):
    stream = server.stub.ModelStreamInfer()
    assert await still_works(stream)
    return stream


async def still_works(stream):
    await stream.write(request(id="again"))
    return (await stream.read()).infer_response.id == "again"


async def test_turns_take_half_of_the_budget_and_flow_control_holds_the_others_back(clock):
    async with serving(8 * MIB, max_body=2 * MIB) as server:
        await silent(server, 2)
        assert server.budget.used == 4 * MIB
        async with raw_call(server.port, INFER) as held:
            sending = asyncio.create_task(held.send(framed(of_size(MIB))))
            await until(lambda: held.sent == WINDOW and server.budget.used == 4 * MIB + WINDOW)
            await settle(server)
            assert held.sent == WINDOW
            await clock.advance(2 * ROUND)
            await sending
            await held.finish()
        assert len(server.models.requests) == 1


async def test_the_room_of_turns_is_no_reason_to_trim_the_heap(clock, monkeypatch):
    monkeypatch.setattr("trt_async.serving.heap.trim", trim := Mock())
    monkeypatch.setattr("trt_async.serving.heap.can_trim", lambda: True)
    monkeypatch.setattr("trt_async.serving.heap.TRIM_INTERVAL", ROUND / 4)
    async with serving(8 * MIB, max_body=2 * MIB) as server:
        trimming = asyncio.create_task(trim_under_pressure(server.budget))
        await silent(server, 2)
        await clock.advance(ROUND / 3)
        assert (server.budget.used, trim.call_count) == (4 * MIB, 0)
        server.budget.charge(3 * MIB, "other")
        await clock.advance(ROUND / 4)
        assert trim.call_count == 1
        server.budget.give_back(3 * MIB, "other")
        trimming.cancel()


async def test_a_process_reads_one_message_however_much_the_others_hold():
    async with serving(8 * MIB, max_body=4 * MIB) as server:
        server.budget.charge(7 * MIB, "other")
        await asyncio.gather(*(server.stub.ModelInfer(request()) for _ in range(8)))
        server.budget.give_back(7 * MIB, "other")
        assert len(server.models.requests) == 8


async def test_a_late_call_does_not_wait_behind_a_crowd(clock):
    async with serving(8 * MIB, max_body=4 * MIB) as server:
        await silent(server, 50)
        late = server.stub.ModelInfer(request())
        await settle(server)
        await clock.advance(4 * ROUND)
        await late


async def test_a_call_is_refused_if_there_is_no_room_even_for_its_window():
    async with serving(8 * MIB, max_body=4 * MIB) as server:
        await silent(server, 1 + 4 * MIB // WINDOW)
        code, details = await refusal(server.stub.ModelInfer(request()))
        assert (code, "no room for one more upload" in details) == ("UNAVAILABLE", True)


@pytest.mark.parametrize("streamed", [False, True])
async def test_128_healthy_clients_never_wait_for_a_timer(clock, streamed):
    """The clock stands still, and each message could be 64 MiB for all that the server knows."""
    message = of_size(300_000)

    async def converse(stream):
        for _ in range(3):
            await stream.write(message)
            assert (await stream.read()).error_message == ""

    async with serving() as server:
        gate = server.models.gates[""] = asyncio.Event()
        if streamed:
            calls = [converse(server.stub.ModelStreamInfer()) for _ in range(128)]
        else:
            calls = [server.stub.ModelInfer(message) for _ in range(128)]
        answers = asyncio.gather(*calls)
        await until(lambda: len(server.models.requests) == 128)
        gate.set()
        await answers


async def test_idle_streams_hold_nothing_and_have_no_deadline(clock):
    async with serving(read_timeout=1) as server:
        streams = [server.stub.ModelStreamInfer() for _ in range(128)]
        await asyncio.gather(*(stream.initial_metadata() for stream in streams))
        await clock.advance_until(lambda: server.budget.used == 0)
        server.budget.charge(load := 7 * server.budget.limit // 8, "other")
        await clock.advance(LONG)
        assert all(await asyncio.gather(*map(still_works, streams)))
        server.budget.give_back(load, "other")


async def test_a_stream_takes_room_for_another_message_like_its_last():
    async with serving(64 * MIB) as server:
        stream = server.stub.ModelStreamInfer()
        await stream.write(message := of_size(MIB))
        await stream.read()
        await until(lambda: server.budget.used == message.ByteSize())


async def test_slow_uploads_count_for_the_heaps_growth_and_are_spared_while_there_is_room(
    clock, heap
):
    async with serving(8 * MIB, max_body=MIB) as server:
        calls = await silent(server, 20)
        heap.allocated += 5 * MIB
        await clock.advance(LONG)
        assert server.budget.used == 5 * MIB
        for call in calls:
            await call.write(request().SerializeToString())
            await call
        await clock.advance(ROUND)
        await until(lambda: server.budget.used == 0)  # The growth must have another cause.


async def test_under_pressure_slow_requests_are_ended_before_any_stream(clock, heap):
    async with serving(8 * MIB, max_body=MIB) as server:
        used, unused = await used_stream(server), server.stub.ModelStreamInfer()
        calls = await silent(server, 7)
        await clock.advance(6 * ROUND)
        heap.allocated += 7 * MIB
        await clock.advance(ROUND)
        await server.stub.ModelInfer(request())  # One turn at a time goes ahead all the same.
        assert not any(call.done() for call in calls)

        await clock.advance((SLOW - 7) * ROUND)
        assert [(await refusal(call))[0] for call in calls[:3]] == ["UNAVAILABLE"] * 3
        heap.allocated -= 3 * MIB
        await clock.advance(LONG)
        assert [await still_works(each) for each in (used, unused)] == [True, True]
        assert not calls[-1].done()
        assert set(server.models.refusals) == {"overloaded"}


async def test_past_the_whole_budget_even_a_stream_that_has_just_been_used_is_ended(
    clock, heap, caplog
):
    async with serving(8 * MIB, max_body=8 * MIB) as server:
        server.models.gates["held"] = asyncio.Event()
        streams = [await used_stream(server) for _ in range(2)]
        await streams[0].write(request(id="held"))
        await streams[1].write(request())
        await streams[1].read()
        await until(lambda: len(server.models.requests) == 4)
        heap.allocated += 9 * MIB
        await clock.advance(ROUND)
        assert (await refusal(streams[1]))[0] == "UNAVAILABLE"
        await settle(server)
        assert not streams[0].done()  # It is the older, but it has a request pending.
        await clock.advance(ROUND)
        assert (await refusal(streams[0]))[0] == "UNAVAILABLE"
        await until(lambda: server.models.cancelled == ["held"])
        assert server.models.refusals == ["overloaded"] * 2
    assert not caplog.records


async def test_growth_from_before_a_read_is_not_held_against_it(clock, heap):
    async with serving(8 * MIB, max_body=8 * MIB) as server:
        heap.allocated += 100 * MIB
        await clock.advance(LONG)
        stream = await used_stream(server)
        await clock.advance(LONG)
        assert await still_works(stream)


async def test_in_the_engines_process_a_load_is_not_held_against_streams(clock, heap):
    async with serving(8 * MIB, max_body=8 * MIB, shared_bytes=None) as server:
        streams = [await used_stream(server), server.stub.ModelStreamInfer()]
        await settle(server)
        await clock.advance(LONG)
        heap.allocated += 100 * MIB
        await clock.advance(LONG)
        assert server.budget.used == 0
        await server.stub.ModelInfer(request())
        assert all(await asyncio.gather(*map(still_works, streams)))


async def test_in_the_engines_process_streams_are_ended_near_the_whole_budget(clock, heap):
    async with serving(8 * MIB, max_body=8 * MIB, shared_bytes=None) as server:
        used, unused = await used_stream(server), server.stub.ModelStreamInfer()
        await settle(server)
        await clock.advance(LONG)
        heap.allocated += 5 * MIB
        await clock.advance(LONG)
        await settle(server)
        assert not unused.done()
        heap.allocated += 2 * MIB
        await clock.advance(ROUND)
        assert (await refusal(unused))[0] == "UNAVAILABLE"
        heap.allocated -= 7 * MIB
        await clock.advance(LONG)
        assert await still_works(used)


async def test_in_the_engines_process_streams_outlast_a_load_that_they_could_explain(clock, heap):
    is_loading = Mock(return_value=False)
    options = {"max_body": 8 * MIB, "shared_bytes": None, "is_loading": is_loading}
    async with serving(8 * MIB, **options) as server:
        streams = [await used_stream(server) for _ in range(2)]
        await clock.advance(LONG)
        is_loading.return_value = True
        heap.allocated += 9 * MIB
        await clock.advance(LONG)
        is_loading.return_value = False
        await clock.advance(LONG)
        assert all(await asyncio.gather(*map(still_works, streams)))


@pytest.mark.parametrize("loads", [1, 4])
async def test_in_the_engines_process_loads_excuse_only_so_much(clock, heap, monkeypatch, loads):
    monkeypatch.setattr("trt_async.serving.grpc.uploads._FOR_LOADS", 16 * MIB)
    is_loading = Mock(return_value=False)
    options = {"max_body": 8 * MIB, "shared_bytes": None, "is_loading": is_loading}
    async with serving(8 * MIB, **options) as server:
        used, stalled = await used_stream(server), server.stub.ModelStreamInfer()
        await settle(server)
        for _ in range(loads):
            is_loading.return_value = False
            await clock.advance(LONG)
            is_loading.return_value = True
            heap.allocated += 20 * MIB // loads
            await clock.advance(LONG)
        await settle(server)
        assert not stalled.done()
        heap.allocated += 5 * MIB
        await clock.advance(ROUND)
        assert (await refusal(stalled))[0] == "UNAVAILABLE"
        heap.allocated -= 5 * MIB
        await clock.advance(LONG)
        assert await still_works(used)


async def test_a_message_whose_copies_would_not_fit_in_the_budget_is_not_read():
    async with serving(24 * MIB) as server, raw_call(server.port, INFER) as call:
        await call.send(framed(of_size(9 * MIB)))
        assert call.ended
        assert call.sent < MIB


async def test_in_the_engines_process_growth_is_not_held_against_later_calls(clock, heap):
    async with serving(8 * MIB, max_body=4 * MIB, shared_bytes=None) as server:
        calls = await silent(server, 1)
        await clock.advance(4 * ROUND)
        heap.allocated += 100 * MIB
        await clock.advance(ROUND)
        calls += await silent(server, 3)
        await clock.advance(LONG)
        assert server.budget.used == 4 * MIB  # That is all that the first could have brought.
        for call in calls:
            await call.write(request().SerializeToString())
            await call
        await clock.advance_until(lambda: server.budget.used == 0)


@pytest.mark.parametrize(("shared", "counted"), [(0, 4), (1, 5)])
async def test_what_the_budget_has_counted_is_not_counted_again(clock, heap, shared, counted):
    """Of 4 MiB that other requests hold, what is in shared memory does not explain the heap."""
    async with serving(8 * MIB, max_body=8 * MIB, shared_bytes=lambda: shared * MIB) as server:
        stream = await used_stream(server)
        server.budget.charge(4 * MIB, "other")
        heap.allocated += 4 * MIB
        await clock.advance(LONG)
        assert server.budget.used == counted * MIB
        assert await still_works(stream)
        server.budget.give_back(4 * MIB, "other")


async def test_a_message_that_is_far_too_large_is_ended_before_it_is_whole(clock, heap):
    async with serving() as server:
        stream = await used_stream(server)
        (call,) = await silent(server, 1)
        await clock.advance(4 * ROUND)
        heap.allocated += 400 * MIB
        await clock.advance(ROUND)
        assert (await refusal(call))[0] == "UNAVAILABLE"
        heap.allocated -= 400 * MIB
        await clock.advance(LONG)
        assert await still_works(stream)


async def test_a_call_waits_for_its_turn_only_until_the_deadline(clock):
    async with serving(8 * MIB, max_body=4 * MIB, read_timeout=0.2) as server:
        calls = await silent(server, 20)
        await clock.advance(0.3)
        code, details = await refusal(calls[10])
        assert (code, "no room for the request within 0.2 s" in details) == ("UNAVAILABLE", True)


async def test_with_no_word_from_malloc_a_slow_request_counts_for_the_limit(clock, heap):
    heap.allocated = 0
    async with serving(8 * MIB, max_body=MIB) as server:
        stream = await used_stream(server)
        await silent(server, 3)
        await clock.advance(LONG)
        assert server.budget.used == 3 * MIB
        assert await still_works(stream)


async def test_a_request_has_until_its_deadline(clock):
    async with serving(read_timeout=1) as server:
        (call,) = await silent(server, 1)
        await clock.advance(0.9)
        await settle(server)
        assert not call.done()
        await clock.advance(0.2)
        assert await refusal(call) == ("DEADLINE_EXCEEDED", "the request did not arrive within 1 s")
        await until(lambda: server.models.refusals == ["too-slow"])


async def test_a_waiter_that_leaves_gives_up_its_place(clock):
    async with serving(8 * MIB, max_body=4 * MIB) as server:
        first, *waiters = await silent(server, 4)
        for call in waiters:
            call.cancel()
        await until(lambda: server.budget.used == 4 * MIB)
        await first.write(request().SerializeToString())
        await first
        assert await server.stub.ModelInfer(request()).code() == grpc.StatusCode.OK


@pytest.mark.skipif(not allocated(), reason="it needs glibc's mallinfo2")
def test_malloc_tells_what_is_allocated():
    before = allocated()
    block = bytes(256 * MIB)
    assert allocated() - before == pytest.approx(len(block), rel=0.25)


async def test_a_model_that_takes_any_size_leaves_room_to_read_other_messages():
    (models := Echoes()).max_input_bytes = 256 * MIB
    models.table = lambda: [replace(models.find("BYTES"), kind="python")]
    sizes = Sizes(models, budget := Budget(), None)
    uploads, arrived = Uploads(budget, sizes, None, 60), asyncio.Future()
    calls = [Mock(last_size=None, context=Mock(read=lambda: arrived)) for _ in range(7)]
    reads = asyncio.gather(*map(uploads.read, calls))
    await asyncio.sleep(0)
    assert len(uploads._reads) == 7
    arrived.set_result(b"")
    await reads
    assert sizes.limit > 256 * MIB
