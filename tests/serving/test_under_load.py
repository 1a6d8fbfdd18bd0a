"""A real server with several front ends, while clients keep it busy and check every answer."""

import contextlib
import http.client
import json
import os
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.processes import descriptors, started
from tests.serving.support import (
    JSON_SIZE,
    answer_on,
    as_json,
    connect,
    fetch,
    in_binary,
    wait_for,
)
from tests.support import command

pytest.importorskip("httptools")
grpcclient = pytest.importorskip("tritonclient.grpc")

WORKERS = 3
BUDGET = 32 << 20
WIDTH = 4096  # So that a row goes through shared memory.
BATCHED = "max_batch_size: 8 dynamic_batching {}"
TOTAL = """total (float[n, 4] x, float[n, 4] before) => (float[n, 4] y, float[n, 4] after)
    { y = Add(x, before)  after = Identity(y) }"""
SEQUENCES = """max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 600000000
    state [{ input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [4] }] }"""
LARGE = 1 << 21  # Values. That is more than a socket's buffers hold.


def add(repository, name, text, config="", version=1, **weights):
    """The version appears whole, as it should where a repository is polled."""
    (draft := repository.parent / "draft").mkdir()
    models.save(draft, text, **weights)
    (repository / name).mkdir(parents=True, exist_ok=True)
    if config and version == 1:
        (repository / name / "config.pbtxt").write_text(config)
    draft.rename(repository / name / str(version))


def add_scale(repository, name, version):
    """It multiplies by its version."""
    text = f"scale (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ y = Mul(x, k) }}"
    add(repository, name, text, BATCHED, version, k=np.array(version, np.float32))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("served") / "repository"
    add_scale(repository, "scale", 1)
    add(repository, "total", TOTAL, SEQUENCES)
    widen = f"widen (float[1] x) => (float[{LARGE}] y) {{ y = Expand(x, shape) }}"
    add(repository, "widen", widen, shape=np.array([LARGE]))
    add(repository, "largest", f"largest (float[{LARGE}] x) => (float[1] y) {{ y = ReduceMax(x) }}")
    flags = ["--model-repository", repository, "--grpc-port=0", "--metrics-port=0"]
    flags += ["--workers", WORKERS, "--budget", BUDGET, "--read-timeout=4", "--write-timeout=4"]
    with started(*flags) as server:
        yield server
        server.process.terminate()
        assert "Traceback" not in "".join(server.process.communicate(timeout=60))
        assert server.process.returncode == 0


def post(connection, model, x):
    body, size = in_binary(x.tobytes(), x.shape, parameters={"binary_data_output": True})
    connection.request("POST", f"/v2/models/{model}/infer", body, {JSON_SIZE: size})
    return answer_on(connection)


def scale(connection, seed=0):
    """Check one answer, and return the version that gave it."""
    x = np.random.default_rng(seed).random((1 + seed % 3, WIDTH), np.float32)
    answer = post(connection, "scale", x)
    y, version = answer.y, int(answer.json["model_version"])
    assert np.array_equal(y, version * x)
    return version


