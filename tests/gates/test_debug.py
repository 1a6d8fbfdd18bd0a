import pytest
from msgspec.structs import replace

import trt_async
from tests.gates.stories import STORIES, explode, play
from trt_async.gates import Verdict, debug_gate, debug_snapshot, prerequisites
from trt_async.gates.debug import PREREQUISITES
from trt_async.owners import DebugOwner
from trt_async.testing import Scenario

LISTENER = 2  # A scenario's allocator is owner 1.


def snapshot_of(story, **options):
    return debug_snapshot(play(story, **options).events, LISTENER)


def clean(s):
    s.tensor(s.listener(), "conv", [[1.0, 2.0]], "device")


def test_a_snapshot_has_the_last_tensor_and_the_counts():
    snapshot = snapshot_of(clean)
    last = (snapshot.last_tensor, snapshot.last_dtype, snapshot.last_location, snapshot.last_shape)
    assert last == ("conv", "float64", "device", (1, 2))
    assert (snapshot.invocations, snapshot.in_flight, snapshot.most_in_flight) == (1, 0, 1)
    assert (snapshot.attached, snapshot.release_requested, snapshot.released) == (False, True, True)
    assert (snapshot.methods, snapshot.context) == (("process_debug_tensor",), 2)
    assert str(snapshot) == (
        "line=10 owner=2 state=released invocations=1 failures=0 in_flight=0 "
        "operation=release tensor='conv'"
    )


def test_both_ways_pass_a_clean_life_with_eight_results():
    snapshot = snapshot_of(clean)
    results = prerequisites(snapshot)
    assert [result.verdict for result in results] == ["passed"] * 8
    assert debug_gate(snapshot) == debug_gate(snapshot, results[::-1])
    assert debug_gate(snapshot).checks == dict.fromkeys(PREREQUISITES, "passed")


@pytest.mark.parametrize("name", PREREQUISITES)
def test_a_snapshot_alone_gives_what_the_whole_log_does(name):
    s = play(STORIES[f"debug/{name}"][0])
    result = debug_gate(debug_snapshot(s.events, LISTENER))
    assert result.checks[name] == "failed"
    assert result.blockers == s.report.gates["debug"].blockers


@pytest.mark.parametrize("index", range(8))
@pytest.mark.parametrize(
    ("supplied", "expected"),
    [("failed", "failed"), ("inconclusive", "inconclusive"), ("not-applicable", "inconclusive")],
)
def test_each_supplied_result_can_block_the_verdict(index, supplied, expected):
    snapshot = snapshot_of(clean)
    results = list(prerequisites(snapshot))
    results[index] = replace(results[index], verdict=Verdict(supplied), blocker="so I say")
    result = debug_gate(snapshot, results)
    assert result.verdict == expected
    assert result.blockers == (f"{PREREQUISITES[index]}: owner 2: so I say",)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: r[1:], "one result for each"),
        (lambda r: [r[1], *r[1:]], "one result for each"),
        (lambda r: [replace(r[0], owner=9), *r[1:]], "is of owner 9"),
        (lambda r: [replace(r[0], line="11"), *r[1:]], "on line 11"),
    ],
)
def test_supplied_results_must_be_the_eight_of_that_owner_and_line(spoil, message):
    snapshot = snapshot_of(clean)
    with pytest.raises(trt_async.InvalidInput, match=message):
        debug_gate(snapshot, spoil(prerequisites(snapshot)))


def test_a_snapshot_from_mid_life_or_after_a_gap_neither_passes_nor_fails():
    events = play(clean).events
    attached = next(e.seq for e in events if getattr(e, "context", 0) == 2)
    for part in (events[:attached], events[:attached] + events[-1:], events[:1] + events[2:]):
        assert debug_gate(debug_snapshot(part, LISTENER)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("line", "verdict"), [("8", "not-applicable"), ("unknown", "inconclusive")]
)
def test_a_line_that_may_lack_the_listener_cannot_pass(line, verdict):
    snapshot = snapshot_of(lambda s: s.listener(), line=line)
    assert debug_gate(snapshot).verdict == verdict
    assert f"line {line} has no" in prerequisites(snapshot)[0].blocker


def test_an_attach_that_tensorrt_never_saw_is_in_doubt():
    def by_hand(s):
        listener = DebugOwner(s.journal, s.memory)
        listener.attach()
        listener.close()

    checks = debug_gate(snapshot_of(by_hand)).checks
    doubtful = {name for name, verdict in checks.items() if verdict != "passed"}
    assert doubtful == {"attach-entry", "callback-table", "stable-owner"}


def test_a_refused_attach_is_a_status_and_no_fault():
    s = play(lambda s: s.listener(fault="refused"))
    assert (s.failed, debug_snapshot(s.events, LISTENER).failures) == (set(), 1)


def test_a_listener_cannot_be_on_two_contexts():
    assert play(lambda s: s.attach(s.listener(to="a"), to="b")).failed == {"debug/attach-entry"}


def test_a_handlers_exception_is_kept_and_breaks_no_prerequisite():
    s = play(lambda s: s.tensor(s.listener(explode), "x", [1]))
    assert (s.verdict, [str(error) for error in s.exceptions]) == ("passed", ["boom"])


def test_a_callback_may_end_after_the_detach_but_not_begin_after_it():
    s = Scenario()
    listener = s.listener(lambda seen, view: listener.state == "attached" and listener.detach())
    s.tensor(listener, "in flight", [1])
    assert s.failed == set()
    s.tensor(listener, "stray", [1])
    assert s.failed == {"debug/detach-before-release"}


def test_a_release_with_a_callback_in_flight_is_found():
    with Scenario() as s:
        listener = s.listener(lambda seen, view: listener.close())
        s.tensor(listener, "x", [1])
    assert s.failed == {"debug/detach-before-release"}


def test_a_sound_attach_does_not_excuse_an_earlier_one_that_lacked_the_method():
    with Scenario() as s:
        listener = s.listener(fault="no-methods")
        listener.detach()
        s.attach(listener)
    assert s.failed == {"debug/callback-table"}
