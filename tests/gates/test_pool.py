"""The ledger's checks of the pinned pool."""

import random
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

import trt_async
from tests.gates.cuts import cuts
from tests.gates.stories import healthy_pool, pin, play, work
from trt_async.analysis.profile import profile_logs
from trt_async.events import Leased, LeaseEnded, Pinned, Unpinned
from trt_async.gates import judge
from trt_async.gates.checkpoints import CheckpointBuilder
from trt_async.gates.judges import RunJudge
from trt_async.gates.run import MAX_FINDINGS
from trt_async.testing import Scenario


def story(text):
    """Moves on one block, each with its arguments. The block is pinned first."""

    def tell(s):
        [block] = pin(s)
        moves = {
            "lease": lambda purpose="inputs": s.emit(Leased(block, purpose)),
            "return": lambda: s.emit(LeaseEnded(block)),
            "pin": lambda: s.emit(Pinned((block,), 64)),
            "unpin": lambda: s.emit(Unpinned((block,))),
            "read": lambda on: work(s, block, on=on),
            "write": lambda on: work(s, writes=[block], on=on),
            "sync": lambda stream=None: s.sync(stream),
            "wait": s.wait,
            "fault": s.device_fault,
        }
        for move, *arguments in map(str.split, text.split(",")):
            moves[move](*arguments)

    return tell


#: Each story has one finding: its check, some of its words, and the kinds of event that it cites.
FAULTS = {
    "lease array, lease, unpin": ("lease", "while its lease for 'array' held", "Leased Leased"),
    "unpin, lease, return": ("lease", "was leased, but is not in the pool", "Leased"),
    "lease, return, return, unpin": ("lease", "returned, but has no owner", "LeaseEnded"),
    "return, unpin": ("lease", "returned, but has no owner", "LeaseEnded"),
    "lease, unpin, return, return": ("lease", "returned, but has no owner", "LeaseEnded"),
    "unpin, unpin": ("lease", "was unpinned, but is not in the pool", "Unpinned"),
    "read a, sync, unpin": ("lease", "has no owner, but the replay on stream 1", "Submitted"),
    "lease, return, write a, sync, unpin": ("lease", "has no owner, but", "Submitted"),
    "unpin, read a": ("release-order", "block 1, which is not live", "Submitted"),
    "lease array, unpin, read a": ("release-order", "block 1, which is not live", "Submitted"),
    "lease, read a, return, lease, sync, unpin": ("lease-order", "leased", "Submitted Leased"),
    "lease, write a, return, unpin": ("lease-order", "unpinned before", "Submitted Unpinned"),
    "lease array, read a, unpin": ("lease-order", "unpinned before", "Submitted Unpinned"),
    "lease, read a, read b, sync a, unpin": ("lease-order", "stream 2", "Submitted Unpinned"),
    # A wait between streams does not hold up the host.
    "lease, read a, wait b a, return, lease, write b, sync, unpin": (
        "lease-order",
        "stream 1",
        "Submitted Leased",
    ),
    "lease, write a, read b, sync, unpin": ("race", "reads block 1 (4,096", "Submitted Submitted"),
    "lease, read a, write b, sync, unpin": ("race", "writes block 1", "Submitted Submitted"),
    "lease shared, write a, write b, sync b, return, unpin": (
        "lease-order",
        "was unpinned before",
        "Submitted Unpinned",
    ),
    "lease shared, return, lease, write a, read b, sync, unpin": (
        "race",
        "reads block 1",
        "Submitted Submitted",
    ),
    "lease lane, unpin": ("leak", "was still a lane's", "Leased Unpinned"),
    "lease lane, unpin, return": ("leak", "was still a lane's", "Leased Unpinned"),
    "lease, return": ("leak", "still pinned when the run ended", "Pinned RunEnded"),
    "lease array": ("leak", "still pinned when the run ended", "Pinned RunEnded"),
}
SOUND = [
    "lease lane, read a, sync a, return, unpin",
    "lease, read a, return, sync a, lease output, write b, sync b, unpin",
    "lease, read a, wait b a, sync b, return, lease, unpin",
    "lease array, read a, read b, sync, unpin, return",
    "lease output, write a, wait b a, read b, sync b, unpin",
    "lease inputs, unpin",
    "lease shared, write a, write b, read a, sync, return, unpin",
]


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_is_found_once_and_cites_its_events(text):
    check, words, kinds = FAULTS[text]
    s = play(story(text))
    [finding] = s.report.findings
    assert (finding.check, s.report.gates["ledger"].checks[check]) == (check, "failed")
    assert words in finding.message
    assert [type(s.events[seq - 1]).__name__ for seq in finding.events] == kinds.split()


