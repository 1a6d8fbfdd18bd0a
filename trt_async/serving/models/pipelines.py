"""Takes like requests through a Python model, or an ensemble that is one chain, many at a time.

This does for a bundle what ``Version.infer`` and ``Run`` do for one request, with no task. A *leg*
is a bundle's visit to one model, which may answer its requests together or in parts. Each part goes
on at once, so no request waits for one that is slower or has failed. Like parts that then wait for
the same Python model become one leg again, since the loop's work is for each leg.

Whatever needs more is declined, and left to ``infer``. If a later step declines, because its queue
may refuse some for example, each request gets a task that takes it through the rest of the chain.

The inputs are views of their callers' memory, but a model copies them while the loop waits. So
once a request has had its reply, nothing reads them, even if its batch is still running.

These callbacks run inside an instance's reader and an engine's dispatcher, so none of them raises.
An unexpected exception, such as a ``MemoryError``, fails the requests that were being passed on.
"""

import asyncio
from collections.abc import Sequence
from operator import attrgetter, countOf
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from trt_async.errors import Error
from trt_async.events import STAGE_KEY
from trt_async.serving.interface import Answer, CustomParameters, Inference
from trt_async.serving.models.ensembles.ensemble import ensemble_of
from trt_async.serving.models.ensembles.run import Tensors, of_step
from trt_async.serving.models.errors import as_error
from trt_async.serving.models.routes import Route, route_to
from trt_async.serving.models.stages import Calls, context_of
from trt_async.serving.models.timer import Timer
from trt_async.serving.models.trips import Outcome, Ticket, Trip, count_end
from trt_async.serving.models.version import Version
from trt_async.tensors.stack import Stack

#: Bytes of an input that may be copied, and kept while its request waits. No budget counts that.
_MOST_COPIED = 64 << 10

_SINCE, _LABEL, _HOLDER = map(attrgetter, ("since", "label", "holder"))


def start(
    version: Version, request: Inference, inputs: dict[str, Stack], tickets: list[Ticket]
) -> bool:
    """``request`` has all that they share. False means that nothing has been done."""
    recorder = version.recorder
    if recorder is None or recorder.tracing.is_on():  # A span's parent is found from its task.
        return False
    if version.spec.kind == "engine":  # It was of another kind when they were sent.
        return False
    arrived = perf_counter()
    try:
        leg = _first_leg(version, request, inputs, tickets)
    except Exception:  # Each request will be told so, if it goes wrong again.
        return False
    if leg is None:
        return False
    for ticket, number in zip(tickets, recorder.requests, strict=False):
        ticket.number = number
        ticket.arrived = ticket.since = arrived
    if chain := leg.trip.chain:
        version.replicas[0].requests += len(tickets)
        chain.enter(len(tickets))
    leg.submit()
    return True


def _first_leg(
    version: Version, request: Inference, inputs: dict[str, Stack], tickets: list[Ticket]
) -> "_Leg | None":
    wanted, parameters = request.outputs, repr(request.parameters)
    if (ensemble := ensemble_of(version)) is None:
        route = route_to(version, request, inputs, wanted, len(tickets))
        trip = Trip(version, request, parameters, None, 0)
        return _Leg(route, trip, tickets) if route else None
    rows, inputs, wanted = version.adapted(inputs, wanted)
    chain = ensemble.chain(wanted, len(tickets))
    if chain is None or any(
        inputs[name].nbytes > _MOST_COPIED for name in chain.copied if name in inputs
    ):
        return None
    trip = Trip(version, request, parameters, chain, rows)
    return _leg_for(trip, 0, Tensors(chain.stage, inputs), tickets, 0)


def _leg_for(
    trip: Trip, step: int, tensors: Tensors, tickets: list[Ticket], size: int
) -> "_Leg | None":
    assert trip.chain is not None
    node, tensors = trip.chain.stage.nodes[step], tensors.copy()
    inputs, parameters = tensors.take(node.feeds)
    if parameters:  # They put the step in a sequence.
        return None
    route = route_to(node.member, trip.request, inputs, node.outputs, len(tickets))
    return _Leg(route, trip, tickets, step, tensors, size) if route else None


def _go_on(trip: Trip, step: int, tensors: Tensors, tickets: list[Ticket], size: int) -> None:
    """Start the step that has this index. ``size`` is the most that one has given so far."""
    chain = trip.chain
    assert chain is not None
    if step == len(chain.stage.nodes):
        outputs, parameters = tensors.take(chain.stage.results)
        chain.admission.note_answer(size, len(tickets))
        trip.leave(tickets, outputs, parameters or None)
    elif leg := _leg_for(trip, step, tensors, tickets, size):
        leg.submit()
    else:
        trip.disband(step, tensors, tickets, size)


