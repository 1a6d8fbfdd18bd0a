"""Requests in the protocol, an ASGI client with no server, and servers in subprocesses."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

import anyio
import ml_dtypes
import numpy as np
import pytest

import trt_async
from trt_async.serving import interface
from trt_async.serving.answers import Expectations
from trt_async.serving.http import messages

JSON_SIZE = "inference-header-content-length"

TYPES = {
    "BOOL": ("bool", np.array([True, False, True])),
    "UINT8": ("uint8", np.array([0, 7, 255], np.uint8)),
    "INT8": ("int8", np.array([-128, 7, 127], np.int8)),
    "INT32": ("int32", np.array([-(2**31), 7, 2**31 - 1], np.int32)),
    "INT64": ("int64", np.array([-(2**63), 2**53 + 1, 2**63 - 1], np.int64)),
    "FP16": ("float16", np.array([-65504, 0.1, 6e-8], np.float16)),
    "BF16": ("bfloat16", np.array([-3e38, 0.1, 1e-30], ml_dtypes.bfloat16)),
    "FP32": ("float", np.array([-3.4028235e38, 0.1, 1e-45], np.float32)),
}
#: With those that no engine has.
NUMBERS = {name: values for name, (_, values) in TYPES.items()} | {
    "INT16": np.array([-(2**15), 7, 2**15 - 1], np.int16),
    "UINT16": np.array([0, 7, 2**16 - 1], np.uint16),
    "UINT32": np.array([0, 7, 2**32 - 1], np.uint32),
    "UINT64": np.array([0, 2**63 + 1, 2**64 - 1], np.uint64),
    "FP64": np.array([-1.7976931348623157e308, 1 / 3, 5e-324]),
}
DTYPES = {name: values.dtype for name, values in NUMBERS.items()} | {"BYTES": np.dtype(object)}


def tensor(data, shape=(1, 4), datatype="FP32", name="x"):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


def as_json(x, **more):
    return json.dumps({"inputs": [tensor(x.tolist(), x.shape)], **more}).encode()


def in_binary(blob, shape=(1, 4), datatype="FP32", size=None, **more):
    """The body, and the size of its JSON."""
    x = {"name": "x", "shape": shape, "datatype": datatype}
    x["parameters"] = {"binary_data_size": len(blob) if size is None else size}
    head = json.dumps({"inputs": [x], **more}).encode()
    return head + blob, len(head)


def traceparent(number, flags="01"):
    """Both its trace id and its span id are this number."""
    return f"00-{number:032x}-{number:016x}-{flags}"


def model_info(inputs, outputs, max_batch_size=0, max_input_bytes=1 << 20, labels=(), version=1):
    """Of a model called ``m``. Its tensors are ``{name: (dtype, shape)}``."""
    inputs, outputs = (
        {name: trt_async.TensorSpec(name, np.dtype(t), shape) for name, (t, shape) in each.items()}
        for each in (inputs, outputs)
    )
    limits = (max_batch_size, inputs, outputs, max_input_bytes)
    return interface.ModelInfo("m", version, "test", *limits, dict(labels), {"name": "m"})


async def decode(body, json_size=None, datatype="FP32", shape=(-1, -1), max_batch_size=0):
    """Against a model with the input ``x`` and the outputs ``y`` and ``z``."""

    async def take(size):
        assert size <= 4 * len(body)

    spec = (DTYPES[datatype], shape)
    info = model_info({"x": spec}, {"y": spec, "z": spec}, max_batch_size)
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    envelope, inputs = await messages.decode(body, json_size, info, take)
    return SimpleNamespace(id=envelope.id, inputs=inputs, outputs=envelope.outputs)


class Echo:
    """A ``Models`` whose one model gives ``x``, or any ``answer``, once any ``go`` is set."""

    def __init__(self, **options):
        spec, options = ("f4", (-1, 4)), {"max_input_bytes": 1 << 24, **options}
        self.info = model_info({"x": spec}, {"y": spec}, 1 << 20, **options)
        self.refusals, self.answer = [], None
        self.calls, self.observed, self.go, self.failure = [], [], None, None

    def find(self, name, version=0):
        if name != "m" or version not in (0, self.info.version):
            raise interface.NotFound(f"unknown model {name!r}")
        return self.info

    def versions(self, name):
        return [self.info.version]

    async def expect(self, request):
        async def ask(*model):
            return {}

        return await Expectations(ask).expect(self.info, request)

    async def infer(self, request):
        self.calls.append(request)
        if self.go:
            await self.go.wait()
        if self.failure:
            raise self.failure
        y = request.inputs["x"] if self.answer is None else self.answer
        return interface.Answer(self.info.version, {"y": y})

    def observe(self, model, status, seconds):
        self.observed.append((model, status))

    def refused(self, reason):
        self.refusals.append(reason)

    async def is_live(self):
        return True

    async def is_ready(self, name="", version=0):
        return True

    async def metrics(self):
        return b"up 1\n"

    async def statistics(self, name="", version=0):
        self.calls.append(("statistics", name, version))
        return []

    async def index(self, *, ready_only=False):
        self.calls.append(("index", ready_only))
        return []

    async def load(self, name, config=""):
        self.calls.append(("load", name))

    async def unload(self, name, dependents):
        self.calls.append(("unload", name, dependents))


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body[: int(self.headers.get(JSON_SIZE, len(self.body)))])

    @property
    def events(self):
        assert self.headers["content-type"] == "text/event-stream; charset=utf-8", self.body
        *texts, rest = self.body.split(b"\n\n")
        assert not rest
        return [event_in(text) for text in texts]

    @property
    def y(self):
        assert self.status == 200, self.body
        (output,) = self.json["outputs"]
        if "data" in output:
            return np.array(output["data"], np.float32).reshape(output["shape"])
        offset = int(self.headers[JSON_SIZE])
        return np.frombuffer(self.body, np.float32, offset=offset).reshape(output["shape"])


def event_in(text):
    """It must be one line, by the widest idea of a line that a client may have."""
    (line,) = text.decode().rstrip("\n").splitlines()
    assert line.startswith("data: ")
    return json.loads(line.removeprefix("data: "))


async def call(app, path, body=None, headers=(), gone=None):
    """``body`` is bytes or an iterator of chunks. The client leaves when ``gone`` is set."""
    chunks, sent = iter([body or b""] if isinstance(body, bytes | None) else body), []
    reading = True

    async def receive():
        nonlocal reading
        if reading:
            chunk = next(chunks, None)
            reading = chunk is not None
            return {"type": "http.request", "body": chunk or b"", "more_body": reading}
        await (gone or anyio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET" if body is None else "POST", "path": path}
    scope["headers"] = [(k.encode(), str(v).encode()) for k, v in dict(headers).items()]
    await app({**scope, "query_string": b""}, receive, send)
    start, *rest = sent
    headers = {k.decode(): v.decode() for k, v in start["headers"]}
    return Answer(start["status"], headers, b"".join(message["body"] for message in rest))


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def answer_on(connection):
    response = connection.getresponse()
    headers = {name.lower(): value for name, value in response.getheaders()}
    return Answer(response.status, headers, response.read())


def fetch(port, path, body=None, headers=()):
    with connect(port) as connection:
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        return answer_on(connection)


def certify(folder, name="server"):
    """Make a certificate for loopback, and return its file and its key's."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    command += " -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return certificate, key


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextlib.contextmanager
def serving(*arguments):
    """``trt-async serve``, and its port."""
    command = ("-m", "trt_async", "serve", "--backend", "dry-run", "--port", 0, *arguments)
    with running(*command, stdout=subprocess.PIPE) as process:
        yield process, int(re.search(r"http://127.0.0.1:(\d+)", process.stdout.readline())[1])


@contextlib.contextmanager
def listening():
    """A socket for a server to inherit. Clients wait in its queue until the server is up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener, listener.getsockname()[1]


def logged(log, kind):
    return [event for event in trt_async.read(log) if isinstance(event, kind)]
