"""A pretend GPU that is as unforgiving as a real one.

Streams run later, on threads of their own, and can be paused. Work that touches memory which
has been freed or paged out is a fatal fault. So a missing wait or an early release really goes
wrong here.
"""

import itertools
import mmap
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from trt_async._worker import Worker
from trt_async.backends.dry_run.moves import move_rows, write_time
from trt_async.backends.moves import Move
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
        self.pinned: dict[int, NDArray[np.uint8]] = {}  # The host memory that it can reach.
        self._blocks: dict[int, NDArray[np.uint8]] = {}
        self._unmapped: dict[int, NDArray[np.uint8]] = {}

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        self._check_room(size)
        address = self.reserve(size, alignment)
        self._blocks[address] = self._unmapped.pop(address)
        return address

    def _check_room(self, size: int) -> None:
        if (shortfall := size - self.available()) > 0:
            raise OutOfMemory.lacking(shortfall, "the dry-run device is out of memory")

    def reserve(self, size: int, alignment: int) -> int:
        alignment = max(alignment, 512)
        try:
            padded = np.empty(size + alignment, np.uint8)
        except MemoryError as error:
            raise OutOfMemory("the host is out of memory") from error
        block = padded[-padded.ctypes.data % alignment :][:size]
        self._unmapped[block.ctypes.data] = block
        return int(block.ctypes.data)

    def map(self, address: int, *, crowded: bool) -> None:
        self._check_room(self._unmapped[address].size)
        self._blocks[address] = self._unmapped.pop(address)

    def unmap(self, address: int) -> None:
        block = self._unmapped[address] = self._blocks.pop(address)
        block.fill(0)

    def free(self, address: int, stream: int | None) -> None:
        if self._unmapped.pop(address, None) is not None:
            return
        if stream is None:
            self.drain()
        if stream is not None and stream in self.streams:
            self.streams[stream].put(partial(self._blocks.pop, address))
        else:
            del self._blocks[address]

    def synchronize(self, stream: int) -> None:
        if stream in self.streams:
            self.streams[stream].wait()
        if self.fault:
            raise DeviceFault(self.fault)

    def drain(self) -> None:
        for stream in list(self.streams.values()):
            stream.wait()

    def view(self, address: int, size: int) -> NDArray[np.uint8]:
        for start, block in (self.pinned | self._blocks).items():
            if start <= address and address + size <= start + block.size:
                return block[address - start :][:size]
        raise self.fail("an illegal address")

    def fail(self, cause: str) -> DeviceFault:
        self.fault = self.fault or f"the dry-run device failed with {cause}"
        return DeviceFault(self.fault)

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


class DryRunPages(HostPages):
    def __init__(self, device: DryRunDevice, size: int, *, striped: bool, file: int | None) -> None:
        # A spare page keeps it apart from the next, so that no run of rows spans the two.
        super().__init__(size + mmap.PAGESIZE * (file is None), striped=striped, file=file)
        self.array = self.array[:size]
        self._pinned = device.pinned
        self._pinned[self.address] = self.array

    def close(self) -> None:
        self._pinned.pop(self.address, None)
        super().close()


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

    def copy_in(self, address: int, host: int, size: int) -> None:
        self.copy(address, host, size)

    def copy_out(self, address: int, host: int, size: int) -> None:
        self.copy(host, address, size)

    def read(self, address: int, host: NDArray[np.uint8]) -> None:
        self.put(lambda: np.copyto(host, self._device.view(address, host.size)))

    def write(self, address: int, host: NDArray[np.uint8]) -> None:
        self.put(lambda: np.copyto(self._device.view(address, host.size), host))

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

    def move(self, moves: Sequence[Move], table: int, rows: int, clock: int) -> None:
        self.put(partial(move_rows, self._device.view, moves, table, rows, clock))

    def write_time(self, address: int) -> None:
        self.put(partial(write_time, self._device.view, address))

    def mark(self, *, for_host: bool = False) -> threading.Event:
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
            time.sleep(1e-5)  # Unlike a GPU, its thread needs the GIL to get on.
        return not self._unfinished

    def wait(self, mark: threading.Event | None = None) -> None:
        reached = mark or threading.Event()
        if mark is None:
            self._worker.submit(reached.set)
        while not reached.wait(0.1) and not self._closed:  # A closed stream has run everything.
            pass

    def check(self) -> None:
        error, self._error = self._error, None
        if self._device.fault:
            raise DeviceFault(self._device.fault)
        if error is not None:
            raise error

    def synchronize(self) -> None:
        self.wait()
        self.check()

    def close(self) -> None:
        del self._device.streams[self.handle]
        self._worker.join()
        self._closed = True
