"""The server's own HTTP connections, over real sockets."""

import asyncio
import gzip
import weakref

import anyio
import numpy as np
import pytest

from tests.serving.models.support import SUM, serving, spec_of
from tests.serving.support import Echo, as_json
from tests.serving.wire import LIVE, binary, chunked, head, own_server, post
from tests.support import until
from trt_async.serving.http.parser import LONGEST_HEAD, MOST_FIELDS

MIB = 1 << 20
X = np.arange(8, dtype=np.float32).reshape(2, 4)
BODY = as_json(X)
LARGE = np.arange(4 * MIB, dtype=np.float32).reshape(-1, 4)  # More than a socket's buffers hold.
CHUNKED = {"Transfer-Encoding": "chunked"}
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


@pytest.fixture
def anyio_backend(server_loop):
    return server_loop


@pytest.fixture
def models():
    return Echo()


@pytest.fixture
async def server(models):
    async with own_server(models) as server:
        yield server


@pytest.fixture
async def client(server):
    return await server.connect()


FORMS = {
    "plain": post(BODY),
    "chunked": head(headers=CHUNKED) + chunked(BODY, 1),
    "trailers": head(headers=CHUNKED) + chunked(BODY, 9, b"Content-Encoding: br\r\n"),
    "compressed": post(gzip.compress(BODY), {"Content-Encoding": "gzip"}),
    "h2c": post(BODY, H2C),
    "h2c, chunked": head(headers=H2C | CHUNKED) + chunked(BODY, 9),
    "HTTP/1.0, kept alive": post(BODY, {"Connection": "keep-alive"}, version="1.0"),
    "a whole URL": post(BODY, path="http://localhost/v2/models/%6d/infer?a=b"),
    "a long head": post(BODY, {"Cookie": "a" * (LONGEST_HEAD - 100)}),
}


async def test_every_form_of_request_is_answered_alone_and_in_a_pipeline(client):
    for request in FORMS.values():
        np.testing.assert_array_equal((await client.ask(request)).y, X)
    client.writer.write(b"".join(binary(X + n) + form for n, form in enumerate(FORMS.values())))
    for n in range(len(FORMS)):
        np.testing.assert_array_equal((await client.answer()).y, X + n)
        np.testing.assert_array_equal((await client.answer()).y, X)


async def test_a_deep_pipeline_is_answered_in_full(client):
    client.writer.write(LIVE * 3000)
    assert {(await client.answer()).status for _ in range(3000)} == {200}


async def test_head_gets_the_headers_of_get_and_no_body(client):
    answer = await client.ask(head("/v2", method="HEAD"), has_body=False)
    whole = await client.ask(head("/v2", method="GET"))
    assert (answer.status, int(answer.headers["content-length"])) == (200, len(whole.body))
    assert answer.headers["date"].endswith(" GMT")


async def test_a_connection_is_closed_when_its_client_asks_for_that(server):
    for request in (post(BODY, version="1.0"), post(BODY, {"Connection": "close"}) + LIVE):
        client = await server.connect()
        answer = await client.ask(request)
        assert (answer.status, answer.headers["connection"]) == (200, "close")
        assert await client.is_closed()


async def test_a_client_is_told_to_continue_only_if_its_body_is_wanted(client):
    expects = {"Expect": "100-continue", "Content-Length": len(BODY)}
    assert (await client.ask(head(headers=expects))).status == 100
    np.testing.assert_array_equal((await client.ask(BODY)).y, X)
    answer = await client.ask(head("/v2/models/other/infer", expects))
    assert (answer.status, answer.headers["connection"]) == (404, "close")
    assert await client.is_closed()


