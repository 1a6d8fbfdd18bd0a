"""Requests that repeat an earlier one, from real sockets to an engine and back."""

import asyncio
import contextlib
import gc
import gzip
import socket
import ssl
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests import models
from tests.serving.frontends.support import filled, linked, pinned, taken
from tests.serving.models.support import SQUARE, Shelf, engine_of, serving, spec_of
from tests.serving.support import JSON_SIZE, certify, in_binary
from tests.serving.wire import LIVE, binary, own_server, post
from tests.support import logged, until
from trt_async.events import Dropped, Inferred
from trt_async.serving.access import Access
from trt_async.serving.frontends.connections import Connection
from trt_async.serving.frontends.repeats import Repeats
from trt_async.serving.http.parser import Framer, Parser

JOINED = {"joined": True, "warm_lanes": True}
LOOKUP = "m (int64[n, 1] x) => (float[n, 1] y) { y = Gather(table, x) }"


@pytest.fixture
def anyio_backend(server_loop):
    return server_loop


@pytest.fixture
def repeats(monkeypatch):
    """Those that have begun."""
    begun, begin = [], Repeats.begin

    def noting(*arguments):
        if repeat := begin(*arguments):
            begun.append(repeat)
        return repeat

    monkeypatch.setattr(Repeats, "begin", noting)
    return begun


@pytest.fixture
def routine(dry, tmp_path, repeats):
    """A server and a client, for whom a request like ``request`` is now a repeat if any can be."""

    @contextlib.asynccontextmanager
    async def routine(request=None, spec=None, x=None, tls=None, **settings):
        shelf = Shelf(m=[spec or spec_of(tmp_path, options={"lanes": 1}, **JOINED)])
        options = {"source": shelf, "mode": "explicit", "load_models": ["m"]}
        async with serving(dry, **options) as served, linked(served) as ends:
            await pinned(ends, filled(0) if x is None else x)
            async with own_server(ends.proxy, **settings) as server:
                ends.served, ends.shelf, ends.server, ends.observed = served, shelf, server, []
                ends.proxy.observe = lambda model, status, seconds: ends.observed.append(status)
                ends.client = await server.connect(ssl=tls)
                for _ in range(2):
                    ends.first = await ends.client.ask(request or binary(filled(0)))
                assert (ends.first.status, repeats) == (200, [])
                ends.observed.clear()
                yield ends
            await until(lambda: not taken(ends))

    return routine


@pytest.mark.parametrize(
    "headers", [{}, {"Connection": "keep-alive", "Accept-Encoding": "gzip, br"}]
)
async def test_a_repeat_gets_the_same_bytes_as_any_request(routine, repeats, headers):
    async with routine(request := binary(filled(1), headers)) as ends:
        again = await ends.client.ask(request)
        assert (len(repeats), repeats[0].reply) == (1, None)
        assert again.body == ends.first.body
        assert {**again.headers, "date": ""} == {**ends.first.headers, "date": ""}
        assert (ends.observed, ends.server.budget.used, taken(ends)) == ([200], 0, 0)


async def test_many_clients_each_get_their_own_answers(routine, repeats, dry, log):
    async def talk(client, first):
        for value in range(first, first + 10):
            assert_array_equal((await client.ask(binary(filled(value)))).y, 2 * filled(value))

    async with routine() as ends:
        clients = [await ends.server.connect() for _ in range(9)]
        await asyncio.gather(*map(talk, clients, range(0, 90, 10)))
    assert len(repeats) == 90
    ended = [request for event in logged(dry, log, Inferred) for request in event.requests]
    assert len(set(ended)) == len(ended) == 94


async def test_several_tensors_keep_the_orders_that_the_request_gave(routine, repeats, tmp_path):
    text = "m (float[n, 4] x, float[n, 4] w) => (float[n, 4] y, float[n, 4] z)"
    spec = spec_of(tmp_path, text + " { y = Sub(x, w)  z = Neg(w) }", **JOINED)
    tensor = '{"name":"%s","shape":[1,4],"datatype":"FP32","parameters":{"binary_data_size":16}}'
    outputs = '"outputs":[{"name":"z"},{"name":"y"}],"parameters":{"binary_data_output":true}'
    json = f'{{"inputs":[{tensor % "w"},{tensor % "x"}],{outputs}}}'.encode()
    request = lambda w, x: post(json + w.tobytes() + x.tobytes(), {JSON_SIZE: len(json)})  # noqa: E731
    zeros = filled(0)
    async with routine(request(zeros, zeros), spec, {"x": zeros, "w": zeros}) as ends:
        answer = await ends.client.ask(request(w := filled(1), x := filled(5)))
    assert (len(repeats), answer.body[-32:]) == (1, (-w).tobytes() + (x - w).tobytes())


