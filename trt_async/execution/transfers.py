"""A lane's buffers, and the copies in and out of them."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from time import perf_counter

import numpy as np

from trt_async.backends.base import HostMemory, Stream
from trt_async.events import Shape
from trt_async.execution.buffers import Growing, on_device, pinned
from trt_async.execution.contexts import Loaded, Result
from trt_async.execution.device import Device
from trt_async.execution.job import Job
from trt_async.execution.stager import Stager
from trt_async.execution.streams import Mark, RecordedStream
from trt_async.owners.allocator import Block
from trt_async.tensors import staging, strides
from trt_async.tensors.call import Call, CallPart
from trt_async.tensors.device_array import DeviceArray
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.layout import Layout, Packing, Slot


class Writers:
    """Puts in order the lanes that write the parts of a split call's device outputs."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last: Mark | None = None


class Transfers:
    def __init__(self, device: Device, loaded: Loaded, stream: RecordedStream) -> None:
        self._device = device
        self._loaded = loaded
        self._lengths = loaded.lengths
        self._specs = loaded.model.signature.outputs
        self.host_in, self.host_out = pinned(device), pinned(device)
        self.clock = pinned(device)  # For the GPU's readings of the time.
        self.device_in = on_device(device, "inputs", stream.handle)
        self.device_out = on_device(device, "outputs", stream.handle)
        self.stager = Stager(device, partial(pinned, device, joining=loaded.batching))

    # In

    def stage_ahead(self, layout: Layout, parts: Sequence[CallPart]) -> None:
        self.stager.begin(partial(self._stage, layout=layout, parts=parts, on_worker=True))

    def upload(self, job: Job, target: Block) -> None:
        layout, size = job.layout, job.layout.inputs.size
        if layout.device_inputs:
            self._gather(job, target)
            return
        host = job.staged.wait() if job.staged else None
        if host is None:
            buffer = self.stager.buffer if layout.large else self.host_in
            host = self._stage(buffer, layout, job.parts, on_worker=job.poller is None)
        job.uploading = perf_counter()
        job.stream.submit("copy", (target.id,), (target.id,)).copy_in(target.address, host, 0, size)

    def _stage(
        self,
        buffer: Growing[HostMemory],
        layout: Layout,
        parts: Sequence[CallPart],
        *,
        on_worker: bool = False,
    ) -> HostMemory:
        host = buffer.reserve(layout.inputs.size)
        views = layout.inputs.views(host.array)
        if on_worker:
            staging.join(views, layout, parts, self._lengths, host.concatenate)
        else:
            staging.join(views, layout, parts, self._lengths)
        return host

    def _gather(self, job: Job, target: Block) -> None:
        """Copy input by input, each from wherever it is, once its producer has written it."""
        layout, stream, uses, whole_device = job.layout, job.stream, [target.id], False
        for call, _, _ in job.parts:
            for tensor in call.tensors:
                if type(tensor) is Borrowed and tensor.allocation:
                    uses.append(tensor.allocation)
            if producers := call.producers:
                if call.id:  # An example is no request, and its producer is not on record.
                    uses.append(-call.id)
                whole_device |= producers.whole_device
                for mark in producers.marks:
                    stream.follow(mark)
        if whole_device:
            self._device.drain()
        host = self._stage(self.host_in, layout, job.parts) if layout.host_bytes else None
        raw = stream.submit("copy", tuple(uses), (target.id,))
        for index, slot in enumerate(layout.inputs.slots):
            if not slot.size:
                continue
            if slot.name not in layout.device_inputs:
                raw.copy_in(target.address + slot.offset, host, slot.offset, slot.size)
            elif call.form.fills is layout or (layout.batched and slot.name not in layout.joined):
                raw.copy(target.address + slot.offset, call.tensors[index].address, slot.size)
            else:
                self._join(raw, job, index, slot, target.address + slot.offset)

    def _join(self, raw: Stream, job: Job, index: int, slot: Slot, address: int) -> None:
        """What ``staging.join`` does on the host."""
        batched, itemsize = job.layout.batched, slot.dtype.itemsize
        fill = self._lengths.fill.get(slot.name) if self._lengths else None
        if fill is not None and any(call.form.padding for call, _, _ in job.parts):
            raw.fill(address, np.array(fill).astype(slot.dtype).tobytes(), slot.size // itemsize)
        row, filled = slot.size // job.layout.rows, 0
        for call, first, rows in job.parts:
            tensor = call.tensors[index]
            box = (rows, *tensor.shape[1:]) if batched else tensor.shape
            source = tensor.address + first * (tensor.nbytes // call.rows)
            _copy_corner(raw, address + filled, slot.shape, source, box, box, itemsize)
            filled += rows * row
        while (
            filled < slot.size
        ):  # Spare rows repeat real ones, which the model is known to accept.
            more = min(filled, slot.size - filled)
            raw.copy(address + filled, address, more)
            filled += more

    # Out

    def packing(self, names: Sequence[str], results: Mapping[str, Result]) -> Packing:
        return Packing((self._specs[name], results[name].shape) for name in names)

    def download(self, job: Job, results: Mapping[str, Result]) -> list[staging.Array]:
        """Wait for the outputs of a plain enqueue. Those for the host are then in these views."""
        layout, stream = job.layout, job.stream
        if layout.device_outputs:
            self.scatter(job, results)
        packing, views = self.packing(layout.host_outputs, results), []
        if packing.slots:
            host = self.host_out.reserve(packing.size)
            uses = {results[name].allocation for name in layout.host_outputs} - {0}
            copy_out(stream.submit("copy", tuple(uses), ()), results, packing, host)
            views = packing.views(host.array)
        stream.synchronize()
        return views

    def scatter(self, job: Job, results: Mapping[str, Result]) -> None:
        """Give each call device arrays of its own, for the lane's buffer is about to be reused."""
        call = job.parts[0][0]
        if call.form.fills is job.layout and not job.layout.batched:
            for name in job.layout.device_outputs:
                shape, allocation, source = results[name]
                array = call.outputs[name] = self._take(call, name, shape, job)
                if 0 not in shape:
                    block = array._block
                    raw = job.stream.submit("copy", (allocation, block.id), (block.id,))
                    raw.copy(block.address, source, block.size)
            return
        for name in job.layout.device_outputs:
            staging.check_rows(name, results[name].shape, job.layout)
        row = 0
        for part in job.parts:
            call, _, rows = part
            if call.writers is None:
                self._scatter_part(job, results, part, row)
            else:
                with call.writers.lock:
                    if call.writers.last is not None:
                        job.stream.follow(call.writers.last)
                    try:
                        self._scatter_part(job, results, part, row)
                    finally:
                        call.writers.last = job.stream.mark()
            row += rows

    def _scatter_part(
        self, job: Job, results: Mapping[str, Result], part: CallPart, row: int
    ) -> None:
        layout, (call, first, rows) = job.layout, part
        for name in layout.device_outputs:
            shape, allocation, source = results[name]
            dtype, box = self._specs[name].dtype, self._own_shape(call, name, shape)
            whole, target = box, 0
            if layout.batched:
                source += row * math.prod(shape[1:]) * dtype.itemsize
                target = first * math.prod(box[1:]) * dtype.itemsize
                whole, box = (call.rows, *box[1:]), (rows, *box[1:])
            # The call holds the array before any work does, so that it lives to the job's end.
            array = call.outputs.get(name) if call.writers else None
            if array is None:
                array = call.outputs[name] = self._take(call, name, whole, job)
            if 0 not in box:
                block = array._block
                raw = job.stream.submit("copy", (allocation, block.id), (block.id,))
                _copy_corner(raw, block.address + target, box, source, shape, box, dtype.itemsize)

    def _take(self, call: Call, name: str, shape: Shape, job: Job) -> DeviceArray:
        engine, dtype = self._loaded.engine, self._specs[name].dtype
        return self._device.outputs.take(engine, call.id, name, dtype, shape, job.stream)

    def _own_shape(self, call: Call, name: str, shape: Shape) -> Shape:
        padding = call.form.padding
        return self._lengths.cut(name, shape, padding) if self._lengths and padding else shape

    def close(self) -> None:
        self.stager.close()
        for buffer in (self.device_in, self.device_out, self.host_in, self.host_out, self.clock):
            buffer.close()


def copy_out(
    raw: Stream, results: Mapping[str, Result], packing: Packing, host: HostMemory
) -> None:
    """Outputs that lie on the device as they do in staging memory go in one copy."""
    slots = [slot for slot in packing.slots if slot.size]
    places = {(results[s.name].allocation, results[s.name].address - s.offset) for s in slots}
    if len(places) == 1:
        start, end = slots[0].offset, slots[-1].offset + slots[-1].size
        raw.copy_out(results[slots[0].name].address, host, start, end - start)
    else:
        for slot in slots:
            raw.copy_out(results[slot.name].address, host, slot.offset, slot.size)


def _copy_corner(
    raw: Stream,
    target: int,
    target_shape: Shape,
    source: int,
    source_shape: Shape,
    box: Shape,
    itemsize: int,
) -> None:
    if target_shape[1:] == source_shape[1:]:
        raw.copy(target, source, math.prod(box) * itemsize)
        return
    for to, to_pitch, at, at_pitch, *size in strides.corner(
        target_shape, source_shape, box, itemsize
    ):
        raw.copy_rows(target + to, to_pitch, source + at, at_pitch, *size)
