"""A rotated log that the release of format 2 wrote, with its eight files joined, opens whole."""

import json
import re
from pathlib import Path

import pytest

import trt_async
from trt_async import events as ev
from trt_async.gates import Requests

LOG = Path(__file__).parents[1] / "data" / "format-2.jsonl"
COUNTS = Requests(answered=28, failed=1, refused=4)
WARNING = "in fp16, output 'y' of offset.onnx has a relative error of 0.15"


@pytest.fixture
def pieces(log):
    """Its files as rotation left them, oldest first."""
    texts = re.split(rb'(?m)^(?=\{"event":"trt.log.checkpoint")', LOG.read_bytes())
    paths = [*(log.with_name(f"{log.name}.{n}") for n in range(1, len(texts))), log]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text)
    return paths


def test_every_event_is_read():
    events = list(trt_async.read(LOG))
    assert ([event.seq for event in events], events[0].format) == (list(range(1, 797)), 2)
    assert max(len(event.requests) for event in events if isinstance(event, ev.Inferred)) == 4
    checkpoints = [event for event in events if isinstance(event, ev.Checkpoint)]
    assert any(isinstance(it, ev.Stepped) for each in checkpoints for it in each.carried)


def test_it_is_judged_whole_whether_joined_or_rotated(pieces):
    report = trt_async.check(LOG)
    assert (report.verdict, report.damage, report.runs[0].events) == ("passed", (), 796)
    assert (report.requests, report.failed_loads) == (COUNTS, 1)
    assert report.refusals == {"overloaded": 3, "invalid": 1}
    assert report.runs[0].gates["ledger"].checks["slot"] == "passed"
    assert [finding.message for finding in report.findings] == [WARNING]
    assert (len(pieces), trt_async.check(pieces[-1])) == (8, report)


def test_it_is_reported_explained_and_no_worse_than_itself(cli, tmp_path):
    result = cli("report", LOG, "-o", tmp_path / "page.html", "--trace", tmp_path / "trace.json")
    assert result.code == 0
    assert "lookup.onnx 7 1 0 0 4 offset.onnx 1 0 0 0 0 tally.onnx 20 0 0 0 0" in result.words
    explanation = trt_async.explain(LOG)
    assert (explanation.timed, explanation.unknown) == (28, [])
    assert cli("diff", LOG, LOG, "--max-latency", 0, "--max-memory", 0).code == 0


def test_without_its_first_file_it_neither_passes_nor_fails(cli, pieces):
    pieces[0].unlink()
    result = cli("check", pieces[-1])
    assert (result.code, "the log is partial" in result.words) == (3, True)
    for logs in (pieces[-1], LOG), (LOG, pieces[-1]):  # Only the whole has the failed load.
        result = cli("diff", *logs, "--json")
        assert (result.code, json.loads(result.out)["regressions"]) == (3, [])
