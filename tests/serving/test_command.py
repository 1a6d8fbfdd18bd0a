"""A real ``trt-async serve``, over real sockets."""

import contextlib
import signal
import socket
import subprocess

import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.support import (
    TYPES,
    answer_on,
    as_json,
    connect,
    fetch,
    listening,
    logged,
    running,
    serving,
    wait_for,
)
from tests.support import command, python
from trt_async.events import Dropped
from trt_async.events.reader import rotated

pytest.importorskip("uvicorn")

INFER = "/v2/models/double/infer"
X = models.rows(2)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    inputs, outputs = (
        ", ".join(f"{kind}[3] {side}_{name}" for name, (kind, _) in TYPES.items()) for side in "xy"
    )
    nodes = " ".join(f"y_{name} = Identity(x_{name})" for name in TYPES)
    echo = models.save(folder, f"echo ({inputs}) => ({outputs}) {{ {nodes} }}")
    double = models.save(folder, models.DOUBLE, "double.onnx")
    shapes = ("--minShapes", "double=x:0x4", "--optShapes", "double=x:16x4")
    with serving(f"echo={echo}", f"double={double}", *shapes, "--max-body", 10_000) as (_, port):
        yield port


@pytest.fixture
def triton():
    return pytest.importorskip("tritonclient.http")


@pytest.fixture
def client(triton, port):
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield client


def given(triton, name, datatype, array, binary):
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, binary)


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True, None])
def test_tritonclient_gets_every_type_back_bit_for_bit(triton, client, binary_in, binary_out):
    inputs = [
        given(triton, f"x_{name}", name, array, binary_in or name == "BF16")  # The client's rule.
        for name, (_, array) in TYPES.items()
    ]
    outputs = [triton.InferRequestedOutput(f"y_{name}", binary_out) for name in reversed(TYPES)]
    result = client.infer("echo", inputs, "1", None if binary_out is None else outputs, "my id")
    assert result.get_response()["id"] == "my id"
    for name, (_, array) in TYPES.items():
        assert ("data" in result.get_output(f"y_{name}")) == (binary_out is False)
        answer = result.as_numpy(f"y_{name}")
        assert (answer.dtype, answer.tobytes()) == (array.dtype, array.tobytes())


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("x", [X, X[:0], np.float32([[np.nan, np.inf, -np.inf, 1]])])
def test_tritonclient_gets_right_answers_even_empty_or_infinite(triton, client, x, binary):
    outputs = [triton.InferRequestedOutput("y", binary)]
    result = client.infer("double", [given(triton, "x", "FP32", x, binary)], outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * x, strict=True)


