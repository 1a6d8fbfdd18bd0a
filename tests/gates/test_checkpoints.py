import pytest
from msgspec.structs import replace

from tests.gates.cuts import cuts
from tests.gates.stories import STORIES, healthy, play
from trt_async.events import EarlierFinding, Gap
from trt_async.gates import allocator_state, judge
from trt_async.gates.checkpoints import CheckpointBuilder
from trt_async.testing import Scenario


def failed(events):
    return {finding.check for finding in judge(events).findings}


def test_a_healthy_run_cut_anywhere_has_no_finding_in_either_file():
    for at, full, following in cuts(play(healthy).events):
        assert not failed(full) | failed(following), at
        assert judge(full + following).verdict == "passed"


def test_each_file_says_how_much_of_the_run_it_judges():
    _, full, following = list(cuts(play(healthy).events))[40]
    first, second = judge(full).runs[0], judge(following).runs[0]
    assert (first.verdict, first.notes) == ("passed", ("judged up to event 42; the run goes on",))
    note = "judged from the checkpoint at event 43, which has the earlier counts and findings"
    assert (second.verdict, second.notes) == ("passed", (note,))


def test_a_checkpoint_with_no_summary_cannot_vouch_for_what_came_before():
    _, full, (checkpoint, *rest) = list(cuts(play(healthy).events))[40]
    following = [replace(checkpoint, earlier=None), *rest]
    [run] = judge(following).runs
    blocker = "the log is partial: it lacks the first 42 events, and has no summary of them"
    assert (run.verdict, run.blockers) == ("inconclusive", (blocker,))
    assert judge(full + following).verdict == "passed"


def test_a_finding_of_an_unknown_kind_in_a_checkpoint_is_not_passed_over():
    _, _, (checkpoint, *rest) = list(cuts(play(healthy).events))[40]
    earlier = replace(checkpoint.earlier, findings=(EarlierFinding("new", "", "failed", "", ()),))
    assert judge([replace(checkpoint, earlier=earlier), *rest]).verdict == "inconclusive"


def test_growth_before_a_checkpoint_is_a_doubt_since_it_may_have_levelled_off():
    events = play(STORIES["growth/ledger-growth"][0]).events
    *_, (_, full, following) = cuts(events)
    assert [judge(part).verdict for part in (full, following)] == ["failed", "inconclusive"]
    assert failed(following) == {"ledger-growth"}


@pytest.mark.parametrize("name", [name for name in STORIES if not name.startswith("growth")])
def test_the_later_file_alone_has_the_fault_wherever_the_cut(name):
    events = play(STORIES[name][0]).events
    for at, full, following in cuts(events):
        found = failed(following)
        assert found >= failed(full), at
        # An owner that was released is not carried, so a call to it is a call to a stranger.
        strange = {"callback-order", "selector-owner"} if name.endswith("lifetime") else set()
        assert found, at
        assert found - strange in (failed(events), set()), at


def test_files_in_the_wrong_order_do_not_hide_a_fault_behind_a_pass():
    *_, (_, full, following) = cuts(play(STORIES["ledger/double-release"][0]).events)
    assert judge(following + full).verdict == "failed"


def test_what_follows_a_gap_stays_in_doubt_in_the_next_file():
    with Scenario() as s:
        s.allocate(8)
        s.emit(Gap(1, "its release was among them"))
    *_, (_, _, following) = cuts(s.events)
    assert judge(following).verdict == "inconclusive"


def test_allocator_state_can_be_had_from_a_later_file_alone():
    s = Scenario()
    s.allocate(100)
    s.allocate(20)
    *_, (_, _, following) = cuts(s.events)
    assert allocator_state(following, s.allocator.id).live_bytes == 120


def test_a_checkpoint_does_not_grow_with_the_run():
    def carried(rounds):
        s, builder = Scenario(), CheckpointBuilder()
        weights = s.allocate(8, on="a")
        for number in range(rounds):
            with s.engine("short-lived"):
                s.outputs(y="int8").close()
                block = s.allocate(8, on=f"temporary {number}")
                s.sync(f"temporary {number}")
                s.wait("b", on="a")
                s.use(weights, on="b")
                s.use(block, on="b")
                s.wait("a", on="b")
                s.free(block, on="a")
        builder.feed(s.events)
        checkpoint = replace(builder.checkpoint(), run=s.events[0].run, seq=len(s.events) + 1)
        assert not failed([checkpoint])
        return len(checkpoint.carried)

    assert carried(200) == carried(5)
