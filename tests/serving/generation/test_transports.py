"""A model that generates, in a real server with and without a front end, and in the app."""

import contextlib
import http.client
import json
import queue
import signal

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests import models
from tests.serving.generation.support import (
    COUNTER,
    DECODER,
    ENDLESS,
    LONGEST,
    STEPPED,
    flat,
    inputs,
    repository,
    tokens,
)
from tests.serving.processes import started
from tests.serving.support import call, connect, event_in, fetch, tensor, wait_for
from trt_async import InvalidInput, InvalidType
from trt_async.serving import InferenceApp

pytest.importorskip("httptools")

STOP = tokens([1, 2], 3)[4]
WORKERS = pytest.mark.parametrize("workers", [0, 1], ids="{} workers".format)


def serve(folder, workers, *options):
    (repository(folder, ENDLESS, COUNTER).path / "m").rename(folder / "counter")
    repository(folder, stop=f"next:{STOP}", steps="100")
    patient = "--write-timeout=600"  # A stalled client must outlast a test on a loaded machine.
    return started(
        f"--model-repository={folder}", "--grpc-port=0", f"--workers={workers}", patient, *options
    )


@pytest.fixture(scope="module", params=[0, 1], ids="{} workers".format)
def server(request, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("models"), request.param) as server:
        yield server
        if request.param:
            wait_for(lambda: server.held(1) == 0)
        server.process.terminate()
        assert server.process.wait(60) == 0  # The gates have passed.


@contextlib.contextmanager
def stub_for(server):
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture
def stub(server):
    with stub_for(server) as stub:
        yield stub


def post(server, route="generate_stream", model="m", **fields):
    return fetch(server.port, f"/v2/models/{model}/{route}", json.dumps(fields))


def message(given, model="m", **fields):
    request = service_pb2.ModelInferRequest(model_name=model, **fields)
    for name, x in given.items():
        request.inputs.add(
            name=name, datatype="INT64" if x.dtype == "i8" else "FP32", shape=x.shape
        )
        request.raw_input_contents.append(x.tobytes())
    return request


def test_each_step_is_an_event_up_to_the_stop(server):
    events = post(server, id="a", **flat([1, 2], 3)).events
    about = {"id": "a", "model_name": "m", "model_version": "1"}
    expected = tokens([1, 2], 3, 5)
    assert events == [{**about, "next": x, "place": at} for at, x in enumerate(expected, 1)]


def test_a_request_lowers_the_steps_with_a_parameter(server):
    events = post(server, **flat([4], 9), parameters={"steps": 3}).events
    assert [event["next"] for event in events] == tokens([4], 9, 3)
    assert post(server, "generate", **flat([4], 9), steps=1).json["next"] == events[0]["next"]


def test_an_error_is_json_before_the_first_step_and_an_event_after_it(server):
    for fields in ({**flat([1], 1), "steps": 101}, flat([1] * 9, 1)):
        answer = post(server, **fields)
        assert (answer.status, list(answer.json)) == (400, ["error"])
    bias = next(bias for bias in range(97) if STOP not in tokens([1], bias, LONGEST))
    *events, last = post(server, **flat([1], bias)).events
    assert [event["next"] for event in events] == tokens([1], bias, LONGEST)
    assert list(last) == ["error"]


def test_it_needs_a_stream(server, stub):
    assert post(server, "infer", inputs=[]).status == 501
    assert stub.ModelInfer.future(message(inputs([1], 1))).code().name == "UNIMPLEMENTED"


@pytest.mark.parametrize("opted_in", [False, True])
def test_requests_share_a_grpc_stream(stub, opted_in):
    given = {"a": ([1, 2], 3, 100), "b": ([4], 9, 3)}
    final = {"triton_enable_empty_final_response": {"bool_param": opted_in}}
    requests = [
        message(
            inputs(prompt, bias), id=label, parameters={**final, "steps": {"int64_param": steps}}
        )
        for label, (prompt, bias, steps) in given.items()
    ]
    found = {label: [] for label in given}
    for response in stub.ModelStreamInfer(iter(requests)):
        assert not response.error_message
        inner = response.infer_response
        values = [np.frombuffer(raw, np.int64).item() for raw in inner.raw_output_contents[:1]]
        found[inner.id].append((*values, inner.parameters["triton_final_response"].bool_param))
    for label, arguments in given.items():
        expected = [(token, False) for token in tokens(*arguments, stop=[STOP])]
        assert found[label] == expected + [(True,)] * opted_in


