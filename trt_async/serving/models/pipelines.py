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
from contextvars import Context
from functools import partial
from itertools import groupby
from operator import attrgetter, countOf
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace
from structlog.contextvars import bind_contextvars

from trt_async.errors import Closed, Error
from trt_async.events import STAGE_KEY
from trt_async.serving.interface import Answer, CustomParameters, Inference
from trt_async.serving.models.ensembles.ensemble import Chain, ensemble_of
from trt_async.serving.models.ensembles.run import Tensors, of_step
from trt_async.serving.models.errors import as_error
from trt_async.serving.models.routes import Route, route_to
from trt_async.serving.models.stages import Calls, Visit, context_of, ending, record
from trt_async.serving.models.timer import Timer
from trt_async.serving.models.version import Version
from trt_async.serving.stacks import stacks_of, tensor_of
from trt_async.tensors.stack import Stack

#: Bytes of an input that may be copied, and kept while its request waits. No budget counts that.
_MOST_COPIED = 64 << 10

_ARRIVED, _SINCE, _LABEL, _REPLY, _OFFSET, _HOLDER = map(
    attrgetter, ("arrived", "since", "label", "reply", "offset", "holder")
)

_Outcome = dict[str, Any] | BaseException  # The outputs are stacks.


class Reply(Protocol):
    """Each request, known by its offset, gets one of these."""

    def stacked(self, offsets: Sequence[int], answer: Answer, first: int) -> None:
        """The answer's outputs are stacks, in which theirs begin at the position ``first``."""

    def failed(self, offsets: Sequence[int], error: Error) -> None: ...

    def alone(self, offset: int, models: Any) -> None:
        """Its bundle has been declined, so it is for ``models.infer``."""


class Ticket(Struct, eq=False, gc=False):
    """All that sets a request apart from the others of its bundle."""

    reply: Reply
    offset: int
    label: str  # The id that its client gave it.
    number: int = 0  # Its id in the log.
    arrived: float = 0.0
    since: float = 0.0  # When it came to the model that has it now.
    visits: tuple[Visit, ...] = ()  # These two are as in ``Recorded``.
    stages: tuple[int, ...] = ()
    holder: "_Leg | asyncio.Task[None] | None" = None

    def cancel(self) -> None:
        if isinstance(self.holder, _Leg):
            self.holder.cancel(self)
        elif self.holder:  # Later, since a task that has not begun would send no reply.
            self.holder.get_loop().call_soon(self.holder.cancel)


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
        trip = _Trip(version, request, parameters, None, 0)
        return _Leg(route, trip, tickets) if route else None
    rows, inputs, wanted = version.adapted(inputs, wanted)
    chain = ensemble.chain(wanted, len(tickets))
    if chain is None or any(
        inputs[name].nbytes > _MOST_COPIED for name in chain.copied if name in inputs
    ):
        return None
    trip = _Trip(version, request, parameters, chain, rows)
    return trip.leg(0, Tensors(chain.stage, inputs), tickets, 0)


