"""A front end's process. It starts with the signals blocked, and stops when the engine says so."""

import asyncio
import gc
import importlib
import socket
import sys
from collections.abc import Callable
from functools import partial

import anyio
import msgspec

from trt_async.errors import Error
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import messages, transports
from trt_async.serving.frontends.counters import Counters
from trt_async.serving.frontends.process_settings import new_loop, tune_process
from trt_async.serving.frontends.proxy import Proxy
from trt_async.serving.frontends.settings import Endpoints, Launch
from trt_async.serving.frontends.shutdown import Shutdown
from trt_async.serving.heap import TRIM_INTERVAL


async def main(launch: Launch) -> None:
    counters, shutdown = Counters(launch.counters), Shutdown()
    budget = Budget(launch.settings.budget, counters.held, launch.index, counters.reserved)
    files = socket.socket(fileno=launch.arena)
    files.setblocking(False)
    proxy = Proxy(files, budget, counters.spare, launch.index, shutdown.stop)
    channel = socket.socket(fileno=launch.channel)
    await asyncio.get_running_loop().create_unix_connection(lambda: proxy, sock=channel)
    endpoints = Endpoints(
        socket.socket(fileno=launch.http),
        None if launch.metrics is None else socket.socket(fileno=launch.metrics),
        launch.grpc,
    )

    async def every(seconds: float, chore: Callable[[], None]) -> None:
        while True:
            await anyio.sleep(seconds)
            chore()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(every, 1, proxy.send_observed)
        tasks.start_soon(every, TRIM_INTERVAL, proxy.arena.trim)
        if await proxy.told_to_listen:
            listening = partial(proxy.send, messages.Listening())
            shared = (counters, launch.index) if len(counters.held) > 1 else None
            try:
                await transports.serve(
                    proxy, budget, endpoints, launch.settings, shutdown, listening, shared
                )
            except Error as error:
                proxy.send(messages.CannotListen(str(error)))
                await proxy.closed.wait()
        tasks.cancel_scope.cancel()
    proxy.close()


if __name__ == "__main__":
    given = msgspec.json.decode(sys.stdin.buffer.read(), type=Launch)
    if given.grpc:  # Now, while the models load.
        importlib.import_module("trt_async.serving.grpc")
    tune_process(handles_bodies=True)
    gc.freeze()
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main(given))
