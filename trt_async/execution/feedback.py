"""Queues the later steps of sequences that generate, behind a job's first.

Each is one more launch of the same graph, with a table of its own. There, the address of an input
that is fed back is that of the output which the launch before wrote. So the host has no part in a
step, and no kernel is special to it. The graph reads its table from one place, to which the stream
copies each launch's in turn.

Nobody knows yet at which step a sequence stops, so it takes them all. Its reader drops the rest.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.moves import Move
from trt_async.execution.buffers import Growing
from trt_async.execution.capture import Replay
from trt_async.execution.job import Job
from trt_async.execution.pool import Lease
from trt_async.execution.state import StateBatch
from trt_async.execution.streams import Allocations
from trt_async.execution.table import Port, Table
from trt_async.scheduling.steps import LATER_BYTES
from trt_async.sequences.slots import COLUMNS
from trt_async.tensors.call import Call
from trt_async.tensors.layout import ALIGNMENT

_HEADER = ALIGNMENT  # The memory begins with its own address, and the clock of the tables' copies.


class _Area(NamedTuple):
    """Pinned memory for one tensor, with a value for each row and each later step."""

    values: NDArray[Any]
    addresses: NDArray[np.int64]


class LaterSteps:
    def __init__(self, memory: Growing[Lease]) -> None:
        self._memory = memory
        self._counting: list[Port] = []  # The present job's inputs of positions.
        self._wanted: list[Port] = []  # The outputs that any of its calls wants.
        self._outputs: dict[str, _Area] = {}

    def prepare(self, job: Job, table: Table, *, may_pin: bool) -> bool:
        """Cut the job to the steps that the table can feed. False if memory has to be pinned."""
        calls = [call for call, _, _ in job.parts]
        inputs = {port.name: port for _, port in table.inputs}
        outputs = {port.name: port for port in table.outputs}
        counting = {call.feedback.positions for call in calls if call.feedback}
        wanted = {name for call in calls for name in call.form.placement}
        self._counting = [port for name, port in inputs.items() if name in counting]
        self._wanted = [port for name, port in outputs.items() if name in wanted]
        ports = [*self._counting, *self._wanted]
        each = table.size + len(calls) * sum(port.row_size for port in ports)
        job.steps = min(job.steps, 1 + LATER_BYTES // each)
        by_table = all(port.column for port in (*inputs.values(), *self._wanted))
        if not (by_table and all(_can_feed(call, inputs, outputs, job) for call in calls)):
            job.steps = 1
        if job.steps == 1:
            return True
        size = _HEADER + (job.steps - 1) * each + (len(ports) + 1) * ALIGNMENT
        if size > self._memory.size and not may_pin:
            return False
        self._memory.reserve(size)
        return True

    def launch(
        self, job: Job, replay: Replay, state: StateBatch, uses: Allocations, writes: Allocations
    ) -> None:
        """The first step has been launched, so the GPU works while these are written."""
        memory, table, route = self._memory.current, replay.transfers.table, replay.state
        assert memory is not None
        assert route is not None
        first = np.frombuffer(table.save(), np.int64).reshape(-1, job.layout.rows)
        tables = np.ndarray((job.steps - 1, *first.shape), np.int64, memory.bytes, _HEADER)
        tables[...] = first
        taken = [call.taken for call, _, _ in job.parts]
        leader = taken.index(job.steps)
        self._address(job, table, memory, first, tables)
        joined = [port.column - 1 for _, port in table.inputs if port.joined]
        for row, steps in enumerate(taken + [1] * (job.layout.rows - len(taken))):
            if steps < job.steps:  # A spare row repeats a real one, and writes nothing.
                tables[steps - 1 :, joined, row] = tables[steps - 1 :, joined, leader]
                tables[steps - 1 :, [port.column - 1 for port in self._wanted], row] = 0

        np.ndarray((), np.int64, memory.bytes)[...] = memory.address
        stream, both, size = job.stream, (memory.id, table.block), table.size
        uses, writes = (*uses, memory.id), (*writes, memory.id)
        copy = Move(True, 1, 1, 1, size, table.address, size, address_column=1, length=1)
        for index, entries in enumerate(tables):
            entries[: len(COLUMNS)].T[...] = state.later_rows(job, route, index + 1, leader)
            moves = [copy._replace(offset=_HEADER + index * size)]
            stream.submit("copy", both, both).move(moves, memory.address, 1, memory.address + 8)
            stream.submit("replay", uses, writes).launch(replay.graph)

    def _address(
        self,
        job: Job,
        table: Table,
        memory: Lease,
        first: NDArray[np.int64],
        tables: NDArray[np.int64],
    ) -> None:
        """Give each call's outputs a place for every step, and its inputs their addresses."""
        shape, end, areas = (len(job.parts), len(tables)), _HEADER + tables.nbytes, []
        for port in (*self._counting, *self._wanted):
            start = end + -end % ALIGNMENT
            own = (1, *port.shape[1:]) if port.joined else port.shape
            values = np.ndarray((*shape, *own), port.dtype, memory.bytes, start)
            places = np.arange(shape[0] * shape[1]).reshape(shape)
            areas.append(
                (port.name, _Area(values, memory.address + start + places * port.row_size))
            )
            end = start + values.nbytes
        positions = dict(areas[: len(self._counting)])
        self._outputs = dict(areas[len(self._counting) :])
        inputs = {port.name: port.column - 1 for _, port in table.inputs}
        outputs = {port.name: port.column - 1 for port in self._wanted}
        counts = np.arange(1, job.steps)
        for row, (call, _, _) in enumerate(job.parts):
            assert call.feedback is not None
            for name in call.form.placement:
                tables[:, outputs[name], row] = self._outputs[name].addresses[row]
            for name, output in call.feedback.outputs.items():
                column = inputs[name]
                tables[0, column, row] = first[outputs[output], row]
                tables[1:, column, row] = tables[:-1, outputs[output], row]
            if (counting := call.feedback.positions) is not None:
                values, addresses = positions[counting]
                values[row] = np.add.outer(counts * call.feedback.stride, call.feedback.first)
                tables[:, inputs[counting], row] = addresses[row]

    def collect(self, job: Job) -> None:
        outputs, self._outputs = self._outputs, {}
        for row, (call, _, _) in enumerate(job.parts):
            call.later = {
                name: outputs[name].values[row, : call.taken - 1].copy()
                for name in call.form.placement
            }

    def close(self) -> None:
        self._outputs = {}
        self._memory.close()


def _can_feed(call: Call, inputs: dict[str, Port], outputs: dict[str, Port], job: Job) -> bool:
    """Whether its later steps have the shapes of its first, and change only its own row."""
    assert call.feedback is not None
    fed, counting = call.feedback.outputs, call.feedback.positions
    for name in (*fed, *([counting] if counting else [])):
        if (port := inputs.get(name)) is None or port.joined != job.layout.batched:
            return False
        source = outputs[fed[name]] if name in fed else port
        is_one_value = source.row_size == port.row_size == port.dtype.itemsize
        if not (source.shape == port.shape or is_one_value):
            return False
    return True