@pytest.mark.parametrize("closing", [False, True])
async def test_a_refusal_reaches_a_client_that_first_sends_all_of_its_body(client, closing):
    headers = {"Connection": "close"} if closing else {}
    client.writer.write(binary(LARGE, headers, "/v2/models/other/infer"))
    await client.writer.drain()
    assert (await client.answer()).status == 404
    assert await client.is_closed() if closing else (await client.ask(LIVE)).status == 200


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"\x16\x03\x01 hello", "method"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", "not a proxy"),
        (head(headers={"a": "b" * 2 * LONGEST_HEAD})[: LONGEST_HEAD + 4096], "headers are over"),
        (head(headers={n: n for n in range(MOST_FIELDS + 1)}), f"over {MOST_FIELDS} headers"),
        (head(headers=CHUNKED) + b"1\r\n{\r\nx\r\n", "chunk size"),
        (head(headers={"Transfer-Encoding": "gzip, chunked"}), "can only be 'chunked'"),
    ],
    ids=range(6),
)
async def test_what_is_not_http_gets_400_after_the_answers_before_it(client, bad, cause):
    assert (await client.ask(post(BODY) + bad)).status == 200
    answer = await client.answer()
    assert (answer.status, answer.headers["connection"]) == (400, "close")
    assert cause in answer.json["error"]
    assert await client.is_closed()


async def test_a_client_that_closes_only_its_own_half_gets_its_answers(models, client):
    models.go = anyio.Event()
    client.writer.write(binary(X) + binary(2 * X))
    client.writer.write_eof()
    await until(lambda: client.reader._buffer)  # The server has seen the end.
    models.go.set()
    for factor in (1, 2):
        np.testing.assert_array_equal((await client.answer()).y, factor * X)
    assert await client.is_closed()


@pytest.mark.parametrize(
    "sent",
    [
        post(BODY),
        post(BODY) * 2,
        post(BODY.ljust(4096 - len(head(headers={"Content-Length": 4000})))),
        binary(LARGE),
    ],
    ids=["small", "pipelined", "exactly one read", "large"],
)
async def test_a_client_that_leaves_cancels_its_request_with_no_round_of_the_watchdog(
    clock, models, server, sent
):
    models.go, client = anyio.Event(), await server.connect()
    client.writer.write(sent)
    await until(lambda: models.calls)
    client.writer.close()
    await until(lambda: models.observed)
    assert (models.observed, len(models.calls), server.budget.used) == ([("m", 499)], 1, 0)


async def test_a_load_goes_on_when_its_client_leaves(models, server, client):
    async def load(name, config):
        client.writer.transport.abort()
        for _ in range(3):  # Meanwhile the server learns of that.
            await (await server.connect()).ask(LIVE)
        models.calls.append(name)

    models.load = load
    client.writer.write(post(b"", path="/v2/repository/models/new/load"))
    await until(lambda: models.calls == ["new"])


async def test_a_client_that_leaves_during_its_upload_frees_its_room(models, server, client):
    client.writer.write(binary(LARGE)[:MIB])
    await until(lambda: server.budget.used >= MIB - 1000)
    client.writer.close()
    await until(lambda: models.observed)
    assert (models.observed, models.refusals, server.budget.used) == ([("m", 499)], [], 0)


async def test_a_step_whose_client_has_gone_by_its_answer_ends_the_sequence(dry, tmp_path):
    def step(**flags):
        return binary(X[:1], sequence_id=5, **flags)

    spec = spec_of(tmp_path, SUM, options={"state": {"before": "after"}})
    async with serving(dry, spec) as served, own_server(served) as server:
        staying, leaving = await server.connect(), await server.connect()
        np.testing.assert_array_equal((await staying.ask(step(sequence_start=True))).y, X[:1])
        np.testing.assert_array_equal((await staying.ask(step())).y, 2 * X[:1])
        leaving.writer.write(step())
        leaving.writer.write_eof()  # This cancels nothing, so the step runs to its end.
        np.testing.assert_array_equal((await leaving.answer()).y, 3 * X[:1])
        assert "is not open" in (await staying.ask(step())).json["error"]


@pytest.mark.parametrize("reads", [True, False])
async def test_an_output_is_kept_until_it_has_been_written_and_no_longer(
    models, server, client, reads
):
    models.answer = LARGE.copy()
    output = weakref.ref(models.answer)
    client.writer.write(binary(X))
    await until(lambda: server.budget.used > LARGE.nbytes)
    models.answer = None
    assert output() is not None
    if reads:
        np.testing.assert_array_equal((await client.answer()).y, LARGE)
    else:
        client.writer.transport.abort()
    await until(lambda: output() is None and not server.budget.used)


