"""What gives way, among all the engines of a harness, when something cannot get memory."""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import TYPE_CHECKING, TypeVar

from trt_async.errors import Error, OutOfMemory
from trt_async.runtime.loop import Loop, Outcome

if TYPE_CHECKING:
    from trt_async.runtime.fleet import Fleet

T = TypeVar("T")


class Shortage:
    """What is left to try for one request. All of it runs out, so a hopeless request ends."""

    def __init__(self, own: "Fleet", fleets: list["Fleet"]) -> None:
        others = [fleet for fleet in fleets if fleet is not own]
        self.patience = 8  # For retries in the hope that spare lanes, or anything else, have gone.
        self.graphs = iter([own, *others])
        self.buffers = iter([*others, own])


class Room:
    """Lives on the loop. Memory is given back on workers, so whoever asks must wait to retry."""

    def __init__(self, loop: Loop) -> None:
        self.fleets: list[Fleet] = []  # Of the open engines.
        self.claims = 0  # While there are any, no engine adds a lane.
        self._loop = loop
        self._changed_at = 0.0
        self._waiting: list[Callable[[], object]] = []
        self.insist = loop.defer_ctrl_c(self._insist)

    def make(self, shortage: Shortage, error: Error, tried: float, *, batch: bool) -> bool:
        """For a job that started at ``tried``. False if there is nothing left to give up."""
        if (self._take_lanes(error) or self._changed_at > tried) and shortage.patience:
            shortage.patience -= 1
            return True
        if any(fleet.give_up_graphs(error) for fleet in shortage.graphs):
            return True
        # A batch can be split instead.
        return not batch and any(fleet.give_up_buffers() for fleet in shortage.buffers)

    async def _insist(self, attempt: Callable[[], Awaitable[T]], check: Callable[[], None]) -> T:
        """For a load or a warm-up, which gets spare lanes alone: requests may need the rest.

        ``check`` raises if there is no more reason to go on.
        """
        tried = perf_counter()
        try:
            return await attempt()
        except OutOfMemory as error:
            check()
            if error.vetoed or not (self._take_lanes(error) or self._changed_at > tried):
                raise
            self.claims += 1  # A load may build for minutes before it allocates.
            try:
                while self._take_lanes(error):  # Also those that were being opened.
                    self.once_settled(settled := Outcome())
                    await settled.wait()
                    check()
                return await attempt()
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
        """Leave every engine with one. True if there is now something to wait for."""
        for fleet in self.fleets:
            fleet.give_up_lanes(error)
        return not self._settled
