"""The benchmark of the server, on the dry-run backend. Nothing here depends on speed."""

import itertools
import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from benchmarks.serving import answers, models
from benchmarks.serving.clients import HOST, Endpoint
from benchmarks.serving.measurement import Measurement
from benchmarks.serving.models import MODELS, stand_in
from benchmarks.serving.pipelines import stand_in_answers
from benchmarks.serving.rows import Row
from benchmarks.serving.servers import ROOT, Ours


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def measure(endpoint, in_flight, folder, expected=None):
    expected = expected or stand_in_answers(endpoint.model)
    measurement = Measurement(endpoint, in_flight, expected, 2, folder / "load")
    measurement.run(1)
    return measurement.result()


def benchmark(folder, *flags):
    command = [sys.executable, "-m", "benchmarks.serving", "--backend", "dry-run", "--runs", "1"]
    command += ["--seconds", "1", "--warmup", "0", "--json", folder / "figures.json", *flags]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return process, json.loads((folder / "figures.json").read_text())


@needs("wrk")
def test_it_gives_figures_for_each_row_and_checks_each_log(tmp_path):
    rows = ["http-small-1", "http-detector-32", "json-small-128"]
    rotating = "--serve=--log-max-bytes 65536"
    process, found = benchmark(tmp_path, "--rows", *rows, "--peers", "app", "bare", rotating)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "shows nothing about a GPU" in process.stdout
    assert (found["backend"], found["faults"]) == ("dry-run", [])

    ours = "trt-async --log-max-bytes 65536"
    measured = {name: list(row["servers"]) for name, row in found["rows"].items()}
    with_apps = [ours, "InferenceApp", "uvicorn, doing nothing"]
    assert measured == dict(zip(rows, [with_apps, [ours], [ours]], strict=True))
    for row in found["rows"].values():
        for result in row["servers"].values():
            assert min(result["requests_per_s"], result["checked"]) > 0
            assert 0 < result["p50_ms"] <= result["p99_ms"]
            assert len(result["runs"]) == 1
    verdicts = {name: log["passed"] for name, log in found["logs"].items()}
    assert verdicts == {ours: True, "InferenceApp": True}


@needs("wrk")
def test_the_pipelines_give_the_answers_that_numpy_does(tmp_path):
    rows = ["http-py_embed-128", "http-py_classify-128", "http-py_echo-1"]
    process, found = benchmark(tmp_path, "--rows", *rows, "--peers")
    assert process.returncode == 0, process.stdout + process.stderr
    assert list(found["rows"]) == rows
    assert all(row["servers"]["trt-async"]["checked"] for row in found["rows"].values())


@pytest.mark.parametrize(
    ("scores", "classes", "right"),
    [
        ([9, 8, 7, 6, 5.1], [2, 1, 3, 4, 6], True),
        ([9, 8, 7, 6, 4], [1, 2, 3, 4, 5], False),
        ([9, 8, 7, 6, 5], [1, 2, 7, 8, 9], False),
    ],
)
def test_the_best_five_may_differ_only_as_rounding_would_make_them(scores, classes, right):
    expected = np.array([[[9, 8, 7, 6, 5], [1, 2, 3, 4, 5]]])
    assert answers.agree_on_the_best(np.array([[scores, classes]]), expected) == right


@needs("wrk")
def test_a_server_that_does_not_start_fails_the_run(tmp_path):
    process, found = benchmark(tmp_path, "--rows", "http-small-1", "--peers", "--serve=--nonsense")
    assert process.returncode == 1
    assert "did not start" in found["faults"][0]


@contextmanager
def tampering_server(model, tamper):
    """``tamper`` gets a request's number and its right output, and gives a status and an output."""
    x, numbers = MODELS[model].x, itertools.count()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def handle(self):
            with suppress(OSError, ValueError):  # wrk leaves in the middle of its last requests.
                super().handle()

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            given = np.frombuffer(body[-x.nbytes :], x.dtype).reshape(1, *x.shape)
            status, y = tamper(next(numbers), stand_in(model, given))
            answer = json.dumps({"outputs": [{"shape": y.shape}]}).encode() + y.tobytes()
            self.send_response_only(status)
            self.send_header("Content-Length", len(answer))
            self.end_headers()
            self.wfile.write(answer)

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Endpoint("http", server.server_port, model, model)
        finally:
            server.shutdown()


def honest(number, y):
    return 200, y


def mixes_up_one(number, y):
    others = (other for other in stand_in_answers("small") if not answers.agree(y, other))
    return 200, next(others) if number == 3 else y


def gives_one_nan(number, y):
    return 200, y * np.float32("nan") if number == 3 else y


def repeats_itself(number, y):
    return 200, stand_in_answers("small")[0]


def negates(number, y):
    return 200, -y


def refuses_one(number, y):
    return 503 if number == 3 else 200, y


def accepts_one(number, y):
    return 202 if number == 3 else 200, y


@needs("wrk")
@pytest.mark.parametrize(
    ("model", "in_flight", "tamper", "fault"),
    [
        ("small", 4, honest, None),
        ("small", 4, mixes_up_one, "1 of"),
        ("small", 4, gives_one_nan, "1 of"),
        ("small", 1, repeats_itself, "answers were wrong"),
        ("small", 4, accepts_one, "other than 200: 202"),
        ("detector", 2, negates, "answers were wrong"),
        ("detector", 2, refuses_one, "status"),
    ],
)
def test_a_server_that_answers_wrongly_gets_no_figures(model, in_flight, tamper, fault, tmp_path):
    with tampering_server(model, tamper) as endpoint:
        result = measure(endpoint, in_flight, tmp_path)
    if fault:
        assert fault in result["faults"][0]
    assert ("requests_per_s" in result) == (not fault)


@needs("perf_analyzer")
def test_answers_and_refusals_are_noticed_over_grpc(tmp_path):
    server = Ours("ours", tmp_path / "server", models.files(["small"], True, tmp_path))
    try:
        server.launch("dry-run")
        server.wait_until_ready(time.monotonic() + 120)
        endpoint = server.endpoint("grpc", "small")
        right = measure(endpoint, 4, tmp_path / "right")
        wrong = measure(endpoint, 4, tmp_path / "wrong", stand_in_answers("small")[::-1])
        refused = measure(server.endpoint("grpc", "small", "-missing"), 4, tmp_path / "refused")
    finally:
        server.stop(10)
    assert right["faults"] == []
    assert min(right["requests_per_s"], right["checked"]) > 0
    assert "answers were wrong" in wrong["faults"][0]
    assert "perf_analyzer exited" in refused["faults"][0]


@pytest.mark.parametrize("model", MODELS)
def test_the_samples_have_answers_that_can_be_told_apart(model):
    right = stand_in_answers(model)
    assert right[0].shape == (1, *MODELS[model].y.shape)
    assert answers.are_distinct(right, answers.rule_for(model))
    assert not answers.are_distinct([*right, right[0]])
    assert not answers.are_distinct([right[0] * np.nan, right[1]])


@pytest.mark.parametrize(
    ("rate", "p99", "met"), [(180, 9, True), (179, 9, False), (200, 11, False)]
)
def test_a_target_may_need_both_the_rate_and_the_p99(rate, p99, met):
    ours, triton = {"requests_per_s": rate, "p99_ms": p99}, {"requests_per_s": 100, "p99_ms": 10}
    assert Row("http", "resnet50", 128, 1.8, p99_too=True).is_met(ours, triton) == met
