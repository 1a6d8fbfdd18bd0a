"""Keeps the requests of one sequence in order, on their way through an ensemble.

Otherwise one could overtake another in a step that has no state, ahead of a member that has.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio


@dataclass
class _Line:
    lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    pending: int = 0
    # The numbers of the last request to arrive, and of the last to have its turn.
    arrived: int = 0
    taken: int = 0


class Turns:
    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}

    @asynccontextmanager
    async def taken(self, sequence: Hashable, end: Callable[[], None]) -> AsyncIterator[None]:
        """A request that is cancelled while it waits leaves a gap, where ``end`` is called."""
        line = self._lines.get(sequence) or self._lines.setdefault(sequence, _Line())
        line.arrived = number = line.arrived + 1
        line.pending += 1
        try:
            async with line.lock:
                if number != line.taken + 1:
                    end()
                line.taken = number
                yield
        finally:
            line.pending -= 1
            if not line.pending:
                del self._lines[sequence]
                if line.taken != line.arrived:
                    end()