class _Leg:
    """It is the ``Requests`` that its model is given."""

    __slots__ = (
        *("_largest", "_left", "_route", "_step", "_submitted", "_tensors", "_tickets", "_timer"),
        *("labels", "request", "trip"),
    )

    def __init__(
        self,
        route: Route,
        trip: Trip,
        tickets: list[Ticket],
        step: int = 0,
        tensors: Tensors | None = None,
        largest: int = 0,
    ) -> None:
        self._route = route
        self.trip = trip
        self._tickets = tickets
        self._left = len(tickets)  # Those that it still holds.
        self._submitted: Any = None  # A ``Submitted``. A Python model's can also be extended.
        self._timer: Timer | None = None
        self.labels = [*map(_LABEL, tickets)]
        self.request = replace(trip.request, callers=(trip.request,)) if tensors else trip.request
        # These are for an ensemble.
        self._step = step  # Its index.
        self._tensors = tensors  # Those that later steps need.
        self._largest = largest  # The most bytes that a step has given to one of its requests.

    def submit(self) -> None:
        version, replica, stacker, terms, _, inputs = self._route
        replica.requests += self._left
        for ticket in self._tickets:
            ticket.holder = self
        try:
            if version.latest_leg and version.latest_leg._absorb(self):
                return
            submitted = stacker.submit(inputs, self, terms.priority, terms.timeout)
        except Exception as error:
            self.ended(range(len(self._tickets)), as_error(self.request.model, error))
            return
        finally:
            inputs.clear()
        if self._left:  # An engine may have ended them already.
            self._submitted = submitted
            if terms.timeout:  # Later requests would have a later deadline, and so cannot join.
                self._timer = Timer(terms.timeout, submitted.expire)
            elif version.spec.python:
                version.latest_leg = self

    def _absorb(self, later: "_Leg") -> bool:
        """Take over the requests of a leg that has yet to be submitted, if they can join ours."""
        tensors = None
        if not self._submitted.can_extend or (self.trip, self._step) != (later.trip, later._step):
            return False
        if self._tensors and later._tensors:
            tensors = self._tensors.joined(later._tensors)
            if tensors is None:
                return False
        if not self._submitted.extend(later._route.inputs, later.labels):
            return False
        self._tensors, self._largest = tensors, max(self._largest, later._largest)
        self._tickets = self._tickets + later._tickets
        self._left += later._left
        for ticket in later._tickets:
            ticket.holder = self
        return True

    def contexts(self) -> list[dict[str, Any]]:
        recorder = self._route.version.recorder
        assert recorder is not None
        contexts: list[dict[str, Any]] = []
        for ticket, stage in zip(self._tickets, recorder.stages, strict=False):
            ticket.stages += (stage,)
            contexts.append(context := context_of(ticket.label))
            context[STAGE_KEY] = stage
        return contexts

    def fork(self) -> Inference:
        return replace(self.request, stage=Calls())

    def cancel(self, ticket: Ticket) -> None:
        position, ticket.holder = self._tickets.index(ticket), None  # So ``ended`` skips it.
        request, ticket.holder = self._submitted.withdraw(position), self
        self.ended((position,), asyncio.CancelledError(), request)

    def ended(
        self,
        positions: Sequence[int],
        outputs: Outcome,
        request: Inference | None = None,
        parameters: CustomParameters | None = None,
        started: float = 0.0,
        executed: float = 0.0,
    ) -> None:
        tickets = [*map(self._tickets.__getitem__, positions)]
        if countOf(map(_HOLDER, tickets), self) < len(tickets):  # Some were cancelled as they ran.
            if not (held := [at for at, ticket in enumerate(tickets) if ticket.holder is self]):
                return
            tickets, positions = [tickets[at] for at in held], [positions[at] for at in held]
            if not isinstance(outputs, BaseException):
                outputs = {name: stack.select(held) for name, stack in outputs.items()}
        version, replica, _, _, rows, _ = self._route
        trip, tensors, count = self.trip, self._tensors, len(tickets)
        replica.requests -= count
        self._left -= count
        if not self._left:  # The collector does not look for cycles through requests.
            self._submitted = self._tensors = None
            if self._timer:
                self._timer.cancel()
            if version.latest_leg is self:
                version.latest_leg = None
        calls, arrived = request.stage if request else None, sum(map(_SINCE, tickets)) / count
        outcome, visit = count_end(version, outputs, count, rows, arrived, calls, started, executed)
        if not (trip.chain and tensors):
            trip.end(tickets, visit, outcome, parameters)
            return
        try:
            node, visits = trip.chain.stage.nodes[self._step], (visit,)
            for ticket in tickets:
                ticket.visits += visits
                ticket.since = visit.ended
            if isinstance(outcome, Error):
                outcome = of_step(version.named(outcome), node)
            elif not isinstance(outcome, BaseException):
                if count < len(self._tickets):
                    tensors = tensors.copy(lambda stack: stack.select(positions))
                tensors.put(node, Answer(0, outcome, None, parameters), {})
                size = trip.chain.admission.note_step(outcome)
                _go_on(trip, self._step + 1, tensors, tickets, max(size, self._largest))
                return
        except Exception as error:
            outcome = as_error(trip.request.model, error)
            tickets = [ticket for ticket in tickets if ticket.holder is self]  # Some have gone on.
        if tickets:
            trip.leave(tickets, outcome)
