"""A rotated log that an earlier release wrote, with its four files joined, opens whole."""

import json
import re
from pathlib import Path

import trt_async
from trt_async.gates import Requests

LOG = Path(__file__).parents[1] / "data" / "format-1.jsonl"
COUNTS = {"answered": 15, "failed": 1, "cancelled": 1, "expired": 0, "refused": 2}
WORDS = "Requests: 15 answered, 1 failed, 1 cancelled, 0 expired, 2 refused; 1 load failed"


def test_it_is_read_and_checked(cli):
    assert [event.seq for event in trt_async.read(LOG)] == list(range(1, 222))
    assert cli("check", LOG).words.endswith(f"{WORDS} Verdict: passed, with no runtime proof")
    assert WORDS in cli("check", LOG, "--follow").words
    report = json.loads(cli("check", LOG, "--json").out)
    [run] = report["runs"]
    assert (run["events"], run["inferences"], report["damage"]) == (221, 16, [])
    for summary in (report, run):
        assert (summary["requests"], summary["failed_loads"]) == (COUNTS, 1)


def test_it_is_reported_and_traced(cli, tmp_path):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    result = cli("report", LOG, "-o", page, "--trace", trace)
    assert (result.code, WORDS in result.words) == (0, True)
    assert "lookup.onnx 12 1 1 0 2" in result.words
    text = " ".join(re.sub("<[^>]*>", " ", page.read_text().split("<script>")[0]).split())
    assert "Answered 15 Failed 1 Cancelled 1 Expired 0 Refused 2 Failed loads 1" in text
    assert "Engine Answered Failed Cancelled Expired Refused lookup.onnx 12 1 1 0 2" in text
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 15
    assert sum(event["name"] == "request dropped: overloaded" for event in events) == 2


def test_it_is_no_worse_than_itself(cli):
    result = cli("diff", LOG, LOG, "--max-latency", 0, "--json")
    assert (result.code, json.loads(result.out)["requests"]) == (0, [COUNTS, COUNTS])


def test_each_of_its_files_opens_alone_but_only_the_first_can_pass(log):
    runs = []
    for piece in re.split(rb'(?m)^(?=\{"event":"trt.log.checkpoint")', LOG.read_bytes()):
        log.write_bytes(piece)
        runs += trt_async.check(log).runs
    assert [(run.requests, run.failed_loads) for run in runs] == [
        (Requests(answered=5), 1),
        (Requests(answered=7, failed=1, cancelled=1, refused=2), 0),
        (Requests(answered=3), 0),
        (Requests(), 0),
    ]
    assert [run.verdict for run in runs] == ["passed", *["inconclusive"] * 3]
