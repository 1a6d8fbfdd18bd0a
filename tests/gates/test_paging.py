"""The ledger's checks of weights that are paged out and in."""

import pytest

from tests.gates.cuts import cuts
from tests.gates.stories import page_in, page_out, play, save
from trt_async.events import Submitted
from trt_async.gates import judge
from trt_async.owners import AllocatorOwner

SIZE = 1000


def story(text):
    """Moves on the weights ``a`` and ``b``, under a limit that holds one of them."""

    def tell(s):
        s.allocator, blocks = s.attach(AllocatorOwner(s.journal, s.memory, limit=SIZE)), {}
        s.allocator.limit = None  # It is the gate that has to notice.

        def copy_back(name):
            ids = (blocks[name].id,)
            s.emit(Submitted(s.streams.setdefault("copy", len(s.streams)), "copy", ids, ids))

        moves = {
            "load": lambda name: blocks.update({name: s.allocate(SIZE, on=None)}),
            "save": lambda name: save(s, blocks[name]),
            "out": lambda name: page_out(s, blocks[name]),
            "in": lambda name: page_in(s, blocks[name]),
            "copy": copy_back,
            "run": lambda name: s.use(blocks[name], on="lane"),
            "sync": s.sync,
            "wait": s.wait,
        }
        for move, *arguments in map(str.split, f"load a, save a, {text}".split(",")):
            moves[move](*arguments)
        for block in blocks.values():
            s.free(block, on=None)

    return tell


FAULTS = {
    "run a, save a, out a": ("paging", "was paged out under the enqueue on stream 2"),
    "out a, run a": ("paging", "which is paged out"),
    "out a, copy a": ("paging", "which is paged out"),
    "out a, in a, run a": ("paging", "which has not been copied back"),
    "out a, in a, copy a, out a": ("paging", "was paged out under the copy"),
    "out a, out a": ("paging", "was paged, but was out already"),
    "in a": ("paging", "was paged, but was not out"),
    "out a, in a, copy a, run a": ("race", "does not wait for the copy"),
    "out a, load b, in a, copy a": ("limit", "2,000 bytes are live"),
}
SOUND = [
    "run a, sync lane, save a, out a",
    "out a, in a, out a",
    "out a, in a, copy a, wait lane copy, run a",
    "out a, load b, save b, out b, in a, copy a, sync copy, run a, sync lane, save a, out a",
]


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_is_found_wherever_the_log_is_cut(text):
    s, (check, words) = play(story(text)), FAULTS[text]
    [finding] = s.report.findings
    assert (finding.check, finding.verdict) == (check, "failed")
    assert words in finding.message
    for at, _, following in cuts(s.events):
        assert [f.check for f in judge(following).findings] == [check], at


@pytest.mark.parametrize("text", SOUND)
def test_sound_paging_passes_and_counts_only_what_is_resident(text):
    s = play(story(text))
    assert s.report.gates["ledger"].checks["paging"] == "passed"
    for events in (s.events, *(following for _, _, following in cuts(s.events))):
        [run] = judge(events).runs
        assert (run.findings, run.live_bytes) == ((), 0)
        assert run.peak_bytes <= SIZE


@pytest.mark.parametrize("text", ["out a, load b, out b", "run a, sync lane, out a"])
def test_weights_are_saved_before_they_leave_and_again_after_an_enqueue(text):
    [finding] = play(story(text)).report.findings
    assert (finding.check, "with no copy of it" in finding.message) == ("paging", True)


def test_weights_that_are_paged_out_can_still_leak():
    def tell(s):
        with s.engine("model"):
            save(s, weights := s.allocate(SIZE, on=None))
            page_out(s, weights)

    assert play(tell).failed == {"ledger/leak"}
