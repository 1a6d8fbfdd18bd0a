"""A real server is live at once, and ready once its first models have loaded."""

import signal
import subprocess

import pytest

import trt_async
from tests import models
from tests.serving.repository.support import write
from tests.serving.support import as_json, fetch, running

pytest.importorskip("httptools")
pytest.importorskip("tritonclient.grpc")

#: It prints its port, and each load waits for a line on standard input.
HELD = """
import asyncio, sys
from trt_async import Unavailable, cli
from trt_async.serving.frontends import listeners

def listen(claimed, listen=listeners.listen):
    listen(claimed)
    print(claimed.getsockname()[1], flush=True)

async def load(harness, model, **options):
    print("loading", flush=True)
    told = asyncio.Event()
    asyncio.get_running_loop().add_reader(0, told.set)
    await told.wait()
    asyncio.get_running_loop().remove_reader(0)
    if input() == "fail":
        raise Unavailable("it was told to fail")
    return await harness.load(model, **options)

listeners.listen, cli.workload.load = listen, load
cli.main()
"""
LIVE, READY, INFER = "/v2/health/live", "/v2/health/ready", "/v2/models/m/infer"
X = as_json(models.rows(1))


@pytest.fixture(params=[0, 1], ids=["no front end", "a front end"])
def loading(request, tmp_path, log):
    flags = ["--backend=dry-run", "--port=0", "--grpc-port=0", f"--workers={request.param}"]
    flags += ["--model-repository", write(tmp_path / "models").path, "--log", log]
    flags += ["--model-control-mode=explicit", "--load-model=m"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with running("-c", HELD, "serve", *flags, **pipes) as process:
        port = int(process.stdout.readline())
        assert process.stdout.readline() == "loading\n"
        assert fetch(port, LIVE).status == 200
        yield process, port


def test_it_answers_while_it_loads_and_says_when_it_is_ready(loading):
    process, port = loading
    assert fetch(port, READY).status == 400
    for path, body in ((INFER, X), ("/v2/repository/models/m/unload", b"")):
        answer = fetch(port, path, body)
        assert (answer.status, "still loading" in answer.json["error"]) == (503, True)
    index = fetch(port, "/v2/repository/index", b"").json
    assert index == [{"name": "m", "version": "1", "state": "LOADING"}]
    assert fetch(port, "/metrics").status == 200

    print("go", file=process.stdin, flush=True)
    assert process.stdout.readline().startswith("Serving m (dry-run)")
    assert [fetch(port, READY).status, fetch(port, INFER, X).status] == [200, 200]
    assert fetch(port, "/v2/models/other/infer", X).status == 404


def test_a_failed_start_exits_2(loading):
    process, port = loading
    said, errors = process.communicate("fail\n", timeout=60)
    assert (process.returncode, said) == (2, "")
    assert errors.startswith("error: model 'm', version 1")
    with pytest.raises(ConnectionRefusedError):
        fetch(port, LIVE)


def test_sigterm_during_the_load_stops_it_cleanly(loading, log):
    process, _ = loading
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert (process.stdout.read(), process.stderr.read()) == ("", "")
    assert trt_async.check(log).runs[0].ended
