"""A front end's requests for inference, from their copy into shared memory to their answers.

Like requests that arrive in one turn of the loop share a message. A request's block stays taken
until its reply has come, even if its caller has left, and then until nothing refers to its outputs.
"""

import asyncio
import socket
import weakref
from collections.abc import Awaitable, Callable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass
from functools import partial
from mmap import mmap
from operator import attrgetter
from typing import Any, Protocol

import msgspec
import numpy as np

from trt_async.errors import InvalidInput, Overloaded
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.arena import Arena, Segment, block_size
from trt_async.serving.frontends.channel import Channel, call_soon
from trt_async.serving.frontends.formats import Described, Format, Placed, placed
from trt_async.serving.frontends.messages import CODES, Failure, Packed, Submit
from trt_async.serving.frontends.packing import ALIGNMENT, aligned, pack, span_of, unpack
from trt_async.serving.frontends.responses import Inbox
from trt_async.serving.interface import Answer, Estimate, Expected, Inference, Tensor

_LENT = 64 << 10  # Bytes. A smaller answer is copied out of its block, for less than a loan costs.
_REMEMBERED = 4096
_NBYTES = attrgetter("nbytes")


class _Known(msgspec.Struct, frozen=True, gc=False):
    form: Format
    encoded: bytes
    outputs: list[Packed]  # As they are if they come out as expected.
    answer_size: int
    answer_span: tuple[int, int]  # Where they begin and end in the block.


class Manner(msgspec.Struct, frozen=True, gc=False):
    """All that the requests of one message share, but for their segment."""

    known: _Known
    terms: tuple[Any, ...]  # The fields of a ``Submit`` from its priority to its parameters.
    key: bytes


class Pattern(msgspec.Struct, frozen=True, gc=False):
    """How to send a request that differs from an earlier one only in its tensors' values."""

    manner: Manner
    inputs: list[Placed]
    packed: list[Packed] | None  # The same, if its format does not have them.


class Taker(Protocol):
    """Waits for a reply with no future, for as long as all goes as expected."""

    def take(self, version: int, outputs: list[Packed], memory: mmap, offset: int) -> bool:
        """Copy the outputs from the block at this offset. False means that it has not."""

    def future(self) -> asyncio.Future[Answer | Failure]:
        """For any other end."""


_Waiter = asyncio.Future[Answer | Failure] | Taker


