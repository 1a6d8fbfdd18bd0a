"""A model's calls to other models."""

import queue
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from . import messages, responses
from .channel import Buffer, Outgoing
from .link import link
from .responses import InferenceResponse

_Arrival = tuple[messages.Response, list[Buffer]]
Deliver = Callable[[_Arrival], object]

#: The numbers of the requests of the execution. A thread that the model starts has none.
callers: ContextVar[Sequence[int]] = ContextVar("callers", default=())

_open: dict[int, Deliver] = {}


class Responses(Iterator[InferenceResponse]):
    """Those of one call. A decoupled model waits while these are not read."""

    def __init__(self, number: int) -> None:
        self.arrivals: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
        self._number = number
        self._has_ended = False

    def __next__(self) -> InferenceResponse:
        if self._has_ended:
            raise StopIteration
        packed, buffers = link.wait(self.arrivals)
        if packed[4]:
            self._has_ended = True
        else:
            link.send(messages.Taken(self._number, sum([buffer.size for buffer in buffers])))
        return responses.unpack(packed, buffers)

    def cancel(self) -> None:
        link.send(messages.Cancel(self._number))

    def __del__(self) -> None:
        if not self._has_ended:
            link.later.append(messages.Cancel(self._number))


def call(message: messages.Call, buffers: list[Outgoing], deliver: Deliver) -> None:
    """The reading thread gives each response to ``deliver``."""
    _open[number := message.request[0]] = deliver
    try:
        link.send(message, buffers)
    except BaseException:
        del _open[number]
        raise


def _called(called: messages.Called, buffers: list[Buffer]) -> None:
    number, *_, final, _ = called.response
    (_open.pop(number) if final else _open[number])((called.response, buffers))


link.handlers[messages.Called] = _called
