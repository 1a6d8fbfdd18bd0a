import contextlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import anyio
import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.support import as_json, fetch, listening, logged, running, wait_for
from tests.support import command, minilm_embeddings, python
from trt_async.events import Dropped, EngineLoaded, Inferred

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "serving"
INFER = "/v2/models/model/infer"


def needs(*packages):
    missing = [package for package in packages if not find_spec(package)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def start(listener, log, *arguments, **variables):
    variables = os.environ | {"BACKEND": "dry-run", "LOG": str(log), **variables}
    return running("-m", *arguments, pass_fds=[listener.fileno()], env=variables)


@pytest.fixture(scope="module")
def embeddings():
    texts = ["", "word " * 500, *(f"{n} cats" + " sit on a mat" * (n % 8) for n in range(46))]
    return dict(zip(texts, minilm_embeddings(texts), strict=True))


@needs("fastapi", "uvicorn", "huggingface_hub", "tokenizers")
@pytest.mark.parametrize("workers", [1, 2])
def test_the_embedding_service_matches_the_unpadded_model(embeddings, log, workers):
    def embed(text):
        body = json.dumps({"text": text})
        return fetch(port, "/embed", body, {"content-type": "application/json"})

    with listening() as (listener, port):
        options = ("--app-dir", EXAMPLES, "--fd", listener.fileno(), "--workers", workers)
        patient = ("--timeout-worker-healthcheck", 60)
        with start(listener, log, "uvicorn", "embeddings:api", *options, *patient):
            listener.close()
            assert fetch(port, "/v2/health/ready").status == 200
            wait_for(lambda: len(logged(log, EngineLoaded)) == workers)
            with ThreadPoolExecutor(24) as threads:
                answers = [answer.json for answer in threads.map(embed, embeddings)]
            assert [embed(bad).status for bad in ("\ud83d", float("nan"))] == [422, 422]
    np.testing.assert_allclose(answers, list(embeddings.values()), atol=1e-4)
    runs = trt_async.check(log).runs
    assert len(runs) == workers
    assert all(run.ended and run.verdict == "passed" for run in runs)
    assert max(len(event.requests) for event in logged(log, Inferred)) > 1


@needs("huggingface_hub", "tokenizers")
def test_queries_overtake_the_indexing_and_all_match_the_unpadded_model(
    embeddings, log, monkeypatch
):
    for name, value in {"BACKEND": "dry-run", "LOG": log, "TIMEOUT": 600}.items():
        monkeypatch.setenv(name, str(value))
    example = runpy.run_path(EXAMPLES / "search_while_indexing.py")
    texts = [text for text in embeddings if len(text) < 200]
    queries, documents = texts[:3], texts[3:] * 6
    found = anyio.run(example["main"], documents, queries)

    np.testing.assert_allclose([found[t] for t in texts], [embeddings[t] for t in texts], atol=1e-4)
    assert set(list(found)[:3]) == set(queries)
    # The documents were sent first. Had the queries waited their turn, only the parts that were
    # running on the other lanes, of which there are three at most, could have ended after them.
    executions = logged(log, Inferred)
    *asked, indexing = [request for event in executions for request in event.requests]
    assert indexing < min(asked)
    last = max(n for n, event in enumerate(executions) if set(event.requests) & set(asked))
    assert len(executions[last + 1 :]) > 3
    assert trt_async.check(log).verdict == "passed"


@needs("huggingface_hub", "tokenizers")
def test_the_search_script_finds_the_document_for_each_query(log):
    variables = os.environ | {"BACKEND": "dry-run", "LOG": str(log), "TIMEOUT": "600"}
    done = python(EXAMPLES / "search_while_indexing.py", env=variables)
    assert done.returncode == 0, done.stderr
    *_, indexed, nap, loaf, planets = done.stdout.splitlines()
    assert indexed == "Indexed 384 documents"
    assert ("Cats" in nap, "Bread" in loaf, "Mars" in planets) == (True, True, True)


@pytest.fixture
def flask_example(double, log, monkeypatch):
    variables = {"BACKEND": "dry-run", "LOG": log, "MODEL": double, "TIMEOUT": 600}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    spec = spec_from_file_location("on_flask", EXAMPLES / "on_flask.py")
    spec.loader.exec_module(example := module_from_spec(spec))
    yield example
    if example.harness is not None:
        example.harness.close()


def post(example, x):
    return example.app.test_client().post("/infer", json={"x": np.asarray(x).tolist()})


@contextlib.contextmanager
def paused(example):
    """Hold up all work on the dry-run device."""
    example.get_engine()
    device = example.harness._inner._device.backend.memory.running
    device.clear()
    try:
        yield
    finally:
        device.set()


def accepted(example):
    statistics = example.engine.statistics()
    return statistics.queued + statistics.running


@needs("flask")
def test_the_flask_app_opens_one_harness_and_not_before_its_first_request(flask_example, log):
    assert (flask_example.harness, log.exists()) == (None, False)
    together = threading.Barrier(8)

    def first_request(seed):
        together.wait(60)
        return post(flask_example, models.rows(1, seed)).status_code

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(first_request, range(8))) == [200] * 8
    flask_example.harness.close()
    assert len(trt_async.check(log).runs) == len(logged(log, EngineLoaded)) == 1


