"""An engine's lanes: which are idle, when there should be more, and their chores."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from trt_async.errors import CallbackError, Closed, Error
from trt_async.events import Declined
from trt_async.execution.device import Resources
from trt_async.execution.lane import Lane
from trt_async.execution.options import Options
from trt_async.execution.replica import Holding
from trt_async.owners.journal import scrub
from trt_async.runtime.graphs import Backoff, GraphPolicy
from trt_async.runtime.loop import Outcome, Then
from trt_async.runtime.requests import Request
from trt_async.runtime.room import Shortage
from trt_async.tensors.layout import Layout


class Fleet:
    """Lives on the loop. ``on_idle`` is called whenever a chore has given a lane back."""

    def __init__(
        self,
        shared: Resources,
        holding: Holding,
        options: Options,
        on_idle: Callable[[], None],
    ) -> None:
        self._shared = shared
        self._loaded = holding.loaded
        lanes = holding.lanes
        self._on_idle = on_idle
        self.lanes = lanes  # Whose workers teardown must join, those on their way in or out too.
        self.open = lanes.copy()
        self.idle = lanes.copy()
        self.capturing = False
        self.stopped = False
        #: What a callback raised during a chore, which no task was awaiting.
        self.unclaimed: CallbackError | None = None
        self._most_lanes, graphs = options.most_lanes, options.most_graphs
        self._opening: Outcome | None = None
        self._backoff = Backoff()
        self._paused = False  # While room is made, free lanes are parked, and take no job.
        self._parked: list[Lane] = []
        self._shedding = 0
        self._declined: set[tuple[str, str]] = set()
        if reason := self._why_no_graphs():
            self._decline("graph", reason)
            graphs = 0
        self.graphs = GraphPolicy(graphs, partial(self._decline, "graph"))

    def lease(self, layout: Layout) -> Lane:
        """An idle lane: the most recent that has the layout's graph, else the most recent."""
        idle, key = self.idle, layout.key
        if key not in idle[-1].replays:
            for index in range(len(idle) - 2, -1, -1):
                if key in idle[index].replays:
                    return idle.pop(index)
        return idle.pop()

    def release(self, lane: Lane) -> None:
        while lane.chores and self.stopped:
            lane.chores.popleft()[1](Closed("the engine is closed"))
        if lane not in self.open:
            self._retire(lane)
        elif lane.chores:
            chore, then = lane.chores.popleft()
            self._shared.loop.offload(lane.worker, chore, partial(self._chore_over, lane, then))
        else:
            (self._parked if self._paused else self.idle).append(lane)

    def assign(self, lane: Lane, chore: Callable[[], object], then: Then) -> None:
        """Run a chore on a lane's worker, as soon as the lane is free."""
        if lane not in self.open:
            then(None)
            return
        lane.chores.append((chore, then))
        self._rouse(lane)

    def consider_capture(self, lane: Lane, layout: Layout, then: Then | None = None) -> None:
        """For a lane that has just run a layout with no graph, and has not been released.

        Its requests have their answers already. Only one lane at a time is spared for this.
        """
        if self.graphs.wants(layout, expected=then is not None) and (then or not self.capturing):
            self.capturing = True
            captured = partial(self._captured, layout, then)
            lane.chores.appendleft((partial(lane.capture, layout), captured))
        elif then:
            then(None)

    @property
    def may_grow(self) -> bool:
        full = len(self.open) >= self._most_lanes or self._shared.room.claims
        return not (full or self._opening or self.stopped) and self._backoff.over

    def grow(self) -> Outcome | None:
        """Start to open one more lane, if that is allowed now. Return the opening in progress."""
        if not self.may_grow:
            return self._opening
        try:
            lane = Lane(self._shared, self._loaded)
        except RuntimeError as error:  # The process may have no more threads.
            self._backoff.refused()
            self._decline("lane", str(error))
            return None
        self._opening = Outcome()
        self.lanes.append(lane)
        opening = partial(lane.open, like=self.open[0])
        self._shared.loop.offload(lane.worker, opening, partial(self._opened, lane))
        return self._opening

    def raise_unclaimed(self) -> None:
        error, self.unclaimed = self.unclaimed, None
        if error is not None:
            raise error

    @property
    def settled(self) -> bool:
        """Nothing is on its way in or out. A fleet that has stopped is on its way out."""
        return len(self.lanes) == len(self.open) and not (self._shedding or self.stopped)

    def make_room(self, lane: Lane, error: Error, tried: float, requests: list[Request]) -> bool:
        """Take back a lane whose job could not get memory, and have something optional go.

        False if there is nothing left to give up, and so no point in trying the job again.
        """
        room, first, worth_a_try = self._shared.room, requests[0], True
        self._backoff.refused()
        if self.open != [lane]:
            self._dismiss(lane, error)
        else:
            first.shortage = first.shortage or Shortage(self, room.fleets)
            if worth_a_try := room.make(first.shortage, error, tried, batch=len(requests) > 1):
                self._paused = True
                room.once_settled(self._resume)
        self.release(lane)
        return worth_a_try

    def give_up_lanes(self, error: Error) -> None:
        """All but the one whose buffers are the likeliest to fit whatever comes."""
        kept = max(self.open, key=lambda lane: lane.transfers.device_in.size)
        for lane in [lane for lane in self.open if lane is not kept and not self.stopped]:
            self._backoff.refused()
            self._dismiss(lane, error)

    def give_up_graphs(self, error: Error) -> bool:
        if will := not self.stopped and bool(self.open[0].replays):
            self.graphs.failed(None, error)
            self._shed()
        return will

    def give_up_buffers(self) -> bool:
        if will := not self.stopped and self.open[0].laden:
            self._shed()
        return will

    def _shed(self) -> None:
        (lane,) = self.open
        self._shedding += 1
        self.assign(lane, lane.shed, self._has_shed)

    def _has_shed(self, error: Error | None) -> None:
        self._shedding -= 1
        self._shared.room.changed()

    def _resume(self) -> None:
        self._paused = False
        while self._parked:
            self.release(self._parked.pop())
        self._on_idle()

    def _rouse(self, lane: Lane) -> None:
        """Have ``release`` look at a lane now, if it is free. A busy one gets there anyway."""
        for free in (self.idle, self._parked):
            if lane in free:
                free.remove(lane)
                self.release(lane)
                return

    def _dismiss(self, lane: Lane, error: Error) -> None:
        self._decline("lane", str(error))
        if lane in self.open:
            self.open.remove(lane)
            self._rouse(lane)

    def _retire(self, lane: Lane) -> None:
        while lane.chores:
            lane.chores.popleft()[1](None)
        self._shared.loop.offload(lane.worker, lane.close, partial(self._retired, lane))

    def _retired(self, lane: Lane, error: Error | None) -> None:
        if not self.stopped:  # Otherwise teardown has the list.
            lane.worker.stop()
            self.lanes.remove(lane)
        self._shared.room.changed()
        self._on_idle()

    def _opened(self, lane: Lane, error: Error | None) -> None:
        opening, self._opening = self._opening, None
        assert opening is not None
        if error is None:
            self.open.append(lane)
            self.idle.insert(0, lane)
        else:
            self._backoff.refused()
            self._dismiss(lane, self._kept(self._shared.note(error)))
            self._retire(lane)
        opening()
        self._shared.room.changed()
        self._on_idle()

    def _captured(self, layout: Layout, then: Then | None, error: Error | None) -> None:
        self.capturing = False
        if error is not None and not self.stopped:
            self.graphs.failed(layout.key, self._kept(error))
        if then:
            then(None)

    def _chore_over(self, lane: Lane, then: Then, error: Error | None) -> None:
        then(error and self._shared.note(error))
        self.release(lane)
        self._on_idle()

    def _kept(self, error: Error) -> Error:
        if isinstance(error, CallbackError):
            self.unclaimed = error
        return error

    def _decline(self, what: Literal["graph", "lane"], reason: str) -> None:
        if (what, reason) not in self._declined:
            if len(self._declined) > 256:
                self._declined.clear()
            self._declined.add((what, reason))
            self._shared.journal.emit(Declined(self._loaded.engine, what, scrub(reason)))

    def _why_no_graphs(self) -> str | None:
        if self._loaded.debug is not None:
            return "a replay would deliver no debug tensors"
        return "a replay would report no layer times" if self._loaded.profile else None
