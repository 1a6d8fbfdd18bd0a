"""Gives every row of a job an address that the GPU can reach, and each call its outputs.

A row that is on the device or in pinned memory stays where it is. Any other passes through the
lane's own pinned memory, as do the outputs that are too small to be worth a block of the pool.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.base import Stream
from trt_async.errors import InferenceError
from trt_async.events import Shape
from trt_async.execution.buffers import Growing
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.job import ALLOWANCE, Copy, Job
from trt_async.execution.pool import Lease
from trt_async.execution.table import BY_COPY, Port, Table
from trt_async.tensors import strides
from trt_async.tensors.call import Call
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.layout import Placement

#: Bytes. An output of this size is handed over in a block of the pool, and is not copied.
HANDED_OVER = 128 << 10

# NumPy lets go of the GIL to copy over 500 elements. Beside a busy thread, to get it back takes far
# longer than a small copy does.
_NUMPY_THRESHOLD = 500
_PLANS = 128  # The most that a table keeps.
_IN_ONE_PLACE = (0,)


class Staging(NamedTuple):
    """A lane's pinned memory. No graph points to it, so it can grow when a job needs that."""

    inputs: Growing[Lease]
    outputs: Growing[Lease]


class Plan(NamedTuple):
    """The table for so many rows of small pageable calls, which all want the same outputs.

    Their rows lie end to end in the lane's memory, so only lengths differ from one such batch to
    the next. To work the rest out again would take longer than a small request does.
    """

    entries: bytes
    placement: Placement
    staged_in: Lease
    staged_out: Lease


