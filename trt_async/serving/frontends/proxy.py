"""``Models``, in a front end: each call is sent to the engine's process."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import Closed, InvalidInput
from trt_async.events import Refusal, Shape
from trt_async.serving.answers import Expectations
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.arena import SMALLEST, Arena, Block
from trt_async.serving.frontends.channel import Channel, encoded
from trt_async.serving.frontends.messages import CODES, TYPES, FromEngine, Tensor, inline
from trt_async.serving.interface import (
    Answer,
    Expected,
    Inference,
    ModelInfo,
    still_starting,
    unknown_model,
    unknown_version,
)

_MOST_OBSERVED = 256  # More would hold up the engine's loop when they arrive.


class Proxy(Channel[FromEngine]):
    """A request's blocks stay taken until its reply has come, even if its caller has left."""

    def __init__(self, arena: Arena | None, on_stop: Callable[[bool], None]) -> None:
        super().__init__(FromEngine)
        #: Its result is False if the engine's process closes the channel first.
        self.told_to_listen: asyncio.Future[bool] = self.loop.create_future()
        self._arena = arena
        self._on_stop = on_stop
        self._numbers = count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._blocks: dict[int, list[Block]] = {}
        self._table: dict[str, dict[int, ModelInfo]] = {}
        self._started = asyncio.Event()
        self._expectations = Expectations(self._output_shapes)
        self._observed: defaultdict[tuple[str, int], list[float]] = defaultdict(list)

    def find(self, name: str, version: int = 0) -> ModelInfo:
        if (versions := self._table.get(name)) is None:
            started = self._started.is_set()
            raise unknown_model(name, self._table) if started else still_starting(name)
        if (info := versions.get(version or max(versions))) is None:
            raise unknown_version(name, versions)
        return info

    def versions(self, name: str) -> list[int]:
        return sorted(self._table.get(name, ()))

    async def expect(self, request: Inference) -> Expected:
        return await self._expectations.expect(self.find(request.model, request.version), request)

    async def _output_shapes(
        self, name: str, version: int, shapes: dict[str, Shape]
    ) -> dict[str, Shape]:
        found = await self._call("output_shapes", name=name, version=version, shapes=shapes)
        return {name: tuple(shape) for name, shape in found.items()}

    async def infer(self, request: Inference) -> Answer:
        """This empties ``request.inputs``, so that the budget need not cover two copies."""
        number = next(self._numbers)
        message = messages.Infer(
            number,
            [self._place(number, name, array) for name, array in request.inputs.items()],
            request.model,
            request.version,
            request.outputs,
            request.id,
            request.priority,
            request.timeout_us,
            request.sequence_id,
            request.sequence_start,
            request.sequence_end,
            request.trace,
        )
        request.inputs.clear()
        answered: messages.Answered = await self._ask(message, request.model)
        outputs: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, TYPES[code], data)  # type: ignore[arg-type]
            for name, code, shape, data in answered.outputs
        }
        return Answer(answered.version, outputs, answered.labels)

    def observe(self, model: str, status: int, seconds: float) -> None:
        observed = self._observed[model, status]
        observed.append(seconds)
        if len(observed) >= _MOST_OBSERVED:
            self.send_observed()

    def refused(self, reason: Refusal) -> None:
        self.send(messages.Refused(reason), at_once=False)

    async def until_started(self) -> None:
        await self._started.wait()

    async def is_live(self) -> bool:
        return bool(await self._call("is_live"))

    async def is_ready(self, name: str = "", version: int = 0) -> bool:
        return bool(await self._call("is_ready", name=name, version=version))

    async def statistics(self, name: str = "", version: int = 0) -> list[dict[str, Any]]:
        return list(await self._call("statistics", name=name, version=version))

    async def index(self, *, ready_only: bool = False) -> list[dict[str, str]]:
        return list(await self._call("index", ready_only=ready_only))

    async def load(self, name: str) -> None:
        await self._call("load", name=name)

    async def unload(self, name: str) -> None:
        await self._call("unload", name=name)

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
                case messages.Answered() | messages.Returned() | messages.Raised():
                    self._give_back(message.number)
                    if not (reply := self._replies.pop(message.number)).done():
                        reply.set_result(message)
                case messages.Table():
                    self._table = {}
                    self._expectations.clear()
                    if not message.starting:
                        self._started.set()
                    for info in message.models:
                        self._table.setdefault(info.name, {})[info.version] = info
                case messages.Ping():
                    self.send_observed()
                    self.send(messages.Pong())
                case messages.Listen():
                    self.told_to_listen.set_result(True)
                case messages.Stop():
                    self._on_stop(message.at_once)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        for number, reply in self._replies.items():
            if not reply.done():
                reply.set_result(messages.Raised.of(number, _engine_is_gone()))
        if not self.told_to_listen.done():
            self.told_to_listen.set_result(False)
        self._on_stop(True)

    async def _call(self, method: messages.Method, **arguments: Any) -> Any:
        message = messages.Call(next(self._numbers), method, arguments)
        return (await self._ask(message, arguments.get("name", ""))).value

    async def _ask(self, message: messages.Infer | messages.Call, model: str) -> Any:
        number = message.number
        if self.closed.is_set():
            self._give_back(number)
            raise _engine_is_gone()
        try:
            # A lone request does not wait for the loop to turn.
            self.send(encoded(message), at_once=not self._replies)
        except (OverflowError, UnicodeError) as error:
            self._give_back(number)
            if type(message) is messages.Infer:
                self.refused("invalid")
            cause = "a number is over 64 bits, or some text is not Unicode"
            raise InvalidInput(f"in a request for model {model!r}, {cause}") from error
        reply = self._replies[number] = self.loop.create_future()
        try:
            answer = await reply
        except asyncio.CancelledError:
            self.send(messages.Cancel(number))
            raise
        if type(answer) is messages.Raised:
            raise answer.error()
        return answer

    def _place(self, number: int, name: str, array: NDArray[Any]) -> Tensor:
        arena = self._arena
        if arena is None or array.nbytes < SMALLEST or not (block := arena.take(array.nbytes)):
            return inline(name, array)
        self._blocks.setdefault(number, []).append(block)
        np.ndarray(array.shape, array.dtype, arena.memory, block[0])[...] = array
        return name, CODES[array.dtype], array.shape, block[0]

    def _give_back(self, number: int) -> None:
        for block in self._blocks.pop(number, ()):
            assert self._arena is not None
            self._arena.give_back(block)


def _engine_is_gone() -> Closed:
    return Closed("the server is shutting down, because the engine's process has ended")
