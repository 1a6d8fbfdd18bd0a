"""The instance's end of its channel. Any of the model's threads may use it."""

import mmap
import os
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count
from typing import Any

import numpy as np

from . import messages
from .channel import Buffer, Channel
from .errors import TritonModelException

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
        #: A finalizer may run while its thread is sending, so it leaves its message here.
        self.later: deque[Any] = deque()
        self._theirs: dict[int, mmap.mmap] = {}
        self._asked: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()  # For ``blocks``, and for the order of the packets.

    def open(self, control: int) -> None:
        self._control = socket.socket(fileno=control)
        self._pid = os.getpid()
        for loop in (self._keep_reading, self._keep_tidy):
            threading.Thread(target=loop, name="trt-async", daemon=True).start()

    def send(self, message: Any, buffers: Sequence[Buffer] = ()) -> None:
        if os.getpid() != self._pid:  # It would write into the blocks of its parent.
            raise TritonModelException("a process that a model has forked cannot reach the server")
        with self._lock:
            self.pack(message, buffers).send(self._control)

    def ask(self, method: str, *arguments: Any) -> Any:
        number = next(self.numbers)
        self._asked[number] = told = Future[Any]()
        self.send(messages.Ask(number, method, arguments))
        return told.result()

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
            pass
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
        with self._lock:
            dropped = self.blocks.trim()
        if dropped:
            self.send(messages.Dropped(dropped))

    def _told(self, told: messages.Told, buffers: list[Buffer]) -> None:
        if told.failure:
            self._asked.pop(told.number).set_exception(TritonModelException(told.failure))
        else:
            self._asked.pop(told.number).set_result(told.value)

    def _released(self, released: messages.Released, buffers: list[Buffer]) -> None:
        with self._lock:
            self.blocks.release(released.block)
        self._trim()

    def _dropped(self, dropped: messages.Dropped, buffers: list[Buffer]) -> None:
        for block in dropped.blocks:
            self._theirs.pop(block, None)


link = Link()
