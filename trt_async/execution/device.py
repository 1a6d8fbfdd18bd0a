"""What the engines of one harness share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trt_async._worker import Worker
from trt_async.backends.base import Backend
from trt_async.errors import DeviceFault, Error
from trt_async.events import DeviceFailed, MemorySampled, Synchronized
from trt_async.execution.streams import RecordedStream
from trt_async.owners import AllocatorOwner, LoggerOwner
from trt_async.runtime.loop import Loop
from trt_async.runtime.room import Room

SAMPLE_INTERVAL = 1.0  # Seconds between samples of device memory, while there are requests.


class Resources:
    def __init__(
        self, loop: Loop, backend: Backend, allocator: AllocatorOwner, logger: LoggerOwner
    ) -> None:
        self.loop = loop
        self.backend = backend
        self.allocator = allocator
        self.logger = logger
        self.journal = allocator.journal
        self.fault: DeviceFault | None = None
        self.schedulers: list[Any] = []  # Of the open engines, to be told of a fault.
        self.room = Room(loop)
        self.next_sample = 0.0
        self.driver_busy: list[None] = []  # A count, for append and pop are atomic.
        backend.attach(allocator, logger)
        backend.enter_thread()
        #: Producers of device inputs make this stream wait for theirs, and lanes wait for it.
        self.intake = self.new_stream()

    def new_worker(self, name: str) -> Worker:
        worker = Worker(name)
        worker.submit(self.backend.enter_thread)
        return worker

    def new_stream(self) -> RecordedStream:
        return RecordedStream(self.backend.stream(), self.journal)

    @contextmanager
    def occupying_driver(self) -> Iterator[None]:
        """Around work that loads kernels, or makes or destroys contexts.

        It takes locks in the driver for which a graph launch can wait ten milliseconds, so
        meanwhile the loop launches nothing itself.
        """
        self.driver_busy.append(None)
        try:
            yield
        finally:
            self.driver_busy.pop()

    def drain(self) -> None:
        """Wait for every stream on the device, other libraries' too."""
        self.backend.memory.drain()
        self.journal.emit(Synchronized(None))

    def trim(self) -> None:
        self.backend.memory.synchronize(0)  # Where TensorRT and held outputs free their memory.
        self.journal.emit(Synchronized(0))
        self.backend.memory.trim()

    def lacks_room(self, size: int) -> str | None:
        """Why a lane or a graph, which the engine can do without, should not take this much.

        They leave a quarter of the limit, and most of what the device has free, to the requests.
        """
        allocator = self.allocator
        taken = allocator.live_bytes + allocator.charged_bytes
        if allocator.limit is not None and 4 * (taken + size) > 3 * allocator.limit:
            return "there is no room under the memory limit"
        if 4 * size > self.backend.memory.available():
            return "the GPU is nearly full"
        return None

    def measure(self) -> MemorySampled:
        try:
            return MemorySampled(self.allocator.live_bytes, *self.backend.memory.usage())
        except Error:  # After a fault, the driver answers nothing.
            return MemorySampled(self.allocator.live_bytes, None, None, None)

    def sample(self) -> None:
        self.journal.emit(self.measure())

    def note(self, error: Error) -> Error:
        """On the loop, for every error from a worker. After a fault, all have that one cause."""
        if self.fault is None and isinstance(error, DeviceFault):
            self.fault = DeviceFault(*error.args)
            self.journal.emit(DeviceFailed(str(error)))
            for scheduler in self.schedulers:
                scheduler.refuse(self.fault)
            self.room.wake()
        return error if self.fault is None else DeviceFault(*self.fault.args)

    def close(self) -> None:
        self.intake.raw.close()
        with suppress(DeviceFault):
            self.trim()
        self.sample()
        self.logger.close()
        self.allocator.close()
        self.allocator.raise_pending()
