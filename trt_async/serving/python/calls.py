"""What one instance asks of the server: calls to other models, model control and metrics."""

import asyncio
from collections.abc import Coroutine
from contextlib import AbstractContextManager
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trt_async.errors import Error, Overloaded
from trt_async.serving.interface import (
    RESPONSE_OVERHEAD,
    RESPONSE_WINDOW,
    Answer,
    Cancelled,
    Inference,
)
from trt_async.serving.models.errors import as_error
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.python import tensors
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.channel import Buffer, Outgoing
from trt_async.serving.python.connection import Connection
from trt_async.serving.python.services import Services
from trt_async.serving.stacks import stacks_of, tensors_of

MAX_CALLS = 4096  # That one instance may have open.


@dataclass(slots=True)
class _Window:
    untaken: int = 0  # Bytes of a decoupled call's responses.
    moved: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_full(self) -> bool:
        return self.untaken >= RESPONSE_WINDOW


class Calls:
    def __init__(self, spec: ModelSpec, services: Services, connection: Connection) -> None:
        self._spec = spec
        self._services = services
        self._connection = connection
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._windows: dict[int, _Window] = {}

    @property
    def are_pending(self) -> bool:
        """They are not if the instance has left one unread, as the others may be behind that."""
        return bool(self._tasks) and not any(window.is_full for window in self._windows.values())

    def start(
        self, call: messages.Call, buffers: list[Buffer], callers: tuple[Inference, ...]
    ) -> None:
        """``callers`` are the requests that wait for it, of those that are still open."""
        number, inputs, outputs, (label,), sequence, flags, timeout, parameters = call.request
        if len(self._tasks) >= MAX_CALLS:
            self._reply(number, Overloaded(f"this instance has {MAX_CALLS} calls open"), True)
            return
        self._connection.pool = self._services.pool
        request = Inference(
            call.model,
            call.version,
            tensors_of(tensors.unpack(inputs, buffers, 1)),
            tuple(dict.fromkeys(outputs)) or None,
            label,
            timeout_us=timeout,
            sequence_id=sequence or 0,
            sequence_start=bool(flags & messages.SEQUENCE_START),
            sequence_end=bool(flags & messages.SEQUENCE_END),
            parameters=parameters,
            callers=callers or (Inference(self._spec.name, self._spec.version, {}),),
        )
        if call.decoupled:
            self._windows[number] = _Window()
            request.respond = partial(self._respond, number)
        self._run(number, self._call(number, request))

    def received(self, message: messages.Cancel | messages.Taken | messages.Ask) -> None:
        match message:
            case messages.Cancel(number) if number in self._tasks:
                # Later, since a task that has not begun would send no reply.
                asyncio.get_running_loop().call_soon(self._tasks[number].cancel)
            case messages.Taken(number, size) if window := self._windows.get(number):
                window.untaken -= size + RESPONSE_OVERHEAD
                window.moved.set()
            case messages.Ask(0, method, arguments):
                self._services.registry.change(method, *arguments)
            case messages.Ask(number, method, arguments):
                self._run(number, self._tell(number, method, arguments))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _run(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        # The reader's context is that of whichever request made the instance start.
        task = asyncio.get_running_loop().create_task(work, context=Context())
        self._tasks[number] = task
        task.add_done_callback(lambda _: self._tasks.pop(number))

    async def _call(self, number: int, request: Inference) -> None:
        try:
            with self._waiting_for(request.model):
                self._reply(number, await self._services.models.infer(request), True)
        except asyncio.CancelledError:
            self._reply(number, Cancelled("the call was cancelled"), True)
        except Exception as error:
            self._reply(number, as_error(request.model, error), True)
        finally:
            self._windows.pop(number, None)

    async def _respond(self, number: int, response: Answer | Error) -> None:
        window = self._windows[number]
        while window.is_full:
            window.moved.clear()
            await window.moved.wait()
        window.untaken += self._reply(number, response, False) + RESPONSE_OVERHEAD

    def _reply(self, number: int, response: Answer | Error, is_last: bool) -> int:
        """Return the size of its tensors."""
        buffers: list[Outgoing] = []
        packed: messages.Response
        if isinstance(response, Error):
            packed = (number, None, None, tensors.failure_of(response), is_last, 1)
        else:
            outputs = tensors.pack(stacks_of(response.outputs), buffers)
            packed = (number, outputs, response.parameters, None, is_last, 1)
        self._connection.send(messages.Called(packed), buffers)
        return sum([buffer.size for buffer in buffers])

    async def _tell(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            told = messages.Told(number, await self._serve(method, arguments), "")
        except Exception as error:
            told = messages.Told(number, None, str(as_error(self._spec.name, error)))
        self._connection.send(told)

    async def _serve(self, method: str, arguments: tuple[Any, ...]) -> Any:
        models, registry = self._services.models, self._services.registry
        if method in ("add_family", "add_series"):
            return getattr(registry, method)(self._services, *arguments)
        if method == "value":
            return registry.value(*arguments)
        if method == "is_ready":
            return await models.is_ready(*arguments)
        with self._waiting_for(arguments[0]):
            return await getattr(models, method)(*arguments)

    def _waiting_for(self, model: str) -> AbstractContextManager[None]:
        return self._services.waits.waiting(self._spec.name, model, self._services.models)