@pytest.mark.parametrize("text", FAULTS)
def test_after_a_gap_the_same_fault_is_only_in_doubt(text):
    with Scenario() as s:
        with s.gap():
            s.sync()
        story(text)(s)
    assert [(f.check, f.verdict) for f in s.report.findings] == [(FAULTS[text][0], "inconclusive")]


@pytest.mark.parametrize("text", [*FAULTS, *SOUND])
def test_the_later_file_alone_says_the_same_wherever_the_cut(text):
    s = play(story(text))
    for at, _, following in cuts(s.events):
        [run] = judge(following).runs
        assert [f.check for f in run.findings] == [f.check for f in s.report.findings], at
        assert run.gates["ledger"].notes == s.report.gates["ledger"].notes, at


@pytest.mark.parametrize("tell", [*map(story, SOUND), healthy_pool])
def test_sound_use_passes_and_with_any_event_lost_is_inconclusive(tell):
    s = play(tell)
    checks = s.report.gates["ledger"].checks
    assert (s.verdict, checks["lease"], checks["lease-order"]) == ("passed",) * 3
    for lost in range(len(s.events)):
        assert judge(s.events[:lost] + s.events[lost + 1 :]).verdict == "inconclusive", lost


def test_after_a_fault_of_the_device_no_wait_is_asked_for():
    assert play(story("lease, write a, fault, return, lease, unpin")).failed == {"ledger/device"}


def test_a_run_shows_nothing_about_the_kind_of_memory_that_it_did_not_use():
    blocks = play(story("lease, unpin")).report.gates["ledger"].checks
    allocations = play(lambda s: s.free(s.allocate(8))).report.gates["ledger"].checks
    assert (blocks["alignment"], blocks["lease"]) == ("not-applicable", "passed")
    assert (allocations["alignment"], allocations["lease"]) == ("passed", "not-applicable")


def test_blocks_that_were_pinned_together_are_one_leak():
    with Scenario() as s:
        first, *_ = pin(s, 100)
        pin(s, size=8192)
        s.emit(Unpinned((first,)))
    assert [finding.message for finding in s.report.findings] == [
        "block 2 (4,096 pinned bytes) was still pinned when the run ended, with 98 more like it",
        "block 101 (8,192 pinned bytes) was still pinned when the run ended",
    ]


def test_a_note_says_what_the_program_holds():
    s = Scenario()
    blocks = _, inputs, output, _ = pin(s, 4)
    for block, purpose in zip(blocks, ["lane", "inputs", "output", "array"], strict=True):
        s.emit(Leased(block, purpose))
    note = "held by the program: {} KiB of host memory in {} blocks of the pool".format
    assert s.report.gates["ledger"].notes == (note(8.0, 2),)
    s.emit(Unpinned(blocks))
    assert s.report.gates["ledger"].notes == (note(12.0, 3),)
    s.emit(LeaseEnded(inputs))
    assert s.report.gates["ledger"].notes == (note(8.0, 2),)
    s.emit(LeaseEnded(output))
    s.emit(LeaseEnded(blocks[-1]))
    assert s.report.gates["ledger"].notes == ()


def test_a_block_that_was_pinned_again_under_its_owner_is_not_held_once_returned():
    report = play(story("lease array, unpin, pin, return, unpin")).report
    assert not [note for note in report.gates["ledger"].notes if "held" in note]


