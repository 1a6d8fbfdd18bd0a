"""The table by which a batch's rows are gathered and scattered, and the moves that read it.

In pinned memory come four readings of the GPU's clock, and then the columns: those of the state,
those of the inputs and those of the outputs. A tensor has a column of addresses and, if it can be
padded, a column of lengths. Every job writes every entry, so none can be left from an earlier one.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trt_async.backends.base import Stream
from trt_async.backends.moves import LARGEST_ROW, Move
from trt_async.errors import InferenceError
from trt_async.events import Shape
from trt_async.execution.contexts import Loaded, Result
from trt_async.execution.pool import Lease
from trt_async.owners.allocator import Block
from trt_async.sequences.slots import COLUMNS
from trt_async.tensors.layout import Layout, Packing, Slot

#: Bytes. Rows of this size go by the GPU's copy engines, which are faster for them than a kernel.
BY_COPY = 1 << 20

_CLOCK = struct.Struct("4q")


class Port(Struct, frozen=True):
    """One tensor of a batch, in the lane's memory."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    address: int
    allocation: int
    staged_at: int  # Its offset in the lane's pinned memory, for rows that have no other address.
    joined: bool  # Its first axis is the batch. Otherwise all of it is one row.
    row_size: int
    axis: int | None  # The one axis on which a row can be shorter than the batch.
    column: int  # That of its addresses, or 0 if its rows go by the copy engines.

    def move(self, fill: float | None = None) -> Move:
        shape, axis = (
            self.shape[self.joined :],
            None if self.axis is None else self.axis - self.joined,
        )
        inner, positions = (1, 1) if axis is None else (math.prod(shape[:axis]), shape[axis])
        width = self.row_size // (inner * positions)
        if self.row_size >= LARGEST_ROW:
            raise InferenceError(f"a padded row of {self.name!r} must be under 2 GiB")
        element = np.array(fill or 0).astype(self.dtype).tobytes()
        return Move(
            fill is not None,
            *(1, inner, positions, width),
            *(self.address, self.row_size, 0, positions * width, width),
            address_column=self.column,
            length_column=0 if axis is None else self.column + 1,
            length=1 if axis is None else 0,
            fill=int.from_bytes(element * (8 // len(element)), "little", signed=True),
        )


def table_size(loaded: Loaded, layout: Layout) -> int:
    signature = loaded.model.signature
    columns = len(COLUMNS) + 2 * (len(signature.inputs) + len(signature.outputs))
    return _CLOCK.size + 8 * columns * layout.rows


class Table:
    """For one layout, in particular buffers of a lane. ``state`` has the moves into its batch."""

    def __init__(
        self, loaded: Loaded, layout: Layout, memory: Lease, inputs: Block, state: Sequence[Move]
    ) -> None:
        assert table_size(loaded, layout) <= memory.size
        self.layout = layout
        self.block = memory.id
        self._loaded = loaded
        self._clock = memory.address
        self._bytes = memory.bytes.data
        self._columns = len(COLUMNS) if state else 0
        lengths, self._inward = loaded.lengths, list(state)
        self.inputs: list[tuple[int, Port]] = []  # With their places among a call's tensors.
        for index, slot in enumerate(layout.inputs.slots):
            if slot.size:
                axes = [lengths.axis] if lengths and slot.name in lengths.fill else []
                address, joined = inputs.address + slot.offset, slot.name in layout.joined
                port = self._port(slot, address, inputs.id, layout.batched and joined, axes)
                self.inputs.append((index, port))
                self._add(port, self._inward, lengths.fill.get(slot.name, 0) if lengths else 0)
        self._input_entries = struct.Struct(f"{self._columns * layout.rows}q")

    def end_at(self, results: Mapping[str, Result]) -> None:
        """Say where the model leaves its outputs."""
        layout, lengths, specs = (
            self.layout,
            self._loaded.lengths,
            self._loaded.model.signature.outputs,
        )
        slots = self._loaded.slot_layout if layout.state else None
        state = {tensor.output for tensor in slots.state.tensors} if slots else ()
        self.packing = Packing((specs[n], results[n].shape) for n in specs if n not in state)
        self.outputs: list[Port] = []
        self._outward: list[Move] = []
        first = self._columns
        for slot in self.packing.slots:
            if layout.batched and slot.shape[:1] != (layout.rows,):  # The load tried few shapes.
                raise InferenceError(
                    f"output {slot.name!r} has the shape {slot.shape} for a batch of "
                    f"{layout.rows} rows"
                )
            axes = [stride.axis for stride in lengths.strides.get(slot.name, ())] if lengths else []
            _, allocation, address = results[slot.name]
            self.outputs.append(port := self._port(slot, address, allocation, layout.batched, axes))
            self._add(port, self._outward, None)
        self._output_entries = struct.Struct(f"{(self._columns - first) * layout.rows}q")

    def _port(
        self, slot: Slot, address: int, allocation: int, joined: bool, axes: list[int]
    ) -> Port:
        size = slot.size // self.layout.rows if joined else slot.size
        axis = axes[0] if len(axes) == 1 else None
        column = self._columns + 1 if size > 0 and (axis is not None or size < BY_COPY) else 0
        return Port(*slot[:3], address, allocation, slot.offset, joined, size, axis, column)

    def _add(self, port: Port, moves: list[Move], fill: float | None) -> None:
        if port.column:
            moves.append(port.move(fill))
            self._columns += 1 if port.axis is None else 2

    # The host's side. No kernel that reads these entries may be queued.

    def write_inputs(self, entries: list[int]) -> None:
        self._input_entries.pack_into(self._bytes, _CLOCK.size, *entries)

    def write_state(self, entries: list[int]) -> None:
        struct.pack_into(f"{len(entries)}q", self._bytes, _CLOCK.size, *entries)

    def write_lengths(self, port: Port, address: int, pieces: list[NDArray[Any]]) -> int:
        """Write the entries of an input whose pieces lie end to end. Return their size."""
        assert port.axis is not None
        axis, rows, longest = port.axis, self.layout.rows, port.shape[port.axis]
        lengths = [piece.shape[axis] for piece in pieces]
        if port.joined and sum(counts := list(map(len, pieces))) != len(pieces):
            lengths = np.repeat(lengths, counts).tolist()
        if max(lengths) > longest:
            raise InferenceError(f"input {port.name!r} has changed its shape since it came")
        unit = port.row_size // longest
        *addresses, end = accumulate([unit * length for length in lengths], initial=address)
        spare = rows - len(lengths)
        addresses += [addresses[-1] if port.joined else 0] * spare
        offset = _CLOCK.size + 8 * rows * (port.column - 1)
        entries = addresses + lengths + lengths[-1:] * spare
        struct.pack_into(f"{2 * rows}q", self._bytes, offset, *entries)
        return end - address

    def write_outputs(self, entries: list[int]) -> None:
        self._output_entries.pack_into(
            self._bytes, _CLOCK.size + self._input_entries.size, *entries
        )

    @property
    def address(self) -> int:
        """Where the GPU finds the entries."""
        return self._clock + _CLOCK.size

    @property
    def size(self) -> int:
        return 8 * self._columns * self.layout.rows

    def clear(self) -> None:
        """Have every row skipped, for a run that is nobody's."""
        self.restore(bytes(self.size))

    def save(self) -> bytes:
        return self._bytes[_CLOCK.size :][: self.size].tobytes()

    def restore(self, entries: bytes) -> None:
        self._bytes[_CLOCK.size : _CLOCK.size + len(entries)] = entries

    def read_clock(self) -> tuple[int, ...]:
        """The GPU's nanoseconds before and after the gather, and before and after the scatter."""
        return _CLOCK.unpack_from(self._bytes)

    # The GPU's side

    def gather(self, raw: Stream) -> None:
        raw.move(self._inward, self.address, self.layout.rows, self._clock)

    def scatter(self, raw: Stream, state: Sequence[Move] = (), *, outputs: bool = True) -> None:
        moves = [*state, *self._outward] if outputs else state
        raw.move(moves, self.address, self.layout.rows, self._clock + 16)

    def mark_end(self, raw: Stream) -> None:
        """Take the last reading again, after copies that follow the scatter."""
        raw.write_time(self._clock + 24)