@contextlib.contextmanager
def counting(server):
    """A client of the counter, which has read its first event."""
    with connect(server.port) as connection:
        connection.request("POST", "/v2/models/counter/generate_stream", '{"x": 1}')
        with connection.getresponse() as response:
            assert event_in(response.readline())["y"][-1] == 1
            yield response


def test_clients_that_stall_and_then_leave_free_their_sequences(server, stub):
    def failures():
        (found,) = fetch(server.port, "/v2/models/counter/stats").json["model_stats"]
        return found["inference_stats"]["fail"]["count"]

    requests = queue.Queue()
    requests.put(message({"x": np.float32([[1]])}, "counter"))
    with counting(server):
        stream = stub.ModelStreamInfer(iter(requests.get, None))
        try:
            assert not next(stream).error_message
            refused = post(server, model="counter", x=1)
            assert (refused.status, "max_sequences" in refused.json["error"]) == (503, True)
            assert len(post(server, **flat([1, 2], 3)).events) == 5
        finally:
            stream.cancel()
            requests.put(None)
    wait_for(lambda: failures() == 3)
    with counting(server):
        assert [each["y"][0] for each in post(server, model="counter", x=2, steps=2).events] == [
            2,
            4,
        ]
    left = 'trt_async_http_request_seconds_count{model="counter",status="499"}'
    wait_for(lambda: server.metric(left) == 2)


@WORKERS
def test_a_shutdown_ends_a_generation_and_passes_the_gates(tmp_path, workers):
    with serve(tmp_path, workers, "--drain=0") as server, counting(server) as response:
        server.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(ConnectionError, http.client.IncompleteRead):
            while response.read1():
                pass
        said, complained = server.process.communicate(timeout=60)
        assert (server.process.returncode, "Traceback" in complained) == (0, False), said


def test_a_request_needs_room_for_the_steps_that_run_ahead(tmp_path):
    with serve(tmp_path, 0, "--budget=4MiB") as server, stub_for(server) as stub:
        assert post(server, model="counter", x=1, steps=1).status == 413
        request = message({"x": np.float32([[1]])}, "counter")
        assert "budget" in next(stub.ModelStreamInfer(iter([request]))).error_message
        assert len(post(server, **flat([1, 2], 3)).events) == 5


def test_the_command_takes_constants(tmp_path):
    flags = [f"--{key}={STEPPED[key]}" for key in ("state", "mask", "constants", "axes")]
    with started(
        f"m={models.save(tmp_path, DECODER)}", "--max-batch=2", "--workers=1", *flags
    ) as server:
        first = post(server, "generate", **flat([4], 9), sequence_id=1, sequence_start=True).json
        step = [tensor([x], (1, 1), "INT64", n) for n, x in (("ids", first["next"]), ("at", 1))]
        second = post(server, "infer", inputs=step, parameters={"sequence_id": 1}).json
    assert [first["next"], *second["outputs"][0]["data"]] == tokens([4], 9, 2)


def app_for(folder, generate):
    async def load(harness):
        axes = {"t": (1, 1, 8), "p": (0, 8, LONGEST - 1), "total": (1, 9, LONGEST)}
        options = {"state": {"past": "present"}, "mask": "mask", "constants": ["bias"]}
        return {
            "m": await harness.load(models.save(folder, DECODER), max_batch=2, axes=axes, **options)
        }

    return InferenceApp(load, generate=generate, backend="dry-run")


@pytest.mark.both_loops
async def test_the_app_generates(tmp_path):
    arguments = {"feedback": {"ids": "next"}, "positions": "at", "stop": {"next": [STOP]}}
    app = app_for(tmp_path, {"m": {**arguments, "steps": 12}})
    async with app.lifespan():
        answer = await call(
            app, "/v2/models/m/generate_stream", json.dumps(flat([1, 2], 3)).encode()
        )
        assert [event["next"] for event in answer.events] == tokens([1, 2], 3, 5)
        assert app.engines["m"].statistics().sequences == 0
        (found,) = (await call(app, "/v2/models/m/stats")).json["model_stats"]
        assert found["inference_stats"]["success"]["count"] == 1


@pytest.mark.parametrize(
    ("generate", "cause"),
    [
        ({"other": {"steps": 1}}, "'other'"),
        ({"m": {"feedback": {"ids": "next"}}}, "'steps'"),
        ({"m": {"steps": 0}}, "steps"),
        ({"m": {"steps": 1, "feedback": {"ids": "logits"}}}, "model 'm'.*'logits'"),
    ],
)
async def test_the_app_does_not_start_with_bad_arguments(tmp_path, generate, cause):
    with pytest.raises((InvalidInput, InvalidType), match=cause):
        await app_for(tmp_path, generate).lifespan().__aenter__()
