import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.support import as_json, fetch, listening, logged, running, wait_for
from tests.support import command
from trt_async.events import EngineLoaded, Inferred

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
    """For texts of many lengths, what ONNX Runtime says of each alone, with no padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, Truncation

    name = "Xenova/all-MiniLM-L6-v2"
    session = onnxruntime.InferenceSession(hf_hub_download(name, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    expected = {}
    for text in ["", "word " * 500, *(f"{n} cats" + " sit on a mat" * (n % 8) for n in range(46))]:
        ids = np.array([tokenizer.encode(text, padding=None, truncation=Truncation(128)).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        expected[text] = mean / np.linalg.norm(mean)
    return expected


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
