"""A slot is written by one sequence at a time and cleared between two. A step takes effect once."""

import tracemalloc
from random import Random

import pytest
from msgspec.structs import replace

from tests.gates.cuts import cuts
from tests.gates.stories import clear, healthy, healthy_sequences, new_slot, play, recycle, step
from trt_async.events import Returned, SlotCleared, Stepped
from trt_async.gates import judge
from trt_async.gates.checkpoints import CheckpointBuilder
from trt_async.gates.judges import RunJudge
from trt_async.testing import Scenario

#: By name: what goes wrong, the finding, and its verdict if events had been lost before it.
FAULTS = {}


def fault(message, after_a_gap):
    def register(move):
        FAULTS[move.__name__] = (move, message, after_a_gap)
        return move

    return register


@fault("step 1 of sequence 2 (decoder) wrote slot 2, which was not cleared for it", "inconclusive")
def never_cleared(s, a, b):
    step(s, (2, b, 1))
    step(s, (2, b, 2))


@fault("step 3 of sequence 1 (decoder) wrote slot 1, which was not cleared for it", "inconclusive")
def step_after_the_slot_went_back(s, a, b):
    s.allocator.take_back(a)
    step(s, (1, a, 3))


@fault("step 3 of sequence 2 (decoder) wrote slot 1 while sequence 1 owned it", "inconclusive")
def step_in_the_slot_of_another(s, a, b):
    step(s, (2, a, 3))


@fault("step 3 of sequence 1 (engine 2) wrote slot 1 while sequence 1 owned it", "inconclusive")
def step_in_the_slot_of_another_engine(s, a, b):
    step(s, (1, a, 3), engine=2)


@fault("slot 1 was cleared for sequence 2 (decoder) while sequence 1 owned it", "inconclusive")
def cleared_under_its_owner(s, a, b):
    clear(s, 2, a)
    step(s, (2, a, 1))


@fault("slot 2 was cleared for sequence 3 (decoder) while sequence 2 owned it", "inconclusive")
def cleared_under_an_owner_that_has_not_stepped(s, a, b):
    clear(s, 2, b)
    clear(s, 3, b)


@fault("slot 1 was cleared for sequence 1 (decoder), which had already taken step 2", "failed")
def cleared_again(s, a, b):
    clear(s, 1, a)


@fault("slot 2 was cleared for sequence 1 (decoder), which had already taken step 2", "failed")
def cleared_again_elsewhere(s, a, b):
    clear(s, 1, b)


@fault("sequence 1 appears more than once in one batch of decoder", "failed")
def two_steps_of_a_sequence_in_one_batch(s, a, b):
    step(s, (1, a, 3), (1, a, 4))
    step(s, (1, a, 5))


@fault("slot 1 appears more than once in one batch of decoder", "failed")
def one_slot_for_two_in_a_batch(s, a, b):
    step(s, (1, a, 3), (2, a, 1))


@fault("step 2 of sequence 1 (decoder) took effect when step 2 already had", "failed")
def step_repeated(s, a, b):
    step(s, (1, a, 2))
    step(s, (1, a, 3))


@fault("step 1 of sequence 1 (decoder) took effect when step 2 already had", "failed")
def step_from_the_past(s, a, b):
    step(s, (1, a, 1))


@fault("step 1 of sequence 2 (decoder) took effect when step 1 already had", "failed")
def first_step_in_each_of_two_slots(s, a, b):
    recycle(s, a)
    clear(s, 2, a)
    clear(s, 2, b)
    step(s, (2, a, 1))
    step(s, (2, b, 1))


@fault("step 4 of sequence 1 (decoder) took effect in slot 1 when step 3 was due", "inconclusive")
def step_skipped(s, a, b):
    step(s, (1, a, 4))
    step(s, (1, a, 5))


@fault("step 2 of sequence 2 (decoder) took effect in slot 2 when step 1 was due", "inconclusive")
def first_step_skipped(s, a, b):
    clear(s, 2, b)
    step(s, (2, b, 2))