def _with(**more):
    body, size = in_binary(
        filled(0).tobytes(), **{"parameters": {"binary_data_output": True}, **more}
    )
    return post(body, {JSON_SIZE: size})


def _compressed():
    body, size = in_binary(filled(0).tobytes(), parameters={"binary_data_output": True})
    return post(gzip.compress(body), {JSON_SIZE: size, "Content-Encoding": "gzip"})


UNUSUAL = {
    "an id": _with(id="a"),
    "an empty id": _with(id=""),
    "an id in a header": binary(filled(0), {"X-Request-Id": "a"}),
    "a trace": binary(filled(0), {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}),
    "an answer in JSON": _with(parameters={}),
    "classes": _with(outputs=[{"name": "y", "parameters": {"classification": 2}}]),
    "a compressed answer": binary(filled(0), {"Accept-Encoding": "gzip"}),
    "a compressed body": _compressed(),
    "a long head": binary(filled(0), {"Cookie": "a" * 2500}),
    "an upgrade": binary(filled(0), {"Connection": "Upgrade", "Upgrade": "h2c"}),
}


@pytest.mark.parametrize("kind", UNUSUAL)
async def test_a_request_that_needs_more_is_no_repeat(routine, repeats, kind):
    async with routine(UNUSUAL[kind]) as ends:
        assert ((await ends.client.ask(UNUSUAL[kind])).status, repeats) == (200, [])


async def test_booleans_are_checked_every_time(routine, tmp_path):
    spec = spec_of(tmp_path, "m (bool[n, 4] x) => (bool[n, 4] y) { y = Not(x) }", **JOINED)

    def request(byte):
        body, size = in_binary(byte * 4, datatype="BOOL", parameters={"binary_data_output": True})
        return post(body, {JSON_SIZE: size})

    async with routine(request(b"\1"), spec, np.ones((1, 4), bool)) as ends:
        assert (await ends.client.ask(request(b"\2"))).status == 400


async def test_the_head_and_the_json_must_both_be_the_same(routine, repeats):
    request = binary(filled(0), {"Authorization": "Bearer right"})
    async with routine(request, access=Access(api_key=b"right")) as ends:
        assert (await ends.client.ask(request.replace(b"right", b"wrong"))).status == 401
        assert (await ends.client.ask(request.replace(b"[1, 4]", b"[4, 1]"))).status == 400
        assert repeats == []
        assert ((await ends.client.ask(request)).status, len(repeats)) == (200, 1)


async def test_a_body_of_several_kilobytes_repeats_too(routine, repeats, tmp_path):
    spec = spec_of(tmp_path, models.DOUBLE.replace("4", "3000"), **JOINED)
    async with routine(binary(x := filled(0, 1, 3000)), spec, x) as ends:
        for value in (1, 2):
            assert_array_equal((await ends.client.ask(binary(x + value))).y, 2 * (x + value))
    assert len(repeats) == 1


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("m (float[n, t] x) => (float[n, t] y) { y = Neg(x) }", 1),
        ("m (float[n, 4] x) => (int64[2, k] y) { y = NonZero(x) }", 0),
    ],
)
async def test_an_open_axis_repeats_unless_it_follows_the_data(
    routine, repeats, tmp_path, text, count
):
    async with routine(spec=spec_of(tmp_path, text, max_batch_size=0)) as ends:
        assert (await ends.client.ask(binary(filled(0)))).body == ends.first.body
    assert len(repeats) == count


async def test_requests_repeat_over_tls(routine, repeats, tmp_path):
    access = Access(*map(str, certify(tmp_path)))
    async with routine(
        tls=ssl.create_default_context(cafile=access.certificate), access=access
    ) as ends:
        for value in (1, 2):
            assert_array_equal((await ends.client.ask(binary(filled(value)))).y, 2 * filled(value))
    assert repeats


