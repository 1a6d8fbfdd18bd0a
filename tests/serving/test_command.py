"""A real ``trt-async serve``, over real sockets."""

import contextlib
import os
import re
import signal
import socket

import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.processes import started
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
from trt_async import Unavailable
from trt_async.events import Dropped
from trt_async.events.reader import rotated
from trt_async.serving.frontends import listeners

pytest.importorskip("httptools")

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
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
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


def test_a_client_that_expects_100_continue_gets_it_and_then_its_answer(port):
    with connect(port) as connection:
        headers = {"expect": "100-continue", "content-length": len(as_json(X))}
        connection.request("POST", INFER, b"", headers)
        assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.send(as_json(X))
        np.testing.assert_array_equal(answer_on(connection).y, 2 * X)


def test_trailers_are_bounded_as_headers_are(port):
    start = (
        f"POST {INFER} HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{{\r\n0\r\n"
    )
    with socket.create_connection(("127.0.0.1", port)) as client, pytest.raises(ConnectionError):
        client.sendall(start.encode() + (b"a: %b\r\n" % (b"b" * 1000)) * 32_000)
    with connect(port) as connection:  # A long chunk is not taken for them.
        for body, status in ((bytes(1 << 20), 413), (as_json(X), 200)):
            connection.request("POST", INFER, iter([body]))
            assert answer_on(connection).status == status


PAUSED = """
import signal
from trt_async import cli

async def load(harness, model, **options):
    engine = await harness.load(model, lanes=1, **options)
    device = harness._device.backend.memory
    device.running.clear()
    signal.signal(signal.SIGUSR1, lambda *_: device.running.set())
    return engine

cli.workload.load = load
cli.main()
"""


@contextlib.contextmanager
def paused(model, log, *flags):
    """A server with one lane, whose device does nothing until it gets SIGUSR1."""
    arguments = (f"double={model}", "--axes=n:1,2,1024", "--no-warmup", "--log", log, *flags)
    with started(*arguments, program=("-c", PAUSED)) as server:
        try:
            yield server
        finally:
            server.process.send_signal(signal.SIGUSR1)


def wait_for_one(port, gauge):
    wait_for(lambda: f'_{gauge}{{model="double"}} 1'.encode() in fetch(port, "/metrics").body)


def test_closing_the_socket_cancels_a_queued_request(double, log):
    with paused(double, log) as server, connect(server.port) as patient:
        process, port = server[:2]
        patient.request("POST", INFER, as_json(X))
        wait_for_one(port, "running")
        before = server.shared_bytes()
        with connect(port) as impatient:
            impatient.request("POST", INFER, as_json(models.rows(1024), id="impatient"))
            wait_for_one(port, "queued")
            assert server.shared_bytes() > before
        wait_for_one(port, "cancelled_total")
        wait_for(lambda: server.shared_bytes() == before)
        process.send_signal(signal.SIGUSR1)
        np.testing.assert_array_equal(answer_on(patient).y, 2 * X)
        process.terminate()
        assert process.wait(60) == 0
    assert [event.context for event in logged(log, Dropped)] == [{"request_id": "impatient"}]


@pytest.mark.parametrize(("by", "workers"), [("time", 0), ("time", 1), ("a second Ctrl-C", 2)])
def test_a_drain_cut_short_answers_503_and_prints_no_traceback(double, log, by, workers):
    flags = ("--drain", 1 if by == "time" else 600, "--workers", workers)
    with (
        paused(double, log, *flags) as (process, port, *_),
        connect(port) as idle,
        connect(port) as uploading,
        connect(port) as begun,
        connect(port) as queued,
    ):
        uploading.request("POST", INFER, b"{", {"content-length": 99})
        for connection, gauge in ((begun, "running"), (queued, "queued")):
            connection.request("POST", INFER, as_json(X))
            wait_for_one(port, gauge)
        idle.request("GET", "/v2")
        answer_on(idle)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        assert idle.sock.recv(1) == b""  # Shutdown has begun.
        if by != "time":
            os.killpg(process.pid, signal.SIGINT)
        for answer in map(answer_on, (uploading, begun, queued)):
            assert answer.status == 503
            assert "shutting down" in answer.json["error"]
        process.send_signal(signal.SIGUSR1)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == 0
    assert trt_async.check(log).runs[0].ended


