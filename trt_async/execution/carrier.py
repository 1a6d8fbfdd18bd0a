"""Carries state between the slots of sequences and a lane's batch.

The model never sees a slot. So a capture, a warm-up or a spare row, for which the table of rows
names no slot to write, cannot touch live state, and a sequence can take each step on any lane.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.base import HostMemory, Stream
from trt_async.backends.slot_copies import COLUMNS, SlotCopy
from trt_async.errors import InferenceError
from trt_async.events import SlotCleared, Stepped
from trt_async.execution.buffers import Growing, on_device, pinned
from trt_async.execution.contexts import Loaded, Result
from trt_async.execution.device import Device
from trt_async.execution.job import Job
from trt_async.execution.streams import RecordedStream
from trt_async.owners.allocator import Block
from trt_async.tensors.call import Call
from trt_async.tensors.device_array import DeviceArray
from trt_async.tensors.layout import Layout
from trt_async.tensors.slots import SlotLayout
from trt_async.tensors.steps import StepLayout

_FIELDS = len(SlotCopy._fields)


class Slot:
    """One sequence's state. Its memory goes back to the pool with the last reference to it."""

    __slots__ = ("address", "allocation", "initial", "memory", "sequence", "written")

    def __init__(self, sequence: int, initial: Mapping[str, NDArray[Any]]) -> None:
        self.sequence = sequence
        self.initial = initial
        self.memory: DeviceArray | None = None  # Its first step takes this.
        self.address = self.allocation = 0
        self.written = 0  # The latest step that cannot be taken back.


class Route:
    """The copies for one layout, in particular buffers of a lane."""

    def __init__(
        self, slots: SlotLayout, layout: StepLayout, batch: Block, host: HostMemory, tables: Block
    ) -> None:
        self.layout = layout
        self.batch = batch
        self.allocations = (batch.id, tables.id)
        self._slots = slots
        self._host = host
        self._tables = tables
        supplied, addresses = slots.state.supplied, layout.state.addresses(batch.address)
        self._inward = [
            slots.inward(t, layout.shapes[t.input], addresses[t.input], layout.past, layout.added)
            for t in supplied
        ]
        self._outward: list[SlotCopy] = []
        self._copies = np.array(self._inward, np.int64)
        self._rows_at = 2 * self._copies.nbytes
        self._size = self._rows_at + layout.rows * COLUMNS * 8
        self._host_copies = np.ndarray((2 * len(supplied), _FIELDS), np.int64, host.array)
        self.rows = np.ndarray((layout.rows, COLUMNS), np.int64, host.array, self._rows_at)

    def end_at(self, results: Mapping[str, Result]) -> None:
        """Say where the model leaves its outputs."""
        layout = self.layout
        for tensor in self._slots.state.tensors:
            shape, _, address = results[tensor.output]
            expected = tensor.shape_for(layout.rows, layout.past + layout.added)
            if shape != expected:
                raise InferenceError(
                    f"output {tensor.output!r} has the shape {shape} for this step, but as the "
                    f"next {tensor.input!r} it should have {expected}"
                )
            self._outward.append(self._slots.outward(tensor, shape, address, layout.past))
        self._copies = np.array(self._inward + self._outward, np.int64)
        self.write_copies()

    def write_copies(self) -> None:
        self._host_copies[: len(self._copies)] = self._copies

    def upload(self, raw: Stream) -> None:
        raw.copy_in(self._tables.address, self._host, 0, self._size)

    def gather(self, raw: Stream) -> None:
        self.upload(raw)
        self._launch(raw, 0, self._inward)

    def scatter(self, raw: Stream) -> None:
        self._launch(raw, len(self._inward), self._outward)

    def _launch(self, raw: Stream, first: int, copies: list[SlotCopy]) -> None:
        if units := max(copy.units for copy in copies):
            start = self._tables.address
            rows = (start + self._rows_at, self.layout.rows)
            raw.copy_slots(*rows, start + first * _FIELDS * 8, len(copies), units)


