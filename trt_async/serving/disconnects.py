"""Cancels the requests whose clients have gone.

ASGI tells of a disconnect only to a task that waits in ``receive``. To start and cancel one costs
more than all else that this package does for a request, and most requests are over before it
could matter. So one patrol looks round now and then, and gives a listener to those that linger.
"""

import contextlib
from collections.abc import Awaitable
from typing import TypeVar

import anyio
from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")

PATIENCE = 0.05  # A request gets its listener after between one and two of these, in seconds.


class Patrol:
    def __init__(self) -> None:
        self._unheard: dict[anyio.CancelScope, Receive] = {}
        self._listeners: dict[anyio.CancelScope, anyio.CancelScope] = {}
        self._needed = anyio.Event()

    async def guard(self, work: Awaitable[T], receive: Receive) -> T:
        """Await ``work``, or raise ``ClientDisconnect``. The body must have been read."""
        with anyio.CancelScope() as request:
            self._unheard[request] = receive
            self._needed.set()
            try:
                return await work
            finally:
                if self._unheard.pop(request, None) is None:
                    self._listeners.pop(request).cancel()
        raise ClientDisconnect

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                if not self._unheard:  # An idle server sleeps.
                    self._needed = anyio.Event()
                    await self._needed.wait()
                earlier = list(self._unheard)
                await anyio.sleep(PATIENCE)
                for request in earlier:
                    if receive := self._unheard.pop(request, None):
                        listener = self._listeners[request] = anyio.CancelScope()
                        tasks.start_soon(_listen, listener, receive, request)


async def _listen(own: anyio.CancelScope, receive: Receive, request: anyio.CancelScope) -> None:
    # One middleware's broken receive must not end the patrol, and with it the app.
    with own, contextlib.suppress(Exception):
        if (await receive())["type"] == "http.disconnect":
            request.cancel()
