"""One GPU, as the engines of a harness share it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from trt_async._worker import Worker
from trt_async.backends.base import Backend
from trt_async.cache.store import Store
from trt_async.errors import DeviceFault, Error, OutOfMemory
from trt_async.events import MemorySampled, Submitted, Synchronized
from trt_async.execution.outputs import OutputPool
from trt_async.execution.overlap import Overlap
from trt_async.execution.pool import Pool
from trt_async.execution.streams import RecordedStream, mark_foreign
from trt_async.owners import AllocatorOwner, LoggerOwner
from trt_async.tensors.call import Producers
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.inputs import Importer

_OVER_THE_LIMIT = "there is no room under the memory limit"


class Device:
    def __init__(
        self,
        backend: Backend,
        allocator: AllocatorOwner,
        logger: LoggerOwner,
        cache: Store | None,
        pinned_limit: int,
    ) -> None:
        self.cache = cache
        self.backend = backend
        self.allocator = allocator
        self.logger = logger
        self.journal = allocator.journal
        self.driver_busy: list[None] = []  # A count, for append and pop are atomic.
        self.overlap = Overlap()
        backend.attach(allocator, logger)
        backend.enter_thread()
        self.outputs = OutputPool(backend, allocator)
        self.pool = Pool(backend, allocator, pinned_limit, self.occupying_driver)
        self.importer = Importer(
            self.outputs, backend.import_device, backend.intake, self.pool, backend.find_pinned
        )

    def new_worker(self, name: str) -> Worker:
        worker = Worker(name)
        worker.submit(self.backend.enter_thread)
        return worker

    def new_stream(self, *, urgent: bool = False) -> RecordedStream:
        return RecordedStream(self.backend.stream(urgent=urgent), self.journal)

    def producers(self, request: int, tensors: Sequence[Any]) -> Producers | None:
        """Note how far other libraries have got with a request's inputs, as it arrives."""
        producers = None
        for tensor in tensors:
            if type(tensor) is Borrowed:
                for stream in tensor.streams:
                    producers = producers or Producers()
                    if tensor.allocation and stream:
                        producers.whole_device = True
                        self._produced(request, stream)
                    elif stream not in producers.streams:
                        producers.streams.add(stream)
                        self._produced(request, stream)
                        if mark := mark_foreign(self.backend, self.journal, stream):
                            producers.marks.append(mark)
        return producers

    def _produced(self, request: int, stream: int) -> None:
        if request:
            written = (-request,)
            self.journal.emit(
                Submitted(self.journal.stream_id(stream), "producer", written, written)
            )

    @contextmanager
    def occupying_driver(self) -> Iterator[None]:
        """Around work that loads kernels, or makes or destroys contexts.

        It takes locks in the driver for which a graph launch can wait ten milliseconds, so
        meanwhile callers launch nothing themselves.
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
        self.outputs.flush()
        self.pool.trim()
        self.backend.memory.synchronize(0)  # Where TensorRT and held outputs free their memory.
        self.journal.emit(Synchronized(0))
        self.backend.memory.trim()

    def lacks_room(self, size: int, *, may_page: bool = False) -> OutOfMemory | None:
        """Why a lane or a graph, which the engine can do without, should not take this much.

        They leave room for the weights that are paged out. They also leave a quarter of the limit,
        and most of what the device has free, to the requests. With ``may_page``, that quarter may
        hold weights which a request could have paged out. If the weights do not all fit anyway, it
        may have their room too, and the error then says how much more to page out.
        """
        allocator, limit = self.allocator, self.allocator.limit
        taken, away = allocator.live_bytes + allocator.charged_bytes, allocator.paged_out_bytes
        free = self.backend.memory.available()
        room = free if limit is None else min(free, limit - taken)
        is_paging = may_page and away > max(room, 0)
        lasting = taken - allocator.reclaimable_bytes() if may_page else taken + away
        if limit is not None and 4 * (lasting + size) > 3 * limit:
            return OutOfMemory.lacking(0, _OVER_THE_LIMIT)
        returning = 0 if is_paging else away
        if limit is not None and (shortfall := taken + returning + size - limit) > 0:
            return OutOfMemory.lacking(shortfall if is_paging else 0, _OVER_THE_LIMIT)
        if (shortfall := 4 * size - free + returning) > 0:
            return OutOfMemory.lacking(shortfall if is_paging else 0, "the GPU is nearly full")
        return None

    def charge(self, size: int) -> Callable[[], None]:
        """Count memory that is outside the ledger against the limit, until the result is called."""
        self.allocator.charge(size)
        return partial(self.allocator.charge, -size)

    def measure(self) -> MemorySampled:
        try:
            return MemorySampled(self.allocator.live_bytes, *self.backend.memory.usage())
        except Error:  # After a fault, the driver answers nothing.
            return MemorySampled(self.allocator.live_bytes, None, None, None)

    def sample(self) -> None:
        self.journal.emit(self.measure())

    def close(self) -> None:
        self.pool.close()
        self.backend.close()
        with suppress(DeviceFault):
            self.trim()
        self.sample()
        self.logger.close()
        self.allocator.close()
        self.allocator.raise_pending()