class Carrier:
    def __init__(self, device: Device, loaded: Loaded, stream: RecordedStream) -> None:
        assert loaded.slot_layout is not None
        self._device = device
        self._loaded = loaded
        self._slots = loaded.slot_layout
        self.batch = on_device(device, "state", stream.handle)
        self._tables = on_device(device, "state tables", stream.handle)
        self._host: Growing[HostMemory] = pinned(device)
        self._initial: Growing[HostMemory] = pinned(device)
        #: The route of the last job, if that went well, and the sequence and step that each of its
        #: rows is now ready for. A cache that comes back to the same row need not be copied in.
        self._last: tuple[Route, list[tuple[int, int]]] | None = None

    def route(self, layout: Layout, *, bake: bool = False) -> Route:
        """The lane must be idle. With ``bake``, its buffers stay where they are."""
        assert isinstance(layout, StepLayout)
        self._last = None
        size = 8 * (2 * len(self._slots.state.supplied) * _FIELDS + layout.rows * COLUMNS)
        batch = self.batch.reserve(layout.state.size, bake=bake)
        host, tables = self._host.reserve(size, bake=bake), self._tables.reserve(size, bake=bake)
        return Route(self._slots, layout, batch, host, tables)

    def begin(self, job: Job, route: Route) -> None:
        """Fill in the tables for a job, and make a slot for each first step. That alone waits."""
        slots, last, self._last = self._slots, self._last, None
        if job.parts[0][0].slot is None:
            self.begin_trial(job.stream, route)
            return
        same = last is not None and last[0] is route
        ready = last[1] if last and same else []
        rows = []
        for index, (call, _, _) in enumerate(job.parts):
            slot, step = call.slot, call.step
            if step == 1:
                self._clear(call, job.stream)
            resident = index < len(ready) and ready[index] == (slot.sequence, step)
            rows.append(slots.row(slot.address, step, call.position, resident=resident))
        spare = slots.spare_row(rows[-1], resident=same and slots.spare_rows_keep)
        route.rows[: len(rows)], route.rows[len(rows) :] = rows, spare
        if not same:
            route.write_copies()
        job.route, job.slots = route, tuple([call.slot.allocation for call, _, _ in job.parts])

    def begin_trial(self, stream: RecordedStream, route: Route) -> None:
        """For a run that belongs to no sequence."""
        route.rows[...] = 0
        route.write_copies()
        blank(stream, self._slots, route.layout, route.batch)

    def _allocate(self, call: Call, stream: RecordedStream) -> Slot:
        slot: Slot = call.slot
        loaded, size = self._loaded, self._slots.size
        if slot.memory is None:  # It has some if this step has been tried before.
            slot.memory = self._device.outputs.take_slot(loaded.engine, call.id, size, stream)
            slot.address, slot.allocation = slot.memory._block.address, slot.memory._block.id
        return slot

    def _clear(self, call: Call, stream: RecordedStream) -> None:
        slot, loaded, size = self._allocate(call, stream), self._loaded, self._slots.size
        host = self._initial.reserve(size) if slot.initial else None
        raw = stream.submit("copy", (slot.allocation,), (slot.allocation,))
        if host is None:
            raw.fill(slot.address, bytes(4), size // 4)
        else:
            host.array[:size] = 0
            self._slots.write(host.array, slot.initial)
            raw.copy_in(slot.address, host, 0, size)
            stream.synchronize()  # Another row of the batch may need the same pinned memory.
        if ones := self._slots.ones():
            offset, one, count = ones
            raw = stream.submit("copy", (slot.allocation,), (slot.allocation,))
            raw.fill(slot.address + offset, one, count)
        self._device.journal.emit(SlotCleared(loaded.engine, slot.sequence, slot.allocation))

    def before_writing(self, job: Job) -> None:
        """Call this before the work that writes the job's slots is submitted."""
        if self._slots.overwrites:
            _make_final(job)

    def end(self, job: Job) -> None:
        """The job is over, and its steps have taken effect. A second call does nothing."""
        route, job.route = job.route, None
        if route is not None:
            _make_final(job)
            sequences = tuple([call.slot.sequence for call, _, _ in job.parts])
            steps = tuple([call.step for call, _, _ in job.parts])
            self._device.journal.emit(Stepped(self._loaded.engine, sequences, job.slots, steps))
            self._last = route, [(s, step + 1) for s, step in zip(sequences, steps, strict=True)]

    # Around a plain enqueue. A graph has these copies in it.

    def gather(self, job: Job, route: Route) -> None:
        self.begin(job, route)
        route.gather(job.stream.submit("copy", route.allocations + job.slots, route.allocations))

    def scatter(self, job: Job, route: Route, results: Mapping[str, Result]) -> None:
        """Call this last, when the stream is idle and nothing else can fail."""
        route.end_at(results)
        sources = {results[tensor.output].allocation for tensor in self._slots.state.tensors} - {0}
        self.before_writing(job)
        writes = route.allocations + job.slots
        raw = job.stream.submit("copy", tuple({*sources, *writes}), writes)
        route.upload(raw)
        route.scatter(raw)
        job.stream.synchronize()
        self.end(job)

    def close(self) -> None:
        self._last = None
        for buffer in (self.batch, self._tables, self._host, self._initial):
            buffer.close()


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
