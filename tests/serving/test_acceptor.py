"""How a front end takes its turn at a shared listener, and how many connections it takes."""

import asyncio
import os
import socket

import pytest

from tests.serving.support import Echo
from tests.serving.wire import LIVE, own_server
from tests.support import until
from trt_async.serving.frontends import counters
from trt_async.serving.frontends.acceptor import Acceptor


async def test_a_connection_that_ends_in_a_drain_does_not_resume_a_paused_acceptor():
    shared = counters.Counters(file := counters.new_file(2))
    os.close(file)
    shared.connections[0] = shared.turns[1] = 1  # So it is the other's turn.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        acceptor = Acceptor(listener, socket.socket.close, shared, 0)
        with socket.create_connection(listener.getsockname()):
            while shared.turns[0] == 1:
                await asyncio.sleep(0)
        acceptor.close()
    acceptor.wake()
    assert shared.turns[0] == 0


async def test_other_front_ends_connections_count_towards_the_limit():
    shared = counters.Counters(file := counters.new_file(2))
    os.close(file)
    shared.connections[1], adopted = 3, []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        acceptor = Acceptor(listener, adopted.append, shared, 0, 3)
        with socket.create_connection(listener.getsockname()):
            await until(lambda: shared.turns[0] > 1)
            assert not adopted
            shared.connections[1] = 2
            await until(lambda: adopted)
        acceptor.close()
    adopted[0].close()


@pytest.mark.parametrize("ending", ["a close", "a drain"])
async def test_connections_beyond_what_the_budget_allows_wait(monkeypatch, ending):
    monkeypatch.setattr("trt_async.serving.frontends.http._ALWAYS_ALLOWED", 1)
    async with own_server(Echo(), budget=2 * (64 << 10)) as server:
        first, second, third = [await server.connect() for _ in range(3)]
        waiting = asyncio.create_task(third.ask(LIVE))
        for _ in range(20):
            assert (await first.ask(LIVE)).status == (await second.ask(LIVE)).status == 200
        assert not waiting.done()
        if ending == "a close":
            first.writer.close()
        else:
            server.shutdown.stop(at_once=False)
        assert (await waiting).status == 200
