"""Chooses whose weights are on the GPU, when those of all the engines do not fit.

The scheduler does not know how much memory is free. It learns of a shortage from a refusal, which
says how many bytes were lacking. Whoever was refused then has a *claim*: a ceiling on the bytes of
weights that may be resident. Weights are paged out until it is met, and no others may pass it until
the claim ends, so the room is not taken by somebody else. These hold between any two calls:

- With no claim, nothing moves. One engine's memory is mapped or given up at a time, so a refusal
  says exactly what was resident. The copies of those that have their memory go on meanwhile.
- Claims are met one at a time: the most urgent first, and equals in the order that they began.
- An engine is paged out only when it has no batch or task on the GPU.
- An engine that has been given room starts the requests that were waiting then before it is paged
  out, unless a more urgent request needs the room. It never gives way to a less urgent one.
- Each refusal lowers its claim's ceiling, down to the engine's own weights. So retries end.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from math import inf
from typing import Any

from trt_async.errors import Error, OutOfMemory, copy_of
from trt_async.scheduling.actions import Action, Notify, Page, Task, TaskKind
from trt_async.scheduling.graphs import Backoff
from trt_async.scheduling.memory import MemoryPolicy, Shortage
from trt_async.scheduling.residence import PendingTask, Residence
from trt_async.scheduling.states import Move, WeightsState

_FOR_GRAPH = (TaskKind.SAMPLE, TaskKind.CAPTURE)


class Need(StrEnum):
    """What a claim is for."""

    WEIGHTS = auto()  # Those of an engine that is paged out, and has been given work.
    BATCH = auto()
    GRAPH = auto()  # Or a warm-up.
    LOAD = auto()


@dataclass(slots=True, eq=False)
class Claim:
    need: Need
    engine: Residence | None  # A load has none.
    since: float
    ceiling: float = inf
    granted: bool = False  # Its ceiling has been met, and its holder told to try again.
    settling: bool = False  # It also waits for the tasks that are freeing other memory.
    waiter: Any = None  # A load's.
    awaits_load: bool = False  # What that has taken will be freed, or can then be paged out.
    shortage: Shortage | None = None  # For weights that do not fit, with no others resident.


class Paging:
    def __init__(self, memory: MemoryPolicy, actions: list[Action]) -> None:
        self.engines: list[Residence] = []  # Those that can be paged.
        self.claims: dict[tuple[Need, object], Claim] = {}  # By need and holder.
        self._memory = memory
        self._actions = actions
        self._moving: Residence | None = None
        self._leaving: Residence | None = None  # It starts nothing, so that it will fall idle.

    @property
    def is_busy(self) -> bool:
        """If so, call ``review`` after every event."""
        return bool(self.claims or self._leaving)

    def remove(self, engine: Residence) -> None:
        if engine in self.engines:
            self.engines.remove(engine)
        if self._moving is engine:  # After an interrupt, the move may never have been made.
            self._moving = None
        if self._leaving is engine:
            self._leaving = None
        self._release_all(engine)

    # Claims

    def want(self, engine: Residence, now: float) -> None:
        """An engine that is not resident has been given work."""
        if (key := (Need.WEIGHTS, engine)) not in self.claims:
            self.claims[key] = Claim(Need.WEIGHTS, engine, now)

    def claim(self, need: Need, engine: Residence, error: OutOfMemory, since: float) -> bool:
        """Make room for a batch or a graph that has waited ``since`` then, if that can help."""
        if self.is_short(need, engine):
            return True
        claim = self.claims.get((need, engine)) or Claim(need, engine, since)
        if helps := self._lower(claim, self._resident_bytes(), error):
            self.claims[need, engine] = claim
        return helps

    def claim_for_task(self, engine: Residence, task: Task, error: OutOfMemory, now: float) -> bool:
        """A graph can be done without, so it displaces weights only if they do not all fit anyway.

        If this returns True, any warm-up begins again once there is room.
        """
        is_paging = any(each.state is WeightsState.PAGED_OUT for each in self.engines)
        may_page = task.kind is TaskKind.WARM or (task.kind in _FOR_GRAPH and is_paging)
        since = task.example.arrived if task.example else now
        if (
            not may_page
            or engine.instances.stopped
            or not self.claim(Need.GRAPH, engine, error, since)
        ):
            return False
        for waiter in task.waiters:
            assert task.bucket is not None
            assert task.example is not None
            begin = partial(engine.instances.warm, task.instance, task.bucket, task.example, waiter)
            engine.pending.append(PendingTask(begin, waiter))
        return True

    def task_ended(self, engine: Residence, task: Task, error: Error | None, now: float) -> None:
        if task.kind in _FOR_GRAPH and error:
            is_over = task.example is None  # A warm-up goes on without its graph.
        else:
            is_over = task.kind in (TaskKind.CAPTURE, TaskKind.WARM)
        if is_over:
            self.release(Need.GRAPH, engine)
            if engine.is_resident:
                engine.begin_pending(now)

    def claim_for_load(self, load: object, waiter: Any, error: OutOfMemory, now: float) -> None:
        """Tell the waiter when to try again or, if paging cannot help, give it the error back."""
        claim = self.claims.get((Need.LOAD, load)) or Claim(Need.LOAD, None, now)
        if self.engines and not error.vetoed and self._memory.close_spares(error, now):
            claim.granted, claim.settling = False, True
        elif not self._lower(claim, self._resident_bytes(), error):
            self._actions.append(Notify(waiter, error))
            return
        claim.waiter, self.claims[Need.LOAD, load] = waiter, claim

    def await_load(self, engine: Residence, since: float) -> bool:
        """For a batch that nothing else has helped. Return whether it is to wait for a load."""
        if self._memory.loads:
            claim = self.claims.setdefault((Need.BATCH, engine), Claim(Need.BATCH, engine, since))
            claim.granted, claim.awaits_load = False, True
        return bool(self._memory.loads)

    def evict_buffers(self, error: OutOfMemory, now: float) -> None:
        """Free those of the engines that are paged out, for a load that paging has not helped.

        Their graphs go too, so not for a load that would be far from fitting even then.
        """
        away = [e.instances for e in self.engines if e.state is WeightsState.PAGED_OUT]
        # Engines share buffers, and each has one for its inputs and one for its outputs.
        sizes = {instance.largest_buffer for engine in away for instance in engine.open}
        if 0 < error.shortfall <= 2 * sum(sizes):
            for engine in away:
                engine.evict_buffers(now)

    def is_short(self, need: Need, engine: Residence) -> bool:
        claim = self.claims.get((need, engine))
        return claim is not None and not claim.granted

    def release(self, need: Need, holder: object) -> None:
        self.claims.pop((need, holder), None)

    def _release_all(self, engine: Residence) -> None:
        for need in Need:
            self.release(need, engine)

    def load_ended(self) -> None:
        for claim in self.claims.values():
            claim.awaits_load = False

    def fail(self, fault: Error) -> None:
        waiters = [c.waiter for c in self.claims.values() if c.need is Need.LOAD and not c.granted]
        self._actions += [Notify(waiter, copy_of(fault)) for waiter in waiters]
        self.claims.clear()

    def _lower(self, claim: Claim, resident: int, error: OutOfMemory) -> bool:
        own = claim.engine.size if claim.engine else 0
        others = any(engine is not claim.engine for engine in self.engines)
        if helps := others and claim.ceiling > own and error.shortfall > 0:
            claim.ceiling = max(min(claim.ceiling, resident) - error.shortfall, own)
            claim.granted = False
        return helps

    def _resident_bytes(self) -> int:
        return sum([e.size for e in self.engines if e.state is not WeightsState.PAGED_OUT])

    # Moves that have ended

    def paged_out(self, engine: Residence, error: Error | None, now: float) -> None:
        self._moving = None
        engine.move(Move.FAIL if error else Move.FINISH, now)
        if error:  # The host has no room for it, so it stays.
            self.engines.remove(engine)
            engine.size = 0
            engine.begin_pending(now)
        else:
            engine.is_saved = True
            self._release_all(engine)
            if engine.has_work:  # It goes to the back, or it would return before the room is used.
                self.want(engine, now)

    def mapped(self, engine: Residence, now: float) -> None:
        self._moving = None
        engine.move(Move.AWAIT_COPIES, now)

    def paged_in(self, engine: Residence, error: Error | None, tried: float, now: float) -> bool:
        """Return False if it has failed, and nothing would help."""
        if self._moving is engine:
            self._moving = None
        claim, resident = self.claims.get((Need.WEIGHTS, engine)), self._resident_bytes()
        engine.move(Move.FAIL if error else Move.FINISH, now)
        if error is None:
            engine.admitted = now
            self.release(Need.WEIGHTS, engine)
            engine.begin_pending(now)
        if error is None or claim is None:
            return True
        if isinstance(error, OutOfMemory) and (
            self._lower(claim, resident, error)
            or (engine.has_work and self._try_the_rest(claim, engine, error, tried, now))
        ):
            return True
        self.release(Need.WEIGHTS, engine)
        return False

    def _try_the_rest(
        self, claim: Claim, engine: Residence, error: OutOfMemory, tried: float, now: float
    ) -> bool:
        memory = self._memory
        if memory.loads:
            claim.awaits_load = True
            return True
        shortage = claim.shortage = claim.shortage or Shortage(engine.instances, memory.engines)
        claim.settling = (
            memory.retry(shortage, error, tried, now)
            or memory.evict_graphs(shortage, error, now)
            or memory.evict_buffers(shortage, now)
        )
        return claim.settling

    # Deciding

    def review(self, now: float) -> bool:
        """Take the next step. Return whether that lets anybody go on, and then call this again."""
        if self._moving:
            return False
        if ended := [key for key, claim in self.claims.items() if self._is_over(claim, now)]:
            for key in ended:
                del self.claims[key]
            return True
        claim, priorities = self._next_claim()
        if claim is None or (claim.settling and not self._memory.settled):
            return self._choose_to_leave(None, now)
        coming = claim.engine if claim.need is Need.WEIGHTS else None
        ceilings = [each.ceiling for each in self.claims.values() if coming and each.granted]
        needed = self._resident_bytes() + (coming.size if coming else 0)
        if needed > min([claim.ceiling, *ceilings]):
            if not (victim := self._least_worth_keeping(claim, priorities)) and self._give_up():
                return True
            resumed = self._choose_to_leave(victim, now)
            if victim and not victim.instances.is_working:
                self._leaving = None
                self._move(victim, Move.PAGE_OUT, now)
            return resumed
        resumed, claim.settling = self._choose_to_leave(None, now), False
        if coming:
            self._move(coming, Move.PAGE_IN, now)
            return resumed
        self._grant(claim, now)
        return True

    def _is_over(self, claim: Claim, now: float) -> bool:
        if (engine := claim.engine) is None:
            return False
        if engine.instances.stopped:
            return True
        if claim.need is Need.WEIGHTS:
            return engine.is_resident
        if engine.has_work or engine.instances.is_working:
            return False
        # A graph is begun again only by a batch that lacks one, which may never come.
        return claim.need is Need.BATCH or now > claim.since + Backoff.FIRST

    def _give_up(self) -> bool:
        """No engine can leave, so drop the claims that nobody waits for. Say if there were any."""
        if any(engine.state is WeightsState.COPYING for engine in self.engines):
            return False  # That one soon can.
        idle = [key for key, claim in self.claims.items() if _is_speculative(claim)]
        for key in idle:
            del self.claims[key]
        return bool(idle)

    def _next_claim(self) -> tuple[Claim | None, set[float | None]]:
        """One that is for no request has no priority, and is as urgent as any other that waits.

        Those behind it wait for it, so it may displace whatever any of them could. The second
        result has the priorities that say so.
        """
        loads = [c.ceiling for c in self.claims.values() if c.need is Need.LOAD and c.granted]
        room = min(loads, default=inf)
        waiting = {
            claim: _priority(claim)
            for claim in self.claims.values()
            if not (claim.granted or claim.awaits_load)
            if claim.need is not Need.WEIGHTS or _can_return(claim, room)
        }
        if not waiting:
            return None, set()
        best = min([each for each in waiting.values() if each is not None], default=None)
        first = min([c for c in waiting if waiting[c] in (None, best)], key=lambda c: c.since)
        return first, {each for each in waiting.values() if each in (None, best)}

    def _least_worth_keeping(self, claim: Claim, priorities: set[float | None]) -> Residence | None:
        def worth(engine: Residence) -> tuple[object, ...]:
            # Of those that are at work, the one that has been chosen stays chosen, or none might
            # ever fall idle. A task can take a second, where a batch takes milliseconds.
            instances = engine.instances
            at_work = instances.is_working and (engine is not self._leaving, instances.is_drafting)
            return at_work or (), bool(engine.queue.size), engine.turns

        candidates = [
            engine
            for engine in self.engines
            if engine.state not in (WeightsState.PAGED_OUT, WeightsState.COPYING)
            if engine is not claim.engine and not engine.instances.stopped
            if self.is_short(Need.BATCH, engine) or any(map(engine.may_leave_for, priorities))
        ]
        return min(candidates, key=worth, default=None)

    def _choose_to_leave(self, engine: Residence | None, now: float) -> bool:
        """Return whether another had been chosen, which may now go on."""
        other, self._leaving = self._leaving, engine
        if other is engine:
            return False
        if engine:
            engine.move(Move.DRAIN, now)
        if other:
            other.move(Move.CANCEL, now)
            if not self.is_short(Need.GRAPH, other):
                other.begin_pending(now)
        return other is not None

    def _move(self, engine: Residence, move: Move, now: float) -> None:
        self._moving = engine
        engine.move(move, now)
        is_out = move is Move.PAGE_OUT
        self._actions.append(Page(engine.engine, is_out, is_out and not engine.is_saved, now))

    def _grant(self, claim: Claim, now: float) -> None:
        claim.granted = True
        if (engine := claim.engine) is None:
            self._actions.append(Notify(claim.waiter))
        elif claim.need is Need.BATCH:
            engine.admitted = now
        else:
            engine.begin_pending(now)


def _priority(claim: Claim) -> float | None:
    """An engine whose requests have all left still comes back, if that holds up no other.

    Otherwise it never would for callers whose timeouts are shorter than a move.
    """
    engine = claim.engine
    if engine is None or claim.need is Need.GRAPH or engine.pending:
        return None
    return engine.queue.order.first().priority if engine.queue.size else inf


def _is_speculative(claim: Claim) -> bool:
    if (engine := claim.engine) is None or claim.need is Need.BATCH or engine.pending:
        return False
    if claim.need is Need.GRAPH:
        return claim.granted and not engine.instances.is_drafting
    return not engine.queue.size


def _can_return(claim: Claim, room: float) -> bool:
    engine = claim.engine
    return engine is not None and engine.state is WeightsState.PAGED_OUT and engine.size <= room