async def test_a_body_that_has_no_room_is_left_in_the_socket(clock, models):
    async with own_server(models, budget=64 * MIB) as server:
        server.budget.charge(60 * MIB, "m")
        client = await server.connect()
        client.writer.write(binary(LARGE))
        assert (await (await server.connect()).ask(LIVE)).status == 200
        await clock.advance(0.3)
        assert client.writer.transport.get_write_buffer_size() > LARGE.nbytes // 2
        await clock.advance_until(lambda: models.observed)
        assert (await client.answer()).status == 503
        server.budget.give_back(60 * MIB, "m")
        np.testing.assert_array_equal((await client.ask(binary(LARGE))).y, LARGE)


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"", None),
        (b"GET /v2 HTTP/1.1\r\nhost", None),
        (LIVE, 200),
        (post(BODY)[:-1], 408),
        (post(BODY, path="/nowhere")[:-1], 404),
    ],
    ids=["silent", "head", "idle", "body", "refused body"],
)
async def test_a_stalled_client_is_dropped_at_the_deadline(clock, models, start, status):
    async with own_server(models, timeout=4) as server:
        client, began = await server.connect(), clock.now()
        client.writer.write(start)
        assert (await (await server.connect()).ask(LIVE)).status == 200
        await clock.advance_until(lambda: client.reader._eof)
        assert clock.now() - began >= 4
        if status:
            assert (await client.answer()).status == status
        assert await client.is_closed()


async def test_a_client_that_does_not_read_is_dropped_at_the_deadline(clock, models):
    models.answer = LARGE
    async with own_server(models, timeout=4) as server:
        client, began = await server.connect(), clock.now()
        client.writer.write(binary(X))
        await until(lambda: server.budget.used > LARGE.nbytes)
        await clock.advance_until(lambda: models.observed)
        assert (models.observed, clock.now() - began >= 4) == ([("m", 408)], True)
        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await client.answer()


async def test_a_drain_answers_what_has_arrived_and_closes_the_rest(models, server, client):
    idle, begun = await server.connect(), await server.connect()
    await idle.ask(LIVE)
    await begun.ask(LIVE + LIVE[:9])
    models.go = anyio.Event()
    client.writer.write(binary(X))
    await until(lambda: models.calls)
    server.shutdown.stop(at_once=False)
    assert await idle.is_closed()
    models.go.set()
    for answer in (await client.answer(), await begun.ask(LIVE[9:])):
        assert (answer.status, answer.headers["connection"]) == (200, "close")
    await server.stopped.wait()


async def test_a_drain_does_not_cut_short_the_last_answer_of_a_pipeline(models, server, client):
    models.go, models.answer = anyio.Event(), LARGE
    client.writer.write(binary(X) * 100)
    await until(lambda: models.calls)
    idle = await server.connect()
    await idle.ask(LIVE)
    server.shutdown.stop(at_once=False)
    assert await idle.is_closed()
    models.go.set()
    np.testing.assert_array_equal((await client.answer()).y, LARGE)
    assert await client.is_closed()
    client.writer.close()
    await server.stopped.wait()


async def test_a_blank_line_after_a_request_does_not_hold_up_a_drain(server, client):
    await client.ask(LIVE)
    client.writer.write(b"\r\n")
    await (await server.connect()).ask(LIVE)
    server.shutdown.stop(at_once=False)
    await server.stopped.wait()


async def test_a_step_knows_that_its_client_has_left_behind_a_pipeline(models, server, client):
    models.go = anyio.Event()
    client.writer.write(binary(np.tile(X, (256, 1)), sequence_id=1) * 3)
    await until(lambda: models.calls)
    assert await models.calls[0].client_waits()
    client.writer.close()
    await client.writer.wait_closed()
    assert not await models.calls[0].client_waits()


async def test_a_bug_gets_500_and_is_logged_and_ends_only_its_connection(models, server, client):
    loop, logged = asyncio.get_running_loop(), []
    usual, models.failure = loop.get_exception_handler(), KeyError("a secret")
    loop.set_exception_handler(lambda _, context: logged.append(context["exception"]))
    answer = await client.ask(binary(X))
    loop.set_exception_handler(usual)
    assert (answer.status, b"secret" in answer.body, logged) == (500, False, [models.failure])
    assert await client.is_closed()
    assert (await (await server.connect()).ask(LIVE)).status == 200
