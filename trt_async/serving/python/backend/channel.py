"""Messages with buffers, as packets on a ``SOCK_SEQPACKET`` socket.

A small message is in its packet. A large one is in a block of shared memory, whose file goes with
the first packet that names it. So a packet is always small, and is read whole or not at all.
"""

import marshal
import os
import socket
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .blocks import Block, Blocks
from .messages import KINDS

Buffer = NDArray[np.uint8]

#: A label of the sender's choice, the block or 0, the size of the message, and that of its head.
HEADER = struct.Struct("<4Q")
_FILE = struct.Struct("i")
_INLINE = 32 << 10  # Bytes.
_ALIGNMENT = 16
_TRUNCATED = int(socket.MSG_CTRUNC)
_TAGS = {kind: tag for tag, kind in enumerate(KINDS)}


class Pieces(NamedTuple):
    """A buffer that is joined only as it is sent."""

    size: int
    pieces: Sequence[Any]


Outgoing = Buffer | Pieces


class Packet(NamedTuple):
    data: bytes
    block: Block | None

    def send(self, through: socket.socket) -> None:
        if (block := self.block) is None or block.file is None:
            through.send(self.data, socket.MSG_NOSIGNAL)
            return
        file, block.file = block.file, None  # Once it is sent, another thread may have the block.
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, _FILE.pack(file))
            through.sendmsg([self.data], [rights], socket.MSG_NOSIGNAL)
        except OSError:
            block.file = file
            raise
        os.close(file)


class Channel(ABC):
    def __init__(self) -> None:
        self.blocks = Blocks()

    @abstractmethod
    def adopt(self, block: int, file: int) -> None:
        """Map a new block of the other end's. The file is this method's to close."""

    @abstractmethod
    def borrow(self, block: int, size: int) -> Buffer:
        """The start of such a block. See that it is released once nothing can read it."""

    def pack(self, message: Any, buffers: Sequence[Outgoing] = (), label: int = 0) -> Packet:
        """This copies the buffers. It raises ``OSError`` if there is no memory for that."""
        head = marshal.dumps((_TAGS[type(message)], tuple(message), [x.size for x in buffers]))
        parts: list[Any] = [head]
        size = len(head)
        for buffer in buffers:
            parts.append(bytes(padding := -size % _ALIGNMENT))
            parts += buffer.pieces if isinstance(buffer, Pieces) else (buffer.data,)
            size += padding + buffer.size
        if size <= _INLINE:
            return Packet(b"".join([HEADER.pack(label, 0, size, len(head)), *parts]), None)
        block = self.blocks.take(size)
        block.memory.seek(0)
        for part in parts:
            block.memory.write(part)
        return Packet(HEADER.pack(label, block.number, size, len(head)), block)

    def receive(self, through: socket.socket) -> tuple[Any, list[Buffer]]:
        """The next message and its buffers. It raises ``EOFError`` if the other end has gone."""
        room = socket.CMSG_LEN(_FILE.size)
        data, files, flags, _ = through.recvmsg(
            HEADER.size + _INLINE, room, socket.MSG_CMSG_CLOEXEC
        )
        if not data:
            raise EOFError
        if flags & _TRUNCATED:
            raise OSError("there is no file descriptor left for a block of shared memory")
        _, block, size, end = HEADER.unpack_from(data)
        if files:
            self.adopt(block, *_FILE.unpack(files[0][2]))
        memory = self.borrow(block, size) if block else np.frombuffer(data, "B", size, HEADER.size)
        tag, fields, sizes = marshal.loads(memory[:end].data)
        buffers = []
        for size in sizes:
            start = end + -end % _ALIGNMENT
            buffers.append(memory[start : (end := start + size)])
        return KINDS[tag](*fields), buffers
