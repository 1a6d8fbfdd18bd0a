"""macOS and Windows, as far as taking things away from Linux can stand in for them."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.processes import started
from tests.serving.support import as_json, fetch
from tests.support import command, python
from trt_async.events.reader import rotated


@pytest.fixture(autouse=True, params=["Darwin", "Windows"])
def system(request, monkeypatch):
    """Every process that a test starts is on that system."""
    monkeypatch.setenv("PRETEND_SYSTEM", request.param)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("boot")), prepend=os.pathsep)
    return request.param


def output_of(*arguments):
    result = python(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_gpu_backend_says_at_open_that_it_needs_linux(system):
    said = python("-c", "import trt_async; trt_async.open_blocking()").stderr.splitlines()[-1]
    name = {"Darwin": "macOS"}.get(system, system)
    assert f"Unavailable: the tensorrt backend needs Linux, and this is {name}." in said
    result = command("doctor")
    assert (result.returncode, "needs Linux" in result.stdout) == (2, True)


def test_the_demo_writes_a_log_which_is_analysed(log, tmp_path):
    for _ in range(2):  # The second run appends.
        assert "needs Linux" in output_of("-m", "trt_async", "demo", "--log", log)
    assert [run.verdict for run in trt_async.check(log).runs] == ["passed"] * 2
    assert "Verdict: passed" in output_of("-m", "trt_async", "check", log)
    output_of("-m", "trt_async", "diff", log, log)
    for _ in range(2):  # The second page replaces the first.
        output_of("-m", "trt_async", "report", log, "-o", tmp_path / "report.html")


BATCHES = """
import sys, anyio, numpy as np, trt_async
from tests.support import gather

async def main():
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(sys.argv[1], max_batch=8)
        inputs = [np.full((1, 1 << 17), value, np.float32) for value in range(32)]
        outputs = await gather(*(engine.infer({"x": x}) for x in inputs))
        assert all((answer["y"] == 2 * x).all() for x, answer in zip(inputs, outputs))
    print(harness.report().verdict)

anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_large_requests_are_batched(tmp_path, loop):
    model = models.save(tmp_path, models.DOUBLE.replace("4", str(1 << 17)))
    assert output_of("-c", BATCHES, model, loop) == "passed\n"


ROTATES = """
import sys, pytest, trt_async
from tests import models
log = trt_async.Rotating(sys.argv[1], 20_000, 80_000)
with trt_async.open_blocking(log, backend="dry-run") as harness:
    with pytest.raises(trt_async.InvalidLog, match="belongs to one process"):
        trt_async.open_blocking(log, backend="dry-run")
    engine = harness.load(sys.argv[2], models.ROWS)
    for _ in range(600):
        engine.infer({"x": models.rows(2)})
        harness.report()
trt_async.open_blocking(log, backend="dry-run").close()
"""


def test_a_rotating_log_has_one_owner_and_stays_within_its_bound(log, double):
    output_of("-c", ROTATES, log, double)
    pieces = rotated(log)
    assert min(pieces) > 1
    assert sum(path.stat().st_size for path in (log, *pieces.values())) <= 80_000
    reports = map(trt_async.check, pieces.values())
    assert all(report.runs and not (report.findings or report.damage) for report in reports)


TAKES_TURNS = """
import sys, pytest
from trt_async.events.locks import LockableFile
from pathlib import Path
first, second = (LockableFile(Path(sys.argv[1])) for _ in range(2))
with first.locked(), pytest.raises(BlockingIOError):
    second.lock(wait=False)
second.lock(wait=False)
"""


def test_writers_of_one_log_take_turns(log):
    output_of("-c", TAKES_TURNS, log)


SHARES = """
import logging, sys, pytest, trt_async
logging.basicConfig(filename=sys.argv[1])
logging.warning("the application has started")
trt_async.open_blocking(sys.argv[1], backend="dry-run").close()
with open(sys.argv[2]), pytest.raises(trt_async.InvalidLog, match="would spoil it"):
    trt_async.open_blocking(sys.argv[2], backend="dry-run")
"""


def test_the_applications_own_log_is_shared_and_no_other_file_is(log, tmp_path):
    (table := tmp_path / "table.csv").write_text("a,b\n")
    output_of("-c", SHARES, log, table)
    assert (trt_async.check(log).runs[0].ended, table.read_text()) == (True, "a,b\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_server_answers_and_stops_cleanly_on_a_signal(system, double, log, number):
    pytest.importorskip("httptools")
    x = models.rows(1000)  # On Linux, this would go through shared memory.
    with started(f"double={double}", "--optShapes=x:1000x4", "--log", log) as server:
        answer = fetch(server.port, "/v2/models/double/infer", as_json(x))
        np.testing.assert_array_equal(answer.y, 2 * x)
        assert bool(server.front_ends()) == (system != "Windows")
        server.process.send_signal(number)
        assert server.process.wait(60) == 0
    run = trt_async.check(log).runs[0]
    assert (run.verdict, run.ended) == ("passed", True)
