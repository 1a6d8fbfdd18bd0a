"""A lean load generator, for HTTP and gRPC. Requests are made in advance, and answers checked.

Each caller sends its next request when it has the answer to its last. One process runs several.
"""

import asyncio
import json
import re
import time
from contextlib import AsyncExitStack
from functools import cache
from typing import NamedTuple

import grpc
import numpy as np
import uvloop
from tritonclient.grpc import service_pb2

from benchmarks.serving_models import MODELS, SAMPLES, samples
from benchmarks.serving_servers import HOST

TOLERANCE = 0.03  # Of the largest value. In fp16, a batch and a single image round differently.
CALLS_TO_A_CHANNEL = 4
PATIENCE = 5  # Seconds after the end, for the last answers.

_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)


class Target(NamedTuple):
    transport: str
    port: int
    name: str  # As it is served.
    model: str  # In MODELS.


class Result(NamedTuple):
    latencies: np.ndarray  # Of the answers that came between the start and the stop.
    wrong: int
    errors: list[str]
    cpu_seconds: float


def error(answer, expected):
    answer, expected = (np.ravel(each).astype(np.float32) for each in (answer, expected))
    return float(np.abs(answer - expected).max() / np.abs(expected).max())


@cache
def _http_requests(name, model):
    def request(x):
        given = {"name": "x", "datatype": MODELS[model].datatype, "shape": x.shape}
        given["parameters"] = {"binary_data_size": x.nbytes}
        head = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
        lines = [f"POST /v2/models/{name}/infer HTTP/1.1", f"Host: {HOST}"]
        lines += [f"Inference-Header-Content-Length: {len(head)}"]
        lines += [f"Content-Length: {len(head) + x.nbytes}", "", ""]
        return "\r\n".join(lines).encode() + head + x.tobytes()

    return [request(x) for x in samples(model)]


@cache
def _grpc_requests(name, model):
    def request(x):
        given = {"name": "x", "datatype": MODELS[model].datatype, "shape": x.shape}
        fields = {"model_name": name, "inputs": [given], "raw_input_contents": [x.tobytes()]}
        return service_pb2.ModelInferRequest(**fields).SerializeToString()

    return [request(x) for x in samples(model)]


class _Http(asyncio.Protocol):
    """It knows just enough of HTTP for these servers' answers, which end with their one tensor."""

    def __init__(self, target):
        model = MODELS[target.model]
        self._requests = _http_requests(target.name, target.model)
        self._size = model.y[0] * np.dtype(model.dtype).itemsize
        self._loop = asyncio.get_running_loop()
        self._received, self._answer = b"", None

    def connection_made(self, transport):
        self._transport = transport

    def ask(self, index):
        self._answer = self._loop.create_future()
        self._transport.write(self._requests[index])
        return self._answer

    def data_received(self, data):
        self._received = data = self._received + data
        if (end := data.find(b"\r\n\r\n")) < 0 or self._answer.done():
            return
        length = _LENGTH.search(data, 0, end)
        if not (length and data.startswith(b"HTTP/1.1 200")):
            self._answer.set_exception(ConnectionError(f"it answered {data[:400]!r}"))
        elif len(data) >= end + 4 + int(length[1]):
            self._received = b""
            self._answer.set_result(data[-self._size :])

    def connection_lost(self, reason):
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionError(f"it closed the connection: {reason}"))


async def _connect(target, callers, stack):
    """For each caller, a function from the number of a sample to the bytes of its answer."""
    if target.transport == "http":
        loop, asks = asyncio.get_running_loop(), []
        for _ in range(callers):
            transport, client = await loop.create_connection(
                lambda: _Http(target), HOST, target.port
            )
            stack.callback(transport.abort)
            asks.append(client.ask)
        return asks

    requests = _grpc_requests(target.name, target.model)
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    options.append(("grpc.enable_retries", 0))

    def over(channel):
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

        async def ask(index):
            response = service_pb2.ModelInferResponse.FromString(await infer(requests[index]))
            return response.raw_output_contents[0]

        stack.push_async_callback(channel.close)
        return ask

    channels = range(0, callers, CALLS_TO_A_CHANNEL)
    asks = [over(grpc.aio.insecure_channel(f"{HOST}:{target.port}", options)) for _ in channels]
    return [asks[caller // CALLS_TO_A_CHANNEL] for caller in range(callers)]


def answers(target, timeout):
    """To each sample, alone."""

    async def run():
        async with asyncio.timeout(timeout), AsyncExitStack() as stack:
            (ask,) = await _connect(target, 1, stack)
            return [await ask(index) for index in range(SAMPLES)]

    return [np.frombuffer(each, MODELS[target.model].dtype) for each in uvloop.run(run())]


def drive(target, callers, start, stop, expected):
    """The times are by ``time.monotonic``. With nothing ``expected``, any answer is right."""
    latencies, errors, wrong, cpu = [], [], 0, []
    right = [set() for _ in range(SAMPLES)]  # Most answers recur to the bit, and are judged once.

    async def call(ask, turn):
        nonlocal wrong
        while (sent := time.monotonic()) < stop:
            turn = (turn + 1) % SAMPLES
            answer = await ask(turn)
            if start <= (now := time.monotonic()) < stop:
                latencies.append(now - sent)
            if expected and answer not in right[turn]:
                values = np.frombuffer(answer, MODELS[target.model].dtype)
                if error(values, expected[turn]) <= TOLERANCE:  # Which NaN is not.
                    right[turn].add(answer)
                else:
                    wrong += 1

    async def meter():
        for moment in (start, stop):
            await asyncio.sleep(moment - time.monotonic())
            cpu.append(time.process_time())

    async def run():
        async with asyncio.timeout(stop + PATIENCE - time.monotonic()), AsyncExitStack() as stack:
            asks = await _connect(target, callers, stack)
            calls = map(call, asks, range(callers))
            errors.extend(
                filter(None, await asyncio.gather(meter(), *calls, return_exceptions=True))
            )

    try:
        uvloop.run(run())
    except OSError as failure:  # Which a timeout is.
        errors.append(failure)
    spent = cpu[1] - cpu[0] if len(cpu) == 2 else 0
    return Result(np.array(latencies), wrong, [" ".join(repr(e).split()) for e in errors], spent)


def prepare():
    """Run in each process while the servers start."""
    for model in MODELS:
        samples(model)
