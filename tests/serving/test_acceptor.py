"""How a front end takes its turn at a shared listener."""

import asyncio
import os
import socket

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
