"""Triton's generate routes, under ASGI and on our own connections, in front of a scripted model."""

import itertools
import json

import anyio
import numpy as np
import pytest
from msgspec.structs import replace

from tests.serving import wire
from tests.serving.support import JSON_SIZE, NUMBERS, Echo, call, event_in, model_info
from tests.support import until
from trt_async.errors import InferenceError, InvalidInput, Overloaded
from trt_async.serving.access import Access
from trt_async.serving.budget import Budget
from trt_async.serving.http import flat_json
from trt_async.serving.http.asgi import ProtocolApp
from trt_async.serving.interface import RESPONSE_WINDOW, Answer
from trt_async.serving.strings import Strings

ONE, STREAM = "/v2/models/m/generate", "/v2/models/m/generate_stream"
BODY = b'{"x": [1, 2, 3, 4]}'
ABOUT = {"model_name": "m", "model_version": "1"}


@pytest.fixture
def anyio_backend(server_loop):
    return server_loop


class Talker(Echo):
    """It sends each value or error of its script, waits at an event, and then ends or fails."""

    def __init__(self, *script, failure=None):
        super().__init__()
        self.info = replace(self.info, decoupled=True)
        self.script, self.failure, self.sent, self.running = script, failure, 0, 0

    async def infer(self, request):
        self.running += 1
        try:
            for item in self.script:
                if isinstance(item, anyio.Event):
                    await item.wait()
                    continue
                if not isinstance(item, Exception):
                    item = Answer(1, {"y": item if type(item) is Strings else np.array(item)})
                await request.respond(item)
                self.sent += 1
            if self.failure:
                raise self.failure
            return Answer(1, {})
        finally:
            self.running -= 1


def flood():
    models = Talker()
    models.script = itertools.repeat(np.zeros(1 << 14))
    return models


@pytest.fixture(params=["asgi", "own"])
def ask(request):
    async def by_asgi(models, path=STREAM, body=BODY, headers=()):
        app = ProtocolApp(models, budget := Budget())
        async with app.lifespan():
            answer = await call(app, path, body, headers)
        assert budget.used == 0
        return answer

    async def on_a_connection(models, path=STREAM, body=BODY, headers=()):
        async with wire.own_server(models) as server:
            client = await server.connect()
            answer = await client.ask(wire.post(body, headers, path))
            assert (await client.ask(wire.LIVE)).status == 200
        return answer

    return by_asgi if request.param == "asgi" else on_a_connection


async def decode(body, dtype="f4", shape=(-1,), name="x"):
    async def take(size):
        assert size <= 8 * len(text)

    text = body if isinstance(body, bytes) else json.dumps(body).encode()
    info = model_info({name: (dtype, shape)}, {})
    return (await flat_json.decode(text, None, info, take))[1][name]


@pytest.mark.parametrize(
    ("value", "declared", "shape"),
    [
        (7, (), ()),
        (7, (-1, 1), (1, 1)),
        ([7], (1,), (1,)),
        ([], (-1, -1), (1, 0)),
        ([*range(6)], (-1, -1), (1, 6)),
        ([*range(6)], (-1, 3), (2, 3)),
        ([*range(12)], (-1, 2, -1, 2), (1, 2, 3, 2)),
    ],
)
async def test_values_take_the_models_shape(value, declared, shape):
    for body in ({"x": value}, {"parameters": {"x": value}}):
        np.testing.assert_array_equal(
            await decode(body, shape=declared), np.float32(value).reshape(shape), strict=True
        )


@pytest.mark.parametrize("values", NUMBERS.values(), ids=NUMBERS)
async def test_values_take_the_models_type(values):
    found = await decode({"x": values.tolist()}, values.dtype)
    np.testing.assert_array_equal(found, values, strict=True)


@pytest.mark.parametrize("name", ["a/b:0", "é", "a\\b", 'a"b', "a\tb"])
async def test_an_input_may_have_any_name(name):
    assert (await decode({name: [1, 2]}, name=name)).tolist() == [1, 2]


