"""Requests that are just like an earlier one, but for the values of their tensors.

Most clients send the same head and the same JSON again and again. All that the protocol has worked
out from those then holds again: the route, the access, the shapes, the room that is needed, and the
text of the answer. So a small *repeat*, which has come in one read, is only copied into a block,
and its outputs out of it, by the loop's callbacks. It has no exchange, future or array, and wakes
no task.

Nothing is refused or decided here. A request that finds no room is not taken for a repeat. If
anything else happens to one, such as an error or a client that leaves, its connection's task makes
an exchange of it, which goes on as any other from its wait for the answer.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from mmap import mmap
from time import perf_counter
from typing import Any, Protocol

from msgspec import Struct

from trt_async.errors import Error
from trt_async.serving.answers import learn
from trt_async.serving.budget import Budget
from trt_async.serving.frontends.formats import Described
from trt_async.serving.frontends.messages import CODES, Failure, Packed
from trt_async.serving.frontends.proxy import Proxy
from trt_async.serving.frontends.requests import Pattern
from trt_async.serving.http import inference
from trt_async.serving.http.exchanges import INFERRING, SMALL, Exchange, Headers, Parts, Reply
from trt_async.serving.http.inference import Precedent
from trt_async.serving.http.parser import Framer
from trt_async.serving.interface import Answer, ModelInfo
from trt_async.serving.strings import BYTES

_REMEMBERED = 1024  # Heads.
_LONGEST_HEAD = 2048


class Routine(Struct, gc=False):
    """A precedent, with the places of its tensors."""

    precedent: Precedent
    pattern: Pattern
    headers: Headers  # The answer's, with those of the connection.
    size: int  # Of the body.
    inputs: list[slice]  # In the body.
    answer_size: int
    # These two are from the latest reply.
    packed: list[Packed] | None = None
    outputs: list[Any] = []  # Where they begin and end in the block, in the answer's order.

    def find_outputs(self, packed: list[Packed]) -> bool:
        """False means that they are not all in the block, or are not those of the precedent."""
        spans = {each[:3]: each[3] for each in packed if type(each[3]) is tuple}
        wanted = [(name, CODES[dtype], shape) for name, dtype, shape in self.precedent.outputs]
        if len(packed) != len(wanted) or spans.keys() != {*wanted}:
            return False
        self.packed, self.outputs = packed, [spans[each] for each in wanted]
        return True


class Client(Protocol):
    is_full: bool  # It has been sent bytes that have not left yet.

    def answer_at_once(self, headers: Headers, parts: Parts, size: int) -> bool:
        """False means that nothing has been done."""

    def end_repeat(self) -> None: ...

    def wake(self) -> None:
        """Have the task take the repeat over."""


class Repeats:
    def __init__(self, proxy: Proxy, budget: Budget) -> None:
        self.proxy = proxy
        self.budget = budget
        self._framer = Framer()
        self._routines: dict[bytes, Routine | None] = {}  # By the bytes of the head.
        proxy.on_change.append(self._routines.clear)

    def begin(self, data: bytes, client: Client) -> "Repeat | None":
        """``data`` follows the end of a request. None means that nothing has been done."""
        if (routine := self._routines.get(_head_of(data))) is None:
            return None
        precedent, body = routine.precedent, self._framer.body_of(data)
        if not (body and len(body) == routine.size and body.startswith(precedent.envelope.text)):
            return None
        room, model, requests = precedent.room, precedent.request.model, self.proxy.requests
        if not self.budget.try_to_take(room, model):
            return None
        repeat = Repeat(self, routine, client, data, perf_counter())
        try:
            repeat.ticket = requests.send_again(routine.pattern, body, routine.inputs, repeat)
        except Error:
            self.budget.give_back(room, model)
            return None
        return repeat

    def learner(self, data: bytes) -> Callable[[Headers, Precedent], None] | None:
        """For one whole request. Many heads never come again, so a new one is only noted.

        The callback takes the connection's own headers for the answer, and the precedent.
        """
        if len(head := _head_of(data)) > _LONGEST_HEAD:
            return None
        if head in self._routines:
            return partial(self._learn, head, len(data) - len(head))
        if len(self._routines) >= _REMEMBERED:
            self._routines.clear()
        self._routines[head] = None
        return None

    def _learn(self, head: bytes, size: int, own: Headers, precedent: Precedent) -> None:
        # A change to the models since the request came has removed its head. Another request may
        # have put that back, so the model is looked up too.
        if head not in self._routines or precedent.room > SMALL or not self._is_current(precedent):
            return
        envelope, outputs = precedent.envelope, precedent.outputs
        if envelope.info.kind != "engine" and not _are_as_declared(outputs, envelope.info):
            return
        given = [(each.name, each.dtype, each.shape) for each in envelope.inputs]
        if (pattern := self.proxy.requests.pattern_of(precedent.request, given)) is None:
            return
        ends = [*accumulate([p.size for p in pattern.inputs], initial=len(envelope.text))]
        if ends[-1] == size:
            inputs = [slice(*span) for span in pairwise(ends)]
            sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in outputs]
            total = len(precedent.text) + sum(sizes)
            headers = precedent.headers + own
            self._routines[head] = Routine(precedent, pattern, headers, size, inputs, total)

    def forget(self, data: bytes) -> None:
        """The next request like this one sets a new precedent, and so takes its room anew."""
        self._routines.pop(_head_of(data), None)

    def _is_current(self, precedent: Precedent) -> bool:
        try:
            found = self.proxy.find(precedent.request.model, precedent.request.version)
        except Error:
            return False
        return found is precedent.envelope.info and not self.proxy.closed.is_set()


def _are_as_declared(outputs: list[Described], info: ModelInfo) -> bool:
    """Otherwise their sizes may follow the values of the inputs."""
    row = slice(bool(info.max_batch_size), None)
    return all(
        dtype != BYTES and shape[row] == info.outputs[name].shape[row]
        for name, dtype, shape in outputs
    )


def _head_of(data: bytes) -> bytes:
    """This only finds a key. Whether it is a head is for httptools to say."""
    return data[: data.find(b"\r\n\r\n") + 4]


class Repeat(Struct):
    """It has its room in the budget until it ends, or until an exchange has taken it over."""

    repeats: Repeats
    routine: Routine
    client: Client
    data: bytes  # The whole request.
    started: float
    ticket: tuple[int, int] = (0, 0)  # The number of its message, and its offset.
    reply: asyncio.Future[Answer | Failure] | None = None
    sent: Parts | None = None  # An answer that its client has not taken yet.
    dropped: tuple[int, str] | None = None  # The arguments of ``drop``, for its exchange to come.

    def take(self, version: int, outputs: list[Packed], memory: mmap, offset: int) -> bool:
        routine, client = self.routine, self.client
        precedent = routine.precedent
        if self.reply is not None or version != precedent.envelope.info.version:
            return False
        if outputs != routine.packed and not routine.find_outputs(outputs):
            self.repeats.forget(self.data)
            return False
        parts = [precedent.text]
        for start, stop in routine.outputs:
            parts.append(memory[offset + start : offset + stop])
        if not client.answer_at_once(routine.headers, parts, routine.answer_size):
            return False
        if client.is_full:
            self.sent = parts
            client.wake()
        else:
            repeats, model = self.repeats, precedent.request.model
            repeats.budget.charge(-precedent.room, model)
            repeats.proxy.observe(model, 200, perf_counter() - self.started)
            client.end_repeat()
        return True

    def future(self) -> asyncio.Future[Answer | Failure]:
        if self.reply is None:
            self.reply = self.repeats.proxy.loop.create_future()
            self.client.wake()
        return self.reply

    async def go_on(self, exchange: Exchange) -> Reply:
        precedent, proxy = self.routine.precedent, self.repeats.proxy
        exchange.model, exchange.held = precedent.request.model, precedent.room
        if self.sent is not None:
            return 200, precedent.headers, self.sent
        exchange.enter(INFERRING)
        if not (reply := self.future()).done() and self.dropped:  # Only a wait can be cancelled.
            exchange.drop(*self.dropped)
        answer = await proxy.answer_to(reply, *self.ticket)
        if (expected := precedent.request.expected) and not expected.exact:
            learn(expected, answer.outputs)
        return await inference.reply_with(
            proxy, exchange, precedent.envelope, precedent.request, answer
        )