async def test_a_repeat_keeps_its_terms(routine, repeats, paused, dry):
    async with routine(request := binary(filled(0), timeout=200_000)) as ends:
        other = await ends.server.connect()
        with paused():
            other.writer.write(binary(filled(0)))
            await until(lambda: engine_of(dry).statistics().running)
            late = await ends.client.ask(request)
        assert (late.status, (await other.answer()).status, len(repeats)) == (503, 200, 1)


async def test_a_repeat_that_fails_is_refused_as_any_request(routine, repeats, tmp_path):
    spec = spec_of(tmp_path, **JOINED)
    models.save(spec.file.parent, LOOKUP, table=np.arange(10, dtype="f"))

    def request(index):
        data, wants = np.int64(index).tobytes(), {"binary_data_output": True}
        body, size = in_binary(data, (1, 1), "INT64", parameters=wants)
        return post(body, {JSON_SIZE: size})

    async with routine(request(0), spec, np.array([[0]])) as ends:
        failed, answered = await ends.client.ask(request(99)), await ends.client.ask(request(7))
        assert (failed.status, answered.y.item(), len(repeats)) == (500, 7, 2)
        assert (b"model 'm'" in failed.body, ends.observed) == (True, [500, 200])


async def test_a_new_version_or_none_ends_the_routine(routine, repeats, tmp_path):
    async with routine() as ends:
        ends.shelf["m"] = [spec_of(tmp_path, SQUARE, 2, **JOINED)]
        await ends.served.load("m")
        for count in (0, 0, 1):
            await ends.link.ping().wait()
            answer = await ends.client.ask(binary(x := filled(1)))
            assert_array_equal(answer.y, x * x)
            assert (b'"model_version":"2"' in answer.body, len(repeats)) == (True, count)
        await ends.served.unload("m")
        await ends.link.ping().wait()
        assert ((await ends.client.ask(binary(x))).status, len(repeats)) == (404, 1)


async def test_a_repeat_that_another_version_answers_says_so(routine, repeats, tmp_path):
    async with routine() as ends:
        ends.served.on_change.pop()  # So the front end has not heard yet.
        ends.shelf["m"] = [spec_of(tmp_path, SQUARE, 2, **JOINED)]
        await ends.served.load("m")
        answer = await ends.client.ask(binary(x := filled(1)))
        assert_array_equal(answer.y, x * x)
        assert (b'"model_version":"2"' in answer.body, len(repeats)) == (True, 1)


async def test_a_repeat_needs_room_in_the_budget(routine, repeats, paused):
    async with routine() as ends:
        budget = ends.server.budget
        budget.charge(budget.limit)
        assert ((await ends.client.ask(binary(filled(1)))).status, repeats) == (503, [])
        budget.give_back(budget.limit)
        with paused():
            ends.client.writer.write(binary(filled(1)))
            await until(lambda: repeats)
            assert budget.used > 2 * filled(1).nbytes
        assert (await ends.client.answer()).status == 200


async def test_what_follows_a_repeat_is_answered_after_it(routine, repeats, paused):
    async with routine() as ends:
        with paused():
            ends.client.writer.write(binary(filled(1)))
            await until(lambda: repeats)
            ends.client.writer.write(binary(filled(2)) + LIVE)
            ends.client.writer.write_eof()
            await until(lambda: repeats[0].reply)
        for value in (1, 2):
            assert_array_equal((await ends.client.answer()).y, 2 * filled(value))
        assert (await ends.client.answer()).status == 200
        assert await ends.client.is_closed()


async def test_a_client_that_leaves_cancels_its_repeat(routine, repeats, paused, dry, log):
    async with routine() as ends:
        other, statistics = await ends.server.connect(), engine_of(dry).statistics
        await other.ask(LIVE)
        with paused():
            other.writer.write(binary(filled(1)))
            await until(lambda: statistics().running)
            ends.client.writer.write(binary(filled(2)))
            await until(lambda: statistics().queued)
            for client in (ends.client, other):
                client.writer.transport.abort()
            await until(lambda: len(ends.observed) == 2 and taken(ends) == 1)
            assert (len(repeats), ends.observed, ends.server.budget.used) == (2, [499, 499], 0)
    assert [event.reason for event in logged(dry, log, Dropped)] == ["cancelled"]


