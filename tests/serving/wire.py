"""HTTP as bytes, and the server's own connections in the test's process."""

import asyncio
import contextlib
import socket
from typing import NamedTuple

import anyio

from tests.serving.support import JSON_SIZE, Answer, in_binary
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import listeners, transports
from trt_async.serving.frontends.settings import Endpoints, Settings
from trt_async.serving.frontends.shutdown import Shutdown

INFER = "/v2/models/m/infer"
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"


def head(path=INFER, headers=(), method="POST", version="1.1"):
    lines = [f"{name}: {value}\r\n" for name, value in dict(headers).items()]
    return f"{method} {path} HTTP/{version}\r\n{''.join(lines)}\r\n".encode()


def post(body, headers=(), path=INFER, version="1.1"):
    return head(path, {"Content-Length": len(body), **dict(headers)}, version=version) + body


def binary(x, headers=(), path=INFER, **parameters):
    parameters = {"binary_data_output": True, **parameters}
    body, size = in_binary(x.tobytes(), x.shape, parameters=parameters)
    return post(body, {JSON_SIZE: size, **dict(headers)}, path)


def chunked(body, size, trailers=b""):
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return b"%b0\r\n%b\r\n" % (chunks, trailers)


def parse_head(text):
    first, *lines = text.decode().strip().split("\r\n")
    version, status, _ = first.split(" ", 2)
    assert version == "HTTP/1.1"
    return int(status), dict(line.split(": ", 1) for line in lines)


class Client(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def answer(self, *, has_body=True):
        status, headers = parse_head(await self.reader.readuntil(b"\r\n\r\n"))
        if has_body and headers.get("transfer-encoding") == "chunked":
            return Answer(status, headers, await self.chunks())
        size = int(headers.get("content-length", 0)) if has_body else 0
        return Answer(status, headers, await self.reader.readexactly(size))

    async def chunk(self):
        size = int(await self.reader.readuntil(b"\r\n"), 16)
        chunk = await self.reader.readexactly(size)
        assert await self.reader.readexactly(2) == b"\r\n"
        return chunk

    async def chunks(self):
        """The rest of a chunked body."""
        body = bytearray()
        while chunk := await self.chunk():
            body += chunk
        return bytes(body)

    async def ask(self, request, **options):
        self.writer.write(request)
        return await self.answer(**options)

    async def is_closed(self):
        """Wait for the server's next byte, or for the end."""
        with contextlib.suppress(ConnectionError):
            return not await self.reader.read(1)
        return True


class Server:
    def __init__(self, budget, endpoints):
        self.budget, self.shutdown, self.stopped = budget, Shutdown(), anyio.Event()
        self.port, self.metrics_port = (each.getsockname()[1] for each in endpoints[:2])
        self.clients = []

    async def connect(self, port=None, ssl=None):
        own = socket.socket()
        own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)  # So it hides no large answer.
        own.connect(("127.0.0.1", port or self.port))
        tls = {"ssl": ssl, "server_hostname": "127.0.0.1"} if ssl else {}
        self.clients.append(Client(*await asyncio.open_connection(sock=own, **tls)))
        return self.clients[-1]


@contextlib.asynccontextmanager
async def own_server(models, budget=1 << 28, max_body=None, timeout=600, **settings):
    """What a front end runs. It must end with its budget free."""
    settings = Settings(budget, max_body, timeout, timeout, drain=600, **settings)
    with listeners.claim("127.0.0.1", 0) as http, listeners.claim("127.0.0.1", 0) as metrics:
        for each in (http, metrics):
            listeners.listen(each)
        endpoints, listening = Endpoints(http, metrics, None), anyio.Event()
        server = Server(Budget(budget), endpoints)

        async def serve():
            arguments = (server.budget, endpoints, settings, server.shutdown, listening.set)
            await transports.serve(models, *arguments)
            server.stopped.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(serve)
            await listening.wait()
            try:
                yield server
            finally:
                for client in server.clients:
                    client.writer.transport.abort()
                server.shutdown.stop(at_once=True)
    assert server.budget.used == 0