class _Trip(NamedTuple):
    """What a bundle's requests share from their arrival to their replies. Equal ones may join."""

    version: Version
    request: Inference
    parameters: str  # As text, since True and 1 are equal, but are not the same parameter.
    chain: Chain | None  # A lone Python model has none.
    rows: int

    def leg(self, step: int, tensors: Tensors, tickets: list[Ticket], size: int) -> "_Leg | None":
        assert self.chain is not None
        node, tensors = self.chain.stage.nodes[step], tensors.copy()
        inputs, parameters = tensors.take(node.feeds)
        if parameters:  # They put the step in a sequence.
            return None
        route = route_to(node.member, self.request, inputs, node.outputs, len(tickets))
        return _Leg(route, self, tickets, step, tensors, size) if route else None

    def go_on(self, step: int, tensors: Tensors, tickets: list[Ticket], size: int) -> None:
        """Start the step that has this index. ``size`` is the most that one has given so far."""
        chain = self.chain
        assert chain is not None
        if step == len(chain.stage.nodes):
            outputs, parameters = tensors.take(chain.stage.results)
            chain.admission.note_answer(size, len(tickets))
            self.leave(tickets, outputs, parameters or None)
        elif leg := self.leg(step, tensors, tickets, size):
            leg.submit()
        else:
            create_task = asyncio.get_running_loop().create_task
            for position, ticket in enumerate(tickets):
                own = tensors.copy(partial(tensor_of, position=position))
                ticket.holder = create_task(self._alone(step, own, ticket, size), context=Context())

    async def _alone(self, step: int, tensors: Tensors, ticket: Ticket, size: int) -> None:
        assert self.chain is not None
        if ticket.label:
            bind_contextvars(request_id=ticket.label)
        request = replace(self.request, id=ticket.label, stage=Calls())
        try:
            answer = await self.chain.run(request).resume(self.chain.stage, step, tensors, size)
            outputs = stacks_of(answer.outputs)
        except asyncio.CancelledError:
            self.leave([ticket], asyncio.CancelledError(), None, request.stage)
        except Exception as error:
            self.leave([ticket], as_error(request.model, error), None, request.stage)
        else:
            self.leave([ticket], outputs, answer.parameters, request.stage)

    def leave(
        self,
        tickets: list[Ticket],
        outcome: _Outcome,
        parameters: CustomParameters | None = None,
        calls: Calls | None = None,
    ) -> None:
        """These requests are done with their ensemble."""
        version, chain, count = self.version, self.chain, len(tickets)
        assert chain is not None
        arrived = sum(map(_ARRIVED, tickets)) / count
        version.replicas[0].requests -= count
        chain.leave(count, _error_in(outcome), perf_counter() - arrived)
        outcome, whole = _ended(version, outcome, count, self.rows, arrived, calls)
        self.end(tickets, whole, outcome, parameters)

    def end(
        self,
        tickets: list[Ticket],
        whole: Visit,
        outcome: _Outcome,
        parameters: CustomParameters | None,
    ) -> None:
        version = self.version
        for ticket in tickets:
            ticket.holder = None
        if isinstance(outcome, BaseException):
            error: Error = Closed("the request was cancelled")
            if isinstance(outcome, Error):
                error = version.named(outcome)
            for ticket in tickets:
                ticket.reply.failed([ticket.offset], error)
        else:
            answer = version.answer(outcome, parameters, self.chain.labels if self.chain else None)
            first = 0
            for reply, own in groupby(tickets, _REPLY):
                reply.stacked(offsets := [*map(_OFFSET, own)], answer, first)
                first += len(offsets)
        try:
            record(tickets, whole, _error_in(outcome))
        except Exception as unexpected:  # They have had their replies, so it is only logged.
            as_error(version.spec.name, unexpected)


class _Leg:
    """It is the ``Requests`` that its model is given."""

    __slots__ = (
        *("_largest", "_left", "_route", "_step", "_submitted", "_tensors", "_tickets", "_timer"),
        *("labels", "request", "trip"),
    )

    def __init__(
        self,
        route: Route,
        trip: _Trip,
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
        outputs: _Outcome,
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
        outcome, visit = _ended(version, outputs, count, rows, arrived, calls, started, executed)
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
                trip.go_on(self._step + 1, tensors, tickets, max(size, self._largest))
                return
        except Exception as error:
            outcome = as_error(trip.request.model, error)
            tickets = [ticket for ticket in tickets if ticket.holder is self]  # Some have gone on.
        if tickets:
            trip.leave(tickets, outcome)


def _ended(
    version: Version,
    outcome: _Outcome,
    count: int,
    rows: int,
    arrived: float,
    calls: Calls | None,
    started: float = 0.0,
    executed: float = 0.0,
) -> tuple[_Outcome, Visit]:
    """Count the end of so many requests to a version, and reshape their outputs for its clients.

    ``arrived`` is the mean of their arrivals.
    """
    assert version.recorder is not None
    if not isinstance(outcome, BaseException):
        try:
            version.adapter.reshape_outputs(outcome)
        except Exception as unfit:
            outcome = as_error(version.spec.name, unfit).with_traceback(None)
    now = perf_counter()
    if error := _error_in(outcome):
        version.tally.count_failure(error, now - arrived, count, by_python=bool(started))
    else:
        version.tally.count_success(rows, arrived, now, count)
    return outcome, Visit(version.recorder, ending(error, started), started, executed, now, calls)


def _error_in(outcome: _Outcome) -> BaseException | None:
    return outcome if isinstance(outcome, BaseException) else None
