"""The ledger's ``slot`` check, of the state that sequences keep on the GPU between steps.

A slot is written by one sequence at a time, and is cleared between two. A step takes effect once.
A sequence owns its slot from the clearing until the slot is returned or released, and then both
are forgotten. After a finding, the event is taken as true, so the steps that follow it can pass.

Clearing again before the first step is no fault, since that step may be retried. The order of the
work on a slot is left to the ``race`` check.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from trt_async.events import SLOT_ORIGIN, SlotCleared, Stepped
from trt_async.gates.results import Place
from trt_async.gates.run import Run


@dataclass(slots=True)
class _Sequence:
    engine: int
    id: int
    steps: int
    seq: int  # Of its latest step or, before the first, of the clearing.


class Slots:
    def __init__(self, run: Run) -> None:
        self.seen = False
        self._run = run
        self._owners: dict[int, _Sequence] = {}  # By slot.
        #: The slot of each sequence that has stepped, by its engine and id.
        self._states: dict[tuple[int, int], int] = {}

    @property
    def owned(self) -> Collection[int]:
        return self._owners.keys()

    def cleared(self, event: SlotCleared) -> None:
        self.seen = True
        slot, new = event.allocation, _Sequence(event.engine, event.sequence, 0, event.seq)
        owner, same = self._owners.get(slot), self._stepped_before(new)
        what = f"slot {slot} was cleared for {self._name(new)}"
        if same:
            self._find(f"{what}, which had already taken step {same.steps:,}", same, new)
        elif owner and (owner.engine, owner.id) != (new.engine, new.id):
            self._find(f"{what} while sequence {owner.id} owned it", owner, new, absence=True)
        self._assign(slot, new)

    def stepped(self, event: Stepped) -> None:
        engine, seq, owners = event.engine, event.seq, self._owners
        repeats = len(event.slots) > 1 and self._find_repeats(event)
        for sequence, slot, step in zip(event.sequences, event.slots, event.steps, strict=False):
            owner = owners.get(slot)
            # Nearly every step is the next of a sequence that has stepped in this slot before.
            if (
                owner is not None
                and 0 < owner.steps == step - 1
                and owner.id == sequence
                and owner.engine == engine
            ):
                owner.steps, owner.seq = step, seq
                continue
            self.seen = True
            new = _Sequence(engine, sequence, step, seq)
            if not repeats:
                self._check_step(slot, new)
            self._assign(slot, new)

    def forget(self, slot: int) -> None:
        owner = self._owners.pop(slot, None)
        if owner and self._states.get((owner.engine, owner.id)) == slot:
            del self._states[owner.engine, owner.id]

    def _assign(self, slot: int, owner: _Sequence) -> None:
        self.forget(slot)
        self._owners[slot] = owner
        if owner.steps:
            self._states[owner.engine, owner.id] = slot

    def _stepped_before(self, sequence: _Sequence) -> _Sequence | None:
        slot = self._states.get((sequence.engine, sequence.id))
        return None if slot is None else self._owners[slot]

    def _check_step(self, slot: int, new: _Sequence) -> None:
        owner, same = self._owners.get(slot), self._stepped_before(new)
        what = f"step {new.steps:,} of {self._name(new)}"
        if same and new.steps <= same.steps:
            self._find(f"{what} took effect when step {same.steps:,} already had", same, new)
        elif owner is None:
            self._find(f"{what} wrote slot {slot}, which was not cleared for it", new, absence=True)
        elif (owner.engine, owner.id) != (new.engine, new.id):
            stolen = f"{what} wrote slot {slot} while sequence {owner.id} owned it"
            self._find(stolen, owner, new, absence=True)
        elif new.steps != owner.steps + 1:
            skipped = f"{what} took effect in slot {slot} when step {owner.steps + 1:,} was due"
            self._find(skipped, owner, new, absence=True)

    def _find_repeats(self, event: Stepped) -> bool:
        for kind, ids in (("sequence", event.sequences), ("slot", event.slots)):
            if len(set(ids)) < len(ids):
                [(repeated, _)] = Counter(ids).most_common(1)
                engine = self._run.names[event.engine]
                twice = f"{kind} {repeated} appears more than once in one batch of {engine}"
                self._run.find("ledger", "slot", twice, event.seq, place=self._place(event.engine))
                return True
        return False

    def _find(self, message: str, *cited: _Sequence, absence: bool = False) -> None:
        events, place = [one.seq for one in cited], self._place(cited[-1].engine)
        self._run.find("ledger", "slot", message, *events, absence=absence, place=place)

    def _place(self, engine: int) -> Place:
        return Place(engine=self._run.names[engine], phase="infer", origin=SLOT_ORIGIN)

    def _name(self, sequence: _Sequence) -> str:
        return f"sequence {sequence.id} ({self._run.names[sequence.engine]})"