class Transfers:
    def __init__(self, device: Device, loaded: Loaded, table: Table, staging: Staging) -> None:
        self.table = table
        self._device = device
        self._engine = loaded.engine
        self._lengths = loaded.lengths
        self._staging = staging
        self._staged_out: Lease | None = None
        self._views: dict[str, NDArray[Any]] = {}  # Of the outputs, in that.
        self._plans: dict[int, Plan] = {}  # By the number of rows.
        self._most_rows = 0  # That a call may have, if none of its outputs is to be handed over.

    def repeat(self, job: Job) -> bool:
        """Address a job as an earlier one was, if there has been one like it."""
        parts, staging, total = job.parts, self._staging, 0
        placement, most = parts[0][0].form.placement, self._most_rows
        for call, _, rows in parts:
            if not (
                call.pageable and call.form.placement is placement and rows == call.rows <= most
            ):
                return False
            total += rows
        if (plan := self._plans.get(total)) is None or plan.placement is not placement:
            return False
        entries, _, staged, staged_out = plan
        if staged is not staging.inputs.current or staged_out is not staging.outputs.current:
            return False
        table = self.table
        table.restore(entries)
        for index, port in table.inputs:
            if not port.joined:
                pieces, size = [parts[0][0].tensors[index]], port.row_size
            else:
                pieces, size = [call.tensors[index] for call, _, _ in parts], total * port.row_size
            if port.axis is not None:
                size = table.write_lengths(port, staged.address + port.staged_at, pieces)
            staged.pages.write(port.staged_at, pieces, size)
        job.uses.add(staged.id)
        job.writes.add(staged_out.id)
        return True

    def remember(self, job: Job) -> None:
        """Keep the plan of a job that has just been addressed, if others could repeat it."""
        table, placement = self.table, job.parts[0][0].form.placement
        staged_in, staged_out = self._staging.inputs.current, self._staging.outputs.current
        widest = max([port.row_size for port in table.outputs if port.name in placement], default=0)
        most = min((HANDED_OVER - 1) // max(widest, 1), job.layout.rows)
        if (
            staged_in
            and staged_out
            and staged_out is self._staged_out
            and max(job.layout.inputs.size, widest * job.layout.rows) < BY_COPY
            and not any(placement.values())
            and all(
                call.pageable and call.form.placement is placement and rows == call.rows <= most
                for call, _, rows in job.parts
            )
        ):
            if len(self._plans) >= _PLANS or most != self._most_rows:
                self._plans.clear()
            self._most_rows, total = most, sum([rows for _, _, rows in job.parts])
            self._plans[total] = Plan(table.save(), placement, staged_in, staged_out)

    def is_quick(self, job: Job) -> bool:
        """Whether the inputs need no long copy on this thread, and no memory pinned."""
        size, staged = self.table.layout.inputs.size, self._staging.inputs.current
        if staged is None or size > staged.size:
            return not any(type(x) is np.ndarray for call, _, _ in job.parts for x in call.tensors)
        if size <= ALLOWANCE or size <= job.at_once:
            return True
        is_left = staged.pages.writes_in_background
        copied = sum(
            tensor.nbytes * rows // call.rows
            for call, _, rows in job.parts
            for tensor in call.tensors
            if type(tensor) is np.ndarray and not is_left(tensor)
        )
        return copied <= ALLOWANCE

    # In

    def address_inputs(self, job: Job, entries: list[int]) -> None:
        """Write the table's inputs after these entries, and begin to copy the pageable rows."""
        for index, port in self.table.inputs:
            addresses, lengths = self._address_input(job, index, port)
            spare = range(len(addresses), job.layout.rows)
            if port.column:
                # Spare rows repeat a real one, which the model is known to accept.
                entries += addresses + [addresses[-1] if port.joined else 0] * len(spare)
                entries += lengths + lengths[-1:] * len(spare)
            elif port.joined:
                first, size = port.address, port.row_size
                job.copies_in += [(first + row * size, first, 0, size) for row in spare]
        self.table.write_inputs(entries)

    def _address_input(self, job: Job, index: int, port: Port) -> tuple[list[int], list[int]]:
        """Return each row's address and, if it can be padded, its length."""
        pieces, addresses, lengths = [], list[int](), list[int]()
        axis, joined, staged, cursor = port.axis, port.joined, None, port.staged_at
        for call, first, rows in job.parts if joined else [(job.parts[0][0], 0, 1)]:
            tensor, whole = call.tensors[index], call.rows if joined else 1
            pitch = tensor.nbytes * len(call.offsets) // whole
            if axis is None:
                fits = pitch == port.row_size
            else:
                lengths += [length := tensor.shape[axis]] * rows
                fits = pitch * port.shape[axis] == port.row_size * length and pitch <= port.row_size
            if not fits or first + rows > whole:
                raise InferenceError(f"input {port.name!r} has changed its shape since it came")
            if not pitch:  # Nothing is read from this address, but the row has to be filled.
                address, host = port.address, 0
            elif type(tensor) is np.ndarray:
                staged = staged or self._staging.inputs.reserve(job.layout.inputs.size)
                pieces.append(tensor if rows == whole else tensor[first : first + rows])
                address, host = staged.address + cursor, staged.host + cursor
                cursor += rows * pitch
            else:
                address = tensor.address + first * pitch
                host = tensor.host and tensor.host + first * pitch
                if tensor.allocation:
                    job.uses.add(tensor.allocation)
                else:
                    job.uses.update(call.blocks)
            if not port.column:
                target = port.address + len(addresses) * pitch
                job.copies_in += _copies(target, address, host, rows * pitch, call.offsets)
            if rows == 1:
                addresses.append(address + call.offsets[0])
            else:
                addresses += _spaced(address, pitch, rows, call.offsets)
        if staged:
            job.uses.add(staged.id)
            start, pages = port.staged_at, staged.pages
            if job.layout.inputs.size <= job.at_once:
                pages.write(start, pieces, cursor - start)
            elif write := pages.start_write(start, pieces, cursor - start, staged):
                job.copying.append(write)
        return addresses, lengths

    def wait_for_producers(self, job: Job) -> None:
        whole_device = False
        for call, _, _ in job.parts:
            if producers := call.producers:
                if call.id:  # An example is no request, and its producer is not on record.
                    job.uses.add(-call.id)
                whole_device |= producers.whole_device
                job.heavy &= not producers.marks  # Or others would wait for its producers too.
                for mark in producers.marks:
                    job.stream.follow(mark)
        if whole_device:
            self._device.drain()

    def copy_in(self, job: Job, inputs: int) -> None:
        """Before the gather, queue the copies of whatever it does not cover."""
        raw = job.stream.submit("copy", (inputs, *job.uses), (inputs,))
        for target, source, host, size in job.copies_in:
            if host:
                raw.copy_in(target, host, size)
            else:
                raw.copy(target, source, size)

    # Out

    def address_outputs(self, job: Job, *, may_pin: bool) -> int | None:
        """Write the table's outputs. Return how many bytes the host will have to copy, or None if
        the pool would have had to pin a block."""
        entries: list[int] = []
        staged, size, copied = None, job.layout.rows, 0
        job.kept, job.writes, job.copies_out, job.parts_out = {}, set(), [], []  # Of a first try.
        for port in self.table.outputs:
            name, pitch, axis = port.name, port.row_size, port.axis
            addresses, lengths = list[int](), list[int]()
            for part in job.parts:
                call, _, rows = part
                on_device, offset = call.form.placement.get(name), len(addresses) * pitch
                address, host, step, shape = 0, 0, pitch, port.shape
                places: Sequence[int] = _IN_ONE_PLACE
                if call.targets and (target := self._target(job, call, port)):
                    address, host, places = target.address, target.host, call.offsets
                    step, shape = target.nbytes * call.count // rows, target.shape
                elif on_device or (on_device is False and rows * pitch >= HANDED_OVER):
                    own = self._own_shape(call, port)
                    # A kernel cuts one axis, and the parts of a split call have to take turns.
                    direct = rows == call.rows and (
                        axis is not None or not self._is_cut(call, port)
                    )
                    if direct and 0 not in own:
                        address, host = self._keep(job, call, port, own, may_pin)
                        if not (address or may_pin):
                            return None
                    if address:
                        step, shape = math.prod(own) * port.dtype.itemsize // rows, own
                    elif on_device:
                        job.parts_out.append((port, part, offset))
                if on_device is False and not address:
                    if staged is None and (staged := self._stage_outputs(job, may_pin)) is None:
                        return None
                    at = port.staged_at + offset
                    address, host, copied = (
                        staged.address + at,
                        staged.host + at,
                        copied + rows * pitch,
                    )
                if address and pitch and not port.column:
                    source = port.address + offset
                    job.copies_out += _copies(source, address, host, rows * pitch, places)
                if rows == 1:
                    addresses.append(address + places[0])
                else:
                    addresses += _spaced(address, address and step, rows, places)
                if axis is not None:
                    lengths += [shape[axis]] * rows
            if port.column:
                spare = [0] * (size - len(addresses))
                entries += addresses + spare + (lengths and lengths + spare)
        self.table.write_outputs(entries)
        return copied

    def _target(self, job: Job, call: Call, port: Port) -> Borrowed | None:
        """Where a bundle wants an output, if the output has just the size and type to go there."""
        assert call.targets is not None
        target, own = call.targets.get(port.name), self._own_shape(call, port)
        if port.joined:
            own = (own[0] // call.count, *own[1:])
        if target is None or target.shape != own or target.dtype != port.dtype:
            return None
        if port.axis is None and self._is_cut(call, port):  # A kernel cuts only one axis.
            return None
        job.kept[call, port.name] = target
        job.writes.update(call.blocks)
        return target

    def _stage_outputs(self, job: Job, may_pin: bool) -> Lease | None:
        size, outputs = self.table.packing.size, self._staging.outputs
        if not (may_pin or 0 < outputs.size >= size):
            return None
        if (staged := outputs.reserve(size)) is not self._staged_out:
            self._staged_out = staged
            self._views = {
                port.name: np.ndarray(port.shape, port.dtype, staged.bytes, port.staged_at)
                for port in self.table.outputs
            }
        job.writes.add(staged.id)
        return staged

    def _keep(
        self, job: Job, call: Call, port: Port, shape: Shape, may_pin: bool
    ) -> tuple[int, int]:
        """Make an array that the GPU writes in place. Return its address there and on the host."""
        name, dtype = port.name, port.dtype
        if call.form.placement[name]:
            array = self._device.outputs.take(self._engine, call.id, name, dtype, shape, job.stream)
            job.kept[call, name] = array
            job.writes.add(array._block.id)
            return array._block.address, 0
        size = math.prod(shape) * dtype.itemsize
        if (lease := self._device.pool.lease(size, "output", may_pin=may_pin)) is None:
            return 0, 0
        job.kept[call, name] = lease.array(dtype, shape, size)
        job.writes.add(lease.id)
        return lease.address, lease.host

    def _is_cut(self, call: Call, port: Port) -> bool:
        return bool(self._lengths and call.form.padding and port.name in self._lengths.strides)

    def _own_shape(self, call: Call, port: Port) -> Shape:
        shape = (call.rows, *port.shape[1:]) if port.joined else port.shape
        lengths, form = self._lengths, call.form
        return lengths.cut(port.name, shape, form.length, form.padding) if lengths else shape

    def copy_out(self, job: Job) -> None:
        """After the scatter, queue the copies of whatever it does not cover."""
        if job.copies_out:
            sources = {port.allocation for port in self.table.outputs} - {0}
            raw = job.stream.submit("copy", tuple(sources | job.writes), tuple(job.writes))
            for source, target, host, size in job.copies_out:
                if host:
                    raw.copy_out(source, host, size)
                else:
                    raw.copy(target, source, size)
        for port, (call, first, rows), offset in job.parts_out:
            if call.writers is None:
                self._copy_part(job, port, call, first, rows, offset)
                continue
            with call.writers.lock:
                if call.writers.last is not None:
                    job.stream.follow(call.writers.last)
                try:
                    self._copy_part(job, port, call, first, rows, offset)
                finally:
                    call.writers.last = job.stream.mark()
        self.table.mark_end(job.stream.submit("copy", (self.table.block,), (self.table.block,)))

    def _copy_part(self, job: Job, port: Port, call: Call, first: int, rows: int, at: int) -> None:
        """Copy into a device output that has other parts too, or is cut on several axes."""
        name, dtype, whole = port.name, port.dtype, self._own_shape(call, port)
        # The call holds the array before any work does, so that it lives to the job's end.
        array = call.outputs.get(name) if call.writers else None
        if array is None:
            array = self._device.outputs.take(self._engine, call.id, name, dtype, whole, job.stream)
            call.outputs[name] = array
        if 0 not in whole:
            block, box = array._block, (rows, *whole[1:]) if port.joined else whole
            raw = job.stream.submit("copy", (port.allocation, block.id), (block.id,))
            target = block.address + first * math.prod(whole[1:]) * dtype.itemsize
            _copy_corner(raw, target, box, port.address + at, port.shape, dtype.itemsize)

    def collect(self, job: Job) -> None:
        """Give each call its outputs, for the lane's memory is about to be used again."""
        kept, lengths = job.kept, self._lengths
        for port in self.table.outputs:
            name, joined, end = port.name, port.joined, 0
            view: Any = self._views.get(name)
            is_cut = lengths is not None and name in lengths.strides
            for call, first, rows in job.parts:
                end += rows
                if kept and (call, name) in kept:
                    call.outputs[name] = kept.pop((call, name))
                elif call.form.placement.get(name) is False:
                    own = view[end - rows : end] if joined else view
                    if is_cut and call.form.padding:
                        own = own[tuple(map(slice, self._own_shape(call, port)))]
                    if rows < call.rows:
                        _whole(call.outputs, name, call.rows, own)[first : first + rows] = own
                    elif own.size <= _NUMPY_THRESHOLD or own.nbytes >= HANDED_OVER:
                        call.outputs[name] = own.copy()
                    else:
                        copy = bytearray(own.tobytes())
                        call.outputs[name] = np.ndarray(own.shape, own.dtype, copy)


def _spaced(first: int, step: int, rows: int, offsets: Sequence[int]) -> Iterable[int]:
    """The addresses of rows, of which an equal number follow each other at each offset."""
    if rows == len(offsets):
        return [first + offset for offset in offsets]
    if not step:
        return [first] * rows
    own = range(first, first + rows // len(offsets) * step, step)
    if offsets == _IN_ONE_PLACE:
        return own
    return [address + offset for offset in offsets for address in own]


def _copies(
    in_batch: int, address: int, host: int, size: int, offsets: Sequence[int]
) -> list[Copy]:
    size //= len(offsets)
    return [(in_batch + i * size, address + o, host + o, size) for i, o in enumerate(offsets)]


def _whole(outputs: dict[str, Any], name: str, rows: int, part: NDArray[Any]) -> Any:
    """The array that a split call's parts are joined in. Lanes may race to make it."""
    if name not in outputs:
        outputs.setdefault(name, np.empty((rows, *part.shape[1:]), part.dtype))
    return outputs[name]


def _copy_corner(
    raw: Stream, target: int, box: Shape, source: int, shape: Shape, item: int
) -> None:
    if box[1:] == shape[1:]:
        raw.copy(target, source, math.prod(box) * item)
        return
    for to, to_pitch, at, at_pitch, *size in strides.corner(box, shape, box, item):
        raw.copy_rows(target + to, to_pitch, source + at, at_pitch, *size)
