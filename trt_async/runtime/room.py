"""What gives way, among all the engines of a harness, when a request or a load lacks memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING

from trt_async.errors import Error
from trt_async.runtime.loop import Loop

if TYPE_CHECKING:
    from trt_async.runtime.fleet import Fleet


class Room:
    """Lives on the loop. Memory is given back on workers, so whoever asks must wait to retry."""

    def __init__(self, loop: Loop) -> None:
        self.fleets: list[Fleet] = []  # Of the open engines.
        self.claims = 0  # By loads. Meanwhile no engine adds a lane.
        self._loop = loop
        self._changed_at = 0.0
        self._waiting: list[Callable[[], object]] = []
        self.take_lanes = loop.defer_ctrl_c(self._take_lanes)

    def make(
        self, asker: "Fleet", error: Error, tried: float, wanted: float, then: Callable[[], object]
    ) -> bool:
        """For a job that started at ``tried``. False if there is nothing left to give up.

        Spare lanes go first, then graphs, then the buffers of the other engines. Those are back
        with their next request, so each engine gives them up only once since ``wanted``.
        """
        worth_a_try = (
            self.take_lanes(error)
            or self._changed_at > tried
            or any(fleet.give_up_graphs(error) for fleet in (asker, *self.fleets))
            or any(fleet.give_up_buffers(wanted) for fleet in self.fleets if fleet is not asker)
        )
        if worth_a_try:
            self.once_settled(then)
        return worth_a_try

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep what is given up free, for a load that may first build for minutes."""
        self.claims += 1
        try:
            yield
        finally:
            self.claims -= 1

    def once_settled(self, then: Callable[[], object]) -> None:
        self._waiting.append(then)
        if self._settled:
            self.wake()

    def changed(self) -> None:
        """Something has been given back, or has ended its opening."""
        self._changed_at = perf_counter()
        if self._waiting and self._settled:
            self.wake()

    def wake(self) -> None:
        while self._waiting:
            self._loop.soon(self._waiting.pop(0))

    @property
    def _settled(self) -> bool:
        return all(fleet.settled for fleet in self.fleets)

    def _take_lanes(self, error: Error) -> bool:
        """Every engine's spare ones. True if there is now something to wait for."""
        for fleet in self.fleets:
            fleet.give_up_lanes(error)
        return not self._settled
