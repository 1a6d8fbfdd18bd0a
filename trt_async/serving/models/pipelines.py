"""Takes like requests through a Python model, or an ensemble that is one chain, many at a time.

This does for a bundle what ``Version.infer`` and ``Run`` do for one request, with no task. A *leg*
is a bundle's visit to one model, which may answer its requests together or in parts. Each part goes
on at once, as a leg of its own, so no request waits for one that is slower or has failed.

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
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace
from structlog.contextvars import bind_contextvars

from trt_async.errors import Closed, Error
from trt_async.events import STAGE_KEY
from trt_async.serving.interface import Answer, CustomParameters, Inference
from trt_async.serving.models.ensembles.ensemble import Chain, ensemble_of
from trt_async.serving.models.ensembles.run import Tensors, of_step
from trt_async.serving.models.errors import as_error, named
from trt_async.serving.models.routes import Route, route_to
from trt_async.serving.models.servable import Submitted
from trt_async.serving.models.stages import SharedRecord, context_of
from trt_async.serving.models.version import Version
from trt_async.serving.strings import stack_of, tensor_of
from trt_async.tensors.stack import Stack

#: Bytes of an input that may be copied, and kept while its request waits. No budget counts that.
_MOST_COPIED = 64 << 10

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
    stages: tuple[tuple[int, int], ...] = ()  # The index and the id of each that an engine has run.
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
    trip = _Trip(version, request)
    try:
        leg = trip.first_leg(inputs, tickets)
    except Exception:  # Each request will be told so, if it goes wrong again.
        return False
    if leg is None:
        return False
    for ticket, number in zip(tickets, islice(recorder.requests, len(tickets)), strict=True):
        ticket.number = number
    if trip.chain:
        version.replicas[0].requests += len(tickets)
        trip.chain.enter(len(tickets))
    leg.submit()
    return True


class _Trip:
    """What a bundle's requests share from their arrival to their replies."""

    __slots__ = ("arrived", "chain", "request", "rows", "version")

    def __init__(self, version: Version, request: Inference) -> None:
        self.version = version
        self.request = request
        self.arrived = perf_counter()
        self.chain: Chain | None = None  # A lone Python model has none.
        self.rows = 0

    def first_leg(self, inputs: dict[str, Stack], tickets: list[Ticket]) -> "_Leg | None":
        version, wanted = self.version, self.request.outputs
        assert version.recorder is not None
        record = SharedRecord(version.recorder, self.arrived)
        if (ensemble := ensemble_of(version)) is None:
            route = route_to(version, self.request, inputs, wanted, len(tickets))
            return _Leg(route, self, tickets, record) if route else None
        self.rows, inputs = version.adapter.inputs(inputs)
        wanted = version.adapter.wanted(wanted) if wanted is not None else None
        self.chain = chain = ensemble.chain(wanted, len(tickets))
        if chain is None or any(
            inputs[name].nbytes > _MOST_COPIED for name in chain.copied if name in inputs
        ):
            return None
        return self._leg(0, Tensors(chain.stage, inputs), tickets, record)

    def _leg(
        self, index: int, tensors: Tensors, tickets: list[Ticket], record: SharedRecord
    ) -> "_Leg | None":
        assert self.chain is not None
        node, tensors = self.chain.stage.nodes[index], tensors.copy()
        inputs, parameters = tensors.take(node.feeds)
        if parameters:  # They put the step in a sequence.
            return None
        route = route_to(node.member, self.request, inputs, node.outputs, len(tickets))
        return _Leg(route, self, tickets, record, index, tensors) if route else None

    def go_on(
        self, index: int, tensors: Tensors, tickets: list[Ticket], record: SharedRecord, size: int
    ) -> None:
        """Start the step that has this index. ``size`` is the most that one has given so far."""
        chain = self.chain
        assert chain is not None
        if index == len(chain.stage.nodes):
            outputs, parameters = tensors.take(chain.stage.results)
            chain.admission.note_answer(size, len(tickets))
            self.end(tickets, record, outputs, parameters or None)
        elif leg := self._leg(index, tensors, tickets, record):
            leg.largest = size
            leg.submit()
        else:
            create_task = asyncio.get_running_loop().create_task
            for position, ticket in enumerate(tickets):
                own = tensors.copy(partial(tensor_of, position=position))
                rest = self._alone(index, own, ticket, record.copy(), size)
                ticket.holder = create_task(rest, context=Context())

    async def _alone(
        self, index: int, tensors: Tensors, ticket: Ticket, record: SharedRecord, size: int
    ) -> None:
        assert self.chain is not None
        if ticket.label:
            bind_contextvars(request_id=ticket.label)
        request = replace(self.request, id=ticket.label, stage=record)
        try:
            answer = await self.chain.run(request).resume(self.chain.stage, index, tensors, size)
            outputs = {name: stack_of(tensor) for name, tensor in answer.outputs.items()}
        except asyncio.CancelledError:
            self.end([ticket], record, asyncio.CancelledError())
        except Exception as error:
            self.end([ticket], record, as_error(request.model, error))
        else:
            self.end([ticket], record, outputs, answer.parameters)

    def end(
        self,
        tickets: list[Ticket],
        record: SharedRecord,
        outcome: _Outcome,
        parameters: CustomParameters | None = None,
    ) -> None:
        version, chain, now = self.version, self.chain, perf_counter()
        labels = version.info.labels if version.is_retired else None
        if chain:
            labels = labels if chain.labels is None else chain.labels
            version.replicas[0].requests -= len(tickets)
            chain.leave(len(tickets), _error_in(outcome), now - self.arrived)
            outcome = _counted(version, outcome, len(tickets), self.rows, self.arrived, now)
        for ticket in tickets:
            ticket.holder = None
        if isinstance(outcome, BaseException):
            error: Error = Closed("the request was cancelled")
            if isinstance(outcome, Error):
                error = named(outcome, f"model {version.spec.name!r}")
            for ticket in tickets:
                ticket.reply.failed([ticket.offset], error)
        else:
            _answer(tickets, Answer(version.spec.version, outcome, labels, parameters))
        try:
            if chain:
                record.end_stage(version.recorder, _error_in(outcome), self.arrived, now)
            record.emit(tickets, _error_in(outcome), now)
        except Exception as unexpected:  # They have had their replies, so it is only logged.
            as_error(version.spec.name, unexpected)


