"""The ends of an engine's requests. Only here does a request reach a final state.

Each end is counted, and is told to the caller in a ``Resolve`` or a ``Drop``.
"""

from trt_async.errors import Error, Expired
from trt_async.scheduling.actions import Action, Drop, Resolve, Run, Split
from trt_async.scheduling.counts import Counts, Reason
from trt_async.scheduling.queue import Queue
from trt_async.scheduling.states import ANSWER, REQUEST, STARTED, Move
from trt_async.scheduling.work import Request

_MOVES: dict[Reason, Move] = {
    "cancelled": Move.CANCEL,
    "expired": Move.EXPIRE,
    "failed": Move.FAIL,
    "overloaded": Move.REFUSE,
    "closed": Move.REFUSE,
}

_ANSWERED = REQUEST[STARTED, ANSWER]


class Endings:
    def __init__(self, engine: int, queue: Queue, counts: Counts, actions: list[Action]) -> None:
        self._engine = engine
        self._queue = queue
        self._counts = counts
        self._actions = actions

    def answer(self, batch: Run, now: float) -> tuple[list[Request], int]:
        """Return the requests that a batch has completed, and how many they stand for."""
        answered, count, size, waited, ran = [], 0, 0, 0.0, 0.0
        for request, _, rows in batch.parts:
            size += rows
            request.running -= 1
            if request.state is STARTED and not (request.running or request.queued):
                request.state = _ANSWERED
                answered.append(request)
                count += (each := request.count)
                waited += each * (request.started - request.arrived)
                ran += each * (now - request.started)
        self._actions.append(Resolve(batch, answered, None, now))
        counts = self._counts
        counts.answered += count
        counts.queue_seconds += waited
        counts.run_seconds += ran
        tally = counts.batches[size]
        tally.count += 1
        tally.seconds += now - batch.started
        return answered, count

    def fail(self, batch: Run, error: Error, now: float, *, requeued: bool) -> None:
        """The requests of a batch that has failed fail too, unless they are back in the queue."""
        failed = []
        if not requeued:
            for request, _, _ in batch.parts:
                request.running -= 1
                if request.state is STARTED:
                    self._end(request, "failed")
                    failed.append(request)
        self._actions.append(Resolve(batch, failed, error, now))
        for request, _, _ in batch.parts:
            if request.is_late(now):
                self.expire(request, now)

    def expire(self, request: Request, now: float) -> None:
        allowed = request.deadline - request.arrived
        self.drop(request, "expired", Expired(f"it could not start within {allowed:.3g} s"), now)

    def drop(self, request: Request, reason: Reason, error: Error | None, now: float) -> None:
        self._end(request, reason)
        self._actions.append(Drop(self._engine, request, reason, error, now))

    def part_of(self, bundle: Request, start: int, stop: int) -> Request:
        """Some of a queued bundle's requests, which from now on have an end of their own."""
        if stop - start == bundle.count:
            return bundle
        part = self._queue.split(bundle, start, stop)
        self._actions.append(Split(self._engine, bundle, part))
        return part

    def _end(self, request: Request, reason: Reason) -> None:
        if request.queued:
            self._queue.remove(request)
        request.state = REQUEST[request.state, _MOVES[reason]]
        self._counts.ended[reason] += request.count