@needs("flask")
def test_the_flask_apps_threads_share_batches(flask_example, log):
    xs = [models.rows(1 + seed % 3, seed) for seed in range(16)]
    with ThreadPoolExecutor(len(xs)) as threads, paused(flask_example):
        answers = [threads.submit(post, flask_example, x) for x in xs]
        wait_for(lambda: accepted(flask_example) == len(xs))
    for x, answer in zip(xs, answers, strict=True):
        np.testing.assert_array_equal(answer.result().json["y"], 2 * x)
    flask_example.harness.close()
    assert max(len(event.requests) for event in logged(log, Inferred)) > 1
    assert trt_async.check(log).verdict == "passed"


@needs("flask")
@pytest.mark.parametrize(
    ("setting", "reason"), [("TIMEOUT", "expired"), ("MAX_QUEUE", "overloaded")]
)
def test_the_flask_app_answers_503_when_it_is_too_busy(flask_example, log, setting, reason):
    setattr(flask_example, setting, 0)
    x = models.rows(16)
    # These are more full batches than the lanes could take.
    with ThreadPoolExecutor(80) as threads, paused(flask_example):
        futures = [threads.submit(post, flask_example, x) for _ in range(80)]
        wait_for(lambda: any(future.done() for future in futures))
    answers = [future.result() for future in futures]
    assert {answer.status_code for answer in answers} == {200, 503}
    refused = [answer for answer in answers if answer.status_code == 503]
    assert {answer.headers["Retry-After"] for answer in refused} == {"1"}
    flask_example.harness.close()
    assert [event.reason for event in logged(log, Dropped)] == [reason] * len(refused)


@needs("flask")
@pytest.mark.parametrize("body", [{}, [], {"x": "four"}, {"x": [[1, 2, 3]]}, {"x": [[1], [1, 2]]}])
def test_the_flask_app_answers_400_to_a_bad_input(flask_example, body):
    assert flask_example.app.test_client().post("/infer", json=body).status_code == 400


@needs("hypercorn", "trio")
def test_the_app_runs_on_trio_under_hypercorn(double, log):
    xs = [models.rows(1, seed) for seed in range(40)]
    with listening() as (listener, port):
        options = ("--worker-class", "trio", "--bind", f"fd://{listener.fileno()}")
        app = f"{EXAMPLES / 'on_trio'}:app"
        with start(listener, log, "hypercorn", app, *options, MODEL=str(double)):
            listener.close()
            with ThreadPoolExecutor(8) as threads:
                ys = list(threads.map(lambda x: fetch(port, INFER, as_json(x)).y, xs))
    np.testing.assert_array_equal(ys, np.multiply(xs, 2))
    report = trt_async.check(log)
    assert (report.verdict, report.runs[0].ended) == ("passed", True)


# Only loopback, no name server to ask, and no process that outlives the test.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'hostname localhost && mount -B /dev/null /etc/resolv.conf && exec "$@"', "sh"),
]


@needs("ray")
def test_the_logs_of_two_ray_replicas_are_judged_together(double, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Ray runs only in a network namespace of its own, and none can be made here")
    logs = tmp_path / "logs"
    with tempfile.TemporaryDirectory() as scratch:  # Short enough for the names of Ray's sockets.
        subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.serving.ray_driver", double, logs, scratch],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            timeout=240,
            check=True,
        )
    result = command("check", "--json", *logs.iterdir())
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"], len(report["runs"])) == (0, "passed", 2)
    assert all(run["ended"] and run["inferences"] for run in report["runs"])
    events = [event for log in logs.iterdir() for event in logged(log, Inferred)]
    ids = sorted(int(context["request_id"]) for event in events for context in event.context)
    assert ids == list(range(100))
