"""Models that echo, and a server with its clients."""

import asyncio
import math
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import grpc
import numpy as np
from tritonclient.grpc import aio, service_pb2, service_pb2_grpc

from tests.serving.support import DTYPES
from tests.support import until
from trt_async import TensorSpec
from trt_async.serving.answers import Expectations
from trt_async.serving.budget import Budget
from trt_async.serving.grpc import serving_grpc
from trt_async.serving.interface import Answer, ModelInfo, NotFound

MIB = 1 << 20
INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"


class Echoes:
    """There is a model named for each datatype. A request whose id is in ``gates`` waits there."""

    def __init__(self):
        self.requests, self.cancelled, self.controlled = [], [], []
        self.gates, self.errors = {}, {}
        self.refusals = []
        self.ready = True
        self.max_input_bytes = 2 * MIB
        self.width = -1  # What it declares for its output.

    def find(self, name, version=0):
        if name not in DTYPES or version not in (0, 3):
            raise NotFound(f"unknown model {name!r}")
        widths = {"x": -1, "y": self.width}
        x, y = ({n: TensorSpec(n, DTYPES[name], (-1, widths[n]))} for n in "xy")
        config = {"name": name, "input": [{"name": "x", "data_type": f"TYPE_{name}", "dims": [-1]}]}
        labels = {"y": ("a", "b")}
        return ModelInfo(name, 3, "tensorrt_plan", 8, x, y, self.max_input_bytes, labels, config)

    def versions(self, name):
        return [3]

    async def expect(self, request):
        async def ask(*model):
            return {}

        return await Expectations(ask).expect(self.find(request.model), request)

    def table(self):
        return [self.find("FP32")]

    async def infer(self, request):
        self.requests.append(request)
        if request.id in self.errors:
            raise self.errors[request.id]
        if request.id in self.gates:
            try:
                await self.gates[request.id].wait()
            except asyncio.CancelledError:
                self.cancelled.append(request.id)
                raise
        return Answer(3, {"y": request.inputs["x"]})

    def refused(self, reason):
        self.refusals.append(reason)

    async def is_live(self):
        return True

    async def is_ready(self, name="", version=0):
        return self.ready and bool(self.find(name or "FP32", version))

    async def statistics(self, name="", version=0):
        success = {"count": 2, "ns": 2**60}
        return [{"name": name, "version": "3", "inference_stats": {"success": success}}]

    async def index(self, *, ready_only=False):
        ready = [{"name": "FP32", "version": "3", "state": "READY"}]
        return ready if ready_only else [*ready, {"name": "other"}]

    async def load(self, name, config=""):
        self.controlled.append(("load", name))

    async def unload(self, name, dependents):
        self.controlled.append(("unload", name, dependents))


def channel_to(port):
    """It has a connection of its own, whose window does not grow unless its client reads."""
    options = {
        "grpc.use_local_subchannel_pool": 1,
        "grpc.http2.bdp_probe": 0,
        "grpc.max_receive_message_length": -1,
        "grpc.enable_http_proxy": 0,
    }
    return grpc.aio.insecure_channel(f"127.0.0.1:{port}", [*options.items()])


@asynccontextmanager
async def relayed(port):
    """A client behind a relay that counts the bytes each way."""
    pumps, sizes = [], {"up": 0, "down": 0}

    async def pump(way, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                sizes[way] += len(data)
                writer.write(data)
                await writer.drain()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        for way, source, sink in ("up", reader, far_writer), ("down", far_reader, writer):
            pumps.append(asyncio.create_task(pump(way, source, sink)))
            pumps[-1].add_done_callback(lambda _, sink=sink: sink.close())

    async with (
        await asyncio.start_server(relay, "127.0.0.1", 0) as listener,
        channel_to(listener.sockets[0].getsockname()[1]) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        try:
            yield SimpleNamespace(stub=stub, sizes=sizes)
        finally:
            for each in pumps:
                each.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)


@asynccontextmanager
async def serving(limit=1 << 30, models=None, **options):
    """It has no deadlines but those that the test asks for."""
    models, budget = models or Echoes(), Budget(limit)
    options = {"read_timeout": math.inf, "write_timeout": math.inf} | options
    options.setdefault("shared_bytes", lambda: 0)  # As in a front end.
    async with (
        serving_grpc(models, budget, "127.0.0.1", 0, **options) as port,
        channel_to(port) as channel,
        aio.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield SimpleNamespace(
            models=models, budget=budget, port=port, channel=channel, stub=stub, client=client
        )
    await until(lambda: budget.used == 0)


def request(x=None, model="FP32", **fields):
    x = np.ones((1, 4), np.float32) if x is None else x
    inputs = [{"name": "x", "datatype": model, "shape": x.shape}]
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=inputs, raw_input_contents=[x.tobytes()], **fields
    )


def of_size(size, **fields):
    return request(np.zeros((1, size // 4), np.float32), **fields)


async def refusal(call):
    """The name of the call's status, and its details."""
    with anyio.fail_after(60):
        return (await call.code()).name, await call.details()
