"""A request that is dropped while an application's own code has it, in ``receive`` or around us."""

import asyncio
import contextlib

import anyio
import pytest
from anyio.lowlevel import checkpoint

from tests.serving.support import Echo
from tests.support import until
from trt_async.serving.budget import Budget
from trt_async.serving.http.asgi import ProtocolApp

SCOPE = {"type": "http", "method": "POST", "path": "/v2/models/m/infer", "headers": []}
PIECE = {"type": "http.request", "body": b" ", "more_body": True}


@pytest.fixture
async def app():
    app = ProtocolApp(Echo(), Budget())
    async with app.lifespan():
        yield app


async def status_of(app, receive):
    sent = []

    async def send(message):
        sent.append(message)

    await app({**SCOPE}, receive, send)
    return sent[0]["status"]


async def open_exchange(app):
    await until(lambda: app._service._watchdog._exchanges)
    (exchange,) = app._service._watchdog._exchanges
    return exchange


@pytest.mark.both_loops
async def test_a_drop_respects_a_middlewares_shield(app):
    finished = []

    async def receive():
        await checkpoint()
        with anyio.CancelScope(shield=True):
            (await open_exchange(app)).drop(408, "too slow")
            await checkpoint()
            finished.append(True)
        return PIECE

    assert (await status_of(app, receive), finished) == (408, [True])


@pytest.mark.both_loops
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("wait", [anyio.sleep_forever, checkpoint])
async def test_a_cancellation_that_comes_with_a_drop_stays_its_owners(app, order, wait):
    outer, ended = anyio.CancelScope(), []

    async def receive():
        while True:
            await wait()

    async def ask():
        with outer:
            await status_of(app, receive)
            await checkpoint()
        ended.append(outer.cancelled_caught)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask)
        exchange = await open_exchange(app)
        for cancel in [outer.cancel, lambda: exchange.drop(408, "too slow")][::order]:
            cancel()
    assert ended == [True]


async def test_a_task_that_has_outlived_a_cancellation_still_sends_the_refusal(app):
    async def receive():
        (await open_exchange(app)).drop(408, "too slow")
        await anyio.sleep_forever()

    async def ask():
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        return await status_of(app, receive)

    await asyncio.wait([task := asyncio.create_task(ask())])
    assert not task.cancelled()
    assert task.result() == 408
