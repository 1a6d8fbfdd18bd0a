"""Just enough of HTTP/2 for one call by a client that misbehaves, and that costs little to run."""

import asyncio
import struct
from contextlib import asynccontextmanager

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
ACK, END_STREAM, END_HEADERS = 1, 1, 4
INITIAL_WINDOW, DEFAULT_WINDOW, LARGEST_FRAME = 4, 65535, 16384
WIDE = 1 << 30


def framed(message):
    encoded = message.SerializeToString()
    return memoryview(struct.pack(">BI", 0, len(encoded)) + encoded)


class RawCall:
    """It keeps to flow control, and answers pings."""

    def __init__(self, writer):
        self.sent = 0
        self.ended = False
        self._writer = writer
        self._initial = DEFAULT_WINDOW
        self._granted = [0, 0]  # To the connection, and to the call.
        self._news = asyncio.Event()

    def frame(self, kind, payload=b"", flags=0, stream=0):
        size = len(payload).to_bytes(3)
        self._writer.write(size + struct.pack(">BBI", kind, flags, stream) + payload)

    @property
    def allowed(self):
        return min(DEFAULT_WINDOW + self._granted[0], self._initial + self._granted[1]) - self.sent

    async def send(self, data):
        while data and not self.ended:
            if size := min(len(data), self.allowed, LARGEST_FRAME):
                self.frame(DATA, data[:size], stream=1)
                self.sent, data = self.sent + size, data[size:]
                await self._writer.drain()
            else:
                await self._wait()

    async def finish(self):
        self.frame(DATA, flags=END_STREAM, stream=1)
        while not self.ended:
            await self._wait()

    async def _wait(self):
        self._news.clear()
        await self._news.wait()

    async def listen(self, reader):
        while True:
            head = await reader.readexactly(9)
            kind, flags, stream = struct.unpack(">BBI", head[3:])
            payload = await reader.readexactly(int.from_bytes(head[:3]))
            if kind == SETTINGS and not flags:
                settings = dict(struct.iter_unpack(">HI", payload))
                self._initial = settings.get(INITIAL_WINDOW, self._initial)
                self.frame(SETTINGS, flags=ACK)
            elif kind == PING and not flags:
                self.frame(PING, payload, ACK)
            elif kind == WINDOW_UPDATE:
                self._granted[stream] += int.from_bytes(payload)
            elif kind == RESET or (kind == HEADERS and flags & END_STREAM):
                self.ended = True
            self._news.set()


@asynccontextmanager
async def raw_call(port, method, window=WIDE):
    """``window`` is how much of the answers it will take."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    call = RawCall(writer)
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    call.frame(SETTINGS, struct.pack(">HI", INITIAL_WINDOW, window))
    call.frame(WINDOW_UPDATE, WIDE.to_bytes(4))
    headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    literals = (f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
    call.frame(HEADERS, "".join(literals).encode(), END_HEADERS, 1)
    listening = asyncio.create_task(call.listen(reader))
    try:
        yield call
    finally:
        listening.cancel()
        writer.transport.abort()
        await asyncio.gather(listening, return_exceptions=True)