def after_two_steps(move, gap=False):
    """Sequence 1 has taken two steps in the first slot, and the second is not cleared."""
    with Scenario() as s, s.engine("decoder"):
        a, b = new_slot(s), new_slot(s)
        clear(s, 1, a)
        step(s, (1, a, 1))
        step(s, (1, a, 2))
        if gap:
            with s.gap():
                s.sync()
        move(s, a, b)
        s.free(a)
        s.free(b)
    return s


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_once(name):
    move, message, _ = FAULTS[name]
    s = after_two_steps(move)
    assert [finding.message for finding in s.report.findings] == [message]
    assert s.failed == {"ledger/slot"}
    cited = {type(s.events[seq - 1]) for seq in s.report.findings[0].events}
    assert cited
    assert cited <= {SlotCleared, Stepped}


@pytest.mark.parametrize("name", FAULTS)
def test_after_a_gap_only_what_no_lost_event_could_explain_fails(name):
    move, _, verdict = FAULTS[name]
    assert [f.verdict for f in after_two_steps(move, gap=True).report.findings] == [verdict]


@pytest.mark.parametrize("name", FAULTS)
def test_the_later_file_has_a_fault_exactly_once_wherever_the_cut(name):
    move, message, _ = FAULTS[name]
    for at, _, following in cuts(after_two_steps(move).events):
        assert [finding.message for finding in judge(following).findings] == [message], at


def test_healthy_sequences_pass():
    ledger = play(healthy_sequences).report.gates["ledger"]
    assert (ledger.verdict, ledger.checks["slot"], ledger.notes) == ("passed", "passed", ())


def test_a_run_with_no_sequences_has_not_shown_the_check():
    ledger = play(healthy).report.gates["ledger"]
    assert (ledger.verdict, ledger.checks["slot"]) == ("passed", "not-applicable")


def test_a_first_step_may_be_retried_in_another_slot():
    def retry(s, a, b):
        recycle(s, a)
        clear(s, 2, a)
        clear(s, 2, b)
        step(s, (2, b, 1))
        s.allocator.take_back(a)
        step(s, (2, b, 2))

    assert after_two_steps(retry).verdict == "passed"


def test_two_engines_may_number_their_sequences_alike():
    def other_engine(s, a, b):
        clear(s, 1, b, engine=2)
        step(s, (1, b, 1), engine=2)
        step(s, (1, a, 3))

    assert after_two_steps(other_engine).verdict == "passed"


@pytest.mark.parametrize("lengths", [(2, 1, 1), (1, 2, 1), (1, 1, 2)])
def test_tuples_of_unequal_length_are_read_as_far_as_the_shortest(lengths):
    def ragged(s, a, b):
        columns = [(1, 2), (a.id, b.id), (3, 9)]
        s.emit(Stepped(1, *(column[:n] for column, n in zip(columns, lengths, strict=True))))
        step(s, (1, a, 4))

    assert after_two_steps(ragged).verdict == "passed"


@pytest.mark.parametrize("count", [1, 2, 5, 11, 20])
def test_losing_any_events_of_healthy_sequences_is_inconclusive(count):
    events = play(healthy_sequences).events
    lossy = (events[:cut] + events[cut + count :] for cut in range(len(events) - count + 1))
    assert {judge(some).verdict for some in lossy} == {"inconclusive"}


def churn(s, rounds, seed=0):
    """Four slots, whose sequences step in random batches and end at random."""
    random, last = Random(seed), 4
    with s.engine("decoder"):
        running = [[sequence, new_slot(s), 0] for sequence in range(1, last + 1)]
        for _ in range(rounds):
            batch = random.sample(running, random.randint(1, 4))
            for one in batch:
                if not one[2]:
                    clear(s, *one[:2])
                one[2] += 1
            step(s, *batch)
            if random.random() < 0.4:
                ending, last = random.choice(running), last + 1
                if random.random() < 0.5:
                    recycle(s, ending[1])
                else:
                    s.free(ending[1])
                    ending[1] = new_slot(s)
                ending[0], ending[2] = last, 0
        for _, slot, _ in running:
            s.free(slot)


