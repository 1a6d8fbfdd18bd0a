"""A lane's buffers, and the copies in and out of them that are not part of a graph."""

import math
from collections.abc import Sequence
from functools import partial

from trt_async.backends.base import HostMemory
from trt_async.execution.buffers import Growing
from trt_async.execution.device import Resources
from trt_async.execution.streams import RecordedStream
from trt_async.owners.allocator import Block
from trt_async.runtime.requests import Request
from trt_async.tensors import staging
from trt_async.tensors.device_array import DeviceArray
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.layout import ALIGNMENT, Layout, Packing
from trt_async.tensors.padding import Padding


class Transfers:
    def __init__(self, shared: Resources, stream: RecordedStream, lengths: Padding | None) -> None:
        self._shared = shared
        self._stream = stream
        self._lengths = lengths
        self.host_in, self.host_out = self._pinned(), self._pinned()
        self.device_in, self.device_out = self._device("inputs"), self._device("outputs")

    def _pinned(self) -> Growing[HostMemory]:
        return Growing(self._shared.backend.pin, lambda memory: memory.close())

    def _device(self, purpose: str) -> Growing[Block]:
        allocator, stream = self._shared.allocator, self._stream.handle
        return Growing(
            lambda size: allocator.take(size, stream, purpose, ALIGNMENT),
            lambda block: allocator.give_back(block, stream),
        )

    def upload(self, layout: Layout, requests: Sequence[Request], target: Block) -> None:
        stream = self._stream
        borrowed = [t for request in requests for t in request.tensors if type(t) is Borrowed]
        writes = (target.id,)
        uses = (*writes, *{tensor.allocation for tensor in borrowed} - {0})
        uses += tuple(-request.id for request in requests if request.produced)
        if any(tensor.unordered for tensor in borrowed):
            self._shared.drain()
        if borrowed:
            stream.wait(self._shared.intake)
            stream.submit("copy", uses, writes, partial(self._gather, layout, requests, target))
        else:
            size = layout.inputs.size
            host = self.host_in.reserve(size)
            staging.join(layout.inputs.views(host.array), layout, requests, self._lengths)
            copy = partial(stream.raw.copy_in, target.address, host, 0, size)
            stream.submit("copy", uses, writes, copy)

    def _gather(self, layout: Layout, requests: Sequence[Request], target: Block) -> None:
        """Copy tensor by tensor, each from wherever it is."""
        raw = self._stream.raw
        for index, slot in enumerate(layout.inputs.slots):
            offset = slot.offset
            for tensor in (request.tensors[index] for request in requests):
                if type(tensor) is Borrowed:
                    raw.copy(target.address + offset, tensor.address, tensor.nbytes)
                else:
                    host = self.host_in.reserve(layout.inputs.size)
                    part = host.array[offset : offset + tensor.nbytes]
                    part.view(slot.dtype).reshape(tensor.shape)[...] = tensor
                    raw.copy_in(target.address + offset, host, offset, tensor.nbytes)
                offset += tensor.nbytes
            if offset < slot.offset + slot.size:  # Spare rows repeat the last real one.
                row = slot.size // slot.shape[0]
                for spare in range(offset, slot.offset + slot.size, row):
                    raw.copy(target.address + spare, target.address + offset - row, row)

    def download(
        self,
        layout: Layout,
        requests: Sequence[Request],
        outputs: Packing,
        sources: Sequence[tuple[int, int]],
    ) -> None:
        """Wait for the outputs and hand them out. A source is an allocation's id and an address."""
        stream = self._stream
        if requests[0].form.device_outputs:
            self._scatter(layout, requests, outputs, sources)
            stream.synchronize()
            return
        host = self.host_out.reserve(outputs.size)

        def copy_out() -> None:
            for slot, (_, address) in zip(outputs.slots, sources, strict=True):
                if slot.size:
                    stream.raw.copy_out(address, host, slot.offset, slot.size)

        stream.submit("copy", tuple({allocation for allocation, _ in sources} - {0}), (), copy_out)
        stream.synchronize()
        staging.split(outputs.views(host.array), outputs, layout, requests, self._lengths)

    def _scatter(
        self,
        layout: Layout,
        requests: Sequence[Request],
        outputs: Packing,
        sources: Sequence[tuple[int, int]],
    ) -> None:
        shared, stream = self._shared, self._stream
        for request in requests:
            request.outputs = {}
        for slot, (allocation, address) in zip(outputs.slots, sources, strict=True):
            for request in requests:
                shape = slot.shape
                if request.form.group is not None:
                    staging.check_rows(slot.name, shape, layout)
                    shape = (request.form.rows, *shape[1:])
                size = math.prod(shape) * slot.dtype.itemsize
                block = shared.allocator.take(size, stream.handle, f"device output {slot.name}")
                request.outputs[slot.name] = DeviceArray(
                    shared.allocator, block, slot.dtype, shape, shared.backend.dlpack_device
                )
                if size:
                    copy = partial(stream.raw.copy, block.address, address, size)
                    stream.submit("copy", (allocation, block.id), (block.id,), copy)
                address += size

    def close(self) -> None:
        for buffer in (self.host_in, self.host_out, self.device_in, self.device_out):
            buffer.close()