def test_tritonclient_reads_health_metadata_and_errors(triton, client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("double", "1")
    assert not client.is_model_ready("triple")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("double")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert [y["datatype"] for y in client.get_model_metadata("echo")["outputs"]] == list(TYPES)
    with pytest.raises(triton.InferenceServerException, match=r"400.*expected 'FP32'"):
        client.infer("double", [given(triton, "x", "FP16", X.astype(np.float16), True)])


def test_a_declared_length_past_the_limit_is_refused_before_any_of_it_is_sent(port):
    assert fetch(port, INFER, b"", {"content-length": 10**12}).status == 413
    with connect(port) as connection:  # And a client that sends it all can go on.
        for body, status in ((bytes(1 << 20), 413), (as_json(X), 200)):
            connection.request("POST", INFER, body)
            assert answer_on(connection).status == status


@contextlib.contextmanager
def paused(model, log, drain):
    """A server with one lane, whose device does nothing until it gets SIGUSR1."""
    script = (
        "import signal, sys\n"
        "from trt_async.serving import InferenceApp, server\n"
        "async def load(harness):\n"
        f"    engine = await harness.load(sys.argv[1], {models.ROWS}, lanes=1)\n"
        "    device = harness._device.backend.memory\n"
        "    device.running.clear()\n"
        "    signal.signal(signal.SIGUSR1, lambda *_: device.running.set())\n"
        "    return {'double': engine}\n"
        "app = InferenceApp(load, log=sys.argv[2], backend='dry-run')\n"
        f"server.run(app, '127.0.0.1', 0, {drain}, lambda url: print(url, flush=True))\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running("-c", script, model, log, **pipes) as process:
        port = int(process.stdout.readline().rpartition(":")[2])
        try:
            yield process, port
        finally:
            process.send_signal(signal.SIGUSR1)


def wait_for_one(port, gauge):
    wait_for(lambda: f'_{gauge}{{model="double"}} 1'.encode() in fetch(port, "/metrics").body)


def test_closing_the_socket_cancels_a_queued_request(double, log):
    with paused(double, log, 5) as (process, port), connect(port) as patient:
        patient.request("POST", INFER, as_json(X))
        wait_for_one(port, "running")
        with connect(port) as impatient:
            impatient.request("POST", INFER, as_json(X, id="impatient"))
            wait_for_one(port, "queued")
        wait_for_one(port, "cancelled_total")
        process.send_signal(signal.SIGUSR1)
        np.testing.assert_array_equal(answer_on(patient).y, 2 * X)
        process.terminate()
        assert process.wait(60) == 0
    assert [event.context for event in logged(log, Dropped)] == [{"request_id": "impatient"}]


@pytest.mark.parametrize("by", ["time", "a second Ctrl-C"])
def test_a_drain_cut_short_answers_503_and_prints_no_traceback(double, log, by):
    with (
        paused(double, log, 1 if by == "time" else 600) as (process, port),
        connect(port) as idle,
        connect(port) as uploading,
        connect(port) as started,
        connect(port) as queued,
    ):
        uploading.request("POST", INFER, b"{", {"content-length": 99})
        for connection, gauge in ((started, "running"), (queued, "queued")):
            connection.request("POST", INFER, as_json(X))
            wait_for_one(port, gauge)
        idle.request("GET", "/v2")
        answer_on(idle)
        process.send_signal(signal.SIGINT)
        assert idle.sock.recv(1) == b""  # Shutdown has begun.
        if by != "time":
            process.send_signal(signal.SIGINT)
        for answer in map(answer_on, (uploading, started, queued)):
            assert answer.status == 503
            assert "shutting down" in answer.json["error"]
        process.send_signal(signal.SIGUSR1)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == 0
    assert trt_async.check(log).runs[0].ended


def test_a_signal_just_as_it_starts_to_serve_is_not_lost():
    script = (
        "import signal\n"
        "from trt_async.serving import InferenceApp, server\n"
        "async def load(harness): return {}\n"
        "app = InferenceApp(load, backend='dry-run')\n"
        "server.run(app, '127.0.0.1', 0, 5, lambda url: signal.raise_signal(signal.SIGTERM))\n"
    )
    with running("-c", script) as process:
        assert process.wait(30) == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_and_leaves_a_log_that_passes(double, log, stop):
    body = as_json(X)
    with (
        serving(f"double={double}", "--max-batch", 4, "--log", log) as (process, port),
        connect(port) as slow,
        connect(port) as idle,
    ):
        slow.request("POST", INFER, body[:10], {"content-length": len(body)})
        idle.request("POST", INFER, body)
        assert answer_on(idle).status == 200
        process.send_signal(stop)
        assert idle.sock.recv(1) == b""  # Shutdown has begun.
        slow.send(body[10:])
        np.testing.assert_array_equal(answer_on(slow).y, 2 * X)
        assert process.wait(60) == 0
        assert "Verdict: passed" in process.stdout.read()
    report = trt_async.check(log)
    assert (report.verdict, report.runs[0].ended) == ("passed", True)


def test_the_log_rotates_within_its_total(double, log):
    sizes = ("--log-max-bytes", 10_000, "--log-total-bytes", 100_000)
    with serving(f"double={double}", "--optShapes=x:2x4", "--log", log, *sizes) as (process, port):
        with connect(port) as connection:
            while max(rotated(log), default=0) < 15:
                connection.request("POST", INFER, as_json(X))
                assert answer_on(connection).status == 200
        process.terminate()
        assert process.wait(60) == 0
    assert not log.with_name(f"{log.name}.1").exists()
    assert trt_async.check(*log.parent.glob("run.jsonl*")).verdict == "passed"


def test_servers_share_a_log_only_if_it_does_not_rotate(double, log):
    arguments = (f"double={double}", "--optShapes=x:2x4", "--log", log)
    with serving(*arguments):
        second = command("serve", *arguments, "--backend=dry-run", "--port=0")
        assert (second.returncode, "put {pid} in its name" in second.stderr) == (2, True)
    with serving(*arguments, "--log-max-bytes=0"), serving(*arguments, "--log-max-bytes=0"):
        assert len(trt_async.check(log).runs) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["model.onnx"], "NAME=FILE"),
        (["a=1.onnx", "a=2.onnx"], "two models"),
        (["a/b=1.onnx"], "part of a URL"),
        (["a=missing.onnx"], "missing.onnx"),
        (["a=1.onnx", "--log-total-bytes=1000"], "at least twice --log-max-bytes (104857600)"),
    ],
)
def test_an_unusable_call_exits_2_with_its_cause(arguments, cause):
    result = command("serve", *arguments, "--backend", "dry-run", "--port", 0)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_a_port_in_use_is_told_before_any_model_loads():
    with listening() as (_, port):
        result = command("serve", "a=missing.onnx", "--port", port)
    assert (result.returncode, "cannot listen" in result.stderr) == (2, True)


def test_a_port_taken_while_the_models_load_is_told_as_clearly():
    from trt_async.serving import InferenceApp, server

    async def load(harness):
        rival.listen()
        return {}

    with socket.socket() as rival:  # As another server does, which has yet to load its own.
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        with pytest.raises(trt_async.Unavailable, match="cannot listen"):
            server.run(InferenceApp(load, backend="dry-run"), *rival.getsockname(), 1, print)


def test_without_the_extra_the_command_names_it():
    script = "import sys; sys.modules['starlette'] = None; import trt_async.cli as c; c.main()"
    result = python("-c", script, "serve", "a=b.onnx")
    assert (result.returncode, "'serve' extra" in result.stderr) == (2, True)
