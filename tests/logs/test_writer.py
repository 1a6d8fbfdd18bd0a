import fcntl
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

import trt_async
from tests import models
from tests.logs.samples import made, record
from tests.support import python
from trt_async import events as ev
from trt_async.events import writer
from trt_async.events.rotation import Rotating
from trt_async.events.writer import LogWriter, encode
from trt_async.recording import bridge

pytestmark = pytest.mark.both_loops

CLIENT = Path(__file__).with_name("client.py")
FLUSH_INTERVAL = 0.5  # As docs/log-format.md states it.


@contextmanager
def client(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, CLIENT, *arguments], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def gaps(log):
    return [event.reason for event in trt_async.read(log) if isinstance(event, ev.Gap)]


@pytest.mark.parametrize(
    ("target", "message"), [("missing/run.jsonl", "No such file"), (".", "Is a directory")]
)
def test_a_log_that_cannot_be_opened_is_refused_at_the_start(tmp_path, target, message):
    with pytest.raises(trt_async.InvalidLog, match=message):
        record(tmp_path, tmp_path / target)


def test_short_writes_lose_nothing(log, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:37]))
    live = record(log.parent, log)
    assert live.verdict == "passed"
    assert trt_async.check(log) == live


def test_a_torn_line_does_not_swallow_the_next_writers_first(log):
    log.write_bytes(encode(made())[:-30])
    live = record(log.parent, log, requests=1)
    report = trt_async.check(log)
    assert [run.verdict for run in report.runs] == ["inconclusive", "passed"]
    assert report.runs[1] == live.runs[0]


@pytest.mark.parametrize("text", ["x" * writer.MAX_LINE, "\udcff"], ids=["long", "surrogate"])
def test_an_event_that_could_not_be_read_back_costs_only_itself(log, text):
    emitted, run = [], made(ev.Logged(1, text))
    out = LogWriter(log, emitted.append)
    out.write(run)
    out.close()
    assert list(trt_async.read(log)) == run[:5] + run[6:]
    assert [gap.lost for gap in emitted] == [1]


def test_a_writer_that_has_fallen_behind_catches_up_in_one_write_for_each_file(log, monkeypatch):
    out, run, behind = LogWriter(Rotating(log, 1 << 20), pytest.fail), made(), threading.Event()
    monkeypatch.setattr(out._file, "append", (done := []).append)
    monkeypatch.setattr(out._file, "rotate", lambda: done.append("rotated"))
    out._worker.submit(behind.wait)
    for event in run:
        out.write([event])
        if event is run[2]:
            out.rotate()
    behind.set()
    out.close()
    assert done == [encode(run[:3]), "rotated", encode(run[3:])]


def test_inference_goes_on_when_the_disk_is_full(double, log):
    result = python(CLIENT, double, log, "infer=5", "disk=20000", "infer=200")
    assert result.stdout.split()[-2:] == ["205", "inconclusive"], result.stderr
    assert "the log could not be written" in result.stdout + result.stderr
    assert log.stat().st_size == 20000
    assert trt_async.check(log).verdict == "inconclusive"


def test_a_disk_that_fills_and_recovers_leaves_a_gap_and_then_a_sound_log(double, log):
    commands = ["infer=5", "disk=20000", "infer=200", "disk=-1", "infer=50"]
    result = python(CLIENT, double, log, *commands)
    assert result.stdout.split()[-2:] == ["255", "inconclusive"], result.stderr
    report = trt_async.check(log)
    [run] = report.runs
    assert (run.verdict, run.ended) == ("inconclusive", True)
    assert 55 <= run.inferences < 255
    assert len(report.damage) <= 1
    assert any("File too large" in reason for reason in gaps(log))


@pytest.fixture
def stall(log):
    """Holding the writers' lock is, to a writer, a disk that does not answer."""
    with log.open("ab") as file:
        yield partial(fcntl.flock, file)


async def infer(harness, model, count):
    engine = await harness.load(model, shapes=models.ROWS)
    for seed in range(count):
        x = models.rows(2, seed)
        assert ((await engine.infer({"x": x}))["y"] == 2 * x).all()
        harness.report()


@pytest.mark.parametrize(("backlog", "verdict"), [(1 << 20, "passed"), (5000, "inconclusive")])
async def test_a_slow_disk_costs_lines_only_past_the_backlog_and_never_an_answer(
    double, log, stall, monkeypatch, backlog, verdict
):
    monkeypatch.setattr(writer, "MAX_BACKLOG", backlog)
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        stall(fcntl.LOCK_EX)
        await infer(harness, double, 30)
        assert log.read_bytes().count(b"\n") == 1
        stall(fcntl.LOCK_UN)
    stored = trt_async.check(log)
    assert (harness.report().verdict, stored.verdict) == (verdict, verdict)
    assert stored.runs[0].ended
    assert set(gaps(log)) == (set() if verdict == "passed" else {"the log's disk is too slow"})


async def test_closing_gives_up_on_a_disk_that_never_answers(double, log, stall, monkeypatch):
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        monkeypatch.setattr(writer, "PATIENCE", 0.05)
        stall(fcntl.LOCK_EX)
        await infer(harness, double, 3)
    assert log.read_bytes().count(b"\n") == 1
    assert harness.report().verdict == "inconclusive"


async def test_opening_gives_up_on_a_disk_that_never_answers(log, stall, monkeypatch):
    monkeypatch.setattr(writer, "PATIENCE", 0.05)
    stall(fcntl.LOCK_EX)
    with pytest.raises(trt_async.InvalidLog, match="the disk did not answer"):
        async with trt_async.open_harness(log, backend="dry-run"):
            pytest.fail("it opened")


def test_four_processes_share_one_log(double, log):
    with ExitStack() as stack:
        clients = [stack.enter_context(client(double, log, "wait", "infer=500")) for _ in range(4)]
        for process in clients:
            process.stdout.readline()
        for process in clients:
            print(file=process.stdin, flush=True)
        assert [process.stdout.read() for process in clients] == ["500 passed\n"] * 4
    report = trt_async.check(log)
    assert [(run.verdict, run.inferences) for run in report.runs] == [("passed", 500)] * 4
    assert not report.damage
    assert len(list(itertools.groupby(event.run for event in trt_async.read(log)))) > 8


def test_the_stated_flush_interval_leaves_the_bridge_room():
    assert 2 * bridge.GATHER * (1 + bridge.PATIENCE) <= FLUSH_INTERVAL


@pytest.mark.parametrize(
    ("seed", "then"), [(0, "forever"), (1, "forever"), (2, "forever"), (3, "block")]
)
def test_a_killed_run_keeps_all_but_its_last_moments_and_never_passes(double, log, seed, then):
    with client(double, log, "infer=20", "tell", then) as process:
        told = [process.stdout.readline()]
        time.sleep(FLUSH_INTERVAL + random.Random(seed).random() / 2)  # The moment is the test.
        killed = time.time()
        process.kill()
        told += [line for line in process.stdout if line.endswith("\n")]
    owed = max(int(n) for n, at in map(str.split, told) if float(at) < killed - FLUSH_INTERVAL)
    report = trt_async.check(log)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert report.runs[0].inferences >= owed >= 20

    live = record(log.parent, log, requests=1)
    assert trt_async.check(log).runs == (report.runs[0], live.runs[0])
