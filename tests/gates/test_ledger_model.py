"""The ledger against a model that shares nothing with it: sets of operations, and no clocks."""

import random
from collections import Counter, defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, multiple, rule

from tests.gates.cuts import cuts
from trt_async.gates import allocator_state, judge
from trt_async.gates.run import MAX_FINDINGS
from trt_async.testing import Scenario

LIMIT = 1000
streams = st.sampled_from(["default", "a", "b", "c"])


class LedgerMachine(RuleBasedStateMachine):
    blocks, marks = Bundle("blocks"), Bundle("marks")

    def __init__(self):
        super().__init__()
        self.s = Scenario(memory_limit=LIMIT)
        self.behind = defaultdict(set)  # What each stream's next operation comes after.
        self.seen = set()  # What the host knows to be over.
        self.made, self.uses, self.live, self.held = {}, defaultdict(set), {}, set()
        self.writes = defaultdict(set)
        self.counts, self.peak, self.faults = Counter(), 0, Counter()

    def operation(self, stream):
        new = object()
        (self.seen if stream is None else self.behind[stream]).add(new)
        return new

    def ordered(self, operations, stream):
        return operations <= self.seen | self.behind[stream]

    @rule(target=blocks, size=st.integers(1, 400), on=streams | st.none())
    def allocate(self, size, on):
        block = self.s.allocate(size, on)
        assert (block is not None) == (sum(self.live.values()) + size <= LIMIT)
        if block is None:
            self.counts["failures"] += 1
            return multiple()
        self.counts["allocations"] += 1
        self.live[block], self.made[block] = size, self.operation(on)
        self.peak = max(self.peak, sum(self.live.values()))
        return block

    @rule(block=blocks, on=streams, writing=st.booleans())
    def use(self, block, on, writing):
        self.s.use(block, on=on, writes=[block] * writing)
        if block not in self.live:
            self.faults["release-order"] += 1
        elif not self.ordered({self.made[block]}, on):
            self.faults["use-order"] += 1
        if block in self.live and not self.ordered(
            (self.uses if writing else self.writes)[block], on
        ):
            self.faults["race"] += 1
        self.uses[block].add(operation := self.operation(on))
        if writing:
            self.writes[block].add(operation)

    @rule(block=blocks, on=streams | st.none())
    def free(self, block, on):
        self.s.free(block, on)
        if self.live.pop(block, None) is None:
            self.faults["double-release"] += 1
            self.counts["failures"] += 1
            return
        self.counts["releases"] += 1
        if on is None:
            self.seen.update(*self.behind.values())
        elif not self.ordered({self.made[block], *self.uses[block]}, on):
            self.faults["release-order"] += 1

    @rule(block=blocks)
    def hand_over(self, block):
        if block in self.live:
            self.s.hand_over(block)
            self.held.add(block)

    @rule(chain=st.lists(streams, min_size=2, max_size=4))
    def wait(self, chain):
        for on, stream in zip(chain, chain[1:], strict=False):  # noqa: RUF007
            self.s.wait(stream, on)
            self.behind[stream] |= self.behind[on]

    @rule(target=marks, stream=streams)
    def mark(self, stream):
        return self.s.mark(stream), frozenset(self.behind[stream])

    @rule(mark=marks, stream=streams)
    def wait_for_mark(self, mark, stream):
        self.s.wait(stream, mark[0])
        self.behind[stream] |= mark[1]

    @rule(stream=streams | st.none())
    def sync(self, stream):
        self.s.sync(stream)
        self.seen.update(*([self.behind[stream]] if stream else self.behind.values()))

    @invariant()
    def the_state_and_the_findings_agree(self):
        state = allocator_state(self.s.events, self.s.allocator.id)
        assert {block.allocation for block in state.live} == {block.id for block in self.live}
        assert (state.live_bytes, state.peak_bytes) == (sum(self.live.values()), self.peak)
        for name in ("allocations", "releases", "failures"):
            assert getattr(state, name) == self.counts[name]
        listed = Counter({check: min(n, MAX_FINDINGS) for check, n in self.faults.items()})
        assert Counter(finding.check for finding in self.s.report.findings) == listed

    def teardown(self):
        self.faults["leak"] = len(self.live.keys() - self.held)
        findings = self.s.end().findings
        self.the_state_and_the_findings_agree()
        for at, _, following in cuts(self.s.events):
            expected = [(f.check, f.events[-1] + 2 * (f.events[-1] > at)) for f in findings]
            found = [(f.check, f.events[-1]) for f in judge(following).findings]
            assert [f for f in found if f[0] != "leak"] == [f for f in expected if f[0] != "leak"]
            assert sum(check == "leak" for check, _ in found) == self.faults["leak"]


TestLedger = LedgerMachine.TestCase
TestLedger.settings = settings(max_examples=60, stateful_step_count=30)


def test_they_also_agree_on_runs_that_are_dense_with_waits():
    """The machine seldom builds long chains of waits, and then asks what they prove."""
    for seed in range(150):
        machine, rng = LedgerMachine(), random.Random(seed)

        def stream(rng=rng):
            return rng.choice("abcd")

        blocks = [machine.allocate(8, stream()) for _ in range(4)]
        marks = [machine.mark(stream())]
        for _ in range(24):
            match rng.choices(
                ["wait", "sync", "use", "idle", "mark", "follow"], [6, 4, 7, 0.3, 5, 6]
            ):
                case ["mark"]:
                    marks.append(machine.mark(stream()))
                case ["follow"]:
                    machine.wait_for_mark(rng.choice(marks[-3:]), stream())
                case ["wait"]:
                    machine.wait([stream(), stream()])
                case ["sync"]:
                    machine.sync(rng.choice("ab"))
                case ["use"]:
                    machine.use(rng.choice(blocks), stream(), rng.random() < 0.4)
                case ["idle"]:
                    machine.free(machine.allocate(8, None), None)
        for block in blocks:
            machine.free(block, stream())
        machine.teardown()
