"""The tables of a job's later steps, for sequences that generate.

Each step is one more launch of the same graph, with a table of its own. There, the address of an
input that is fed back is that of the output which the launch before wrote. So the host has no part
in a step, and no kernel is special to it. The graph reads its table from one place, to which the
stream copies each launch's in turn.

The tables, positions and outputs lie in a ring in pinned memory, with room for two bursts
(``bursts.py``). The host writes a burst's half only once the GPU has finished the burst before
last, which is the only other that reads those tables and positions.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.moves import Move
from trt_async.execution.job import Job
from trt_async.execution.pool import Lease
from trt_async.execution.table import Port, Table
from trt_async.scheduling.steps import LATER_BYTES, MOST_STEPS, burst_of
from trt_async.sequences.slots import COLUMNS, SlotLayout
from trt_async.tensors.call import Call, Feedback
from trt_async.tensors.layout import ALIGNMENT

_HEADER = ALIGNMENT  # The memory begins with its own address, and the clock of the tables' copies.

Entries = NDArray[np.int64]
Outputs = dict[str, NDArray[Any]]


class _Feed(NamedTuple):
    """What the calls of most batches all have in common."""

    counting: str | None
    fed: tuple[tuple[str, str], ...]
    wanted: tuple[str, ...]


class Plan(NamedTuple):
    """What a job needs in order to take several steps."""

    rows: dict[_Feed, list[int]]
    counting: list[Port]  # Its inputs of positions.
    wanted: list[Port]  # The outputs that any of its calls wants.
    window: int  # The most steps that a call may be ahead of its reader.
    burst: int  # The steps that are queued at a time.
    size: int  # Of its ring.


def plan_for(job: Job, table: Table) -> Plan | None:
    """None if the table cannot feed its steps."""
    calls = [call for call, _, _ in job.parts]
    inputs = {port.name: port for _, port in table.inputs}
    outputs = {port.name: port for port in table.outputs}
    alike = _alike(calls)
    names = {name for feed in alike for name in feed.wanted}
    wanted = [port for name, port in outputs.items() if name in names]
    if not all(port.column for port in (*inputs.values(), *wanted)):
        return None
    if not all(_can_feed(feed, inputs, outputs, job) for feed in alike):
        return None
    counting = [port for name, port in inputs.items() if any(name == f.counting for f in alike)]
    ports = [*counting, *wanted]
    each = table.size + len(calls) * sum(port.row_size for port in ports)
    if each > LATER_BYTES:
        return None
    window = 2 * min(MOST_STEPS, 1 + LATER_BYTES // each)
    burst = min(burst_of(job.layout, len(calls)), window // 4)  # Two are queued, and two are read.
    size = _HEADER + 2 * burst * each + (len(ports) + 1) * ALIGNMENT
    return Plan(alike, counting, wanted, window, burst, size)


def feedback_of(call: Call) -> Feedback:
    assert call.feedback is not None
    return call.feedback


def _alike(calls: list[Call]) -> dict[_Feed, list[int]]:
    rows: dict[tuple[Any, ...], list[int]] = {}
    for row, call in enumerate(calls):
        feedback = feedback_of(call)
        key = feedback.positions, tuple(feedback.outputs.items()), tuple(call.form.placement)
        rows.setdefault(key, []).append(row)
    return {_Feed(*key): each for key, each in rows.items()}


def _can_feed(feed: _Feed, inputs: dict[str, Port], outputs: dict[str, Port], job: Job) -> bool:
    """Whether a call's later steps have the shapes of its first, and change only its own row."""
    fed, counting = dict(feed.fed), feed.counting
    for name in (*fed, *([counting] if counting else [])):
        if (port := inputs.get(name)) is None or port.joined != job.layout.batched:
            return False
        source = outputs[fed[name]] if name in fed else port
        is_one_value = source.row_size == port.row_size == port.dtype.itemsize
        if not (source.shape == port.shape or is_one_value):
            return False
    return True


@functools.lru_cache(64)
def _copies(table: int, size: int, places: int) -> tuple[Move, ...]:
    """For each place of a ring, the move of its table to where the graph reads that."""
    copy = Move(True, 1, 1, 1, size, table, size, address_column=1, length=1)
    return tuple(copy._replace(offset=_HEADER + place * size) for place in range(places))


class _Area(NamedTuple):
    """Pinned memory for one tensor, with a value for each place of the ring and each call."""

    values: NDArray[Any]
    addresses: Entries


