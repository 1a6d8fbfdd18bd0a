"""Trace context in gRPC's metadata, and through the processes of a real server."""

import json

import pytest
from tritonclient.grpc import service_pb2_grpc

from tests import models
from tests.serving.grpc.support import channel_to, request, serving
from tests.serving.models.support import SUM
from tests.serving.processes import started
from tests.serving.support import as_json, fetch, traceparent

#: ``trt-async``, with an SDK that writes each span to the file that its first argument names.
TRACED_COMMAND = """
import sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from trt_async.cli import main

file = open(sys.argv.pop(1), "w")
exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(None) + "\\n")
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
main()
"""


async def test_a_call_and_each_request_of_a_stream_carry_their_metadata():
    headers = {"traceparent": traceparent(7), "tracestate": "a=1"}
    async with serving() as server:
        await server.stub.ModelInfer(request(), metadata=[*headers.items()])
        stream = server.stub.ModelStreamInfer(iter([request()] * 2), metadata=[*headers.items()])
        assert len([reply async for reply in stream]) == 2
        await server.stub.ModelInfer(request())
        await server.stub.ModelInfer(request(), metadata=[("traceparent", "0" * 1000)])
    assert [each.trace for each in server.models.requests] == [headers] * 3 + [None] * 2


@pytest.mark.parametrize("workers", [0, 1])
async def test_a_real_servers_spans_are_children_of_its_clients(tmp_path, double, workers):
    pytest.importorskip("opentelemetry.sdk")
    spans, summing = tmp_path / "spans.jsonl", models.save(tmp_path, SUM, "sum.onnx")
    flags = [f"double={double}", f"sum={summing}", "--state=sum=before:after", "--max-batch=4"]
    flags += ["--grpc-port=0", f"--workers={workers}"]

    def headers(number):
        return [("traceparent", traceparent(number)), ("tracestate", f"a={number}")]

    x, message = models.rows(1), request()
    step = as_json(x, parameters={"sequence_id": 5, "sequence_start": True})
    message.model_name = "double"
    with started(*flags, program=("-c", TRACED_COMMAND, spans)) as server:
        assert fetch(server.port, "/v2/models/double/infer", as_json(x), headers(1)).status == 200
        assert fetch(server.port, "/v2/models/sum/infer", step, headers(2)).status == 200
        async with channel_to(server.grpc_port) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            await stub.ModelInfer(message, metadata=headers(3))
            async for reply in stub.ModelStreamInfer(iter([message] * 2), metadata=headers(4)):
                assert not reply.error_message
            await stub.ModelInfer(message)  # A front end's requests reuse tasks, but not traces.

    children = [
        (int(span["context"]["trace_id"], 16), parent, span["context"]["trace_state"])
        for span in map(json.loads, spans.read_text().splitlines())
        if 0 < (parent := int(span["parent_id"] or "0", 16)) < 10
    ]
    assert [child[:2] for child in children] == [(n, n) for n in (1, 2, 3, 4, 4)]
    assert all(str(number) in state for number, _, state in children)
