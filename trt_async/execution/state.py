"""Carries state between the slots of sequences and a lane's batch.

The model never sees a slot. So a capture, a warm-up or a spare row, for which the table
names no slot to write, cannot touch live state, and a sequence can take each step on any lane.
"""

from collections.abc import Mapping
from itertools import chain, repeat

import numpy as np

from trt_async.backends.moves import Move
from trt_async.errors import InferenceError
from trt_async.events import SlotCleared, Stepped
from trt_async.execution.buffers import Growing
from trt_async.execution.contexts import Loaded, Result
from trt_async.execution.device import Device
from trt_async.execution.job import Job
from trt_async.execution.lane import Lane
from trt_async.execution.streams import RecordedStream
from trt_async.execution.transfers import Transfers
from trt_async.owners.allocator import Block
from trt_async.sequences.layouts import StepLayout
from trt_async.sequences.slots import COLUMNS, SlotLayout
from trt_async.tensors.call import Call, Slot
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.layout import Layout


class StateRoute:
    """The moves for one layout, in a particular buffer."""

    def __init__(self, slots: SlotLayout, layout: StepLayout, batch: Block) -> None:
        self.layout = layout
        self.batch = batch
        self._slots = slots
        addresses = layout.state.addresses(batch.address)
        self.inward = [
            slots.inward(t, layout.shapes[t.input], addresses[t.input], layout.past, layout.added)
            for t in slots.state.supplied
        ]

    def outward(self, results: Mapping[str, Result]) -> list[Move]:
        """The moves from where the model leaves its outputs."""
        layout, moves = self.layout, []
        for tensor in self._slots.state.tensors:
            shape, _, address = results[tensor.output]
            expected = tensor.shape_for(layout.rows, layout.past + layout.added)
            if shape != expected:
                raise InferenceError(
                    f"output {tensor.output!r} has the shape {shape} for this step, but as the "
                    f"next {tensor.input!r} it should have {expected}"
                )
            moves.append(self._slots.outward(tensor, shape, address, layout.past))
        return moves


