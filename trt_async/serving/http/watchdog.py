"""Cancels the requests whose clients have gone, and drops the clients that are too slow.

A deadline needs a timer, and under ASGI a disconnect needs a task. To start and cancel those costs
more than all else that this package does for a request, and most requests are over before they
could matter. So one task, the watchdog, checks them all periodically.

Deadlines alone would let a few stalled clients hold the whole budget until they pass. So a transfer
also has a pace, which is to move as much as it holds every ``PACE`` seconds. One that falls behind
is left alone while there is room, and is dropped once the budget runs short. A burst earns no
credit. Lag is counted in rounds, so that a stall of our own loop is not blamed on a client.
"""

import anyio

from trt_async.serving import clock
from trt_async.serving.budget import Budget
from trt_async.serving.http.exchanges import INFERRING, READING, WAITING, WRITING, Exchange

ROUND = 0.05  # Seconds between checks. A request is watched for a disconnect after one or two.
PACE = 4.0
LONG_LAG = 2.0  # Seconds of lag at which a transfer is dropped, once half of the budget is in use.
SHORT_LAG = 0.25  # The same, once three quarters is in use or a request waits for room.


class Watchdog:
    def __init__(self, budget: Budget, read_timeout: float, write_timeout: float) -> None:
        self._budget = budget
        self._timeouts = {READING: read_timeout, WRITING: write_timeout}
        self._exchanges: set[Exchange] = set()
        self._needed: anyio.Event | None = None

    def add(self, exchange: Exchange) -> None:
        self._exchanges.add(exchange)
        if self._needed is not None:
            self._needed.set()
            self._needed = None

    def remove(self, exchange: Exchange) -> None:
        self._exchanges.remove(exchange)

    async def run(self) -> None:
        while True:
            if not self._exchanges:  # An idle server sleeps.
                self._needed = anyio.Event()
                await self._needed.wait()
            await clock.sleep(ROUND)
            self._check_all()

    def _check_all(self) -> None:
        now, lagging, wanted = clock.now(), [], False
        for exchange in self._exchanges:
            phase = exchange.phase
            if exchange.dropped is not None:
                continue
            if phase is WAITING:
                wanted = True
            elif exchange.since is None:
                exchange.since, exchange.moved, exchange.lag = now, 0, 0.0
            elif phase is INFERRING:
                exchange.watch()
            elif (timeout := self._timeouts.get(phase)) is None:
                continue
            elif now - exchange.since >= timeout:
                exchange.drop(408, f"the body took over {timeout:g} seconds to transfer")
            elif exchange.held:
                earned = PACE * exchange.moved / exchange.held
                exchange.lag, exchange.moved = max(exchange.lag + ROUND - earned, 0), 0
                if exchange.lag >= SHORT_LAG:
                    lagging.append(exchange)
        if lagging:
            self._make_room(lagging, wanted)

    def _make_room(self, lagging: list[Exchange], wanted: bool) -> None:
        used, limit = self._budget.used, self._budget.limit
        for exchange in sorted(lagging, key=lambda each: each.lag * each.held, reverse=True):
            if wanted or used > limit * (0.5 if exchange.lag >= LONG_LAG else 0.75):
                exchange.drop(408, "the body came too slowly, and the server needed its room")
                used -= exchange.held
