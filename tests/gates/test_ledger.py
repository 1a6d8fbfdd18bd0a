import pytest

import trt_async
from tests.gates.stories import STORIES, explode, play
from trt_async.events import RunStarted, Waited
from trt_async.gates import allocator_state, judge
from trt_async.owners import AllocationRequest, AllocatorOwner, ledger_dry_run, ledger_snapshot
from trt_async.testing import Scenario

REQUEST = AllocationRequest(4096, 256, "a test")


def test_a_leak_names_its_size_engine_phase_and_request():
    [finding] = play(STORIES["ledger/leak"][0]).report.findings
    assert finding.message == (
        "allocation 1 (1,000 bytes, resnet, phase infer, request 1) was live when its engine closed"
    )


def test_a_refusal_that_was_reported_is_counted_and_fails_nothing():
    with Scenario(memory_limit=100) as s:
        assert s.allocate(101) is None
        s.free(s.allocate(100))
    ledger = s.report.gates["ledger"]
    assert (ledger.verdict, ledger.states[0].failures) == ("passed", 1)


def test_held_memory_is_reported_and_may_be_released_after_its_owner():
    s = Scenario()
    with s.engine("e"):
        first, second = s.allocate(10), s.allocate(20)
        s.hand_over(first)
        s.hand_over(second)
    s.allocator.close()
    s.free(first)
    ledger = s.end().gates["ledger"]
    assert ledger.verdict == "passed"
    assert ledger.notes == ("held by the program: 20 B in 1 allocations",)


def test_what_a_watched_program_has_at_exit_is_held_and_its_order_is_not_guessed():
    s = Scenario()
    s.allocate(10)
    s.free(s.allocate(20, on="a"), on="b")
    s.end(close=False)
    assert s.failed == {"ledger/leak", "ledger/release-order"}
    first, *rest = s.events
    watched = RunStarted("dry-run", first.line, mode="watch", run=first.run, seq=1)
    ledger = judge([watched, *rest]).runs[0].gates["ledger"]
    assert (ledger.verdict, ledger.checks["release-order"]) == ("passed", "not-applicable")
    assert "held by the program: 10 B" in ledger.notes[0]


def test_an_allocation_after_release_is_refused_and_found():
    with Scenario() as s:
        s.allocator.close()
        assert s.allocate(8) is None
    assert s.failed == {"ledger/callback-order"}


def test_an_owner_released_in_its_own_callback_is_found():
    with Scenario(on_allocate=lambda request: s.allocator.close() or True) as s:
        s.free(s.allocate(8))
    assert s.failed == {"ledger/owner-steps"}
    assert "while one of its callbacks runs" in str(s)


def test_a_wait_covers_only_what_was_on_the_stream_by_then():
    with Scenario() as s:
        s.wait("compute", on="copy")
        block = s.allocate(8, on="copy")
        s.use(block, on="compute")
        s.free(block, on=None)
    assert s.failed == {"ledger/use-order"}


def test_order_carries_through_a_chain_of_waits_and_every_link_is_needed():
    def story(s, skip=None):
        block = s.allocate(8, on="a")
        for stream, on in {"b": "a", "c": "b", "d": "c"}.items():
            if stream != skip:
                s.wait(stream, on)
        s.free(block, on="d")

    assert play(story).verdict == "passed"
    assert sum(isinstance(event, Waited) for event in play(story).events) == 3
    for link in "bcd":
        assert play(lambda s, link=link: story(s, link)).failed == {"ledger/release-order"}


def test_the_state_can_be_had_at_any_point_of_the_log():
    with Scenario(memory_limit=500) as s:
        first = s.allocate(100, on="a", alignment=64)
        second = s.allocate(300, on="b")
        s.free(first, on="a")
        s.allocate(400, on="c", alignment=128)
        s.free(second, on="b")
    states = [allocator_state(s.events[:end], 1) for end in range(2, len(s.events))]
    assert [state.live_bytes for state in states] == [0, 0, 100, 400, 300, 300, 0, 0, 0]
    assert [state.attached for state in states] == [False, *[True] * 6, False, False]
    assert [state.succeeded for state in states] == [True] * 5 + [False] * 4
    refused = states[5]
    assert (refused.last_size, refused.last_alignment, refused.last_stream) == (400, 128, 3)
    assert (refused.last_allocation, refused.last_released, refused.peak_bytes) == (2, 1, 400)
    assert (refused.last_status, refused.has_live) == ("out-of-memory", True)
    assert str(refused) == (
        "line=10 owner=1 transitions=1 allocations=2 releases=1 failures=1 live=1 "
        "operation=allocate diagnostic='400 bytes on top of 300 would pass memory_limit=500'"
    )


