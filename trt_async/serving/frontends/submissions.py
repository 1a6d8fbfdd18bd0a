"""The requests of one ``Submit``, in the engine's process, until each has had its reply.

They go to a model in bundles where they can, and otherwise each gets a task that calls ``infer``.
A reply lets the front end reuse the request's block, so it is sent only once nothing can touch it.
"""

import asyncio
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Protocol

import msgspec
import numpy as np

from trt_async.errors import Closed, Error
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.channel import call_soon, encoded
from trt_async.serving.frontends.formats import Format
from trt_async.serving.frontends.intake import Intake
from trt_async.serving.frontends.messages import CODES, Failure, Packed, Responded, Submit
from trt_async.serving.frontends.packing import aligned, inline, pack, pack_part, span_of, unpack
from trt_async.serving.frontends.responses import Window
from trt_async.serving.frontends.segments import SharedSegment
from trt_async.serving.interface import Answer, Inference, Tensor, TooLarge
from trt_async.serving.models import ServedModels
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.bundles import Bundles, Gathering
from trt_async.serving.models.errors import as_error
from trt_async.serving.models.trips import Ticket
from trt_async.serving.models.version import Version
from trt_async.serving.trace_context import uses_opentelemetry


class Sender(Protocol):
    loop: asyncio.AbstractEventLoop
    models: ServedModels
    largest_answer: int

    def send(self, message: msgspec.Raw, at_once: bool = True) -> None: ...

    def reply(self, message: messages.Reply, *, last: bool) -> None: ...

    async def client_waits(self, number: int) -> bool: ...


