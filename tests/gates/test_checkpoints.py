import pytest
from msgspec.structs import replace

from tests.gates.cutting import cuts
from tests.gates.stories import STORIES, healthy, play
from trt_async.events import Gap
from trt_async.gates import allocator_state, judge
from trt_async.gates.carry import Carry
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
    assert (second.verdict, second.notes) == ("passed", ("judged from the checkpoint at event 43",))


@pytest.mark.parametrize("name", [name for name in STORIES if not name.startswith("growth")])
def test_a_fault_is_found_in_one_file_or_the_other_wherever_the_cut(name):
    events = play(STORIES[name][0]).events
    for at, full, following in cuts(events):
        found = failed(full) | failed(following)
        # An owner that was released is not carried, so a call to it is a call to a stranger.
        strange = {"callback-order", "selector-owner"} if name.endswith("lifetime") else set()
        assert found, at
        assert found - strange in (failed(events), set()), at


def test_files_in_the_wrong_order_do_not_hide_a_fault_behind_a_pass():
    *_, (_, full, following) = cuts(play(STORIES["ledger/double-release"][0]).events)
    assert judge(following + full).verdict == "inconclusive"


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
        s, carry = Scenario(), Carry()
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
        carry.feed(s.events)
        checkpoint = replace(carry.checkpoint(), run=s.events[0].run, seq=len(s.events) + 1)
        assert not failed([checkpoint])
        return len(checkpoint.carried)

    assert carried(200) == carried(5)