@pytest.mark.parametrize("story", [healthy_sequences, lambda s: churn(s, 25)])
def test_healthy_sequences_cut_anywhere_pass_in_both_files(story):
    for at, full, following in cuts(play(story).events):
        assert not judge(full).findings + judge(following).findings, at
        assert judge(full + following).verdict == "passed"


def test_a_checkpoint_has_one_clearing_and_one_step_for_each_open_sequence():
    builder = CheckpointBuilder()
    for event in play(lambda s: churn(s, 300)).events:
        builder.feed([event])
        carried = builder.checkpoint().carried
        cleared = [(e.sequence, e.allocation) for e in carried if isinstance(e, SlotCleared)]
        batches = [e for e in carried if isinstance(e, Stepped)]
        steps = [pair for e in batches for pair in zip(e.sequences, e.slots, strict=True)]
        assert len(set(steps)) == len(steps) <= len(cleared) <= 4
        assert set(steps) <= set(cleared)
    assert cleared == []


def test_sequences_that_have_ended_take_no_memory():
    def serve(sequences):
        for n in sequences:
            life = [SlotCleared(1, n, n), Stepped(1, (n,), (n,), (1,)), Returned(1, n)]
            events = [replace(event, seq=gates.seq + k) for k, event in enumerate(life, 1)]
            gates.feed(events)
            builder.feed(events)
        return tracemalloc.get_traced_memory()[0]

    gates, builder = RunJudge(), CheckpointBuilder()
    tracemalloc.start()
    try:
        before, after = serve(range(1, 500)), serve(range(500, 5000))
    finally:
        tracemalloc.stop()
    assert after - before < 20_000
    assert gates.report().findings == ()


def test_slots_are_noted_apart_from_what_the_program_holds():
    s = Scenario()
    s.hand_over(s.allocate(20))
    slots = [new_slot(s) for _ in range(3)]
    for sequence, slot in enumerate(slots, 1):
        clear(s, sequence, slot)
    s.allocator.take_back(slots[0])
    assert s.report.gates["ledger"].notes == (
        "held by the program: 20 B in 1 allocations",
        "held by open sequences: 2.0 KiB in 2 slots",
    )


def test_a_slot_that_outlives_its_engine_is_a_leak():
    with Scenario() as s, s.engine("decoder"):
        clear(s, 1, new_slot(s))
    [finding] = s.report.findings
    assert (s.failed, s.report.gates["ledger"].notes) == ({"ledger/leak"}, ())
    assert "sequence slot) was live when its engine closed" in finding.message


def ramp(s, peak, also=lambda: None):
    """One more sequence opens for each request, up to a peak. Returns the live report."""
    with s.engine("decoder"):
        slots = []
        for count in range(1, 121):
            if count <= peak:
                slots.append(new_slot(s))
                clear(s, count, slots[-1])
            step(s, (len(slots), slots[-1], count - len(slots) + 1))
            also()
        gates = RunJudge()
        gates.feed(s.events)
        for slot in slots:
            s.free(slot)
    return gates.report(live=True)


@pytest.mark.parametrize("peak", [30, 120])
def test_open_sequences_that_ramp_up_or_stay_high_are_not_growth(peak):
    with Scenario() as s:
        live = ramp(s, peak)
    for report in (live, s.report):
        assert (report.verdict, report.findings) == ("passed", ())
        assert report.gates["growth"].checks["ledger-growth"] == "passed"


@pytest.mark.parametrize("held", [False, True])
def test_real_growth_is_found_beside_a_ramp_of_sequences(held):
    def keep():
        block = s.allocate(8, origin="hoard")
        if held:
            s.hand_over(block)

    with Scenario() as s:
        ramp(s, 120, keep)
    [finding] = s.report.gates["growth"].findings
    assert (finding.verdict, "hoard" in finding.message) == ("failed", True)
