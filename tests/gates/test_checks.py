import json
from pathlib import Path

import pytest

import trt_async
from tests.gates.cuts import cuts
from tests.gates.stories import STORIES, healthy, overlapping_requests, play
from trt_async.events import Inferred, Interface, RunStarted, Status
from trt_async.gates import judge
from trt_async.gates.checks import REMEDIES, WARNINGS
from trt_async.gates.results import Verdict, overall
from trt_async.gates.run import MAX_FINDINGS
from trt_async.owners import LoggerOwner, ProfilerOwner
from trt_async.testing import Scenario

FAULTS = [name for name in STORIES if name.split("/")[1] not in WARNINGS]


def test_no_check_lacks_a_scenario():
    assert set(STORIES) == {f"{gate}/{check}" for gate in REMEDIES for check in REMEDIES[gate]}


@pytest.mark.parametrize("name", FAULTS)
def test_a_scenario_fails_its_check_and_only_what_follows(name, log):
    story, consequences = STORIES[name]
    s = play(story)
    assert s.failed == {name, *consequences}
    assert s.verdict == "failed"
    checks = {f"{g}/{c}": v for g, r in s.report.gates.items() for c, v in r.checks.items()}
    assert {check for check, verdict in checks.items() if verdict == "failed"} == s.failed
    assert "inconclusive" not in checks.values()
    for finding in s.report.findings:
        assert finding.remedy == REMEDIES[finding.gate][finding.check]
        assert finding.events
        assert set(finding.events) <= {event.seq for event in s.events}
    s.save(log)
    assert trt_async.check(log).runs == (s.report,)


def test_a_tensor_that_never_arrives_is_reported_and_fails_nothing():
    report = play(STORIES["debug/arrival"][0]).report
    [warning] = report.findings
    assert (warning.check, report.verdict) == ("arrival", "passed")
    assert "'gone' was asked for and never arrived" in warning.message
    assert "arrival" not in report.gates["debug"].checks


def test_a_healthy_run_passes_every_gate_that_it_uses():
    report = play(healthy).report
    assert (report.verdict, report.findings, report.live_bytes) == ("passed", (), 0)
    assert [name for name, gate in report.gates.items() if not gate.passed] == ["growth"]


@pytest.mark.parametrize(
    ("misuse", "check"),
    [
        (lambda s, owner: s.call(owner, "report_layer_time", "conv", 0.25), "callback-order"),
        (lambda s, owner: owner.release(), "owner-steps"),
    ],
)
def test_the_misuse_of_a_forgotten_owner_still_fails(monkeypatch, misuse, check):
    def story(s):
        first, second = (s.attach(ProfilerOwner(s.journal)) for _ in range(2))
        first.close()
        second.close()
        misuse(s, first)

    monkeypatch.setattr("trt_async.gates.lifecycle._REMEMBERED", 1)
    assert play(story).failed == {f"lifecycle/{check}"}


def test_a_larger_buffer_does_not_excuse_overlapping_requests():
    assert play(lambda s: overlapping_requests(s, 64)).failed == {"output/exclusive"}


def test_an_enqueue_that_is_never_collected_still_owes_its_shapes():
    assert play(lambda s: s.outputs(y="int8").expect(1)).failed == {"output/shape-notified"}


def test_checks_that_need_an_enqueue_do_not_pass_without_one():
    checks = (
        play(lambda s: s.outputs(y="int8").notify_shape("y", (0,))).report.gates["output"].checks
    )
    assert (checks["shape-notified"], checks["shape-fits"]) == ("not-applicable", "passed")


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["passed", "failed", "inconclusive"], "failed"),
        (["passed", "inconclusive", "not-applicable"], "inconclusive"),
        (["passed", "not-applicable"], "passed"),
        (["not-applicable"], "inconclusive"),
        ([], "inconclusive"),
    ],
)
def test_the_overall_verdict_is_the_worst_and_needs_evidence(verdicts, expected):
    assert overall(map(Verdict, verdicts)) == expected


