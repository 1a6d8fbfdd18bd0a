"""Gathers the requests that all front ends have just sent, so that like ones make one call.

A front end that is not busy sends each request by itself. So like requests are found here, among
all that arrive in one turn of the loop. The busier the loop is, the larger its bundles are.
"""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from trt_async.errors import Error
from trt_async.runtime.bundler import Place
from trt_async.serving.frontends.formats import Format, Placed
from trt_async.serving.frontends.messages import TYPES, Submit
from trt_async.serving.frontends.segments import SharedSegment
from trt_async.serving.interface import Inference
from trt_async.serving.models import ServedModels, pipelines
from trt_async.serving.models.bundles import Bundles, Gathering, Reply
from trt_async.serving.models.groups import Groups
from trt_async.serving.models.trips import Ticket
from trt_async.tensors.stack import Stack

_REMEMBERED = 4096


class _Gathered(msgspec.Struct):
    request: Inference  # All that they share.
    tickets: list[Ticket]
    inputs: dict[str, Stack]
    count: int = 0


class Intake:
    """Requests start in the next turn of the loop, before any callback that is added after them."""

    def __init__(self, models: ServedModels) -> None:
        self._models = models
        self._loop = asyncio.get_running_loop()
        self._is_due = False
        self._gathered = Groups[_Gathered]()  # For Python models and ensembles.
        self._gatherings = Groups[Gathering]()  # For engines.
        self._formats: dict[bytes, tuple[Format, Bundles | None]] = {}
        models.on_change.append(self._formats.clear)

    def format_of(self, message: Submit) -> tuple[Format, Bundles | None]:
        if known := self._formats.get(message.format):
            return known
        form, bundles = msgspec.msgpack.decode(message.format, type=Format), None
        try:
            version = self._models.version(form.model, form.version)
        except Error:  # Each request will be told so.
            pass
        else:
            bundles = Bundles(version, _places(form.inputs), form.wanted, _places(form.outputs))
        if len(self._formats) >= _REMEMBERED:
            self._formats.clear()
        self._formats[message.format] = form, bundles
        return form, bundles

    def place(
        self, message: Submit, bundles: Bundles, segment: SharedSegment, reply: Reply
    ) -> tuple[Gathering, int] | None:
        """For an engine. It returns what ``Bundles.add`` does."""
        self._start_soon()
        about = (message.offsets, message.labels, message.priority, message.timeout_us)
        return bundles.add(self._gatherings, reply, segment.pinned_in, *about)

    def add(
        self, message: Submit, form: Format, memory: memoryview, tickets: Sequence[Ticket]
    ) -> None:
        """For a Python model or an ensemble."""
        assert message.inputs is not None
        self._start_soon()
        # As bytes, since True and 1 are equal, but are not the same parameter.
        parameters = message.parameters and msgspec.msgpack.encode(message.parameters)
        terms = (form.model, form.version, form.wanted, message.priority, message.timeout_us)
        key = (terms, parameters or None, *[packed[:3] for packed in message.inputs[0]])
        if (gathered := self._gathered.with_room(key)) is None:
            gathered = self._gathered.begin(key, _begin(message, form, message.inputs[0]))
        gathered.tickets += tickets
        gathered.count += len(tickets)
        stacks = gathered.inputs
        for offset, inputs in zip(message.offsets, message.inputs, strict=True):
            for name, _, _, data in inputs:
                stacks[name].parts.append(
                    memory[offset + data[0] : offset + data[1]] if type(data) is tuple else data
                )

    def _start_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._start_all)

    def _start_all(self) -> None:
        self._is_due = False
        for gathering in self._gatherings.take():
            gathering.start()
        for gathered in self._gathered.take():
            request, tickets = gathered.request, gathered.tickets
            try:
                version = self._models.version(request.model, request.version)
            except Error:  # Each request will be told so.
                version = None
            if not (version and pipelines.start(version, request, gathered.inputs, tickets)):
                for ticket in tickets:
                    ticket.reply.alone(ticket.offset, self._models)


def _places(tensors: Iterable[Placed]) -> dict[str, Place]:
    return {t.name: Place(t.dtype, t.shape, t.offset, t.size) for t in tensors}


def _begin(message: Submit, form: Format, inputs: list[Any]) -> _Gathered:
    request = Inference(
        form.model,
        form.version,
        {},
        form.wanted,
        priority=message.priority,
        timeout_us=message.timeout_us,
        parameters=message.parameters,
    )
    return _Gathered(
        request, [], {n: Stack(TYPES[code], shape, []) for n, code, shape, _ in inputs}
    )