async def test_a_connection_that_is_lost_in_a_repeat_needs_no_collection(routine, repeats, paused):
    async with routine() as ends:
        gc.disable()
        try:
            with paused():
                ends.client.writer.write(binary(filled(1)))
                await until(lambda: repeats)
                lost = weakref.ref(connection := repeats.pop().client)
                connection.abort()
                del connection
                await until(lambda: ends.observed == [499])
            await until(lambda: not taken(ends))
            await ends.link.ping().wait()
            assert lost() is None
        finally:
            gc.enable()


async def test_a_client_may_leave_before_its_connection_has_begun_to_wait(routine, repeats):
    async with routine() as ends:
        await ends.client.ask(request := binary(filled(0)))
        (known,) = repeats
        lost, transport = asyncio.Event(), Mock(**{"get_extra_info.return_value": None})
        connection = Connection(known.client.service, lambda _: lost.set(), known.repeats)
        connection.connection_made(transport)  # It is closing, as it has had a reset.
        connection.get_buffer(-1)[: len(request)] = request
        connection.buffer_updated(len(request))
        asyncio.get_running_loop().call_soon(connection.connection_lost, None)
        await lost.wait()
        assert (len(repeats), ends.observed, ends.server.budget.used) == (2, [200, 499], 0)


@pytest.mark.parametrize(("at_once", "status"), [(False, 200), (True, 503)])
async def test_a_drain_waits_for_a_repeat(routine, repeats, paused, at_once, status):
    async with routine() as ends:
        idle = await ends.server.connect()
        await idle.ask(LIVE)
        with paused():
            ends.client.writer.write(binary(filled(1)))
            await until(lambda: repeats)
            ends.server.shutdown.stop(at_once=at_once)
            assert await idle.is_closed()
        answer = await ends.client.answer()
        assert (answer.status, answer.headers["connection"]) == (status, "close")


async def test_repeats_keep_a_connection_from_being_idle(clock, routine, repeats, paused):
    async with routine(timeout=8) as ends:
        with paused():
            ends.client.writer.write(binary(filled(1)))
            await until(lambda: repeats)
            await clock.advance(20)
        assert (await ends.client.answer()).status == 200
        for _ in range(3):
            await clock.advance(5)
            assert (await ends.client.ask(binary(filled(1)))).status == 200
        await clock.advance(10)
        assert await ends.client.is_closed()


@pytest.mark.parametrize("reads", [True, False])
async def test_an_answer_that_cannot_leave_keeps_its_room(clock, routine, repeats, tmp_path, reads):
    text = "m (float[n, 4] x) => (float[n, 12000] y) { y = MatMul(x, w) }"
    spec = spec_of(tmp_path, **JOINED)
    models.save(spec.file.parent, text, w=np.ones((4, 12000), "f"))
    async with routine(spec=spec, timeout=8) as ends:
        client, budget, count = ends.client, ends.server.budget, 0
        client.writer.transport.pause_reading()
        while not (repeats and repeats[-1].sent):
            client.writer.write(binary(filled(count := count + 1)))
            await until(lambda: len(repeats) == count and not taken(ends))
            own = repeats[-1].client._transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        assert budget.used > 48000
        if reads:
            client.writer.write(LIVE)
            client.writer.transport.resume_reading()
            for value in range(1, count + 1):
                assert set((await client.answer()).y.flat) == {filled(value).sum()}
            assert (await client.answer()).body == b'{"live":true}'
        else:
            await clock.advance(10)
        await until(lambda: not budget.used)
        assert ends.observed == [200] * (count - 1) + [200 if reads else 408]


_REQUEST = post(b"0123456789")


@given(
    st.lists(
        st.tuples(
            st.integers(0, len(_REQUEST)), st.sampled_from([b"", b"\r\n", b"P", b"\0", _REQUEST])
        )
    )
)
def test_a_framer_finds_a_body_only_where_a_parser_finds_one_whole_request(streams):
    framer = Framer()
    for cut, more in [*streams, (len(_REQUEST), b"")]:
        data, parser = _REQUEST[:cut] + more, Parser()
        parser.feed(data)
        is_one = len(parser.requests) == 1 and parser.is_between_requests and not parser.error
        assert framer.body_of(data) == (
            b"".join(parser.requests[0].chunks) or None if is_one else None
        )
