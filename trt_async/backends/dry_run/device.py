"""A pretend GPU that is as unforgiving as a real one.

Streams run later, on threads of their own, and can be paused. Work that touches memory which
has been freed is a fatal fault. So a missing wait or an early release really goes wrong here.
"""

import itertools
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from trt_async._worker import Worker
from trt_async.backends.dry_run.slot_copies import copy_slots
from trt_async.backends.pages import HostPages
from trt_async.errors import DeviceFault, Error, OutOfMemory

CAPACITY = 64 << 30

Operation = Callable[[], object]


class DryRunDevice:
    """Device memory, in host memory. Clear ``running`` to pause every stream."""

    def __init__(self) -> None:
        self.running = threading.Event()
        self.running.set()
        self.fault: str | None = None
        self.streams: dict[int, DryRunStream] = {}
        self.handles = itertools.count(0x7F0000000000, 0x100)  # Like real ones, to catch leaks.
        self._blocks: dict[int, NDArray[np.uint8]] = {}

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        if size > self.available():
            raise OutOfMemory("the dry-run device is out of memory")
        alignment = max(alignment, 512)
        try:
            padded = np.empty(size + alignment, np.uint8)
        except MemoryError as error:
            raise OutOfMemory("the host is out of memory") from error
        block = padded[-padded.ctypes.data % alignment :][:size]
        self._blocks[block.ctypes.data] = block
        return int(block.ctypes.data)

    def free(self, address: int, stream: int | None) -> None:
        if stream is None:
            self.drain()
        if stream is not None and stream in self.streams:
            self.streams[stream].put(partial(self._blocks.pop, address))
        else:
            del self._blocks[address]

    def synchronize(self, stream: int) -> None:
        if stream in self.streams:
            self.streams[stream].synchronize()

    def drain(self) -> None:
        for stream in list(self.streams.values()):
            stream.drain()

    def view(self, address: int, size: int) -> NDArray[np.uint8]:
        for start, block in self._blocks.copy().items():
            if start <= address and address + size <= start + block.size:
                return block[address - start :][:size]
        self.fault = self.fault or "the dry-run device failed with an illegal address"
        raise DeviceFault(self.fault)

    def read(self, address: int, size: int, stream: int) -> NDArray[np.uint8]:
        self.synchronize(stream)
        return self.view(address, size).copy()

    def usage(self) -> tuple[int, int, int | None]:
        used = sum(block.size for block in self._blocks.copy().values())
        return used, used, None

    def available(self) -> int:
        return CAPACITY - self.usage()[0]

    def trim(self) -> None:
        """Nothing is retained."""


class DryRunGraph:
    def __init__(self, operations: list[Operation]) -> None:
        self.operations = operations

    def close(self) -> None:
        self.operations.clear()


class DryRunStream:
    def __init__(self, device: DryRunDevice) -> None:
        self._device = device
        self._worker = Worker("dry-run stream")
        self._unfinished: list[None] = []
        self._error: Error | None = None
        self._captured: list[Operation] | None = None
        self._closed = False
        self.handle = next(device.handles)
        device.streams[self.handle] = self

    @property
    def capturing(self) -> bool:
        return self._captured is not None

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def put(self, operation: Operation) -> None:
        if self._captured is not None:
            self._captured.append(operation)
        else:
            self._unfinished.append(None)
            self._worker.submit(partial(self._run, operation))

    def _run(self, operation: Operation) -> None:
        self._device.running.wait()
        try:
            operation()
        except Error as error:
            self._error = self._error or error
        finally:
            self._unfinished.pop()

    def copy_in(self, address: int, host: HostPages, offset: int, size: int) -> None:
        self.put(lambda: np.copyto(self._device.view(address, size), host.array[offset:][:size]))

    def copy_out(self, address: int, host: HostPages, offset: int, size: int) -> None:
        self.put(lambda: np.copyto(host.array[offset:][:size], self._device.view(address, size)))

    def copy(self, target: int, source: int, size: int) -> None:
        view = self._device.view
        self.put(lambda: np.copyto(view(target, size), view(source, size)))

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int
    ) -> None:
        def view(address: int, pitch: int) -> NDArray[np.uint8]:
            block = self._device.view(address, (rows - 1) * pitch + width)
            return np.ndarray((rows, width), np.uint8, block, strides=(pitch, 1))

        self.put(lambda: np.copyto(view(target, target_pitch), view(source, source_pitch)))

    def fill(self, address: int, element: bytes, count: int) -> None:
        data = np.frombuffer(element * count, np.uint8)
        self.put(lambda: np.copyto(self._device.view(address, data.size), data))

    def copy_slots(self, rows_at: int, rows: int, copies_at: int, copies: int, units: int) -> None:
        self.put(partial(copy_slots, self._device.view, rows_at, rows, copies_at, copies))

    def write_time(self, host: HostPages, offset: int) -> None:
        self.put(lambda: host.array[offset:][:8].view(np.uint64).fill(time.perf_counter_ns()))

    def mark(self) -> threading.Event:
        reached = threading.Event()
        self.put(reached.set)
        return reached

    def follow(self, mark: threading.Event) -> None:
        self.put(mark.wait)

    def capture(self, submit: Callable[["DryRunStream"], None]) -> DryRunGraph:
        operations: list[Operation] = []
        self._captured = operations
        try:
            submit(self)
        finally:
            self._captured = None
        return DryRunGraph(operations)

    def launch(self, graph: DryRunGraph) -> None:
        for operation in graph.operations:
            self.put(operation)

    def done(self) -> bool:
        if self._unfinished:
            return False
        error, self._error = self._error, None
        if self._device.fault:
            raise DeviceFault(self._device.fault)
        if error is not None:
            raise error
        return True

    def drain(self) -> None:
        reached = threading.Event()
        self._worker.submit(reached.set)
        while not reached.wait(0.1) and not self._closed:  # A closed stream has run everything.
            pass

    def synchronize(self) -> None:
        self.drain()
        self.done()

    def close(self) -> None:
        del self._device.streams[self.handle]
        self._worker.join()
        self._closed = True