def test_pinned_bytes_are_not_device_bytes(log):
    with Scenario(memory_limit=100) as s:
        device, blocks = s.allocate(64), []
        for _ in range(50):
            with s.request():
                blocks += pin(s)
                s.emit(Leased(blocks[-1], "output"))
        s.free(device)
        s.emit(Unpinned(tuple(blocks)))
    s.save(log)
    [run] = trt_async.check(log).runs
    assert (run.findings, run.gates["growth"].verdict) == ((), "passed")
    assert (run.peak_bytes, run.live_bytes) == (64, 0)
    assert max(point.total for point in profile_logs([log])[1][run.run].memory.points()) == 64


def test_neither_the_gate_nor_a_checkpoint_grows_with_the_run():
    def remembered(rounds):
        s, builder, gates = Scenario(), CheckpointBuilder(), RunJudge()
        [table] = pin(s)
        s.emit(Leased(table, "lane"))
        for _ in range(rounds):
            blocks = pin(s, 2)
            for block in blocks:
                s.emit(Leased(block, "output"))
            work(s, table, writes=blocks)
            s.sync("lane")
            s.emit(LeaseEnded(blocks[0]))
            s.emit(Unpinned(blocks))
            s.emit(LeaseEnded(blocks[1]))
        builder.feed(s.events)
        gates.feed(s.events)
        checkpoint = replace(builder.checkpoint(), run=s.events[0].run, seq=len(s.events) + 1)
        assert not judge([checkpoint]).findings
        parts = [builder, gates.ledger, gates.ledger._pool, gates.ledger._accesses]
        tables = [it for part in parts for it in vars(part).values() if isinstance(it, dict | set)]
        return len(checkpoint.carried), [len(it) for it in tables]

    assert remembered(200) == remembered(5)


@pytest.mark.parametrize("seed", range(60))
def test_the_gate_agrees_with_a_model_that_has_no_clocks_wherever_the_cut(seed):
    rng, s, faults = random.Random(seed), Scenario(), Counter()
    blocks = pin(s, 3)
    pinned, owned, over = set(blocks), set(), set()
    behind, uses, writes = defaultdict(set), defaultdict(set), defaultdict(set)

    def unpin(block):
        s.emit(Unpinned((block,)))
        pinned.remove(block)
        faults["lease-order"] += not uses.pop(block, set()) <= over

    for _ in range(30):
        block, (stream, other) = rng.choice(blocks), rng.sample("abc", 2)
        match rng.choices(["lease", "return", "use", "wait", "sync", "unpin"], [5, 4, 8, 4, 4, 1]):
            case ["lease"]:
                s.emit(Leased(block, "array"))
                faults["lease"] += (block in owned) + (block not in pinned)
                owned.add(block)
                faults["lease-order"] += not uses[block] <= over
            case ["return"]:
                s.emit(LeaseEnded(block))
                faults["lease"] += block not in owned
                owned.discard(block)
            case ["use"]:
                writing, operation = rng.random() < 0.4, object()
                work(s, block, writes=[block] * writing, on=stream)
                if block not in pinned:
                    faults["release-order"] += 1
                    continue
                faults["lease"] += block not in owned
                faults["race"] += not (uses if writing else writes)[block] <= over | behind[stream]
                for each in (behind[stream], uses[block], *[writes[block]] * writing):
                    each.add(operation)
            case ["wait"]:
                s.wait(stream, other)
                behind[stream] |= behind[other]
            case ["sync"]:
                s.sync(stream)
                over.update(behind[stream])
            case ["unpin"] if block in pinned:
                unpin(block)
    for block in sorted(pinned):
        unpin(block)
    s.end()
    listed = Counter({check: min(count, MAX_FINDINGS) for check, count in faults.items()})
    for events in (s.events, *(following for _, _, following in cuts(s.events))):
        assert Counter(finding.check for finding in judge(events).findings) == listed
