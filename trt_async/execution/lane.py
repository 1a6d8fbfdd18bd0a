"""A lane: streams, memory and a worker thread, which belong to the GPU and not to an engine.

It does one job or task at a time, for whichever engine the scheduler says. Each ends with the host
seeing its stream idle, so the next can use the same memory.
"""

import threading
from collections.abc import Hashable
from contextlib import ExitStack

from trt_async.errors import Closed
from trt_async.execution.buffers import Shared
from trt_async.execution.device import Device
from trt_async.execution.pool import Lease
from trt_async.owners.allocator import Block
from trt_async.tensors.layout import ALIGNMENT

_SMALL_SCRATCH = 16 << 20


def size_class(scratch: int) -> int:
    """Engines share lanes if their scratch memory is within a factor of about eight.

    A small engine would save nothing on a large one's lanes, and would wait for its long batches.
    """
    return ((scratch // _SMALL_SCRATCH).bit_length() + 2) // 3


class Lane:
    def __init__(self, device: Device) -> None:
        self.id = device.journal.new_id("lane")
        self.users = 0
        self._device = device
        with ExitStack() as undo:
            self.stream = device.new_stream()
            undo.callback(self.stream.raw.close)
            self.urgent_stream = device.new_stream(urgent=True)
            undo.callback(self.urgent_stream.raw.close)
            self.worker = device.new_worker(f"lane {self.id}")
            undo.callback(self.worker.join)
            self.close = undo.pop_all().close
        self.scratch = self.on_device("scratch")
        self.inputs, self.outputs = self.on_device("inputs"), self.on_device("outputs")
        self.staged_inputs = self.pinned(striped=True)
        self.staged_outputs, self.table = self.pinned(), self.pinned()

    def on_device(self, purpose: str, *, shared: bool = True) -> Shared[Block]:
        allocator, stream = self._device.allocator, self.stream.handle
        return Shared(
            lambda size: allocator.take(size, stream, purpose, ALIGNMENT, shared=shared),
            lambda block: allocator.give_back(block, stream),
        )

    def pinned(self, *, striped: bool = False) -> Shared[Lease]:
        def pin(size: int) -> Lease:
            if lease := self._device.pool.lease(size, "lane", may_pin=True, striped=striped):
                return lease
            raise Closed("the harness is closed")

        return Shared(pin, Lease.end)


class Lanes:
    """The lanes of one GPU, by the scheduler's keys. Each is open while some engine uses it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._open: dict[Hashable, Lane] = {}
        self._lock = threading.Lock()

    def join(self, key: Hashable) -> Lane:
        with self._lock:
            lane = self._open[key] = self._open.get(key) or Lane(self._device)
            lane.users += 1
        return lane

    def leave(self, key: Hashable) -> None:
        with self._lock:
            lane = self._open[key]
            lane.users -= 1
            if lane.users:
                return
            del self._open[key]
        lane.close()