def test_each_of_several_interleaved_runs_has_its_own_verdict():
    good, bad = play(healthy), play(STORIES["ledger/leak"][0])
    report = judge(sorted(good.events + bad.events, key=lambda event: event.seq))
    assert report.verdict == "failed"
    assert report.runs == (good.report, bad.report)


def test_a_result_is_frozen_and_has_a_line_and_a_json_form():
    result = play(STORIES["ledger/double-release"][0]).report.gates["ledger"]
    with pytest.raises(AttributeError):
        result.verdict = "passed"
    assert str(result) == (
        "ledger: failed (dry-run, no proof); "
        "double-release: allocation 1 (64 bytes) was released twice"
    )
    assert json.loads(result.to_json())["checks"]["double-release"] == "failed"


def test_a_flood_of_findings_is_counted_and_not_listed():
    with Scenario() as s:
        for _ in range(MAX_FINDINGS + 5):
            s.allocate(8)
    assert len(s.report.findings) == MAX_FINDINGS
    assert "5 more findings of leak" in s.report.gates["ledger"].notes[0]


def as_if_real(s):
    first, *rest = s.events
    return judge([RunStarted("tensorrt", first.line, run=first.run, seq=1), *rest]).runs[0]


def test_the_overview_tells_unused_from_dry_run_from_proven():
    s = play(healthy)
    assert not s.report.runtime_proof
    for report, shown in [(s.report, "dry-run"), (as_if_real(s), "proven")]:
        usage = dict(report.interfaces)
        assert usage.pop(Interface.GPU_ALLOCATOR).shown == "unused"
        assert {one.shown for one in usage.values()} == {shown}
        assert {bool(one.blockers) for one in usage.values()} == {shown == "dry-run"}
    assert as_if_real(s).runtime_proof


def test_the_overview_blames_only_the_interface_at_fault():
    with Scenario("rtx") as s:
        s.attach(LoggerOwner(s.journal)).log("info", "hello")
        s.attach(ProfilerOwner(s.journal)).release()
    usage = as_if_real(s).interfaces
    assert usage[Interface.LOGGER].blockers == ()
    assert "cannot release an owner that is attached" in usage[Interface.PROFILER].blockers[0]
    assert usage[Interface.ALGORITHM_SELECTOR].blockers == ("line rtx lacks it",)


def test_memory_that_the_harness_takes_for_itself_is_no_proof():
    with Scenario() as s:
        s.allocator.give_back(s.allocator.take(64, 0, "staging"), 0)
    report = as_if_real(s)
    assert (report.verdict, report.peak_bytes, report.runtime_proof) == ("passed", 64, False)


def test_the_manual_explains_every_check():
    manual = (Path(__file__).parents[2] / "docs" / "gates.md").read_text()
    assert [name for name in STORIES if f"`{name.split('/')[1]}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("ledger/double-release", {"size": 64}),
        ("ledger/slot", {"engine": "decoder", "origin": "sequence slot"}),
        ("ledger/race", {"size": 64}),
        ("output/shape-fits", {"request": 1, "size": 16}),
    ],
)
def test_a_finding_has_its_place_in_fields_even_once_its_file_is_gone(name, place):
    s = play(STORIES[name][0])
    *_, (_, _, last_file) = cuts(s.events)
    for [finding] in (s.report.findings, judge(last_file).findings):
        assert {field: getattr(finding, field) for field in place} == place


def test_a_fault_is_placed_at_the_execution_that_met_it():
    with Scenario() as s, s.engine("detector"):
        s.device_fault()
        s.emit(Inferred(1, 1, "replay", (7,), (0,), 9, status=Status.RUNTIME_ERROR))
    assert [(it.engine, it.request) for it in s.report.findings] == [("detector", 7)]


def test_small_leaks_do_not_hide_a_later_large_one():
    with Scenario() as s:
        with s.engine("small"):
            for _ in range(MAX_FINDINGS + 5):
                s.allocate(4096)
        with s.engine("large"):
            s.allocate(900 << 20)
    assert [it.engine for it in s.report.findings] == ["small"] * (MAX_FINDINGS - 1) + ["large"]