@pytest.mark.parametrize("texts", ["", "a,b]", ["[", 'é"\n', ""], []])
async def test_strings_are_counted_by_reading_them(texts):
    found = await decode({"parameters": texts}, object, name="parameters")
    expected = [text.encode() for text in ([texts] if isinstance(texts, str) else texts)]
    assert (found.shape, [*found.elements()]) == ((len(expected),), expected)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", r"lacks the inputs \['x'\]"),
        (b"[1]", "not a request to generate"),
        (b'{"x": [1, 2]', "not a request to generate"),
        (b'{"x": [1, 2], "\xff": 1}', "not a request to generate"),
        (b'{"x": %b}' % (b"[" * 100_000), "not a request to generate"),
        ({"x": [1, 2], "parameters": 1}, "Expected `object`, got `int`"),
        ({"x": [1, 2], "parameters": {"x": [1, 2]}}, "'x' is given twice"),
        ({"x": [1, 2], "id": 1}, "'id' must be str"),
        ({"x": [1, 2], "priority": -1}, "'priority' must be an unsigned"),
        ({"x": [1, 2, 3]}, r"3 values cannot have the shape \[-1, 2\]"),
        ({"x": [[1, 2]]}, "one value or a flat array"),
        ({"x": ["a", "b"]}, "does not fit float32"),
        ({"x": [1, None]}, "does not fit float32"),
        ({"x": {"a": 1, "b": 2}}, "does not fit float32"),
        ({"x": [1, 2], **dict.fromkeys(map(str, range(10_000)), 0)}, "not counting its inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_with_its_cause(body, cause):
    with pytest.raises(InvalidInput, match=cause):
        await decode(body, shape=(-1, 2))


async def test_a_model_with_one_response_gives_it_on_both_routes(ask):
    body, expected = b'{"id": "7", "x": [1, 2, 3, 4]}', {"id": "7", **ABOUT, "y": [1, 2, 3, 4]}
    answer = await ask(Echo(), "/v2/models/m/versions/1/generate", body)
    assert (answer.headers["content-type"], answer.json) == ("application/json", expected)
    assert (await ask(Echo(), "/v2/models/m/versions/1/generate_stream", body)).events == [expected]


async def test_each_response_is_an_event(ask):
    long = [*range(100_000)]
    answer = await ask(models := Talker([[1]], [[2, 3], [4, 5]], [], long))
    assert answer.events == [{**ABOUT, "y": y} for y in (1, [2, 3, 4, 5], [], long)]
    assert (models.observed, models.refusals) == ([("m", 200)], [])


async def test_text_cannot_break_out_of_its_event(ask):
    text = '\n\ndata: {"error": 1}\r\n\r\x0b\x1c\x85\u2028\u2029é' * 1000
    models = Talker(Strings.of([text.encode()], (1,)), InferenceError(text[:30]))
    first, second = (
        await ask(models, body=json.dumps({"id": text[:30], "x": [0] * 4}).encode())
    ).events
    assert first == {**ABOUT, "id": text[:30], "y": text}
    assert second == {"error": f"model 'm': {text[:30]}"}


async def test_bytes_that_are_not_text_give_an_error_in_their_place(ask):
    first, bad, last = (await ask(Talker(1, Strings.of([b"\xff"], (1,)), 2))).events
    assert (first["y"], "not UTF-8" in bad["error"], last["y"]) == (1, True, 2)


@pytest.mark.parametrize(("before", "status"), [((), 500), ((1,), 200)])
async def test_a_failure_is_an_event_and_sets_the_status_if_it_is_first(ask, before, status):
    answer = await ask(models := Talker(*before, failure=InferenceError("no")))
    assert answer.status == status
    assert answer.events == [*[{**ABOUT, "y": y} for y in before], {"error": "model 'm': no"}]
    assert models.observed == [("m", 500)]


@pytest.mark.parametrize(("error", "status"), [(Overloaded("no"), 503), (InvalidInput("no"), 400)])
async def test_a_refusal_is_plain_json_unless_events_have_begun(ask, error, status):
    answer = await ask(Talker(failure=error))
    assert (answer.status, answer.json) == (status, {"error": "model 'm': no"})
    answer = await ask(Talker(1, failure=error))
    assert (answer.status, answer.events[1:]) == (200, [{"error": "model 'm': no"}])


@pytest.mark.parametrize("path", [ONE, STREAM])
async def test_refusals_are_counted(ask, path):
    models = Talker(1)
    assert (await ask(models, path, b"{}")).status == 400
    assert (await ask(models, path, BODY, {JSON_SIZE: 3})).status == 400
    assert (await ask(models, path.replace("/m/", "/other/"))).status == 404
    assert (models.refusals, models.sent) == (["invalid", "invalid", "not-found"], 0)


async def test_generate_needs_exactly_one_response(ask):
    assert (await ask(Talker(5), ONE)).json == {**ABOUT, "y": 5}
    for models, status, cause in [
        (Talker(), 400, "no response"),
        (flood(), 400, "several responses"),
        (Talker(InferenceError("no luck"), anyio.Event()), 500, "no luck"),
    ]:
        answer = await ask(models, ONE)
        assert (answer.status, cause in answer.json["error"], models.running) == (status, True, 0)


@pytest.mark.parametrize("path", [ONE, STREAM])
async def test_the_key_is_needed(path):
    async with wire.own_server(models := Talker(1), access=Access(api_key=b"key")) as server:
        client = await server.connect()
        assert (await client.ask(wire.post(BODY, path=path))).status == 401
        assert (models.sent, models.refusals) == (0, ["unauthorized"])
        assert (
            await client.ask(wire.post(BODY, {"Authorization": "Bearer key"}, path))
        ).status == 200


async def test_a_stream_needs_room_for_its_window():
    async with wire.own_server(Talker(1), budget=RESPONSE_WINDOW) as server:
        assert (await (await server.connect()).ask(wire.post(BODY, path=STREAM))).status == 413


async def first_event(server, **options):
    client = await server.connect()
    answer = await client.ask(wire.post(BODY, path=STREAM, **options), has_body=False)
    assert (answer.status, event_in(await client.chunk())["y"]) == (200, 1)
    return client


async def test_http_1_0_gets_no_chunks_and_ends_with_the_connection():
    async with wire.own_server(Talker(1, 2)) as server:
        client = await server.connect()
        answer = await client.ask(wire.post(BODY, {"Connection": "keep-alive"}, STREAM, "1.0"))
        assert answer.headers["connection"] == "close"
        assert [each["y"] for each in answer._replace(body=await client.reader.read()).events] == [
            1,
            2,
        ]


async def test_a_client_that_has_closed_its_half_gets_the_rest():
    async with wire.own_server(Talker(1, go := anyio.Event(), 2)) as server:
        client = await first_event(server)
        client.writer.write_eof()
        assert await client.chunk() == b":\n"
        go.set()
        assert event_in(await client.chunks())["y"] == 2


async def test_a_client_that_leaves_a_silent_model_cancels_it():
    async with wire.own_server(models := Talker(1, anyio.Event())) as server:
        (await first_event(server)).writer.close()
        await until(lambda: models.observed)
        assert (models.observed, models.running, server.budget.used) == ([("m", 499)], 0, 0)


async def test_a_client_that_leaves_an_asgi_server_cancels_the_model():
    app = ProtocolApp(models := Talker(1, anyio.Event()), budget := Budget())
    async with app.lifespan(), anyio.create_task_group() as tasks:
        tasks.start_soon(call, app, STREAM, BODY, (), gone := anyio.Event())
        await until(lambda: models.sent)
        gone.set()
    assert (models.observed, models.running, budget.used) == ([("m", 499)], 0, 0)


async def test_a_client_that_stops_reading_holds_up_its_model_until_the_timeout(clock):
    async with wire.own_server(models := flood(), timeout=5) as server:
        (await server.connect()).writer.write(wire.post(BODY, path=STREAM))
        await until(lambda: models.sent)
        await clock.advance_until(lambda: models.observed)
        assert (models.observed, models.running, server.budget.used) == ([("m", 408)], 0, 0)
        assert models.sent < 1000  # Those are 64 MiB, far more than the sockets hold.


async def test_the_timeouts_do_not_limit_the_time_between_events(clock):
    async with wire.own_server(Talker(1, go := anyio.Event(), 2), timeout=1) as server:
        client = await first_event(server)
        await clock.advance(3)
        go.set()
        assert event_in(await client.chunks())["y"] == 2


@pytest.mark.parametrize("at_once", [False, True])
async def test_a_drain_waits_for_a_stream_or_ends_it_with_an_error(at_once):
    async with wire.own_server(models := Talker(1, go := anyio.Event(), 2)) as server:
        client = await first_event(server)
        server.shutdown.stop(at_once=at_once)
        if not at_once:
            go.set()
        last = {"error": "model 'm': the server is shutting down"} if at_once else {**ABOUT, "y": 2}
        assert event_in(await client.chunks()) == last
        await server.stopped.wait()
        assert models.running == 0