class Submission:
    __slots__ = (
        "_form",
        "_left",
        "_message",
        "_placed",
        "_segment",
        "_sender",
        "_tasks",
        "_tickets",
        "_window",
    )

    def __init__(
        self, sender: Sender, message: Submit, form: Format, segment: SharedSegment
    ) -> None:
        self._sender = sender
        self._message = message
        self._form = form
        self._segment = segment
        self._left = len(message.offsets)
        self._placed: tuple[Gathering, int] | None = None  # With the position of the first.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._tickets: Sequence[Ticket] = ()
        self._window = Window() if message.responds else None

    def start(self, bundles: Bundles | None, intake: Intake) -> None:
        message = self._message
        # A step may belong to an earlier version, and a span's parent is found from its task.
        is_plain = not (message.step or (message.trace and uses_opentelemetry()))
        if is_plain and message.inputs and not message.responds:
            labelled = zip(message.offsets, message.labels or repeat(""), strict=False)
            self._tickets = [Ticket(self, offset, label) for offset, label in labelled]
            intake.add(message, self._form, self._segment.view, self._tickets)
            return
        if is_plain and bundles is not None:
            self._placed = intake.place(message, bundles, self._segment, self)
        if self._placed is None:
            self.declined(message.offsets)

    def declined(self, offsets: Sequence[int]) -> None:
        """Tasks start in the order of their creation, as a sequence's steps must."""
        for offset in offsets:
            self.alone(offset, self._sender.models)

    def alone(self, offset: int, models: ServedModels) -> None:
        index = self._message.offsets.index(offset)
        self._tasks[offset] = self._sender.loop.create_task(self._infer(models, index))

    def cancel(self, offset: int | None = None) -> None:
        if self._tickets or self._placed:  # Later, since they may still be in the intake.
            self._sender.loop.call_soon(self._cancel, offset)
        else:
            self._cancel(offset)

    def _cancel(self, offset: int | None) -> None:
        for ticket in self._tickets:
            if offset in (None, ticket.offset):
                ticket.cancel()
        if self._placed:
            gathering, first = self._placed
            for position, own in enumerate(self._message.offsets, first):
                if offset in (None, own):
                    gathering.cancel(position)
        for own, task in self._tasks.items():
            if offset in (None, own):  # Later, since a task that has not begun would send no reply.
                self._sender.loop.call_soon(task.cancel)

    def acknowledge(self, size: int) -> None:
        if self._window:
            self._window.acknowledge(size)

    # Replies

    def done(self, offsets: Sequence[int], version: Version) -> None:
        number, labels = self._message.number, version.info.labels if version.is_retired else None
        self._reply(messages.Done(number, offsets, version.spec.version, labels))

    def answered(self, offset: int, version: Version, misfits: Arrays) -> None:
        in_place = {p.name: p.packed for p in self._form.outputs}
        try:
            outputs = in_place | self._place(offset, misfits)
        except Exception as error:
            self.failed([offset], as_error(self._form.model, error))
            return
        number, labels = self._message.number, version.info.labels if version.is_retired else None
        self._reply(
            messages.Answered(number, [offset], version.spec.version, labels, [*outputs.values()])
        )

    def stacked(self, offsets: Sequence[int], answer: Answer, first: int) -> None:
        """Nothing reads their inputs any more, so the outputs take those places too."""
        about, most = (answer.version, answer.labels), self._sender.largest_answer
        stacks: Mapping[str, Any] = answer.outputs
        memory, size, replies = self._segment.view, self._form.block, list[Any]()
        may_be_too_large = any(x.nbytes > most for x in stacks.values())
        for position, offset in enumerate(offsets, first):
            try:
                if may_be_too_large:
                    self._check_sizes({name: x.select([position]) for name, x in stacks.items()})
                outputs = pack_part(stacks, position, memory[offset : offset + size])
            except Exception as error:
                self.failed([offset], as_error(self._form.model, error))
                continue
            if replies and outputs == replies[-1].outputs:
                replies[-1].offsets.append(offset)
            else:
                number = self._message.number
                replies.append(
                    messages.Answered(number, [offset], *about, outputs, answer.parameters)
                )
        for reply in replies:
            self._reply(reply)

    def failed(self, offsets: Sequence[int], error: Error) -> None:
        self._reply(messages.Failed(self._message.number, offsets, messages.Failure.of(error)))

    def _reply(self, message: messages.Reply) -> None:
        self._left -= len(message.offsets)
        if not self._left:
            self._tickets = ()  # They refer to this, and no collector sees that cycle.
        self._sender.reply(message, last=not self._left)

    def _place(self, offset: int, outputs: Mapping[str, Tensor]) -> dict[str, Packed]:
        """Copy each output into its place. One that is too large goes through the socket."""
        self._check_sizes(outputs)
        places = {place.name: place for place in self._form.outputs}
        packed: dict[str, Packed] = {}
        for name, array in outputs.items():
            place = places.get(name)
            if place and isinstance(array, np.ndarray) and array.nbytes <= place.size:
                start = offset + place.offset
                np.ndarray(array.shape, array.dtype, self._segment.memory, start)[...] = array
                span = (place.offset, place.offset + array.nbytes)
                packed[name] = (name, CODES[array.dtype], array.shape, span)
            else:
                packed[name] = inline(name, array)
        return packed

    def _check_sizes(self, outputs: Mapping[str, Tensor]) -> None:
        for name, tensor in outputs.items():
            if tensor.nbytes > (most := self._sender.largest_answer):
                raise TooLarge(
                    f"model {self._form.model!r}: output {name!r} has {tensor.nbytes:,} bytes, and "
                    f"the server can give at most {most:,}"
                )

    # One request at a time

    async def _infer(self, models: ServedModels, index: int) -> None:
        message, form = self._message, self._form
        offset = message.offsets[index]
        block = np.frombuffer(self._segment.memory, np.uint8, form.block, offset)
        given = message.inputs[index] if message.inputs else [p.packed for p in form.inputs]
        request = Inference(
            form.model,
            form.version,
            unpack(given, block),
            form.wanted,
            message.labels[index] if message.labels else "",
            message.priority,
            message.timeout_us,
            trace=message.trace,
            parameters=message.parameters,
            respond=self._respond if self._window else None,
        )
        if step := message.step:
            request.sequence_id, request.sequence_start, request.sequence_end, asks = step
            if asks:
                request.client_waits = partial(self._sender.client_waits, message.number)
        try:
            answer = await models.infer(request)
            if message.inputs:
                self._check_sizes(answer.outputs)
                outputs = pack(answer.outputs, block.data, aligned(span_of(given)[1]))
            else:
                placed = self._place(offset, answer.outputs)
                outputs = [placed.pop(p.name) for p in form.outputs if p.name in placed]
                outputs += placed.values()
            if answer.parameters:  # A value that failed later would spoil the whole frame.
                msgspec.msgpack.encode(answer.parameters)
        except asyncio.CancelledError:
            # A batch that has started may still read the inputs, each of which refers to the block.
            fail = partial(self.failed, [offset], Closed("the request was cancelled"))
            weakref.finalize(block, call_soon, self._sender.loop, fail)
            request.inputs.clear()
            del block
        except Exception as error:
            self.failed([offset], as_error(form.model, error))
        else:
            about = (answer.version, answer.labels, outputs, answer.parameters)
            self._reply(messages.Answered(message.number, [offset], *about))
        finally:
            del self._tasks[offset]
            if self._window:
                self._window.close()

    async def _respond(self, response: Answer | Error) -> None:
        if not (self._window and self._tasks):  # The request has ended.
            return
        number = self._message.number
        try:
            if isinstance(response, Error):
                message = Responded(number, Failure.of(response), [])
            else:
                self._check_sizes(response.outputs)
                outputs = [inline(name, tensor) for name, tensor in response.outputs.items()]
                about = (response.version, response.labels, response.parameters)
                message = Responded(number, None, outputs, *about)
            data = encoded(message)
        except Exception as error:
            message = Responded(number, Failure.of(as_error(self._form.model, error)), [])
            data = encoded(message)
        self._sender.send(data, at_once=False)
        del data
        await self._window.sent(message)
