"""A request's trip through a Python model or a chain, from its ticket to its reply and its record.

``pipelines.py`` moves bundles of them from model to model.
"""

import asyncio
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from itertools import groupby
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace
from structlog.contextvars import bind_contextvars

from trt_async.errors import Closed, Error
from trt_async.serving.interface import Answer, CustomParameters, Inference
from trt_async.serving.models.ensembles.ensemble import Chain
from trt_async.serving.models.ensembles.run import Tensors
from trt_async.serving.models.errors import as_error
from trt_async.serving.models.stages import Calls, Visit, ending, record
from trt_async.serving.models.version import Version
from trt_async.serving.stacks import stacks_of, tensor_of

_ARRIVED, _REPLY, _OFFSET = map(attrgetter, ("arrived", "reply", "offset"))

Outcome = dict[str, Any] | BaseException  # The outputs are stacks.


class Reply(Protocol):
    """Each request, known by its offset, gets one of these."""

    def stacked(self, offsets: Sequence[int], answer: Answer, first: int) -> None:
        """The answer's outputs are stacks, in which theirs begin at the position ``first``."""

    def failed(self, offsets: Sequence[int], error: Error) -> None: ...

    def alone(self, offset: int, models: Any) -> None:
        """Its bundle has been declined, so it is for ``models.infer``."""


class Holder(Protocol):
    """The bundle that has a request now."""

    def cancel(self, ticket: "Ticket") -> None: ...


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
    holder: Holder | asyncio.Task[None] | None = None

    def cancel(self) -> None:
        if isinstance(holder := self.holder, asyncio.Task):
            # Later, since a task that has not begun would send no reply.
            holder.get_loop().call_soon(holder.cancel)
        elif holder:
            holder.cancel(self)


class Trip(NamedTuple):
    """What a bundle's requests share from their arrival to their replies. Equal ones may join."""

    version: Version
    request: Inference
    parameters: str  # As text, since True and 1 are equal, but are not the same parameter.
    chain: Chain | None  # A lone Python model has none.
    rows: int

    def disband(self, step: int, tensors: Tensors, tickets: list[Ticket], size: int) -> None:
        """Give each request a task, which takes it through the chain from this step on."""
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
        outcome: Outcome,
        parameters: CustomParameters | None = None,
        calls: Calls | None = None,
    ) -> None:
        """These requests are done with their ensemble."""
        version, chain, count = self.version, self.chain, len(tickets)
        assert chain is not None
        arrived = sum(map(_ARRIVED, tickets)) / count
        version.replicas[0].requests -= count
        chain.leave(count, _error_in(outcome), perf_counter() - arrived)
        outcome, whole = count_end(version, outcome, count, self.rows, arrived, calls)
        self.end(tickets, whole, outcome, parameters)

    def end(
        self,
        tickets: list[Ticket],
        whole: Visit,
        outcome: Outcome,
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


def count_end(
    version: Version,
    outcome: Outcome,
    count: int,
    rows: int,
    arrived: float,
    calls: Calls | None,
    started: float = 0.0,
    executed: float = 0.0,
) -> tuple[Outcome, Visit]:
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


def _error_in(outcome: Outcome) -> BaseException | None:
    return outcome if isinstance(outcome, BaseException) else None