def test_the_state_of_an_owner_does_not_mix_runs():
    old, new = Scenario(), Scenario()
    old.allocate(1)
    new.allocate(20)
    events = sorted(old.events + new.events, key=lambda event: event.seq)
    assert allocator_state(events, 1).live_bytes == 20


def test_the_state_of_what_is_no_allocator_is_refused():
    s = Scenario()
    with pytest.raises(trt_async.InvalidInput, match="do not create owner 9"):
        allocator_state(s.events, 9)
    listener = s.listener()
    with pytest.raises(trt_async.InvalidInput, match="is an IDebugListener"):
        allocator_state(s.events, listener.id)


@pytest.mark.parametrize("line", ["10", "11", "RTX"])
@pytest.mark.parametrize("target", ["IGpuAllocator", "IGpuAsyncAllocator", "IOutputAllocator"])
def test_a_clean_dry_run_consults_the_handler_and_leaves_the_owner_alone(line, target):
    asked = []
    s = Scenario(on_allocate=lambda request: asked.append(request) or True)
    before = s.events
    result = ledger_dry_run(s.allocator, line, REQUEST, target, stream=7)
    [state] = result.states
    assert (result.verdict, result.evidence, result.runtime_proof) == ("passed", "dry-run", False)
    assert (state.transitions, state.allocations, state.releases, state.failures) == (2, 1, 1, 0)
    assert (state.has_live, state.last_stream, state.line) == (False, 7, line.lower())
    assert [(one.size, one.alignment, one.reason) for one in asked] == [(4096, 256, "a test")]
    assert s.events == before


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"on_allocate": lambda request: False}, "the handler refused"),
        ({"on_allocate": explode}, "the handler raised RuntimeError: boom"),
        ({"memory_limit": 10}, "memory_limit=10"),
    ],
)
def test_a_dry_run_that_is_refused_counts_one_failure_and_does_not_pass(options, why):
    result = ledger_dry_run(Scenario(**options).allocator, "10", REQUEST)
    assert (result.verdict, result.states[0].failures, result.states[0].live) == ("failed", 1, ())
    assert why in result.blockers[0]


@pytest.mark.parametrize(
    ("line", "target", "verdict"),
    [
        (8, "IGpuAllocator", "passed"),
        (8, "IOutputAllocator", "passed"),
        (8, "IGpuAsyncAllocator", "not-applicable"),
        ("unknown", "IGpuAllocator", "inconclusive"),
    ],
)
def test_a_dry_run_knows_what_each_line_has(line, target, verdict):
    result = ledger_dry_run(Scenario().allocator, line, REQUEST, target)
    assert (result.verdict, bool(result.blockers)) == (verdict, verdict != "passed")


def test_a_released_owner_fails_a_dry_run_and_still_gives_a_snapshot():
    s = Scenario("rtx")
    owner = s.attach(AllocatorOwner(s.journal, s.memory, handler=explode))
    s.end()
    assert ledger_dry_run(owner, "rtx", REQUEST).verdict == "failed"
    result = ledger_snapshot(owner)
    [state] = result.states
    assert (state.owner, state.state, state.transitions, state.line) == (2, "released", 3, "rtx")
    assert (state.last_operation, state.ledger_available) == ("snapshot", False)
    assert result.verdict == "inconclusive"
    [state] = ledger_snapshot(owner, "after close", "11").states
    assert (state.last_operation, state.line) == ("after close", "11")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda owner: ledger_dry_run(owner, "9", REQUEST), "a line is one of"),
        (lambda owner: ledger_dry_run(owner, "10", REQUEST, "ILogger"), "the target is one of"),
        (lambda owner: ledger_dry_run(owner, "10", REQUEST, stream=-1), "synthetic stream"),
        (lambda owner: ledger_dry_run(owner, "10", AllocationRequest(0)), "at least one byte"),
        (lambda owner: ledger_snapshot(owner, " "), "blank"),
        (lambda owner: AllocationRequest(-1), "negative"),
        (lambda owner: AllocationRequest(1, 3), "power of two"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(trt_async.InvalidInput, match=message):
        call(Scenario().allocator)
