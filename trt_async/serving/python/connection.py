"""The engine's end of the channel to one instance. It never waits for that process."""

import asyncio
import contextlib
import os
import socket
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from trt_async.execution.pool import Pool
from trt_async.serving.frontends.channel import call_soon
from trt_async.serving.frontends.segments import SharedSegment
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.blocks import KEPT
from trt_async.serving.python.backend.channel import HEADER, Buffer, Channel, Outgoing, Packet
from trt_async.serving.python.processes import Process

_READS = 32  # Messages in one turn of the loop, so that a flood of them holds up no other model.
_MOST_BORROWED = 64  # Blocks. Each takes two of the server's descriptors, so any more are copied.


class Connection(Channel):
    """It kills the process if the channel fails.

    ``received`` gets each message and its buffers, and returns whether another is likely to follow.
    """

    def __init__(self, process: Process, received: Callable[[Any, list[Buffer]], bool]) -> None:
        super().__init__()
        #: Once this is set, the instance's blocks are pinned, so that the GPU reads them in place.
        self.pool: Pool | None = None
        self.fault = ""
        self._loop = asyncio.get_running_loop()
        self._process = process
        self._received = received
        self._theirs: dict[int, SharedSegment] = {}
        self._borrowed = 0
        # Only the first has been packed, as each packet may take a block and its descriptors.
        self._unsent: deque[tuple[Any, Sequence[Outgoing]]] = deque()
        self._packet: Packet | None = None
        self._trimming: asyncio.TimerHandle | None = None
        self._is_open = True
        self._loop.add_reader(process.control.fileno(), self._read)

    def send(self, message: Any, buffers: Sequence[Outgoing] = ()) -> None:
        if self._is_open:
            self._unsent.append((message, buffers))
            if len(self._unsent) == 1 and not self._write():
                self._loop.add_writer(self._process.control.fileno(), self._go_on_writing)

    def give(self, work: Any, buffers: Sequence[Outgoing] = (), label: int = 0) -> None:
        """Raise ``OSError`` if there is no room for it. There is if no other work is unread."""
        packet = self.pack(work, buffers, label)
        try:
            packet.send(self._process.work)
        except OSError:
            if packet.block:
                self._drop(packet.block.number)
            raise

    def take_back(self) -> Iterator[int]:
        """The labels of the work that the instance has not read, and now never will.

        We hold its end of that socket too, and a packet goes to only one reader. So this is sure
        even if the instance is about to read, is stuck or is dead.
        """
        with contextlib.suppress(BlockingIOError):
            while True:
                header = self._process.their_work.recv(HEADER.size, socket.MSG_DONTWAIT)
                label, block, _, _ = HEADER.unpack(header)
                if block:
                    self._drop(block)
                yield label

    def close(self) -> None:
        """Call this once the process has ended. What it had sent until then is still received."""
        while self._is_open and self._read():
            pass
        self._stop()
        if self._trimming:
            self._trimming.cancel()
        while self._theirs:
            self._theirs.popitem()[1].close()

    def adopt(self, block: int, file: int) -> None:
        try:
            self._theirs[block] = SharedSegment(file, os.fstat(file).st_size)
        except OSError:
            os.close(file)
            raise

    def borrow(self, block: int, size: int) -> Buffer:
        segment = self._theirs[block]
        if self._borrowed >= _MOST_BORROWED:
            copy = np.frombuffer(segment.memory, np.uint8, size).copy()
            self.send(messages.Released(block))
            return copy
        if self.pool and (lease := segment.pinned_in(self.pool)):
            memory = np.asarray(lease.tensor(np.dtype(np.uint8), (size,), 0, size))
        else:
            memory = np.frombuffer(segment.memory, np.uint8, size)
        self._borrowed += 1
        weakref.finalize(memory, call_soon, self._loop, partial(self._release, block))
        return memory

    def _release(self, block: int) -> None:
        self._borrowed -= 1
        self.send(messages.Released(block))

    def _read(self) -> bool:
        """Return whether there may be more."""
        try:
            for _ in range(_READS):
                message, buffers = self.receive(self._process.control)
                if type(message) is messages.Released:
                    self.blocks.release(message.block)
                    self._trim()
                elif type(message) is messages.Dropped:
                    for block in message.blocks:
                        self._theirs.pop(block).close()
                elif not self._received(message, buffers):
                    break
        except BlockingIOError:
            return False
        except ConnectionResetError:  # It left something unread. What it has sent comes next.
            return True
        except EOFError:  # It is exiting, and ``Process`` will say how.
            self._stop()
        except Exception as error:
            self._fail(error)
        return self._is_open

    def _write(self) -> bool:
        """Return whether all is sent."""
        try:
            while self._unsent:
                self._packet = self._packet or self.pack(*self._unsent[0])
                self._packet.send(self._process.control)
                self._packet = None
                self._unsent.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:
            self._packet = None
            self._unsent.clear()
        except Exception as error:
            self._fail(error)
        return True

    def _go_on_writing(self) -> None:
        if self._write():
            self._loop.remove_writer(self._process.control.fileno())

    def _drop(self, block: int) -> None:
        """The instance may not have had its file, so it cannot be used again."""
        self.blocks.drop(block)
        self.send(messages.Dropped([block]))

    def _trim(self) -> None:
        if dropped := self.blocks.trim():
            self.send(messages.Dropped(dropped))
        if not (self._trimming or self.blocks.is_empty):
            self._trimming = self._loop.call_later(KEPT, self._trim_again)

    def _trim_again(self) -> None:
        self._trimming = None
        self._trim()

    def _fail(self, error: Exception) -> None:
        self.fault = f"was killed, because its channel failed: {error!r}"
        self._stop()
        self._process.kill()

    def _stop(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._process.control.fileno())
            self._loop.remove_writer(self._process.control.fileno())
            self._packet = None
            self._unsent.clear()