class StateBatch:
    """One engine's batch of state on one lane. No other engine shares it, so it keeps its rows."""

    def __init__(self, device: Device, loaded: Loaded, lane: Lane) -> None:
        assert loaded.slot_layout is not None
        self._device = device
        self._loaded = loaded
        self.slots = loaded.slot_layout
        self.batch = Growing(lane.on_device("state", shared=False))
        self._initial = Growing(lane.pinned())
        #: The sequence and step that each row is ready for. In the same row, its constants and
        #: cache need not be moved in. Only the last job's route is here, if that job went well.
        self._ready: dict[StateRoute, list[tuple[int, int]]] = {}

    def route(self, layout: Layout, *, bake: bool = False) -> StateRoute:
        """The lane must be idle. With ``bake``, its buffer stays where it is."""
        assert isinstance(layout, StepLayout)
        self._ready = {}
        return StateRoute(self.slots, layout, self.batch.reserve(layout.state.size, bake=bake))

    def is_quick(self, job: Job) -> bool:
        """Whether ``begin`` has at most one slot to make, with nothing to send from the host."""
        new = [call.slot for call, _, _ in job.parts if call.step == 1 and call.slot]
        return not new or (
            len(new) == 1
            and self._device.allocator.handler is None  # It is promised a worker.
            and np.ndarray not in map(type, new[0].initial.values())
        )

    def seat(self, job: Job, route: StateRoute) -> None:
        """Order a job's calls, so that each sequence has the row that it last had, if it can."""
        if not (self.slots.keeps_rows and (ready := self._ready.get(route))):
            return
        others = {(p[0].slot.sequence, p[0].step): p for p in job.parts if p[0].slot}
        if others:
            seated = [others.pop(held, None) for held in ready[: len(job.parts)]]
            seated += [None] * (len(job.parts) - len(seated))
            job.parts = [part or others.popitem()[1] for part in seated]

    def repeat(self, job: Job, route: StateRoute, transfers: Transfers) -> bool:
        """Address one step of running sequences as an earlier one was, but for their state."""
        if job.steps > 1 or min([call.step for call, _, _ in job.parts]) <= 1:
            return False
        if not transfers.repeat(job):
            return False
        transfers.table.write_state(self.begin(job, route))
        self.before_writing(job)
        return True

    def begin(self, job: Job, route: StateRoute) -> list[int]:
        """Return the table's entries for a job. To make the slot of a first step can block."""
        slots, ready, self._ready = self.slots, self._ready.get(route, ()), {}
        if job.parts[0][0].slot is None:  # The run belongs to no sequence.
            blank(job.stream, slots, route.layout, route.batch)
            return [0] * len(COLUMNS) * route.layout.rows
        rows, allocations, row, most = [], [], slots.row, job.steps
        for (call, _, _), held in zip(job.parts, chain(ready, repeat(None)), strict=False):
            slot, step = call.slot, call.step
            assert slot is not None
            if step == 1:
                self._clear(call, slot, job.stream)
            call.taken = call.steps if call.steps < most else most
            resident = held == (slot.sequence, step)
            rows.append(row(slot, step, call.position, resident=resident, staying=most > 1))
            allocations.append(slot.allocation)
        spare = slots.spare_row(rows[-1], resident=bool(ready) and slots.spare_rows_keep)
        rows += [spare] * (route.layout.rows - len(rows))
        job.slots = tuple(allocations)
        return [*chain(*zip(*rows, strict=True))]

    def _clear(self, call: Call, slot: Slot, stream: RecordedStream) -> None:
        loaded, size = self._loaded, self.slots.size
        if slot.memory is None:  # It has some if this step has been tried before.
            slot.memory = self._device.outputs.take_slot(loaded.engine, call.id, size, stream)
            slot.address, slot.allocation = slot.memory._block.address, slot.memory._block.id
        writes = (slot.allocation,)
        given = [
            (self.slots.place_of(tensor, value.shape), value)
            for tensor in self.slots.state.supplied
            if (value := slot.initial.get(tensor.input)) is not None and value.nbytes
        ]
        if on_host := [(place, x) for place, x in given if isinstance(x, np.ndarray)]:
            host = self._initial.reserve(size)
            host.bytes[:size] = 0
            for (offset, pitch, width, pieces), x in on_host:
                target = np.ndarray((pieces, width), np.uint8, host.bytes, offset, (pitch, 1))
                target[...] = x.reshape(-1).view(np.uint8).reshape(pieces, width)
            stream.submit("copy", (*writes, host.id), writes).copy_in(slot.address, host.host, size)
            stream.synchronize()  # Another row of the batch may need the same pinned memory.
        else:
            stream.submit("copy", writes, writes).fill(slot.address, bytes(4), size // 4)
        if on_device := [(place, x) for place, x in given if isinstance(x, Borrowed)]:
            sources = {x.allocation for _, x in on_device} - {0}
            produced = (-call.id,) if call.producers else ()
            raw = stream.submit("copy", (*writes, *sources, *produced), writes)
            for (offset, pitch, width, pieces), tensor in on_device:
                if pitch == width:
                    raw.copy(slot.address + offset, tensor.address, tensor.nbytes)
                else:
                    raw.copy_rows(
                        slot.address + offset, pitch, tensor.address, width, width, pieces
                    )
        if ones := self.slots.ones():
            offset, one, count = ones
            stream.submit("copy", writes, writes).fill(slot.address + offset, one, count)
        self._device.journal.emit(SlotCleared(loaded.engine, slot.sequence, slot.allocation))

    def before_writing(self, job: Job) -> None:
        """Call this before the work that writes the job's slots is submitted."""
        if self.slots.overwrites or job.steps > 1:
            _make_final(job)

    def end(self, job: Job, route: StateRoute) -> None:
        """The job is over, and its steps have taken effect."""
        if not job.slots:
            return
        _make_final(job)
        calls = [(call, call.slot) for call, _, _ in job.parts if call.slot]
        if job.steps == 1:
            self._record(calls, range(1))
        # A row that its sequence left early has been a spare one since.
        ready = [(s.sequence, c.step + c.taken if c.taken == job.steps else 0) for c, s in calls]
        self._ready = {route: ready}

    def record(self, job: Job, steps: range) -> None:
        """These of its steps, which count from 0, have taken effect."""
        self._record([(call, call.slot) for call, _, _ in job.parts if call.slot], steps)

    def _record(self, calls: list[tuple[Call, Slot]], steps: range) -> None:
        engine, emit, until = self._loaded.engine, self._device.journal.emit, 0
        for done in steps:
            if done >= until:  # Some may have left their rows.
                rows = [
                    (s.sequence, s.allocation, c.step, c.taken) for c, s in calls if c.taken > done
                ]
                sequences, slots, first, taken = zip(*rows, strict=True)
                until = min(taken)
            emit(Stepped(engine, sequences, slots, (*map(done.__add__, first),) if done else first))

    def close(self) -> None:
        self._ready = {}
        self.batch.close()
        self._initial.close()


def _make_final(job: Job) -> None:
    if not job.final:
        job.final = True
        for call, _, _ in job.parts:
            if call.slot is not None:
                call.slot.written = call.step


def blank(stream: RecordedStream, slots: SlotLayout, layout: Layout, batch: Block) -> None:
    """Give a batch a state of zeros, all of whose positions are real."""
    assert layout.state is not None
    raw, mask = stream.submit("copy", (batch.id,), (batch.id,)), slots.state.mask
    if layout.state.size:
        raw.fill(batch.address, bytes(1), layout.state.size)
    for each in layout.state.slots:
        if mask and each.name == mask.input and each.size:
            one = np.ones((), each.dtype).tobytes()
            raw.fill(batch.address + each.offset, one, each.size // len(one))
