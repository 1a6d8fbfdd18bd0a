"""A decoupled model's responses to one request, on their way from the engine's process.

The engine's process sends each at once, and then holds the model up while more than a window of
them is unacknowledged. The front end acknowledges half a window at a time, as its client takes
them. So a model that keeps pace with its reader never waits for a round trip.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from trt_async.errors import Error
from trt_async.serving.budget import Budget
from trt_async.serving.frontends.messages import Failure, Responded
from trt_async.serving.frontends.packing import unpack
from trt_async.serving.interface import RESPONSE_OVERHEAD, RESPONSE_WINDOW, Answer, Respond


def cost_of(response: Responded) -> int:
    if response.failure:
        return RESPONSE_OVERHEAD + len(response.failure.text)
    texts = [len(name) + len(str(value)) for name, value in (response.parameters or {}).items()]
    return RESPONSE_OVERHEAD + sum(texts) + sum([len(data) for *_, data in response.outputs])


class Window:
    """The end in the engine's process."""

    def __init__(self) -> None:
        self._unacknowledged = 0
        self._acknowledged = asyncio.Event()

    async def sent(self, response: Responded) -> None:
        """Return once there is room for another."""
        self._unacknowledged += cost_of(response)
        while self._unacknowledged > RESPONSE_WINDOW:
            self._acknowledged.clear()
            await self._acknowledged.wait()

    def acknowledge(self, size: int) -> None:
        self._unacknowledged -= size
        self._acknowledged.set()

    def close(self) -> None:
        """Nobody will acknowledge any more, and another task may still be waiting in ``sent``."""
        self.acknowledge(self._unacknowledged)


class Inbox:
    """The end in the front end. The request has room for a window, and this counts any more."""

    def __init__(self, budget: Budget, model: str) -> None:
        self._budget = budget
        self._model = model
        self._responses: deque[tuple[Responded, int]] = deque()
        self._held = 0
        self._changed = asyncio.Event()
        self._is_closed = False

    def put(self, response: Responded) -> None:
        if not self._is_closed:
            self._responses.append((response, cost := cost_of(response)))
            self._hold(self._held + cost)
            self._changed.set()

    async def pass_on(
        self,
        respond: Respond,
        acknowledge: Callable[[int], None],
        reply: asyncio.Future[Answer | Failure],
    ) -> None:
        """Return once the reply has come, and each response before it has been passed on."""
        reply.add_done_callback(lambda _: self._changed.set())
        taken = 0
        try:
            while self._responses or not reply.done():
                if not self._responses:
                    self._changed.clear()
                    await self._changed.wait()
                    continue
                response, cost = self._responses.popleft()
                await respond(_opened(response))
                del response
                self._hold(self._held - cost)
                if 2 * (taken := taken + cost) >= RESPONSE_WINDOW:
                    acknowledge(taken)
                    taken = 0
        finally:
            self._is_closed = True
            self._responses.clear()
            self._hold(0)

    def _hold(self, size: int) -> None:
        change = max(size, RESPONSE_WINDOW) - max(self._held, RESPONSE_WINDOW)
        self._budget.charge(change, self._model)
        self._held = size


def _opened(response: Responded) -> Answer | Error:
    if response.failure:
        return response.failure.error()
    return Answer(response.version, unpack(response.outputs), response.labels, response.parameters)