@contextlib.contextmanager
def opened(server, number):
    """Connections, by the front end that each has reached."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server.port)) for _ in range(number)]
        for connection in connections:
            connection.connect()
        sockets = [connection.sock for connection in connections]
        wait_for(lambda: all(server.owners(sockets)))
        yield dict(zip(connections, server.owners(sockets), strict=True))


@contextlib.contextmanager
def load(*clients):
    """Each client is called over and over. It yields a wait for all of them to succeed anew."""
    done, seeds, successes = threading.Event(), count(), [0] * len(clients)

    def repeat(index):
        while not done.is_set():
            clients[index](next(seeds))
            successes[index] += 1

    def go_on():
        goals = [number + 5 for number in successes]
        wait_for(lambda: any(f.done() for f in futures) or all(map(int.__ge__, successes, goals)))

    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [pool.submit(repeat, index) for index in range(len(clients))]
        try:
            go_on()
            yield go_on
            go_on()
        finally:
            done.set()
    for future in futures:
        future.result()


def on(connection):
    return lambda seed: scale(connection, seed)


def anew(server):
    def client(seed):
        with connect(server.port) as connection:
            scale(connection, seed)

    return client


def over_grpc(client):
    def call(seed):
        x = np.full((1, WIDTH), seed, np.float32)
        tensor = grpcclient.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
        result = client.infer("scale", [tensor])
        assert np.array_equal(result.as_numpy("y"), int(result.get_response().model_version) * x)

    return call


def test_a_burst_of_connections_is_spread_evenly(server):
    with opened(server, 128) as connections:
        shares = Counter(connections.values())
    assert set(shares) == set(server.front_ends())
    assert max(shares.values()) - min(shares.values()) <= 8


def test_a_stopped_front_end_keeps_no_new_connection_waiting(server):
    os.kill(stopped := server.front_ends()[0], signal.SIGSTOP)
    try:
        with opened(server, 12) as connections:
            assert [scale(connection) for connection in connections] == [1] * 12
    finally:
        os.kill(stopped, signal.SIGCONT)
    wait_for(lambda: spans_all(server))


def spans_all(server):
    with opened(server, 2 * WORKERS) as connections:
        return len(set(connections.values())) == WORKERS


def test_metrics_and_statistics_count_every_front_end_at_once(server):
    def counts():
        (statistics,) = fetch(server.port, "/v2/models/scale/stats").json["model_stats"]
        seen = server.metric('trt_async_http_request_seconds_count{model="scale",status="200"}')
        return np.array([seen or 0, statistics["inference_stats"]["success"]["count"]])

    before = counts()
    with opened(server, 2 * WORKERS) as connections:
        assert len(set(connections.values())) > 1
        for connection in connections:
            scale(connection)
        assert list(counts() - before) == [2 * WORKERS] * 2
    assert fetch(server.metrics_port, "/v2").status == 404


def test_a_sequence_spans_front_ends(server):
    x = np.ones((1, 4), np.float32)
    with opened(server, 2 * WORKERS) as connections:
        assert len(set(connections.values())) > 1
        for step, connection in enumerate(connections, 1):
            place = {"sequence_start": step == 1, "sequence_end": step == len(connections)}
            body = as_json(x, parameters={"sequence_id": 7, **place}, outputs=[{"name": "y"}])
            connection.request("POST", "/v2/models/total/infer", body)
            np.testing.assert_array_equal(answer_on(connection).y, step * x)


@pytest.mark.parametrize("service", ["http", "grpc"])
def test_another_server_cannot_share_a_port(server, service):
    taken = server.port if service == "http" else server.grpc_port
    ports = {"http": 0, service: taken}
    result = command("serve", "a=missing.onnx", *(f"--{k}-port={v}" for k, v in ports.items()))
    assert (result.returncode, "cannot listen" in result.stderr) == (2, True)


def test_shared_memory_is_given_back_after_a_burst(server):
    with opened(server, WORKERS) as connections:
        for value, connection in enumerate(connections):
            assert post(connection, "largest", np.full(LARGE, value, np.float32)).y == value
    wait_for(lambda: server.shared_bytes() == 0)


def head(model, size, json_size):
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "host: x", f"content-length: {size}"]
    return "\r\n".join([*lines, f"{JSON_SIZE}: {json_size}", "", ""]).encode()


def stall(server, start):
    """A client that sends as much of ``start`` as is taken, and then neither sends nor reads."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    with contextlib.suppress(OSError):
        client.send(start, socket.MSG_DONTWAIT)
    return client


def half_an_upload():
    body, size = in_binary(bytes(4 * LARGE), [LARGE])
    return head("largest", len(body), size) + body[: 1 << 20]


