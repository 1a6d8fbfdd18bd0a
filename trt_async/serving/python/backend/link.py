"""The instance's end of its channel. Any of the model's threads may use it.

So may its finalizers, which the collector can run at any line of ours. So nothing here takes a
lock, and a reply comes through a ``SimpleQueue``, which is reentrant.
"""

import mmap
import os
import signal
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from . import messages
from .channel import Buffer, Channel, Outgoing
from .errors import TritonModelException

_Reply = TypeVar("_Reply")

_TICK = 0.5  # Seconds.


class Link(Channel):
    """There is one, ``link``, since the model's code reaches it from plain functions."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers = count(1)  # For calls and questions.
        #: For a kind of message, what the reading thread gives it to, with its buffers.
        self.handlers: dict[type, Callable[[Any, list[Buffer]], None]] = {
            messages.Told: self._told,
            messages.Released: self._released,
            messages.Dropped: self._dropped,
        }
        #: Our own finalizers leave their messages here, as they also run in children and at exit.
        self.later: deque[Any] = deque()
        self._theirs: dict[int, mmap.mmap] = {}
        self._asked: dict[int, SimpleQueue[messages.Told]] = {}
        self._pid = 0  # The instance's.
        self._reader = threading.Thread(target=self._keep_reading, name="trt-async", daemon=True)

    def open(self, control: int) -> None:
        self._control = socket.socket(fileno=control)
        self._pid = os.getpid()
        self._reader.start()
        threading.Thread(target=self._keep_tidy, name="trt-async", daemon=True).start()

    def send(self, message: Any, buffers: Sequence[Outgoing] = ()) -> None:
        if os.getpid() != self._pid:  # It would write into the blocks of its parent.
            raise TritonModelException("a process that a model has started cannot reach the server")
        self.pack(message, buffers).send(self._control)

    def ask(self, method: str, *arguments: Any) -> Any:
        number = next(self.numbers)
        self._asked[number] = replies = SimpleQueue[messages.Told]()
        self.send(messages.Ask(number, method, arguments))
        if (told := self.wait(replies)).failure:
            raise TritonModelException(told.failure)
        return told.value

    def wait(self, replies: SimpleQueue[_Reply]) -> _Reply:
        if threading.current_thread() is self._reader:
            raise TritonModelException("a finalizer cannot wait for the server on this thread")
        return replies.get()

    def adopt(self, block: int, file: int) -> None:
        self._theirs[block] = mmap.mmap(file, 0)
        os.close(file)

    def borrow(self, block: int, size: int) -> Buffer:
        """A copy, so that a model which keeps its inputs does not see them change."""
        copy = np.frombuffer(self._theirs[block], np.uint8, size).copy()
        self.send(messages.Released(block))
        return copy

    def _keep_reading(self) -> None:
        try:
            while True:
                message, buffers = self.receive(self._control)
                self.handlers[type(message)](message, buffers)
        except (EOFError, ConnectionError):
            end_with_server()
        except BaseException:
            traceback.print_exc()
        finally:  # The model would wait for ever for what nobody reads.
            os._exit(1)

    def _keep_tidy(self) -> None:
        while True:
            time.sleep(_TICK)
            while self.later:
                self.send(self.later.popleft())
            self._trim()

    def _trim(self) -> None:
        if dropped := self.blocks.trim():
            self.send(messages.Dropped(dropped))

    def _told(self, told: messages.Told, buffers: list[Buffer]) -> None:
        self._asked.pop(told.number).put(told)

    def _released(self, released: messages.Released, buffers: list[Buffer]) -> None:
        self.blocks.release(released.block)
        self._trim()

    def _dropped(self, dropped: messages.Dropped, buffers: list[Buffer]) -> None:
        for block in dropped.blocks:
            self._theirs.pop(block, None)


def end_with_server() -> None:
    """A dying server's sockets may close before its pipe. Were we just to exit, nobody would have
    that pipe open any more, and the kernel would not kill our children."""
    os.killpg(0, signal.SIGKILL)


link = Link()
