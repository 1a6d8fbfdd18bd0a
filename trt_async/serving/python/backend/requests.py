"""Triton's ``InferenceRequest``: one that the model is given, or one that it makes."""

import asyncio
import json
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum
from operator import index
from typing import Any

from . import calls, messages, responses, tensors
from .channel import Buffer, Outgoing
from .errors import TritonModelException
from .link import link
from .responses import checked_parameters
from .senders import Execution, Sender
from .tensors import Tensor
from .texts import plain

RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2


class MemoryType(Enum):
    GPU = 0
    CPU = 1


@dataclass
class PreferredMemory:
    """It has no effect, as every tensor is on the host."""

    preferred_memory_type: MemoryType
    preferred_device_id: int = 0


class InferenceTrace:
    """The server joins a call to its caller's trace by itself, so this holds nothing."""

    def get_context(self) -> None:
        return None


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("a request needs model_name, inputs and requested_output_names")
        self._inputs = tensors.checked(inputs)
        self._outputs = tuple(map(plain, requested_output_names))
        self._id = plain(request_id)
        is_text = isinstance(correlation_id, str)
        self._sequence = plain(correlation_id) if is_text else _unsigned(correlation_id)
        self._flags = _unsigned(flags)
        self._timeout = _unsigned(timeout)
        self._parameters = checked_parameters(parameters)
        self._model = (plain(model_name), max(int(index(model_version)), 0))
        # These are for one that ``execute`` was given.
        self._execution: Execution | None = None
        self._number = 0
        self._sender: Sender | None = None

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._sequence

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = _unsigned(flags)

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters or {}, separators=(",", ":"), ensure_ascii=False)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._execution is not None and self._number in self._execution.cancelled

    def get_response_sender(self) -> Sender:
        if self._execution is None:
            raise TritonModelException("only a request that execute was given has a sender")
        self._sender = self._sender or self._execution.sender(self._number, self._outputs)
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if flags != RELEASE_ALL:
            raise TritonModelException("trt-async does not reschedule requests")

    def exec(self, decoupled: bool = False) -> Any:
        """Return the response or, if ``decoupled``, an iterator of them. A failure is one too."""
        stream = calls.Responses(number := next(link.numbers))
        self._call(number, bool(decoupled), stream.arrivals.put)
        return stream if decoupled else next(stream)

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[Any]":
        loop, outcome = asyncio.get_running_loop(), Future[Any]()
        outcome.set_running_or_notify_cancel()  # A cancelled future would refuse its result.
        if decoupled:
            outcome.set_result(self.exec(decoupled))
        else:
            number = next(link.numbers)
            self._call(number, False, lambda given: outcome.set_result(responses.unpack(*given)))
        return asyncio.wrap_future(outcome, loop=loop)

    def _call(self, number: int, decoupled: bool, deliver: calls.Deliver) -> None:
        buffers: list[Outgoing] = []
        inputs = tensors.pack([self._inputs], buffers)
        about = ([self._id], self._sequence, self._flags, self._timeout, self._parameters)
        request = (number, inputs, self._outputs, *about)
        message = messages.Call(request, *self._model, decoupled, tuple(calls.callers.get()))
        calls.call(message, buffers, deliver)


def unpack(
    packed: messages.Request, buffers: list[Buffer], execution: Execution, model: tuple[str, int]
) -> list[InferenceRequest]:
    number, described, outputs, ids, sequence, flags, timeout, parameters = packed
    requests = []
    for inputs, label in zip(tensors.unpack(described, buffers, len(ids)), ids, strict=True):
        requests.append(request := object.__new__(InferenceRequest))
        request._inputs, request._outputs, request._id = inputs, outputs, label
        request._sequence, request._flags, request._timeout = sequence, flags, timeout
        request._parameters, request._model = parameters, model
        request._execution, request._number, request._sender = execution, number, None
        number += 1
    return requests


def _unsigned(value: Any) -> int:
    if not 0 <= (number := int(index(value))) < 2**64:
        raise TritonModelException(f"expected an unsigned number of 64 bits, got {value}")
    return number
