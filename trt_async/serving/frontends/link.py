"""The engine's end of the channel to one front end: it makes that front end's calls.

Every request of the whole server passes through here, on one thread, so each microsecond counts.
"""

import asyncio
import contextlib
import mmap
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import structlog
from numpy import ndarray

from trt_async.errors import Closed, Error, Unavailable
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.channel import Channel, encoded
from trt_async.serving.frontends.messages import TYPES, FromFrontEnd, Infer, inline
from trt_async.serving.interface import Inference
from trt_async.serving.models import ServedModels

_MOST_IDLE = 256


class Link(Channel[FromFrontEnd]):
    """``settle`` waits until every front end has caught up with the engine's process."""

    def __init__(
        self, models: ServedModels, arena: mmap.mmap | None, settle: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(FromFrontEnd)
        #: Its result is None, or why the front end will never listen.
        self.listening: asyncio.Future[Error | None] = self.loop.create_future()
        self._models = models
        self._arena = arena
        self._settle = settle
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._idle: list[tuple[asyncio.Task[None], asyncio.Future[Infer]]] = []
        self._pings: list[asyncio.Event] = []

    def ping(self) -> asyncio.Event:
        """The event is set when the front end has answered, or is dead."""
        self._pings.append(pong := asyncio.Event())
        self.send(messages.Ping())
        if self.closed.is_set():
            pong.set()
        return pong

    def received(self, incoming: list[FromFrontEnd]) -> None:
        calls, idle, create_task = self._calls, self._idle, self.loop.create_task
        for message in incoming:
            if type(message) is Infer:
                # Either way, requests start in the order of their messages, as a sequence's must.
                if idle:
                    calls[message.number], wakeup = idle.pop()
                    wakeup.set_result(message)
                else:
                    calls[message.number] = create_task(self._work(message))
                continue
            match message:
                case messages.Call():
                    calls[message.number] = create_task(self._call(message))
                case messages.Cancel():
                    # A task that was cancelled before it had started would send no reply.
                    self.loop.call_soon(self._cancel, message.number)
                case messages.Observed(model, status, seconds):
                    self._models.observe_many(model, status, seconds)
                case messages.Refused():
                    self._models.refused(message.reason)
                case messages.Pong():
                    self._pings.pop(0).set()
                case messages.Listening():
                    self.listening.set_result(None)
                case messages.CannotListen():
                    self.listening.set_result(Unavailable(message.reason))

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        for number in self._calls:
            self.loop.call_soon(self._cancel, number)
        self.loop.call_soon(self._drop_arena)  # By then, the last requests have their inputs.
        while self._idle:
            self._idle.pop()[0].cancel()
        for pong in self._pings:
            pong.set()
        if not self.listening.done():
            self.listening.set_result(Unavailable("a front end ended before it could listen"))

    def _drop_arena(self) -> None:
        """Unmap the arena now, because the garbage collector may never reach a dead link."""
        self._arena = None

    def _cancel(self, number: int) -> None:
        if task := self._calls.get(number):
            task.cancel()

    async def _work(self, message: Infer) -> None:
        """A task serves one request after another, because waking it costs less than a new one."""
        task, idle, create_future = self._calls[message.number], self._idle, self.loop.create_future
        while True:
            await self._infer(message)
            if task.cancelling() or len(idle) >= _MOST_IDLE or self.closed.is_set():
                return
            del message
            idle.append((task, wakeup := create_future()))
            message = await wakeup
            del wakeup

    async def _infer(self, message: Infer) -> None:
        number, inputs = message.number, {}
        for name, code, shape, data in message.inputs:
            if isinstance(data, int):
                inputs[name] = ndarray(shape, TYPES[code], self._arena, data)
            else:
                inputs[name] = ndarray(shape, TYPES[code], data)
        try:
            answer = await self._models.infer(
                Inference(
                    message.model,
                    message.version,
                    inputs,
                    message.outputs,
                    message.id,
                    message.priority,
                    message.timeout_us,
                    message.sequence_id,
                    message.sequence_start,
                    message.sequence_end,
                    message.trace,
                )
            )
            outputs = [inline(name, array) for name, array in answer.outputs.items()]
        except asyncio.CancelledError:
            self._reply_once_unread(number, inputs)
        except Exception as error:
            self.send(_raised(number, message.model, error))
        else:
            # A lone answer does not wait for the loop to turn.
            answered = messages.Answered(number, answer.version, outputs, answer.labels)
            self.send(answered, len(self._calls) == 1)
        finally:
            del self._calls[number]

    def _reply_once_unread(self, number: int, inputs: dict[str, Any]) -> None:
        """The reply lets the front end overwrite the inputs. But a batch that has started may
        still read those of a cancelled request, so wait until nothing refers to them."""
        unread = {name for name, array in inputs.items() if array.base is self._arena}

        def forget(name: str | None) -> None:
            unread.discard(name)
            if not unread:
                self.send(_cancelled(number))

        def collected(name: str) -> None:  # On any thread.
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(forget, name)

        for name in unread:
            weakref.finalize(inputs[name], collected, name)
        inputs.clear()
        forget(None)

    async def _call(self, call: messages.Call) -> None:
        try:
            if call.method in ("metrics", "verdicts"):  # So that they count every request so far.
                await self._settle()
            value = await getattr(self._models, call.method)(**call.arguments)
            if call.method in ("load", "unload"):  # Every front end must see the change first.
                await self._settle()
            self.send(encoded(messages.Returned(call.number, value)))
        except asyncio.CancelledError:
            self.send(_cancelled(call.number))
        except Exception as error:
            self.send(_raised(call.number, call.arguments.get("name", ""), error))
        finally:
            del self._calls[call.number]


def _cancelled(number: int) -> messages.Raised:
    return messages.Raised.of(number, Closed("the request was cancelled"))


def _raised(number: int, model: str, error: Exception) -> messages.Raised:
    if not isinstance(error, Error):
        logger = structlog.get_logger("trt_async")
        with contextlib.suppress(OSError):  # The call gets its reply even if the log is closed.
            logger.error("trt.server_error", model=model, exc_info=error)
        error = Error(f"the server failed on a request for model {model!r}: {error!r}")
    return messages.Raised.of(number, error)
