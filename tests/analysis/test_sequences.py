"""A log of sequences is checked, reported and compared like any other."""

import json

import pytest

from tests.gates.stories import healthy_sequences, play, slot_reused_without_clearing


@pytest.fixture
def logs(tmp_path):
    good, bad = tmp_path / "good.jsonl", tmp_path / "bad.jsonl"
    play(healthy_sequences).save(good)
    play(slot_reused_without_clearing).save(bad)
    return good, bad


def test_check_names_the_step_at_fault(cli, logs):
    good, bad = (cli("check", log) for log in logs)
    assert (good.code, bad.code) == (0, 1)
    assert "step 1 of sequence 2 (decoder) wrote slot 1, which was not cleared" in bad.words


def test_report_shows_slots_as_an_origin_of_memory(cli, logs, tmp_path):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    assert cli("report", logs[0], "-o", page, "--trace", trace).code == 0
    assert "sequence slot, decoder" in page.read_text()
    assert sum(event["ph"] == "X" for event in json.loads(trace.read_text())["traceEvents"]) == 6


def test_diff_takes_a_misused_slot_for_a_regression(cli, logs):
    good, bad = logs
    assert cli("diff", good, good).code == 0
    regressions = json.loads(cli("diff", good, bad, "--json").out)["regressions"]
    assert regressions == ["the ledger gate fails in B, and did not in A"]
