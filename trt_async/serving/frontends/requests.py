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

from trt_async.errors import InvalidInput, Overloaded
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.arena import Arena, Segment, block_size
from trt_async.serving.frontends.channel import Channel, call_soon
from trt_async.serving.frontends.formats import Format
from trt_async.serving.frontends.messages import Failure, Packed, Submit
from trt_async.serving.frontends.packing import ALIGNMENT, aligned, pack, span_of, unpack
from trt_async.serving.frontends.responses import Inbox
from trt_async.serving.interface import Answer, Estimate, Expected, Inference, Tensor

_LENT = 64 << 10  # Bytes. A smaller answer is copied out of its block, for less than a loan costs.
_REMEMBERED = 4096


class _Known(NamedTuple):
    form: Format
    encoded: bytes
    outputs: list[Packed]  # As they are if they come out as expected.
    answer_size: int
    answer_span: tuple[int, int]  # Where they begin and end in the block.


@dataclass(slots=True)
class _Sent:
    message: Submit
    known: _Known
    segment: Segment
    replies: dict[int, asyncio.Future[Answer | Failure]]  # By offset.
    client_waits: Callable[[], Awaitable[bool]] | None
    inbox: Inbox | None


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
        self._known: dict[object, _Known] = {}
        self._asking: set[asyncio.Task[None]] = set()

    def send(
        self, request: Inference, expected: Expected, inbox: Inbox | None
    ) -> tuple[asyncio.Future[Answer | Failure], int, int]:
        """Return the future of its reply, its message's number and its offset, or send nothing."""
        packs = type(expected) is Estimate
        if packs:
            known = self._for_packing(request, expected)
        elif (found := self._known.get((expected, request.version))) and (
            found.answer_size == expected.nbytes
        ):
            known = found
        else:
            form = Format.of(request, expected)
            known = self._learn((expected, request.version), form, expected.nbytes)
        step = None
        if request.sequence_id:
            flags = request.sequence_start, request.sequence_end, request.client_waits is not None
            step = (request.sequence_id, *flags)
        terms = (request.priority, request.timeout_us, step, request.trace, request.parameters)
        encoded_terms = encode_for(request.model, terms) if any(terms) else b""
        if request.id:
            encode_for(request.model, request.id)
        try:
            segment, offset = self.arena.take(known.form.block)
        except OSError as error:
            raise Overloaded(f"there is no shared memory for the request: {error}") from error
        packed = None
        if packs:
            block = memoryview(segment.memory)[offset : offset + segment.block]
            packed = [pack(request.inputs, block, 0)]
        else:
            for place, array in zip(known.form.inputs, request.inputs.values(), strict=True):
                start = offset + place.offset
                np.ndarray(place.shape, array.dtype, segment.memory, start)[...] = array

        channel, alone = self._channel, step or request.trace or inbox
        key = (known.encoded, segment, encoded_terms)
        if alone or (sent := channel.open.get(key)) is None:
            number, labels = next(channel.numbers), [request.id] if request.id else None
            message = Submit(number, known.encoded, segment.number, [offset], labels, *terms)
            message.responds, message.inputs = inbox is not None, packed
            sent = _Sent(message, known, segment, {}, request.client_waits, inbox)
            self._sent[number] = sent
            if not alone:
                channel.open[key] = sent
            channel.send(message, at_once=False)
        else:
            message = sent.message
            if request.id and message.labels is None:
                message.labels = [""] * len(message.offsets)
            if message.labels is not None:
                message.labels.append(request.id)
            if packed:
                message.inputs += packed
            message.offsets.append(offset)
        reply = sent.replies[offset] = channel.loop.create_future()
        return reply, message.number, offset

    def received(self, reply: messages.Reply) -> None:
        sent = self._sent[reply.number]
        segment, known, parameters = sent.segment, sent.known, None
        if type(reply) is messages.Answered:
            parameters, span = reply.parameters, span_of(reply.outputs)
            size = known.answer_size or span[1] - span[0]
            known = _Known(known.form, known.encoded, reply.outputs, size, span)
        for offset in reply.offsets:
            if (waiter := sent.replies.pop(offset)).done():  # Its caller has left.
                self.arena.give_back(segment, offset)
            elif isinstance(reply, messages.Failed):
                self.arena.give_back(segment, offset)
                waiter.set_result(reply.failure)
            else:
                arrays = self._take_outputs(known, segment, offset)
                waiter.set_result(Answer(reply.version, arrays, reply.labels, parameters))
        if not sent.replies:
            del self._sent[reply.number]

    def responded(self, response: messages.Responded) -> None:
        inbox = self._sent[response.number].inbox
        assert inbox is not None
        inbox.put(response)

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

    def _take_outputs(self, known: _Known, segment: Segment, offset: int) -> dict[str, Tensor]:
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
            start, end = known.answer_span
            block = memory[offset + start : offset + end]
            self.arena.give_back(segment, offset)
        return unpack(known.outputs, block, start)

    def _end_loan(self, segment: Segment, offset: int, rest: int, model: str) -> None:
        self._budget.give_back(rest, model)
        self.arena.give_back(segment, offset)

    def _for_packing(self, request: Inference, expected: Expected) -> _Known:
        size = sum([aligned(tensor.nbytes) for tensor in request.inputs.values()])
        size += min(expected.nbytes, self._budget.limit) + ALIGNMENT * len(expected.shapes)
        form = (request.model, request.version, request.outputs, block := block_size(size))
        return self._known.get(form) or self._learn(form, Format(*form[:3], [], [], block), 0)

    def _learn(self, key: object, form: Format, answer_size: int) -> _Known:
        outputs = [place.packed for place in form.outputs]
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        known = _Known(form, encode_for(form.model, form), outputs, answer_size, span_of(outputs))
        self._known[key] = known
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
