"""What Triton's clients see."""

import asyncio

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import InferInput, InferRequestedOutput, service_pb2
from tritonclient.utils import InferenceServerException

from tests.serving.grpc.support import refusal, relayed, request, serving
from tests.serving.support import TYPES
from tests.support import until
from trt_async import errors


@pytest.fixture
async def server():
    async with serving() as server:
        yield server


def inputs(x):
    return [InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]


async def test_every_datatype_comes_back_as_it_went(server):
    for name, (_, x) in TYPES.items():
        response = await server.stub.ModelInfer(request(x[None], name, id="é"))
        (y,) = response.outputs
        assert (response.model_name, response.model_version, response.id) == (name, "3", "é")
        assert (y.name, y.datatype, y.shape) == ("y", name, [1, 3])
        assert response.raw_output_contents == [x.tobytes()]


async def test_tritons_parameters_reach_the_model(server):
    x = np.ones((1, 4), np.float32)
    options = {"sequence_id": "s", "sequence_start": True, "priority": 2, "timeout": 7}
    result = await server.client.infer("FP32", inputs(x), "3", **options)
    np.testing.assert_array_equal(result.as_numpy("y"), x)
    (got,) = server.models.requests
    assert (got.version, got.priority, got.timeout_us) == (3, 2, 7)
    assert (got.sequence_id, got.sequence_start, got.sequence_end) == ("s", True, False)


async def test_an_output_can_be_classified(server):
    x, outputs = np.array([[1, 3, 2]], np.float32), [InferRequestedOutput("y", class_count=2)]
    result = await server.client.infer("FP32", inputs(x), outputs=outputs)
    assert result.as_numpy("y").tolist() == [[b"3.000000:1:b", b"2.000000:2"]]


async def test_the_server_describes_itself_and_its_models(server):
    client = server.client
    assert await client.is_server_live()
    assert await client.is_server_ready()
    assert [await client.is_model_ready(name) for name in ("FP32", "no", "")] == [1, 0, 0]
    assert "classification" in (await client.get_server_metadata()).extensions
    about = await client.get_model_metadata("INT8")
    assert (about.versions, about.platform) == (["3"], "tensorrt_plan")
    assert (about.inputs[0].datatype, about.outputs[0].shape) == ("INT8", [-1, -1])
    config = (await client.get_model_config("INT8", as_json=True))["config"]
    assert config["input"] == [{"name": "x", "data_type": "TYPE_INT8", "dims": ["-1"]}]
    (statistics,) = (await client.get_inference_statistics("INT8")).model_stats
    assert statistics.inference_stats.success.ns == 2**60
    index = await client.get_model_repository_index()
    assert [(m.name, m.state) for m in index.models] == [("FP32", "READY"), ("other", "")]


async def test_a_model_loads_only_from_the_repository(server):
    await server.client.load_model("a")
    await server.client.unload_model("a", unload_dependents=True)
    with pytest.raises(InferenceServerException, match="'b' loads only from the repository"):
        await server.client.load_model("b", config="{}", files={"file:1/model.plan": b"plan"})
    assert server.models.controlled == [("load", "a"), ("unload", "a", True)]


async def test_what_we_lack_is_unimplemented(server):
    with pytest.raises(InferenceServerException, match=r"UNIMPLEMENTED.*shared memory"):
        await server.client.register_system_shared_memory("region", "/key", 8)
    with pytest.raises(InferenceServerException, match=r"UNIMPLEMENTED.*tracing"):
        await server.client.get_trace_settings()
    await server.client.unregister_system_shared_memory()


async def test_a_wrong_request_gets_tritons_status_and_names_its_model(server):
    classified = {"name": "y", "parameters": {"classification": {"int64_param": 1}}}
    shared = {"shared_memory_region": {"string_param": "region"}}
    for fields, code, reason in [
        ({"model_version": "4"}, "NOT_FOUND", "unknown model"),
        ({"model_version": "0"}, "NOT_FOUND", "no version 0"),
        ({"model_version": "new"}, "INVALID_ARGUMENT", "must be a number"),
        ({"outputs": [{"name": "z"}]}, "INVALID_ARGUMENT", "unknown output 'z'"),
        ({"outputs": [{"name": "y"}, classified]}, "INVALID_ARGUMENT", "twice"),
        ({"outputs": [{"name": "y", "parameters": shared}]}, "INVALID_ARGUMENT", "shared_memory"),
        ({"outputs": [{"name": "\N{SNOWMAN}" * 9000}]}, "INVALID_ARGUMENT", "expected some of"),
        ({"parameters": {"priority": {"int64_param": -1}}}, "INVALID_ARGUMENT", "'priority'"),
    ]:
        got, details = await refusal(server.stub.ModelInfer(request(**fields)))
        assert (got, reason in details, "'FP32'" in details) == (code, True, True), details
    assert not server.models.requests


