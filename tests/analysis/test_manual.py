"""The example, and the queries in docs/analysis.md, give the right answers."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.logs.samples import allocated, inferred, made, released, save, split
from tests.support import python
from trt_async import events as ev

ROOT = Path(__file__).parents[2]


def blocks(language):
    manual = (ROOT / "docs/analysis.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(log):
    """Two runs that use the same ids, the second of which leaks."""
    users = ({"user": "ann"}, {"user": "bob"})
    first = [
        allocated(2, 64),
        inferred(100, 10, 30, context=users, others=(3,)),
        inferred(5, others=(4,)),
        released(2),
    ]
    second = [
        allocated(2, 500, origin="cache"),
        *split(1, before=[ev.Parts(queue=20, memory=10)], gpu=900, late=20, context=users[:1]),
        ev.Refused(1, 9, 256, None, ev.Status.OUT_OF_MEMORY, "no room"),
    ]
    return save(log, made(*first), made(*second, run="b")).parent


def test_the_duckdb_queries(folder, monkeypatch):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(folder)
    names = {}
    for block in blocks("python"):
        exec(block, names)
    assert names["latency"].fetchall() == [("a", 1, 2, 110, 130), ("b", 1, 1, 950, 950)]
    assert names["unreleased"].fetchall() == [("b", "infer", "cache", 1, 500)]


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq on PATH")
def test_the_jq_queries(folder):
    lines = [line for block in blocks("sh") for line in block.splitlines() if line[:3] == "jq "]
    trouble, counts, slowest = (
        json.loads(subprocess.check_output(line, shell=True, cwd=folder)) for line in lines
    )
    assert (trouble["event"], trouble["diagnostic"]) == ("trt.memory.refused", "no room")
    assert (counts["trt.memory.allocated"], counts["trt.memory.released"]) == (4, 3)
    times = {"run_us": 900, "parts_us": {"gpu": 900}}
    assert slowest == {"run": "b", "seq": 7, **times, "context": [{"user": "ann"}]}


def test_the_example_finds_each_users_latency(folder):
    result = python(ROOT / "examples/analysis/latency_by.py", "user", folder / "run.jsonl")
    assert [line.split() for line in result.stdout.splitlines()[1:]] == [
        ["ann", "2", "530", "950"],
        ["bob", "1", "130", "130"],
    ], result.stderr
