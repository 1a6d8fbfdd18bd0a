"""The way back for each request that the instance has been given."""

import threading
import weakref
from collections.abc import Collection

from . import messages, responses
from .channel import Buffer, Outgoing
from .errors import TritonModelException
from .link import link
from .responses import InferenceResponse

FINAL = 1


class Senders:
    """Passes cancellations and room on to the senders that are open."""

    def __init__(self, policy: messages.Initialize) -> None:
        self.policy = policy
        self.changed = threading.Condition()
        self._open: weakref.WeakValueDictionary[int, Sender] = weakref.WeakValueDictionary()
        self._early: set[int] = set()  # Cancellations that have overtaken their requests.
        self._last = 0  # Requests are numbered in the order in which they are sent.
        link.handlers |= {messages.Cancel: self._cancel, messages.Taken: self._taken}

    def open(self, request: messages.Request, started: float) -> "list[Sender]":
        first, _, wanted, ids = request[:4]
        senders = [Sender(self, n, wanted, started) for n in range(first, first + len(ids))]
        with self.changed:
            for sender in senders:
                self._open[sender.number] = sender
                sender.cancelled = sender.number in self._early
            self._last = max(senders[-1].number, self._last)
            if self._early:
                self._early = {each for each in self._early if each > self._last}
        return senders

    def _cancel(self, cancel: messages.Cancel, buffers: list[Buffer]) -> None:
        with self.changed:
            if sender := self._open.get(cancel.number):
                sender.cancelled = True
                self.changed.notify_all()
            elif cancel.number > self._last:
                self._early.add(cancel.number)

    def _taken(self, taken: messages.Taken, buffers: list[Buffer]) -> None:
        with self.changed:
            if sender := self._open.get(taken.number):
                sender.untaken -= taken.size
                self.changed.notify_all()


class Sender:
    """Triton's ``InferenceResponseSender``. It also carries what ``execute`` returns."""

    def __init__(
        self, senders: Senders, number: int, wanted: Collection[str], started: float
    ) -> None:
        self.number = number
        self.cancelled = False
        self.untaken = 0  # Bytes.
        self.closed = False
        self.has_sent = False
        self.is_lent = False  # The model has it, or is expected to take it.
        self._senders = senders
        self._wanted = wanted
        self._started = started
        self._turn = threading.Lock()  # No response may follow the last.

    def __del__(self) -> None:
        if self.is_lent and not self.is_answered:
            text = "it let go of the request, and had not sent TRITONSERVER_RESPONSE_COMPLETE_FINAL"
            failure = responses.failure(self.number, text)
            link.later.append(messages.Responded(self._started, [failure], None))

    @property
    def is_answered(self) -> bool:
        return self.closed or (self.has_sent and not self._senders.policy.decoupled)

    def is_cancelled(self) -> bool:
        return self.cancelled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """This waits while the client is far behind."""
        if not isinstance(response, InferenceResponse | None):
            raise TritonModelException(f"expected a response, got {type(response).__name__}")
        if flags not in (0, FINAL) or (response is None and not flags):
            raise TritonModelException("send needs a response, the final flag, or both")
        policy, changed = self._senders.policy, self._senders.changed
        with self._turn:
            if self.closed:
                raise TritonModelException("this response sender has been closed")
            if not policy.decoupled and self.has_sent is (response is not None):
                raise TritonModelException("a model that is not decoupled sends just one response")
            buffers: list[Outgoing] = []
            final = bool(flags) or not policy.decoupled
            packed = responses.pack(response, self.number, self._wanted, final, buffers)
            with changed:
                while response and self.untaken >= policy.window and not self.cancelled:
                    changed.wait()
                self.untaken += policy.overhead + sum([buffer.size for buffer in buffers])
            if not (self.cancelled or self.is_answered):
                link.send(messages.Responded(self._started, [packed], None), buffers)
            self.has_sent = True
            if flags:
                self.closed = True

    def abandon(self) -> None:
        """Its request has failed, so a thread that waits for room would never be told of any."""
        with self._senders.changed:
            self.closed = self.cancelled = True
            self._senders.changed.notify_all()