async def test_the_models_errors_get_tritons_statuses(server):
    for kind, code in [
        (errors.Overloaded, "UNAVAILABLE"),
        (errors.Expired, "UNAVAILABLE"),
        (errors.InvalidInput, "INVALID_ARGUMENT"),
        (errors.InferenceError, "INTERNAL"),
    ]:
        server.models.errors["bad"] = kind("why")
        assert await refusal(server.stub.ModelInfer(request(id="bad"))) == (code, "why")


async def test_to_cancel_a_call_or_a_stream_cancels_its_request(server):
    server.models.gates = dict.fromkeys(["call", "stream"], asyncio.Event())
    call, stream = server.stub.ModelInfer(request(id="call")), server.stub.ModelStreamInfer()
    await stream.write(request(id="stream"))
    await until(lambda: len(server.models.requests) == 2)
    call.cancel()
    stream.cancel()
    await until(lambda: len(server.models.cancelled) == 2)


async def test_a_deadline_cancels_its_request(server):
    server.models.gates["late"] = asyncio.Event()
    await server.channel.channel_ready()
    code, _ = await refusal(server.stub.ModelInfer(request(id="late"), timeout=1))
    assert code == "DEADLINE_EXCEEDED"
    await until(lambda: server.models.cancelled == ["late"])


async def test_a_streams_requests_run_together_and_an_error_does_not_end_it(server):
    first = server.models.gates["0"] = asyncio.Event()
    requests = [request(id=str(number)) for number in range(5)]
    requests[2].model_name = "missing"
    stream = server.stub.ModelStreamInfer(iter(requests))
    await until(lambda: [each.id for each in server.models.requests] == list("0134"))
    first.set()
    replies = [reply async for reply in stream]
    assert [reply.infer_response.id for reply in replies] == list("01234")
    assert [r.error_message for r in replies] == ["", "", "unknown model 'missing'", "", ""]
    last = replies[-1].infer_response
    assert last.raw_output_contents == requests[-1].raw_input_contents
    assert last.parameters["triton_final_response"].bool_param


async def test_a_streams_error_repeats_its_request_and_is_final(server):
    server.models.errors["bad"] = errors.InferenceError("why")
    requests = [request(id="bad", model_version="3"), request(id="lost", model_version="4")]
    replies = [each.infer_response async for each in server.stub.ModelStreamInfer(iter(requests))]
    assert [(each.id, each.model_name, each.model_version) for each in replies] == [
        ("bad", "FP32", "3"),
        ("lost", "FP32", "4"),
    ]
    assert all(each.parameters["triton_final_response"].bool_param for each in replies)


async def test_a_client_can_ask_that_an_error_end_its_stream(server):
    stream = server.stub.ModelStreamInfer(metadata=[("triton_grpc_error", "true")])
    await stream.write(service_pb2.ModelInferRequest(model_name="missing"))
    assert await refusal(stream) == ("NOT_FOUND", "unknown model 'missing'")


async def test_the_health_service_follows_readiness(server):
    health, ask = health_pb2_grpc.HealthStub(server.channel), health_pb2.HealthCheckRequest()
    states, watch = health_pb2.HealthCheckResponse, health.Watch(ask)
    for server.models.ready, status in [(True, states.SERVING), (False, states.NOT_SERVING)]:
        assert (await health.Check(ask)).status == (await watch.read()).status == status


@pytest.mark.parametrize(("level", "compressed"), [("none", False), ("high", True)])
async def test_messages_are_compressed_both_ways(level, compressed):
    sent = request(np.ones((1, 50_000), np.float32))
    async with serving(compression=level) as server, relayed(server.port) as client:
        response = await client.stub.ModelInfer(sent, compression=grpc.Compression.Gzip)
    sizes = client.sizes
    assert response.raw_output_contents == sent.raw_input_contents
    assert (sizes["up"] < 10_000, sizes["down"] < 10_000) == (True, compressed)


async def test_a_step_that_asks_for_too_many_classes_never_runs(server, monkeypatch):
    monkeypatch.setattr("trt_async.serving.classification.MAX_CLASSES", 2)
    x, outputs = np.ones((1, 4), np.float32), [InferRequestedOutput("y", class_count=3)]
    with pytest.raises(InferenceServerException, match="a step may ask for 2 classes"):
        await server.client.infer("FP32", inputs(x), outputs=outputs, sequence_id=1)
    assert not server.models.requests
