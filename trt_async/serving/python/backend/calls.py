"""A model's calls to other models."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from . import messages, responses
from .channel import Buffer
from .link import link
from .responses import InferenceResponse

Outcome = Future[Any]
_Arrival = tuple[messages.Response, list[Buffer]]

#: The numbers of the requests of the execution. A thread that the model starts has none.
callers: ContextVar[tuple[int, ...]] = ContextVar("callers", default=())

_open: dict[int, Callable[[_Arrival], object]] = {}


class Responses(Iterator[InferenceResponse]):
    """Those of a decoupled call. The other model waits while these are not read."""

    def __init__(self, number: int) -> None:
        self.arrivals: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
        self._number = number
        self._has_ended = False

    def __next__(self) -> InferenceResponse:
        if self._has_ended:
            raise StopIteration
        packed, buffers = self.arrivals.get()
        if packed[-1]:
            self._has_ended = True
        else:
            link.send(messages.Taken(self._number, sum([buffer.size for buffer in buffers])))
        return responses.unpack(packed, buffers)

    def cancel(self) -> None:
        link.send(messages.Cancel(self._number))

    def __del__(self) -> None:
        if not self._has_ended:
            link.later.append(messages.Cancel(self._number))


def call(
    request: messages.Request, buffers: list[Buffer], model: str, version: int, decoupled: bool
) -> Outcome:
    number, outcome = request[0], Outcome()
    outcome.set_running_or_notify_cancel()  # A cancelled future would refuse its result.
    if decoupled:
        outcome.set_result(stream := Responses(number))
        _open[number] = stream.arrivals.put
    else:
        _open[number] = lambda arrival: outcome.set_result(responses.unpack(*arrival))
    try:
        link.send(messages.Call(request, model, version, decoupled, callers.get()), buffers)
    except BaseException:
        del _open[number]
        raise
    return outcome


def _called(called: messages.Called, buffers: list[Buffer]) -> None:
    number, *_, final = called.response
    (_open.pop(number) if final else _open[number])((called.response, buffers))


link.handlers[messages.Called] = _called