class _Leg:
    """It is the ``Requests`` that its model is given."""

    __slots__ = (
        *("_arrived", "_index", "_left", "_route", "_submitted", "_tensors", "_tickets", "_timer"),
        *("_trip", "labels", "largest", "request"),
    )

    def __init__(
        self,
        route: Route,
        trip: _Trip,
        tickets: list[Ticket],
        record: SharedRecord,
        index: int = 0,
        tensors: Tensors | None = None,
    ) -> None:
        self._route = route
        self._trip = trip
        self._tickets = tickets
        self._left = len(tickets)  # Those that it still holds.
        self._arrived = perf_counter() if trip.chain else trip.arrived
        self._submitted: Submitted | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.labels = [ticket.label for ticket in tickets]
        callers = (trip.request,) if trip.chain else ()
        self.request = replace(trip.request, callers=callers, stage=record)
        # These are for an ensemble.
        self._index = index  # Of its step.
        self._tensors = tensors  # Those that later steps need.
        self.largest = 0  # The most bytes that a step has given to one of its requests.

    def submit(self) -> None:
        _, replica, stacker, terms, _, inputs = self._route
        if self._trip.chain:
            self.request.stage.begin_stage()
        replica.requests += self._left
        for ticket in self._tickets:
            ticket.holder = self
        try:
            submitted = stacker.submit(inputs, self, terms.priority, terms.timeout)
        except Exception as error:
            self.ended(range(len(self._tickets)), as_error(self.request.model, error))
            return
        finally:
            inputs.clear()
        if self._left:  # An engine may have ended them already.
            self._submitted = submitted
            if terms.timeout:
                self._expire(perf_counter() + terms.timeout)

    def _expire(self, deadline: float) -> None:
        if (left := deadline - perf_counter()) > 0:  # The loop's clock is coarser than ours.
            self._timer = asyncio.get_running_loop().call_later(left, self._expire, deadline)
        elif self._submitted:
            self._submitted.expire()

    def contexts(self) -> list[dict[str, Any]]:
        contexts, index, recorder = [], self.request.stage.index, self._route.version.recorder
        assert recorder is not None
        for ticket, stage in zip(self._tickets, recorder.stages, strict=False):
            if index:
                ticket.stages += ((index, stage),)
            contexts.append(context := context_of(ticket.label))
            context[STAGE_KEY] = stage
        return contexts

    def fork(self) -> Inference:
        return replace(self.request, stage=self.request.stage.copy())

    def cancel(self, ticket: Ticket) -> None:
        assert self._submitted is not None
        position, ticket.holder = self._tickets.index(ticket), None  # So ``ended`` skips it.
        request, ticket.holder = self._submitted.withdraw(position), self
        self._pass_on([ticket], (position,), asyncio.CancelledError(), request)

    def ended(
        self,
        positions: Sequence[int],
        outputs: dict[str, Stack] | Error,
        request: Inference | None = None,
        parameters: CustomParameters | None = None,
        started: float = 0.0,
        executed: float = 0.0,
    ) -> None:
        tickets = [self._tickets[position] for position in positions]
        if held := [at for at, ticket in enumerate(tickets) if ticket.holder is self]:
            if len(held) < len(tickets):  # The others were cancelled once they had started.
                tickets, positions = [tickets[at] for at in held], [positions[at] for at in held]
                if not isinstance(outputs, Error):
                    outputs = {name: stack.select(held) for name, stack in outputs.items()}
            self._pass_on(tickets, positions, outputs, request, parameters, started, executed)

    def _pass_on(
        self,
        tickets: list[Ticket],
        positions: Sequence[int],
        outcome: _Outcome,
        request: Inference | None,
        parameters: CustomParameters | None = None,
        started: float = 0.0,
        executed: float = 0.0,
    ) -> None:
        version, replica, _, _, rows, _ = self._route
        trip, tensors, count, now = self._trip, self._tensors, len(tickets), perf_counter()
        replica.requests -= count
        self._left -= count
        if not self._left:  # The collector does not look for cycles through requests.
            self._submitted = self._tensors = None
            if self._timer:
                self._timer.cancel()
        outcome = _counted(version, outcome, count, rows, self._arrived, now, bool(started))
        record: SharedRecord = (request or self.request).stage
        try:
            if is_part := count < len(self._tickets):
                record = record.copy()
            times = (self._arrived, now, started, executed)
            record.end_stage(version.recorder, _error_in(outcome), *times)
            if trip.chain and tensors:
                node = trip.chain.stage.nodes[self._index]
                if isinstance(outcome, Error):
                    outcome = of_step(named(outcome, f"model {version.spec.name!r}"), node)
                elif not isinstance(outcome, BaseException):
                    if is_part:
                        tensors = tensors.copy(lambda stack: stack.select(positions))
                    tensors.put(node, Answer(0, outcome, None, parameters), {})
                    size = sum([stack.nbytes for stack in outcome.values()])
                    trip.chain.admission.note_step(size)
                    trip.go_on(self._index + 1, tensors, tickets, record, max(size, self.largest))
                    return
        except Exception as error:
            outcome = as_error(trip.request.model, error)
            tickets = [ticket for ticket in tickets if ticket.holder is self]  # Some have gone on.
        if tickets:
            trip.end(tickets, record, outcome, parameters)


def _counted(
    version: Version,
    outcome: _Outcome,
    count: int,
    rows: int,
    arrived: float,
    now: float,
    by_python: bool = False,
) -> _Outcome:
    """Count the end of so many requests to a version, and reshape their outputs for its clients."""
    if not isinstance(outcome, BaseException):
        try:
            version.adapter.reshape_outputs(outcome)
        except Exception as error:
            outcome = as_error(version.spec.name, error).with_traceback(None)
        else:
            version.tally.count_success(rows, arrived, now, count)
            return outcome
    version.tally.count_failure(outcome, now - arrived, count, by_python=by_python)
    return outcome


def _answer(tickets: list[Ticket], answer: Answer) -> None:
    first = 0
    for stop, ticket in enumerate(tickets, 1):
        if stop == len(tickets) or tickets[stop].reply is not ticket.reply:
            ticket.reply.stacked([each.offset for each in tickets[first:stop]], answer, first)
            first = stop


def _error_in(outcome: _Outcome) -> BaseException | None:
    return outcome if isinstance(outcome, BaseException) else None