def test_200_stalled_clients_harm_nobody_and_are_dropped(server):
    body, size = in_binary(bytes(4), [1], parameters={"binary_data_output": True})
    starts = [b"", b"GET /v2 HTTP/1.1\r\nhost", half_an_upload()]
    starts.append(head("widen", len(body), size) + body)
    resident, peaks = server.resident_bytes(), []
    with opened(server, WORKERS) as connections, contextlib.ExitStack() as stack:
        with load(*map(on, connections), anew(server)):
            stalled = [stack.enter_context(stall(server, start)) for start in starts * 50]

            def all_dropped():
                peaks.append((server.held(WORKERS), server.resident_bytes() - resident))
                return len(peaks) > 10 and not any(server.owners(stalled))

            wait_for(all_dropped)
        wait_for(lambda: server.held(WORKERS) == 0)
    held, grown = np.max(peaks, axis=0)
    assert BUDGET / 2 < held <= BUDGET + (WORKERS - 1) * 4 * LARGE  # Each may take the last bytes.
    assert grown < BUDGET + WORKERS * (48 << 20)  # They asked for 450 MiB. The rest is free heap.


@pytest.mark.parametrize(
    "flood",
    [b"GET /v2 HTTP/1.1\r\nname: " + b"x" * (1 << 20), b"GET /v2 HTTP/1.1\r\n\r\n" * 50_000],
    ids=["headers", "pipelining"],
)
def test_a_connection_cannot_pile_up_what_the_app_never_sees(server, flood):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        sent = 0
        with contextlib.suppress(ConnectionError):
            while sent < 64 << 20:
                sent += client.send(flood if not sent or b"name" not in flood else flood[-4096:])
    assert sent < 32 << 20


def test_a_killed_front_end_is_replaced_and_harms_no_other(server):
    before = len(descriptors(server.process.pid))
    with opened(server, 2 * WORKERS) as connections, stall(server, half_an_upload()) as uploading:
        wait_for(lambda: server.held(WORKERS))
        (victim,) = server.owners([uploading])
        with load(*(on(each) for each, owner in connections.items() if owner != victim)):
            os.kill(victim, signal.SIGKILL)
            with load(anew(server)):
                wait_for(lambda: victim not in server.front_ends() and spans_all(server))
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            scale(next(each for each, owner in connections.items() if owner == victim))
    wait_for(lambda: server.held(WORKERS) == 0)
    wait_for(lambda: len(descriptors(server.process.pid)) <= before)


@pytest.mark.parametrize(
    ("backend", "devices", "mode"),
    [
        ("dry-run", "0,1", "explicit"),
        ("dry-run", "0", "poll"),
        pytest.param("tensorrt", "0,0", "explicit", marks=pytest.mark.gpu),
        pytest.param("tensorrt", "0", "poll", marks=pytest.mark.gpu),
    ],
)
def test_a_version_swap_loses_no_request_on_any_device(tmp_path, log, backend, devices, mode):
    add_scale(repository := tmp_path / "repository", "scale", 1)
    flags = ["--model-repository", repository, "--model-control-mode", mode, "--grpc-port=0"]
    flags += ["--load-model=scale" if mode == "explicit" else "--repository-poll-secs=0.1"]
    flags += ["--backend", backend, "--device", devices, "--workers=2", "--log", log]
    with (
        started(*flags, stderr=None) as server,
        grpcclient.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
    ):
        with opened(server, 4) as connections, load(*map(on, connections), over_grpc(client)):
            add_scale(repository, "scale", 2)
            if mode == "explicit":
                assert fetch(server.port, "/v2/repository/models/scale/load", b"").status == 200
            else:
                wait_for(lambda: fetch(server.port, "/v2/models/scale").json["versions"] == ["2"])
            with opened(server, 4) as later:
                assert [scale(connection) for connection in later] == [2] * 4
        live = json.loads(fetch(server.port, "/v2/verdicts").body)
        assert len(live["runs"]) == len(devices.split(","))
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert trt_async.check(log).verdict == "passed"
    report = trt_async.check(*tmp_path.glob("run.jsonl*"))
    assert report.verdict == "passed"
    assert [run.inferences > 0 for run in report.runs] == [True] * len(live["runs"])