class Ring:
    """A job's steps count from 0. That one has the table's own entries, and no place here."""

    def __init__(
        self, job: Job, plan: Plan, table: Table, slots: SlotLayout, memory: Lease
    ) -> None:
        self._calls = calls = [call for call, _, _ in job.parts]
        self._slots, self._places, self._table = slots, 2 * plan.burst, table
        self._added: int = job.layout.added  # type: ignore[attr-defined]
        self._first = first = np.frombuffer(table.save(), np.int64).reshape(-1, job.layout.rows)
        self._tables = np.ndarray((self._places, *first.shape), np.int64, memory.bytes, _HEADER)
        np.ndarray((), np.int64, memory.bytes)[...] = memory.address
        areas, end = [], _HEADER + self._tables.nbytes
        places = np.arange(self._places * len(calls)).reshape(self._places, -1)
        for port in (*plan.counting, *plan.wanted):
            start = end + -end % ALIGNMENT
            own = (1, *port.shape[1:]) if port.joined else port.shape
            values = np.ndarray((*places.shape, *own), port.dtype, memory.bytes, start)
            areas.append(
                (port.name, _Area(values, memory.address + start + places * port.row_size))
            )
            end = start + values.nbytes
        self._positions = dict(areas[: len(plan.counting)])
        self._outputs = dict(areas[len(plan.counting) :])
        self._counted = {name: self._counting(name) for name in self._positions}
        self._written = [port.column - 1 for port in plan.wanted]
        # The columns in which a spare row has entries.
        self._by_row = np.ones((len(first), 1), bool)
        self._by_row[[port.column - 1 for _, port in table.inputs if not port.joined]] = False
        self._addressed = self._address(plan)

    def _counting(self, name: str) -> tuple[Entries, Entries]:
        """Each call's positions at step 0, and by how much they move on."""
        first, strides = np.zeros((2, *self._positions[name].values.shape[1:]), np.int64)
        for row, call in enumerate(self._calls):
            if (feedback := feedback_of(call)).positions == name:
                first[row], strides[row] = feedback.first, feedback.stride
        return first, strides

    def _address(self, plan: Plan) -> Entries:
        """The table for each place, but for its state. Last comes that for step 1, whose inputs are
        wherever step 0 left its outputs."""
        inputs = {port.name: port.column - 1 for _, port in self._table.inputs}
        outputs = {port.name: port.column - 1 for port in plan.wanted}
        tables = np.repeat(self._first[None], self._places + 1, 0)
        own = np.arange(self._places + 1) % self._places
        for (counting, fed, wanted), listed in plan.rows.items():
            rows = np.array(listed)
            for name in wanted:
                tables[:, outputs[name], rows] = self._outputs[name].addresses[own[:, None], rows]
            for name, output in fed:
                before = self._outputs[output].addresses[own[:, None] - 1, rows]
                before[-1] = self._first[outputs[output], rows]
                tables[:, inputs[name], rows] = before
            if counting is not None:
                addresses = self._positions[counting].addresses
                tables[:, inputs[counting], rows] = addresses[own[:, None], rows]
        return tables

    def _span(self, steps: range) -> slice:
        first = (steps.start - 1) % self._places
        assert first + len(steps) <= self._places
        return slice(first, first + len(steps))

    def write(self, steps: range, taken: list[int]) -> tuple[Move, ...]:
        """Write the tables of a burst, given how many steps each call takes in all. Return the
        move that puts each in its place."""
        span, done = self._span(steps), np.arange(steps.start, steps.stop)
        tables = self._tables[span]
        tables[...] = self._addressed[span]
        if steps.start == 1:
            tables[0] = self._addressed[-1]
        for name, (first, strides) in self._counted.items():
            self._positions[name].values[span] = first + np.multiply.outer(done, strides)
        left = np.array(taken + [0] * (tables.shape[2] - len(taken))) - done[:, None]
        state = tables.swapaxes(0, 1)[: len(COLUMNS)]
        self._slots.advance(state, done[:, None], self._added, staying=left > 1)
        if left[-1].min() <= 0:  # A spare row repeats a real one, and writes nothing.
            spare = tables[:, :, left[-1].argmax()].copy()
            like: Any = spare.T[: len(COLUMNS)]
            columns = self._slots.spare_row(like.copy(), resident=self._slots.spare_rows_keep)
            for index, column in enumerate(columns):
                like[index] = column
            spare[:, self._written] = 0
            np.copyto(tables, spare[:, :, None], where=(left <= 0)[:, None] & self._by_row)
        return _copies(self._table.address, self._table.size, self._places)[span]

    def read(self, row: int, steps: range) -> list[Outputs]:
        """Copies of a call's outputs, for some steps of one burst."""
        span = self._span(steps)
        given: list[Outputs] = [{} for _ in steps]
        for name in self._calls[row].form.placement:
            values = self._outputs[name].values[span, row].copy()
            for index, outputs in enumerate(given):
                outputs[name] = values[index, ...]
        return given

    def inputs_after(self, row: int, last: Outputs) -> tuple[list[Any], Feedback]:
        """For the step after all that a call has taken, of which the last gave these outputs."""
        call = self._calls[row]
        tensors, feedback = call.tensors.copy(), feedback_of(call)
        for index, port in self._table.inputs:
            if output := feedback.outputs.get(port.name):
                tensors[index] = last[output].reshape(tensors[index].shape).copy()
            elif port.name == feedback.positions:
                first, strides = self._counted[port.name]
                positions = first[row] + call.taken * strides[row]
                tensors[index] = np.asarray(positions).astype(port.dtype)
                feedback = feedback._replace(first=tensors[index])
        return tensors, feedback
