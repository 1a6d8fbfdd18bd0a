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
        self.open: weakref.WeakValueDictionary[int, Sender] = weakref.WeakValueDictionary()
        self._early: set[int] = set()  # Cancellations that have overtaken their requests.
        self._latest = Execution(self, range(0), 0.0)  # Requests are numbered as they are sent.
        link.handlers |= {messages.Cancel: self._cancel, messages.Taken: self._taken}

    def begin(self, numbers: range, started: float) -> "Execution":
        with self.changed:
            self._latest = execution = Execution(self, numbers, started)
            if early := self._early:
                execution.cancelled = {each for each in early if each in numbers}
                self._early = {each for each in early if each >= numbers.stop}
        return execution

    def _cancel(self, cancel: messages.Cancel, buffers: list[Buffer]) -> None:
        with self.changed:
            if sender := self.open.get(cancel.number):
                sender.execution.cancelled.add(cancel.number)
                self.changed.notify_all()
            elif cancel.number in self._latest.numbers:
                self._latest.cancelled.add(cancel.number)
            elif cancel.number >= self._latest.numbers.stop:
                self._early.add(cancel.number)

    def _taken(self, taken: messages.Taken, buffers: list[Buffer]) -> None:
        with self.changed:
            if sender := self.open.get(taken.number):
                sender.untaken -= taken.size
                self.changed.notify_all()


class Execution:
    """One call of ``execute``. Few models use senders, so one is made only when it is asked for."""

    __slots__ = ("_lent", "cancelled", "numbers", "senders", "started")

    def __init__(self, senders: Senders, numbers: range, started: float) -> None:
        self.senders = senders
        self.numbers = numbers  # Of its requests.
        self.started = started
        self.cancelled: set[int] = set()
        self._lent: dict[int, Sender] | None = {}

    def sender(self, number: int, wanted: Collection[str]) -> "Sender":
        with self.senders.changed:
            if (sender := self.senders.open.get(number)) is None:
                self.senders.open[number] = sender = Sender(self, number, wanted)
                if self._lent is None:  # Its request has had what ``execute`` returned.
                    sender.closed = True
                else:
                    self._lent[number] = sender
        return sender

    def end(self) -> "dict[int, Sender]":
        """Hand over the senders that it has made, so that it keeps none of them alive."""
        with self.senders.changed:
            lent, self._lent = self._lent, None
        return lent or {}

    def abandon(self) -> None:
        """Its requests have failed, so a thread that waits for room would never be told of any."""
        with self.senders.changed:
            self.cancelled.update(self.numbers)
            for sender in filter(None, map(self.senders.open.get, self.numbers)):
                sender.closed = True
            self.end()
            self.senders.changed.notify_all()


class Sender:
    """Triton's ``InferenceResponseSender``."""

    def __init__(self, execution: Execution, number: int, wanted: Collection[str]) -> None:
        self.execution = execution
        self.number = number
        self.untaken = 0  # Bytes.
        self.closed = False
        self.has_sent = False
        self._senders = execution.senders
        self._wanted = wanted
        self._turn = threading.Lock()  # No response may follow the last.

    def __del__(self) -> None:
        if not self.is_answered:
            text = "it let go of the request, and had not sent TRITONSERVER_RESPONSE_COMPLETE_FINAL"
            failure = responses.failure(self.number, text)
            link.later.append(messages.Responded(self.execution.started, [failure], None))

    @property
    def is_answered(self) -> bool:
        return self.closed or (self.has_sent and not self._senders.policy.decoupled)

    def is_cancelled(self) -> bool:
        return self.number in self.execution.cancelled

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
                while response and self.untaken >= policy.window and not self.is_cancelled():
                    changed.wait()
                self.untaken += policy.overhead + sum([buffer.size for buffer in buffers])
            if not (self.is_cancelled() or self.is_answered):
                link.send(messages.Responded(self.execution.started, [packed], None), buffers)
            self.has_sent = True
            if flags:
                self.closed = True