def test_a_killed_front_ends_requests_are_cancelled(double, log):
    with paused(double, log, "--workers=1") as server, contextlib.ExitStack() as stack:
        for gauge in ("running", "queued"):
            stack.enter_context(connect(server.port)).request("POST", INFER, as_json(X, id=gauge))
            wait_for_one(server.port, gauge)
        server.process.stdout.close()  # So the warning has nowhere to go.
        os.kill(*server.front_ends(), signal.SIGKILL)
        # This connection waits in the listener until there is a replacement.
        assert server.metric('trt_async_queued{model="double"}') == 0
    assert {"request_id": "queued"} in [event.context for event in logged(log, Dropped)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_just_as_it_starts_to_serve_is_not_lost(double, workers):
    script = (
        "import signal\n"
        "from trt_async import cli\n"
        "cli.serve.console.print = lambda *_, **__: signal.raise_signal(signal.SIGTERM)\n"
        "cli.main()\n"
    )
    flags = ("--max-batch=2", "--backend=dry-run", "--port=0", f"--workers={workers}")
    with running("-c", script, "serve", f"double={double}", *flags) as process:
        assert process.wait(60) == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_requests_in_the_backlog_at_sigterm_are_answered(double, workers):
    with (
        started(f"double={double}", "--max-batch=4", f"--workers={workers}") as server,
        contextlib.ExitStack() as stack,
    ):
        os.killpg(server.process.pid, signal.SIGSTOP)
        try:
            waiting = [stack.enter_context(connect(server.port)) for _ in range(100)]
            for connection in waiting:
                connection.request("POST", INFER, as_json(X))
            os.killpg(server.process.pid, signal.SIGTERM)
        finally:
            os.killpg(server.process.pid, signal.SIGCONT)
        for connection in waiting:
            np.testing.assert_array_equal(answer_on(connection).y, 2 * X)
        assert server.process.wait(60) == 0


def test_if_the_engines_process_is_killed_all_stop(double, log):
    with paused(double, log, "--workers=2") as server, connect(server.port) as waiting:
        waiting.request("POST", INFER, as_json(X))
        wait_for_one(server.port, "running")
        server.process.kill()
        assert answer_on(waiting).status == 503
        # The pipe ends only when every process that has inherited it has ended.
        assert "Traceback" not in server.process.communicate(timeout=60)[1]
        with pytest.raises(ConnectionRefusedError):
            fetch(server.port, "/v2")


def test_it_gives_up_on_front_ends_that_cannot_start(double):
    script = (
        "import sys\n"
        "from trt_async import cli\n"
        "from trt_async.serving.frontends import supervisor\n"
        "sys.executable, supervisor._FIRST_DELAY = 'false', 0\n"
        "cli.main()\n"
    )
    flags = ("--max-batch=2", "--backend=dry-run", "--port=0")
    result = python("-c", script, "serve", f"double={double}", *flags)
    assert (result.returncode, "ended before it could listen" in result.stderr) == (2, True)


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
    arguments = (f"double={double}", "--optShapes=x:2x4", "--workers=0", "--log", log)
    with serving(*arguments):
        second = command("serve", *arguments, "--backend=dry-run", "--port=0")
        assert (second.returncode, "put {pid} in its name" in second.stderr) == (2, True)
    with serving(*arguments, "--log-max-bytes=0"), serving(*arguments, "--log-max-bytes=0"):
        assert len(trt_async.check(log).runs) == 3


def test_an_unusable_call_exits_2_with_its_cause():
    result = command("serve", "a=missing.onnx", "--backend", "dry-run", "--port", 0)
    assert result.returncode == 2
    assert re.search(r"model 'a'.*missing\.onnx", result.stderr)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port", "--metrics-port"])
def test_a_port_in_use_is_told_before_any_model_loads(flag):
    if flag == "--grpc-port":
        pytest.importorskip("grpc")
    with listening() as (_, port):
        result = command("serve", "a=missing.onnx", *["--port=0"] * (flag != "--port"), flag, port)
    assert (result.returncode, "cannot listen" in result.stderr) == (2, True)


def test_a_port_is_held_while_the_models_load():
    with listeners.claim("127.0.0.1", 0) as held, pytest.raises(Unavailable, match="cannot listen"):
        listeners.claim(*held.getsockname())


def test_a_port_that_has_just_been_served_on_is_free_until_somebody_listens():
    with listeners.claim("127.0.0.1", 0) as earlier:
        listeners.listen(earlier)
        earlier.setblocking(True)
        with socket.create_connection(address := earlier.getsockname()):
            earlier.accept()[0].close()  # Whoever closes first is left in TIME_WAIT.
    with listeners.claim(*address) as first, listeners.claim(*address) as second:
        listeners.listen(first)
        with pytest.raises(Unavailable, match="cannot listen"):
            listeners.listen(second)


def test_without_the_extra_the_command_names_it():
    script = "import sys; sys.modules['starlette'] = None; import trt_async.cli as c; c.main()"
    result = python("-c", script, "serve", "a=b.onnx")
    assert (result.returncode, "'serve' extra" in result.stderr) == (2, True)