@dataclass(slots=True)
class _Sent:
    message: Submit
    known: _Known
    segment: Segment
    replies: dict[int, _Waiter]  # By offset.
    client_waits: Callable[[], Awaitable[bool]] | None = None
    inbox: Inbox | None = None

    def add(self, offset: int, label: str, inputs: list[Packed] | None, waiter: _Waiter) -> int:
        message, self.replies[offset] = self.message, waiter
        message.offsets.append(offset)
        if inputs is not None:
            message.inputs = message.inputs or []
            message.inputs.append(inputs)
        if message.labels is not None:
            message.labels.append(label)
        return message.number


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
            known = self._for_packing(request, expected, map(_NBYTES, request.inputs.values()))
        elif (found := self._known.get((expected, request.version))) and (
            found.answer_size == expected.nbytes
        ):
            known = found
        else:
            form = Format.of(request, expected)
            known = self._learn((expected, request.version), form, expected.nbytes)
        shapes = [(n, CODES[x.dtype], x.shape) for n, x in request.inputs.items()] if packs else ()
        manner = _manner(request, known, shapes)
        if request.id:
            encode_for(request.model, request.id)
        segment, offset = self._take_block(known)
        packed = None
        if packs:
            block = memoryview(segment.memory)[offset : offset + segment.block]
            packed = pack(request.inputs, block, 0)
        else:
            for place, array in zip(known.form.inputs, request.inputs.values(), strict=True):
                start = offset + place.offset
                np.ndarray(place.shape, array.dtype, segment.memory, start)[...] = array

        if request.sequence_id or request.trace or inbox:
            sent = self._begin(manner, segment)
            sent.client_waits, sent.inbox = request.client_waits, inbox
            sent.message.responds = inbox is not None
        else:
            sent = self._open(manner, segment)
        message, reply = sent.message, self._channel.loop.create_future()
        if request.id and message.labels is None:
            message.labels = [""] * len(message.offsets)
        return reply, sent.add(offset, request.id, packed, reply), offset

    def pattern_of(self, request: Inference, inputs: Iterable[Described]) -> Pattern | None:
        """That of a request which has been sent with these inputs, if it has one."""
        if type(expected := request.expected) is Estimate:
            places, _ = placed(inputs, 0)
            known = self._for_packing(request, expected, [place.size for place in places])
            packed = [place.packed for place in places]
            return Pattern(_manner(request, known, [each[:3] for each in packed]), places, packed)
        if expected and expected.exact and (found := self._known.get((expected, request.version))):
            return Pattern(_manner(request, found), found.form.inputs, None)
        return None

    def send_again(
        self, pattern: Pattern, data: bytes, inputs: list[slice], taker: Taker
    ) -> tuple[int, int]:
        """Send a request whose inputs are these parts of ``data``. Return its number and offset."""
        segment, offset = self._take_block(pattern.manner.known)
        for place, part in zip(pattern.inputs, inputs):  # noqa: B905 (a keyword is slow)
            start = offset + place.offset
            segment.memory[start : start + place.size] = data[part]
        return self._open(pattern.manner, segment).add(offset, "", pattern.packed, taker), offset

    def _take_block(self, known: _Known) -> tuple[Segment, int]:
        try:
            return self.arena.take(known.form.block)
        except OSError as error:
            raise Overloaded(f"there is no shared memory for the request: {error}") from error

    def _open(self, manner: Manner, segment: Segment) -> _Sent:
        """The message that such requests share in this turn of the loop."""
        sent: _Sent | None = self._channel.open.get(key := (manner.key, segment))
        if sent is None:
            sent = self._channel.open[key] = self._begin(manner, segment)
        return sent

    def _begin(self, manner: Manner, segment: Segment) -> _Sent:
        number, known = next(self._channel.numbers), manner.known
        message = Submit(number, known.encoded, segment.number, [], None, *manner.terms)
        sent = self._sent[number] = _Sent(message, known, segment, {})
        self._channel.send(message, at_once=False)
        return sent

    def received(self, reply: messages.Reply) -> None:
        sent = self._sent[reply.number]
        segment, known, parameters = sent.segment, sent.known, None
        if type(reply) is messages.Answered:
            parameters, span = reply.parameters, span_of(reply.outputs)
            size = known.answer_size or span[1] - span[0]
            known = _Known(known.form, known.encoded, reply.outputs, size, span)
        version = 0 if isinstance(reply, messages.Failed) or parameters else reply.version
        for offset in reply.offsets:
            if not isinstance(waiter := sent.replies.pop(offset), asyncio.Future):
                if version and waiter.take(version, known.outputs, segment.memory, offset):
                    self.arena.give_back(segment, offset)
                    continue
                waiter = waiter.future()
            if waiter.done():  # Its caller has left.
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

    def _for_packing(self, request: Inference, expected: Expected, sizes: Iterable[int]) -> _Known:
        size = sum(map(aligned, sizes))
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


def _manner(request: Inference, known: _Known, shapes: Sequence[object] = ()) -> Manner:
    """``shapes`` describes the inputs, with their names and types, if the format does not."""
    step = None
    if request.sequence_id:
        flags = request.sequence_start, request.sequence_end, request.client_waits is not None
        step = (request.sequence_id, *flags)
    terms = (request.priority, request.timeout_us, step, request.trace, request.parameters)
    key = known.encoded
    if shapes or any(terms):
        key += encode_for(request.model, (shapes, terms))
    return Manner(known, terms, key)


def encode_for(model: str, value: object) -> bytes:
    """A frame is encoded later, when one request's bad value would spoil it for all."""
    try:
        return msgspec.msgpack.encode(value)
    except (OverflowError, UnicodeError) as error:
        cause = "a number is over 64 bits, or some text is not Unicode"
        raise InvalidInput(f"in a request for model {model!r}, {cause}") from error
