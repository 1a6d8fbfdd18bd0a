"""One end of a socket pair. A frame is a length, and then a list of messages in MessagePack."""

import asyncio
import contextlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import count
from typing import Any, Generic, TypeVar, cast

import msgspec

from trt_async.serving.frontends.messages import Message, decode_dtype, encode_dtype

Incoming = TypeVar("Incoming")

_LENGTH = struct.Struct("<Q")
_encoder = msgspec.msgpack.Encoder(enc_hook=encode_dtype)


def encoded(message: Message) -> msgspec.Raw:
    """Encode a message now, so that a failure to encode it cannot spoil the rest of its frame."""
    return msgspec.Raw(_encoder.encode(message))


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """For a finalizer, which can run on any thread, and after the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


class Channel(asyncio.Protocol, ABC, Generic[Incoming]):
    def __init__(self, incoming: Any) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self.numbers = count()  # For this end's calls.
        #: Unsent messages that more may be added to, by any key. It is emptied as they are sent.
        self.open: dict[object, Any] = {}
        self._decode = msgspec.msgpack.Decoder(list[incoming], dec_hook=decode_dtype).decode
        self._unread = bytearray()
        self._unsent: list[Message | msgspec.Raw] = []

    @abstractmethod
    def received(self, messages: list[Incoming]) -> None: ...

    def send(self, message: Message | msgspec.Raw, at_once: bool = True) -> None:
        """Without ``at_once``, the message shares a write with others in this turn of the loop."""
        unsent = self._unsent
        unsent.append(message)
        if at_once:
            self._flush()
        elif len(unsent) == 1:
            self.loop.call_soon(self._flush)

    def close(self) -> None:
        self._transport.abort()

    def _flush(self) -> None:
        if self._unsent and not self._transport.is_closing():
            frame = bytearray(_LENGTH.size)
            try:
                _encoder.encode_into(self._unsent, frame, _LENGTH.size)
            except BaseException:  # Replies are lost, and the other end would wait for ever.
                self._transport.abort()
                raise
            _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
            self._transport.write(frame)
        self._unsent.clear()
        self.open.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes | bytearray) -> None:
        if self._unread:
            self._unread += data
            data = self._unread
        start, size = 0, len(data)
        while (body := start + _LENGTH.size) <= size:
            end = body + _LENGTH.unpack_from(data, start)[0]
            if end > size:
                break
            self.received(self._decode(memoryview(data)[body:end]))
            start = end
        if data is self._unread:
            del data[:start]
        elif start < size:
            self._unread += data[start:]
