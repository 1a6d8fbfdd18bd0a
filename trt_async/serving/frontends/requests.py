"""A front end's requests for inference, from their copy into shared memory to their answers.

Like requests that arrive in one turn of the loop share a message. A request's block stays taken
until its reply has come, even if its caller has left, and then until nothing refers to its outputs.
"""

import asyncio
import socket
import weakref
from collections.abc import Awaitable, Callable, MutableSequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput, Overloaded
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.arena import Arena, Segment
from trt_async.serving.frontends.channel import Channel, call_soon
from trt_async.serving.frontends.formats import Format
from trt_async.serving.frontends.messages import TYPES, Failure, Submit, Tensor
from trt_async.serving.interface import Answer, Expected, Inference

_LENT = 64 << 10  # Bytes. A smaller answer is copied out of its block, for less than a loan costs.
_REMEMBERED = 4096


class _Known(NamedTuple):
    form: Format
    encoded: bytes
    outputs: list[Tensor]  # As they are if they come out as expected.
    answer_size: int
    answer_start: int  # Where they begin in the block, and how far they reach from there.
    answer_span: int


@dataclass(slots=True)
class _Sent:
    message: Submit
    known: _Known
    segment: Segment
    replies: dict[int, asyncio.Future[Answer | Failure]]  # By offset.
    client_waits: Callable[[], Awaitable[bool]] | None


class Requests:
    """Segments' files are sent through ``files``. The rest is as for ``Arena``."""

    def __init__(
        self,
        channel: Channel[Any],
        files: socket.socket,
        budget: Budget,
        spare: MutableSequence[int],
        own: int,
    ) -> None:
        self.arena = Arena(self._share, self._unshare, budget, spare, own)
        self._channel = channel
        self._files = files
        self._budget = budget
        self._sent: dict[int, _Sent] = {}
        self._known: dict[tuple[Expected, int], _Known] = {}
        self._asking: set[asyncio.Task[None]] = set()

    def send(
        self, request: Inference, expected: Expected
    ) -> tuple[asyncio.Future[Answer | Failure], int, int]:
        """Return the future of its reply, its message's number and its offset, or send nothing."""
        known = self._known.get((expected, request.version))
        if known is None or known.answer_size != expected.nbytes:
            known = self._learn(request, expected)
        step = None
        if request.sequence_id:
            flags = request.sequence_start, request.sequence_end, request.client_waits is not None
            step = (request.sequence_id, *flags)
        terms = (request.priority, request.timeout_us, step, request.trace)
        if request.id or any(terms):
            encode_for(request.model, (request.id, terms))
        try:
            segment, offset = self.arena.take(known.form.block)
        except OSError as error:
            raise Overloaded(f"there is no shared memory for the request: {error}") from error
        for place, array in zip(known.form.inputs, request.inputs.values(), strict=True):
            np.ndarray(place.shape, array.dtype, segment.memory, offset + place.offset)[...] = array

        channel, alone = self._channel, step or request.trace
        key = (known.encoded, segment, request.priority, request.timeout_us)
        if alone or (sent := channel.open.get(key)) is None:
            number, labels = next(channel.numbers), [request.id] if request.id else None
            message = Submit(number, known.encoded, segment.number, [offset], labels, *terms)
            sent = self._sent[number] = _Sent(message, known, segment, {}, request.client_waits)
            if not alone:
                channel.open[key] = sent
            channel.send(message, at_once=False)
        else:
            message = sent.message
            if request.id and message.labels is None:
                message.labels = [""] * len(message.offsets)
            if message.labels is not None:
                message.labels.append(request.id)
            message.offsets.append(offset)
        reply = sent.replies[offset] = channel.loop.create_future()
        return reply, message.number, offset

    def received(self, reply: messages.Reply) -> None:
        sent = self._sent[reply.number]
        segment, outputs = sent.segment, sent.known.outputs
        if type(reply) is messages.Answered:
            outputs = reply.outputs
        for offset in reply.offsets:
            if (waiter := sent.replies.pop(offset)).done():  # Its caller has left.
                self.arena.give_back(segment, offset)
            elif isinstance(reply, messages.Failed):
                self.arena.give_back(segment, offset)
                waiter.set_result(reply.failure)
            else:
                arrays = self._take_outputs(sent.known, segment, offset, outputs)
                waiter.set_result(Answer(reply.version, arrays, reply.labels))
        if not sent.replies:
            del self._sent[reply.number]

    def ask_client(self, number: int) -> None:
        async def ask(client_waits: Callable[[], Awaitable[bool]]) -> None:
            waits = False
            try:
                waits = await client_waits()
            finally:
                self._channel.send(messages.ClientWaits(number, waits))

        client_waits = self._sent[number].client_waits
        assert client_waits is not None
        self._asking.add(task := self._channel.loop.create_task(ask(client_waits)))
        task.add_done_callback(self._asking.discard)

    def close(self, failure: Failure) -> None:
        for number, sent in list(self._sent.items()):
            self.received(messages.Failed(number, list(sent.replies), failure))
        self._files.close()

    def _take_outputs(
        self, known: _Known, segment: Segment, offset: int, outputs: list[Tensor]
    ) -> dict[str, NDArray[Any]]:
        """Give the block back, now or once nothing refers to these."""
        memory, size, start = segment.memory, segment.block, 0
        block: Any
        if known.answer_size >= _LENT:
            block = np.frombuffer(memory, np.uint8, size, offset)
            # The transport counts only the answer from now on.
            self._budget.charge(rest := size - known.answer_size, known.form.model)
            give_back = partial(self._end_loan, segment, offset, rest, known.form.model)
            weakref.finalize(block, call_soon, self._channel.loop, give_back)
        else:
            start = known.answer_start
            block = memory[offset + start : offset + start + known.answer_span]
            self.arena.give_back(segment, offset)
        return {
            name: np.ndarray(shape, TYPES[code], block, data - start)
            if type(data) is int
            else np.ndarray(shape, TYPES[code], data)  # type: ignore[arg-type]
            for name, code, shape, data in outputs
        }

    def _end_loan(self, segment: Segment, offset: int, rest: int, model: str) -> None:
        self._budget.give_back(rest, model)
        self.arena.give_back(segment, offset)

    def _learn(self, request: Inference, expected: Expected) -> _Known:
        form = Format.of(request, expected)
        outputs: list[Tensor] = [(p.name, p.code, p.shape, p.offset) for p in form.outputs]
        start = min([place.offset for place in form.outputs], default=0)
        span = max([place.offset + place.size - start for place in form.outputs], default=0)
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        known = _Known(form, encode_for(request.model, form), outputs, expected.nbytes, start, span)
        self._known[expected, request.version] = known
        return known

    def _share(self, segment: Segment, file: int) -> None:
        socket.send_fds(self._files, [b"."], [file])
        self._channel.send(messages.Share(segment.number, len(segment.memory)), at_once=False)

    def _unshare(self, segment: Segment) -> None:
        self._channel.send(messages.Unshare(segment.number), at_once=False)


def encode_for(model: str, value: object) -> bytes:
    """A frame is encoded later, when one request's bad value would spoil it for all."""
    try:
        return msgspec.msgpack.encode(value)
    except (OverflowError, UnicodeError) as error:
        cause = "a number is over 64 bits, or some text is not Unicode"
        raise InvalidInput(f"in a request for model {model!r}, {cause}") from error
