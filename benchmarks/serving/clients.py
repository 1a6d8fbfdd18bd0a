"""Requests and answers as bytes, and Python clients, which check answers and are never timed."""

import http.client
import json
from contextlib import closing, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.serving.models import MODELS, samples

HOST = "127.0.0.1"
PATIENCE = 20  # A server has this many seconds to answer.


class Endpoint(NamedTuple):
    protocol: str  # It is as in a ``Row``.
    port: int
    name: str  # The model is served under this name.
    model: str  # This is its key in ``MODELS``.

    @property
    def path(self):
        return f"/v2/models/{self.name}/infer"


class BadAnswer(Exception):
    """A request was refused, or what came back was not the model's output."""


@cache
def http_requests(protocol, model):
    """The headers that the samples share, and the body for each."""
    x = MODELS[model].x
    given = {"name": "x", "datatype": x.datatype, "shape": (1, *x.shape)}
    if protocol == "json":
        messages = [{"inputs": [given | {"data": row.ravel().tolist()}]} for row in samples(model)]
        return {"Content-Type": "application/json"}, [json.dumps(m).encode() for m in messages]

    def head(data):
        sized = given | {"parameters": {"binary_data_size": len(data)}}
        return json.dumps({"inputs": [sized], "parameters": {"binary_data_output": True}}).encode()

    rows = list(map(_binary, samples(model)))
    length = max(len(head(row)) for row in rows)
    bodies = [head(row).ljust(length) + row for row in rows]
    return {"Inference-Header-Content-Length": length}, bodies


def _binary(x):
    if x.dtype != object:
        return x.tobytes()
    return b"".join(len(each).to_bytes(4, "little") + each for each in x.flat)


def output_of(endpoint, body):
    """The tensor in the body of an HTTP answer."""
    y = MODELS[endpoint.model].y
    end = len(body) if endpoint.protocol == "json" else max(len(body) - y.nbytes, 0)
    try:
        (output,) = json.loads(body[:end])["outputs"]
        values = output["data"] if end == len(body) else np.frombuffer(body, y.dtype, offset=end)
        return np.reshape(np.asarray(values, y.dtype), output["shape"])
    except (ValueError, LookupError, TypeError) as error:
        raise BadAnswer(f"it answered {body[:200]!r}") from error


def connect(endpoint):
    """A context that gives a function from the number of a sample to its output."""
    return (_over_grpc if endpoint.protocol == "grpc" else _over_http)(endpoint)


@contextmanager
def _over_http(endpoint):
    headers, bodies = http_requests(endpoint.protocol, endpoint.model)

    def ask(index):
        try:
            connection.request("POST", endpoint.path, bodies[index], headers)
            response = connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise BadAnswer(f"it did not answer: {error!r}") from error
        if response.status != 200:
            raise BadAnswer(f"it answered with status {response.status}: {answer[:200]!r}")
        return output_of(endpoint, answer)

    with closing(http.client.HTTPConnection(HOST, endpoint.port, timeout=PATIENCE)) as connection:
        yield ask


@contextmanager
def _over_grpc(endpoint):
    import grpc
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    model = MODELS[endpoint.model]

    def ask(index):
        x = samples(endpoint.model)[index]
        given = {"name": "x", "datatype": model.x.datatype, "shape": x.shape}
        request = service_pb2.ModelInferRequest(
            model_name=endpoint.name, inputs=[given], raw_input_contents=[_binary(x)]
        )
        try:
            response = stub.ModelInfer(request, timeout=PATIENCE)
            (output,), (raw,) = response.outputs, response.raw_output_contents
            return np.frombuffer(raw, model.y.dtype).reshape(output.shape)
        except (grpc.RpcError, ValueError) as error:
            raise BadAnswer(" ".join(str(error).split())) from error

    options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
    with grpc.insecure_channel(f"{HOST}:{endpoint.port}", options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield ask
