"""Takes connections from a listener, which several front ends may share.

The kernel would give a whole burst to whichever front end woke first, and a connection that is kept
alive stays where it lands. So a front end accepts only while no other has fewer connections. A
front end that is too busy to take its turn, or is stopped, is skipped until it next polls.
"""

import asyncio
import socket
from collections.abc import Callable
from math import inf

from trt_async.serving.frontends.counters import Counters
from trt_async.serving.frontends.listeners import BACKLOG

_PAUSE = 0.001  # Seconds for which a front end leaves the listener to the others.
_PATIENCE = 100  # After this many pauses, a front end that has not accepted is skipped.
_RETRY = 0.1  # Seconds until the next try, when the server is full or descriptors have run out.


class Acceptor:
    """``adopt`` is given each connection, and keeps this front end's count up to date.

    While all front ends together have ``most`` connections, further ones wait in the backlog.
    """

    def __init__(
        self,
        listener: socket.socket,
        adopt: Callable[[socket.socket], None],
        counters: Counters,
        index: int,
        most: float = inf,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._adopt = adopt
        self._counters = counters
        self._index = index
        self._most = most
        self._timer: asyncio.TimerHandle | None = None
        # The other front end's index, and its count of turns.
        self._waiting_for: tuple[int, int] | None = None
        self._pauses = 0
        self._watch()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._loop.remove_reader(self._listener)
        self._counters.turns[self._index] = 0

    def wake(self) -> None:
        """A connection has ended, so it may be our turn."""
        if self._timer and self._waiting_for:
            self._timer.cancel()
            self._watch()

    def _watch(self) -> None:
        self._timer = None
        self._counters.turns[self._index] = self._counters.turns[self._index] or 1
        self._loop.add_reader(self._listener, self._on_readable)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener)
        self._timer = self._loop.call_later(seconds, self._watch)

    def _on_readable(self) -> None:
        self._counters.turns[self._index] += 1
        while self._is_our_turn():
            if sum(self._counters.connections) >= self._most:
                self._pause(_RETRY)
                return
            try:
                self._adopt(self._listener.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self._pause(_RETRY)
                return
        self._pause(_PAUSE)

    def _is_our_turn(self) -> bool:
        counts, turns = self._counters.connections, self._counters.turns
        fewest, other = min((n, i) for i, n in enumerate(counts) if turns[i] or i == self._index)
        if counts[self._index] <= fewest + fewest // 8:
            self._waiting_for = None
            return True
        if self._waiting_for != (other, turns[other]):
            self._waiting_for, self._pauses = (other, turns[other]), 0
        self._pauses += 1
        if self._pauses > _PATIENCE:
            turns[other] = 0
        return False


def accept_backlog(listener: socket.socket, adopt: Callable[[socket.socket], None]) -> None:
    """To close a listener resets the connections that wait in it, so take those first."""
    for _ in range(BACKLOG + 1):
        try:
            adopt(listener.accept()[0])
        except ConnectionAbortedError:
            continue
        except OSError:
            return
