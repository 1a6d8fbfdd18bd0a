"""``Models``, in a front end: each call is sent to the engine's process."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable, MutableSequence
from functools import partial
from typing import Any, cast

import msgspec

from trt_async.errors import Closed, Error
from trt_async.events import Refusal, Shape
from trt_async.serving.answers import Expectations, learn
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.channel import Channel
from trt_async.serving.frontends.messages import Failure, FromEngine
from trt_async.serving.frontends.requests import Requests, encode_for
from trt_async.serving.frontends.responses import Inbox
from trt_async.serving.interface import (
    Answer,
    Expected,
    Inference,
    ModelInfo,
    still_starting,
    unknown_model,
    unknown_version,
)
from trt_async.serving.refusal_counts import count_refusal

_MOST_OBSERVED = 256  # More would hold up the engine's loop when they arrive.


class Proxy(Channel[FromEngine]):
    """``files`` and ``budget``, ``spare`` and ``own`` are for its shared memory."""

    def __init__(
        self,
        files: socket.socket,
        budget: Budget,
        spare: MutableSequence[int],
        own: int,
        on_stop: Callable[[bool], None],
    ) -> None:
        super().__init__(FromEngine)
        #: Its result is False if the engine's process closes the channel first.
        self.told_to_listen: asyncio.Future[bool] = self.loop.create_future()
        self.requests = Requests(self, files, budget, spare, own)
        self.arena = self.requests.arena
        #: These are called when the served versions change, and when the engine's process ends.
        self.on_change: list[Callable[[], object]] = []
        self._budget = budget
        self._on_stop = on_stop
        self._replies: dict[int, asyncio.Future[messages.Returned | messages.Raised]] = {}
        self._table: dict[str, dict[int, ModelInfo]] = {}
        self._started = False
        self._shared_bytes = 0
        self._expectations = Expectations(self._output_shapes)
        self.on_change.append(self._expectations.clear)
        self._observed: defaultdict[tuple[str, int], list[float]] = defaultdict(list)

    def find(self, name: str, version: int = 0) -> ModelInfo:
        if (versions := self._table.get(name)) is None:
            raise unknown_model(name, self._table) if self._started else still_starting(name)
        if (info := versions.get(version or max(versions))) is None:
            raise unknown_version(name, versions)
        return info

    def versions(self, name: str) -> list[int]:
        return sorted(self._table.get(name, ()))

    def table(self) -> list[ModelInfo]:
        return [info for versions in self._table.values() for info in versions.values()]

    def shared_bytes(self) -> int:
        """What the requests in flight have in shared memory, and so not on this process's heap."""
        return self._shared_bytes

    async def expect(self, request: Inference) -> Expected:
        return await self._expectations.expect(self.find(request.model, request.version), request)

    async def _output_shapes(
        self, name: str, version: int, shapes: dict[str, Shape]
    ) -> dict[str, Shape]:
        found = await self._call("output_shapes", name=name, version=version, shapes=shapes)
        return {name: tuple(shape) for name, shape in found.items()}

    async def infer(self, request: Inference) -> Answer:
        """This empties ``request.inputs``, so that the budget need not cover two copies."""
        inbox = Inbox(self._budget, request.model) if request.respond else None
        try:
            expected = request.expected or await self.expect(request)
            if self.closed.is_set():
                raise _engine_is_gone()
            reply, number, offset = self.requests.send(request, expected, inbox)
        except Error as error:
            count_refusal(self.refused, error)
            raise
        size = expected.nbytes
        while request.inputs:
            size += request.inputs.popitem()[1].nbytes
        self._shared_bytes += size
        try:
            responses = None
            if inbox and request.respond:
                responses = inbox.pass_on(
                    request.respond, partial(self._acknowledge, number), reply
                )
            answer = await self.answer_to(reply, number, offset, responses)
        finally:
            self._shared_bytes -= size
        if not expected.exact:
            learn(expected, answer.outputs)
        return answer

    async def answer_to(
        self,
        reply: asyncio.Future[Answer | Failure],
        number: int,
        offset: int,
        responses: Awaitable[None] | None = None,
    ) -> Answer:
        """Wait for a request that has been sent. If the wait fails, the request is cancelled."""
        try:
            if responses:
                await responses
            answer = await reply
        except (asyncio.CancelledError, Exception):
            reply.cancel()
            self.send(messages.Cancel(number, offset))
            raise
        if type(answer) is not Answer:
            raise cast(Failure, answer).error()
        return answer

    def _acknowledge(self, number: int, size: int) -> None:
        self.send(messages.Acknowledged(number, size))

    def observe(self, model: str, status: int, seconds: float) -> None:
        observed = self._observed[model, status]
        observed.append(seconds)
        if len(observed) >= _MOST_OBSERVED:
            self.send_observed()

    def refused(self, reason: Refusal) -> None:
        self.send(messages.Refused(reason), at_once=False)

    async def is_live(self) -> bool:
        return bool(await self._call("is_live"))

    async def is_ready(self, name: str = "", version: int = 0) -> bool:
        return bool(await self._call("is_ready", name=name, version=version))

    async def statistics(self, name: str = "", version: int = 0) -> list[dict[str, Any]]:
        return list(await self._call("statistics", name=name, version=version))

    async def index(self, *, ready_only: bool = False) -> list[dict[str, str]]:
        return list(await self._call("index", ready_only=ready_only))

    async def load(self, name: str, config: str = "") -> None:
        await self._call("load", name=name, config=config)

    async def unload(self, name: str, dependents: bool = False) -> None:
        await self._call("unload", name=name, dependents=dependents)

    async def verdicts(self) -> str:
        return str(await self._call("verdicts"))

    async def metrics(self) -> bytes:
        return bytes(await self._call("metrics"))

    def send_observed(self) -> None:
        while self._observed:
            (model, status), seconds = self._observed.popitem()
            self.send(messages.Observed(model, status, seconds), at_once=False)

    def received(self, incoming: list[FromEngine]) -> None:
        for message in incoming:
            match message:
                case messages.Done() | messages.Answered() | messages.Failed():
                    self.requests.received(message)
                case messages.Responded():
                    self.requests.responded(message)
                case messages.Unusable():
                    self.arena.avoid(message.segment)
                case messages.DoesClientWait():
                    self.requests.ask_client(message.number)
                case messages.Returned() | messages.Raised():
                    if not (reply := self._replies.pop(message.number)).done():
                        reply.set_result(message)
                case messages.Table():
                    self._table = {}
                    self._changed()
                    self._started = not message.starting
                    for info in message.models:
                        self._table.setdefault(info.name, {})[info.version] = info
                case messages.Ping():
                    self.send_observed()
                    self.send(messages.Pong())
                case messages.Listen():
                    self.told_to_listen.set_result(True)
                case messages.Stop():
                    self._on_stop(message.at_once)

    def _changed(self) -> None:
        for callback in self.on_change:
            callback()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._changed()
        self.requests.close(failure := Failure.of(_engine_is_gone()))
        for number, reply in self._replies.items():
            if not reply.done():
                reply.set_result(messages.Raised(number, failure))
        if not self.told_to_listen.done():
            self.told_to_listen.set_result(False)
        self._on_stop(True)

    async def _call(self, method: messages.Method, **arguments: Any) -> Any:
        if self.closed.is_set():
            raise _engine_is_gone()
        number = next(self.numbers)
        call = encode_for(arguments.get("name", ""), messages.Call(number, method, arguments))
        self.send(msgspec.Raw(call))
        reply = self._replies[number] = self.loop.create_future()
        try:
            answer = await reply
        except asyncio.CancelledError:
            self.send(messages.Cancel(number))
            raise
        if isinstance(answer, messages.Raised):
            raise answer.failure.error()
        return answer.value


def _engine_is_gone() -> Closed:
    return Closed("the server is shutting down, because the engine's process has ended")
