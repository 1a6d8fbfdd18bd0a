"""No client makes the HTTP transport hold more than its budget, or hold it for long."""

import contextlib
import gc
import gzip
import json
import tracemalloc

import anyio
import msgspec
import numpy as np
import pytest

from tests.serving.support import JSON_SIZE, Echo, as_json, call, in_binary, model_info
from tests.support import gather, until
from trt_async.serving.budget import Budget
from trt_async.serving.http import watchdog
from trt_async.serving.http.asgi import ProtocolApp

INFER = "/v2/models/m/infer"
MIB = 1 << 20
SMALL = as_json(np.ones((1, 4)))

pytestmark = pytest.mark.usefixtures("clock")


@contextlib.asynccontextmanager
async def served(models, limit=16 * MIB, budget=None, **options):
    budget = budget or Budget(limit)
    before = budget.used
    app = ProtocolApp(models, budget, **options)
    async with app.lifespan(), anyio.create_task_group() as tasks:
        yield app, budget, tasks
        tasks.cancel_scope.cancel()
    assert budget.used == before


def of_size(size):
    """The body and the headers of a request in binary, whose answer is as large."""
    body, head = in_binary(bytes(size), (size // 16, 4), parameters={"binary_data_output": True})
    return body, {JSON_SIZE: head}


async def after(clock, seconds, coroutine):
    """Its result, once so many seconds have passed since it began."""
    with anyio.fail_after(60):
        result, _ = await gather(coroutine, clock.advance(seconds))
    if isinstance(result, Exception):
        raise result
    return result


class Stalled:
    """A client that sends ``body`` and then nothing more, or that reads none of its answer."""

    def __init__(self, body, headers=(), *, finishes=False):
        self.status = self.error = None
        self.over = False
        self._messages = [{"type": "http.request", "body": body, "more_body": not finishes}]
        self._headers = [(k.encode(), str(v).encode()) for k, v in dict(headers).items()]

    async def run(self, app):
        scope = {"type": "http", "method": "POST", "path": INFER, "headers": self._headers}
        await app(scope, self.receive, self.send)
        self.over = True

    async def receive(self):
        return self._messages.pop() if self._messages else await anyio.sleep_forever()

    async def send(self, message):
        if "status" in message:
            self.status, self.headers = message["status"], dict(message["headers"])
        elif self.status != 200:
            self.error = json.loads(message["body"])["error"]
        elif not message.get("more_body"):  # The server has buffered the rest.
            await anyio.sleep_forever()


@pytest.mark.parametrize("headers", [{}, {JSON_SIZE: 0}, {JSON_SIZE: 99}, {JSON_SIZE: 2**40}])
async def test_a_small_model_takes_no_large_body(headers):
    async with served(Echo(max_input_bytes=16)) as (app, _, _):
        answer = await call(app, INFER, bytes(200_000), headers)
    assert answer.status == 413
    assert answer.json["error"].startswith("model 'm': the body is over the limit")


async def test_the_limit_allows_for_every_digit_of_indented_json():
    x = -np.random.default_rng(0).random((10_000, 4)) * 1e-20
    body = json.dumps(json.loads(as_json(x)), indent=4).encode()
    async with served(Echo(max_input_bytes=4 * x.size)) as (app, _, _):
        np.testing.assert_array_equal((await call(app, INFER, body)).y, x.astype(np.float32))


async def test_a_compressed_bomb_is_not_expanded_past_the_limit():
    bomb = gzip.compress(bytes(64 * MIB), 1)
    async with served(Echo(), 1 << 30, max_body=2 * MIB) as (app, _, _):
        tracemalloc.start()
        answer = await call(app, INFER, bomb, {"content-encoding": "gzip"})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (answer.status, peak < 8 * MIB) == (413, True)
    assert "once decompressed" in answer.json["error"]


@pytest.mark.parametrize("form", ["binary", "compressed", "json"])
@pytest.mark.both_loops
async def test_a_request_in_the_queue_holds_its_tensors_and_room_for_its_answer(form):
    models, (body, headers) = Echo(), of_size(MIB)
    if form == "compressed":
        body, headers = gzip.compress(body), {**headers, "content-encoding": "gzip"}
    elif form == "json":
        x = np.zeros((MIB // 16, 4), int)
        body, headers = as_json(x, parameters={"binary_data_output": True}), {}
    models.go = anyio.Event()
    async with served(models) as (app, budget, tasks):
        tasks.start_soon(call, app, INFER, body, headers)
        await until(lambda: models.calls)
        assert 2 * MIB <= budget.used < 2 * MIB + 1000
        models.go.set()
        await until(lambda: not budget.used)


async def test_a_small_request_does_not_run_without_room_for_its_large_answer(clock):
    models = Echo()
    large = model_info({}, {"y": ("f4", (-1, MIB))}).outputs
    models.info = msgspec.structs.replace(models.info, outputs=large)
    async with served(models, budget=Budget(16 * MIB, [0, 6 * MIB])) as (app, _, _):
        assert (await call(app, INFER, *of_size(16))).status == 200
        assert (await after(clock, 1, call(app, INFER, *of_size(48)))).status == 503
    assert len(models.calls) == 1


@pytest.mark.both_loops
async def test_a_full_budget_refuses_large_requests_and_keeps_room_for_smaller_ones(clock):
    budget = Budget(16 * MIB, [0, 14 * MIB])  # The second process holds those.
    async with served(Echo(), budget=budget) as (app, _, _):
        answer = await after(clock, 1, call(app, INFER, *of_size(MIB // 2)))
        assert (answer.status, answer.headers["retry-after"]) == (503, "1")
        assert (await call(app, INFER, *of_size(MIB // 8))).status == 200
        budget.charge(2 * MIB)
        assert (await after(clock, 1, call(app, INFER, SMALL))).status == 503
        for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/m/ready", "/metrics"):
            assert (await call(app, path)).status == 200
        budget.give_back(2 * MIB)


async def test_a_request_that_could_never_fit_is_not_told_to_try_again():
    async with served(models := Echo(), MIB) as (app, _, _):
        assert (await call(app, INFER, as_json(np.zeros((50_000, 4), int)))).status == 413
        answer = await call(app, INFER, *of_size(MIB // 2))
        assert (answer.status, models.calls, models.refusals) == (413, [], ["too-large"] * 2)
        assert "and 524,288 for its answer" in answer.json["error"]
        assert (await call(app, INFER, *of_size(MIB // 2 - 1024))).status == 200


async def test_an_answer_is_compressed_only_if_there_is_room_for_a_second_copy():
    models, (body, headers) = Echo(), of_size(16)
    models.answer = np.zeros(MIB, np.float32)
    for limit, coding in ((9 * MIB, "gzip"), (7 * MIB, None)):
        async with served(models, limit) as (app, _, _):
            answer = await call(app, INFER, body, {**headers, "accept-encoding": "gzip"})
        assert (answer.status, answer.headers.get("content-encoding")) == (200, coding)


async def test_an_answer_that_is_larger_than_expected_is_charged_when_it_exists():
    models, client = Echo(), Stalled(*of_size(MIB), finishes=True)
    small = model_info({}, {"y": ("f4", (-1, 1))}).outputs
    models.info, models.go = msgspec.structs.replace(models.info, outputs=small), anyio.Event()
    models.answer = np.zeros(MIB, np.float32)
    async with served(models) as (app, budget, tasks):
        tasks.start_soon(client.run, app)
        await until(lambda: models.calls)
        assert budget.used < 2 * MIB
        assert models.calls[0].expected.nbytes == MIB // 4
        models.go.set()
        await until(lambda: client.status)
        assert 4 * MIB < budget.used < 4 * MIB + 1000


@pytest.mark.both_loops
async def test_room_goes_to_a_request_that_is_half_done_before_a_large_newcomer(clock):
    models, held = Echo(), [0, 9 * MIB]
    async with served(models, budget=Budget(16 * MIB, held)) as (app, _, tasks):
        tasks.start_soon(call, app, INFER, *of_size(2 * MIB))  # There is no room for its answer.
        await until(lambda: held[0])
        tasks.start_soon(call, app, INFER, *of_size(MIB // 8))
        assert (await call(app, INFER, *of_size(16))).status == 200
        await clock.advance(0.1)
        assert len(models.calls) == 1
        held[1] -= 4 * MIB
        await clock.advance(0.1)
        assert [each.expected.nbytes for each in models.calls] == [16, 2 * MIB, MIB // 8]
        held[1] += 4 * MIB


@pytest.mark.both_loops
async def test_an_overloaded_model_leaves_room_for_another(clock):
    budget = Budget(16 * MIB)
    budget.charge(12 * MIB, "busy")
    async with served(Echo(), budget=budget) as (app, _, _):
        assert (await call(app, INFER, *of_size(MIB // 2))).status == 200
        budget.give_back(12 * MIB, "busy")
        budget.charge(12 * MIB, "m")
        assert (await after(clock, 1, call(app, INFER, SMALL))).status == 503


@pytest.mark.both_loops
async def test_an_upload_is_dropped_at_its_deadline(clock):
    models, client = Echo(), Stalled(b"{")
    async with served(models, read_timeout=3) as (app, budget, tasks):
        tasks.start_soon(client.run, app)
        await clock.advance(2.9)
        assert client.status is None
        await clock.advance(0.3)
        await until(lambda: client.over)
        assert (client.status, client.headers[b"connection"], budget.used) == (408, b"close", 0)
    assert client.error == "model 'm': the body took over 3 seconds to transfer"
    assert (models.observed, models.refusals) == ([("m", 408)], ["too-slow"])


@pytest.mark.both_loops
async def test_an_answer_is_held_until_it_is_read_or_its_deadline_passes(clock):
    client = Stalled(*of_size(MIB), finishes=True)
    async with served(Echo(), write_timeout=3) as (app, budget, tasks):
        tasks.start_soon(client.run, app)
        await until(lambda: client.status)
        await clock.advance(2.9)
        assert MIB < budget.used < MIB + 1000
        await clock.advance(0.3)
        await until(lambda: client.over)
        assert (client.status, budget.used) == (200, 0)


@pytest.mark.parametrize("ending", ["upload", "reader", "refusal"])
@pytest.mark.both_loops
async def test_memory_comes_back_with_the_budget_and_waits_for_no_collector(clock, ending):
    models = Echo()
    async with served(models, read_timeout=1, write_timeout=1) as (app, _, _):
        gc.disable()
        tracemalloc.start()
        try:
            body = of_size(2 * MIB) if ending == "reader" else (bytes(2 * MIB),)
            client = Stalled(*body, finishes=ending != "upload")
            del body
            await after(clock, 2, client.run(app))
            models.calls.clear()
            await anyio.lowlevel.checkpoint()
            assert tracemalloc.get_traced_memory()[0] < MIB
        finally:
            tracemalloc.stop()
            gc.enable()


@pytest.mark.both_loops
async def test_neither_deadline_counts_the_time_in_the_queue(clock):
    models = Echo()
    models.go = anyio.Event()
    async with served(models, read_timeout=1, write_timeout=1) as (app, _, tasks):
        tasks.start_soon(call, app, INFER, SMALL)
        await until(lambda: models.calls)
        await clock.advance(2)
        models.go.set()
        await until(lambda: ("m", 200) in models.observed)


@pytest.mark.parametrize("reading", [False, True], ids=["uploads", "readers"])
@pytest.mark.both_loops
async def test_stalled_clients_make_way_for_one_that_needs_their_room(clock, reading):
    clients = [Stalled(*of_size(MIB), finishes=reading) for _ in range(7)]
    async with served(Echo()) as (app, budget, tasks):
        for client in clients:
            tasks.start_soon(client.run, app)
        await until(lambda: budget.used > 7 * MIB)
        await clock.advance(2 * watchdog.LONG_LAG)
        assert not any(client.over for client in clients)
        assert (await after(clock, 1, call(app, INFER, *of_size(5 * MIB)))).status == 200
        assert any(client.over for client in clients)


@pytest.mark.both_loops
async def test_for_another_process_the_largest_laggards_are_dropped_until_half_is_free(clock):
    small, large = Stalled(bytes(MIB)), Stalled(bytes(6 * MIB))
    held = [0, 0]
    async with served(Echo(), budget=Budget(16 * MIB, held)) as (app, _, tasks):
        tasks.start_soon(small.run, app)
        tasks.start_soon(large.run, app)
        await until(lambda: held[0] == 7 * MIB)
        held[1] = 2 * MIB
        await clock.advance(2 * watchdog.LONG_LAG)
        await until(lambda: large.over)
        assert (large.status, small.over, held[0]) == (408, False, MIB)
        held[1] = 0


@pytest.mark.both_loops
async def test_an_upload_that_keeps_its_pace_is_not_dropped_however_short_the_budget(clock):
    body, headers = of_size(MIB)
    client = Stalled(b"", headers)
    chunks = [body[start : start + 32768] for start in range(0, len(body), 32768)]

    async def receive():
        await clock.sleep(watchdog.ROUND)
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    client.receive = receive
    async with served(Echo(), budget=Budget(64 * MIB, [0, 50 * MIB])) as (app, _, tasks):
        tasks.start_soon(client.run, app)
        await clock.advance_until(lambda: client.status)
    assert client.status == 200
