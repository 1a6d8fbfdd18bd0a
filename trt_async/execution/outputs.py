"""The memory of device outputs and of sequences' slots: handed out, taken back, and used again.

An output's finalizer runs wherever the collector does, so it only queues the block. The next output
of that engine, name and size gets it, with no call to the allocator. Whatever has not been wanted
for a moment is freed by a janitor thread, which also serves outputs that outlive their harness.
"""

import math
import threading
import time
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async._worker import janitor
from trt_async.backends.base import Backend
from trt_async.errors import Error
from trt_async.events import SLOT_ORIGIN, Shape, Submitted, Synchronized
from trt_async.execution.streams import RecordedStream, mark_foreign
from trt_async.owners import AllocatorOwner
from trt_async.owners.allocator import Block
from trt_async.owners.scope import Scope
from trt_async.tensors.device_array import DeviceArray

SWEEP = 0.05  # Seconds. A spare block is freed after between one and two of these.
MOST_SPARE = 64 << 20  # Bytes.

Purpose = tuple[int, str, int]  # An engine, an output and a size.
_SLOT = ""  # In the place of an output, none of which has that name.


class OutputPool:
    def __init__(self, backend: Backend, allocator: AllocatorOwner) -> None:
        self.dlpack_device = backend.dlpack_device
        self.engines: set[int] = set()  # Only the blocks of open engines are used again.
        self._backend = backend
        self._allocator = allocator
        self._journal = allocator.journal
        self._janitor = janitor()
        self._sweep_due = False
        self._dropped: deque[tuple[Block, Purpose, bool]] = deque()  # And whether it was shared.
        self._dropped_elsewhere: deque[Block] = deque()  # Taken on a stream that may be gone.
        self._spare: dict[Purpose, list[Block]] = {}
        self._stale: dict[Purpose, list[Block]] = {}  # Spare since before the last sweep.
        self._spare_bytes = 0
        self._slots: dict[int, tuple[int, Block]] = {}  # Those in use, by id, with their engines.
        self._lock = threading.Lock()  # For the spare blocks. It is never held across a wait.
        self._sweeping = threading.Lock()

    def take(
        self,
        engine: int,
        request: int,
        name: str,
        dtype: np.dtype[Any],
        shape: Shape,
        stream: RecordedStream,
    ) -> DeviceArray:
        """An array for work on this stream to write."""
        purpose = (engine, name, math.prod(shape) * dtype.itemsize)
        with self._lock:
            if self._dropped:
                self._take_back()
            blocks = self._spare.get(purpose) or self._stale.get(purpose)
            if block := blocks.pop() if blocks else None:
                self._spare_bytes -= block.size
        if block is None:
            origin = SLOT_ORIGIN if name == _SLOT else f"device output {name}"
            with Scope(engine, "infer", request, stream=stream.handle):
                block = self._allocator.take(purpose[2], stream.handle, origin)
        self._allocator.hand_over(block)
        return DeviceArray(self, block, purpose, dtype, shape)

    def take_slot(
        self, engine: int, request: int, size: int, stream: RecordedStream
    ) -> DeviceArray:
        """Unlike an output, it is freed when its engine closes, whoever still refers to it."""
        array = self.take(engine, request, _SLOT, np.dtype(np.uint8), (size,), stream)
        with self._lock:
            self._slots[array._block.id] = engine, array._block
        return array

    def end_engine(self, engine: int) -> None:
        """Call this once the engine's lanes are idle for good."""
        with self._lock:
            self.engines.discard(engine)
            for block in [block for own, block in self._slots.values() if own == engine]:
                del self._slots[block.id]
                self._allocator.deallocate(block.address, 0)
        self.flush()

    def flush(self) -> bool:
        """Free all that callers have let go, and say whether there was any. This blocks."""
        before = self._allocator.live_bytes
        self._sweep(everything=True)
        return self._allocator.live_bytes < before

    # For ``DeviceArray``

    def read(self, block: Block, size: int) -> NDArray[np.uint8]:
        data = self._backend.memory.read(block.address, size, 0)
        self._journal.emit(Synchronized(0))
        return data

    def shared(self, block: Block, stream: int) -> None:
        self._journal.emit(Submitted(self._journal.stream_id(stream), "consumer", (block.id,)))

    def dropped(self, block: Block, purpose: Purpose, consumers: tuple[int, ...]) -> None:
        if any(consumers):
            self._dropped_elsewhere.append(block)
        else:
            self._dropped.append((block, purpose, bool(consumers)))
        self._ring()

    def _ring(self) -> None:
        # A block is queued before this flag is read, and the janitor clears the flag before it
        # looks at the queues. So either it sees the block, or it is asked to come again.
        if not self._sweep_due:
            self._sweep_due = True
            self._janitor.submit(self._sweep_later)

    def _sweep_later(self) -> None:
        time.sleep(SWEEP)
        self._sweep_due = False
        self._sweep(everything=False)
        if self._stale:
            self._ring()

    def _sweep(self, *, everything: bool) -> None:
        with self._sweeping:
            with self._lock:
                self._take_back()
                old = list(self._stale.values())
                self._stale, self._spare = self._spare, {}
                if everything:
                    old += self._stale.values()
                    self._stale = {}
                for block in (block for blocks in old for block in blocks):
                    self._spare_bytes -= block.size
                    self._allocator.deallocate(block.address, 0)
            while self._dropped_elsewhere:
                # A consumer's own stream may have been destroyed by now. Then it cannot be named,
                # and the only safe order is after everything.
                self._allocator.deallocate(self._dropped_elsewhere.popleft().address, None)

    def _take_back(self) -> None:
        for _ in range(len(self._dropped)):
            block, purpose, shared = self._dropped.popleft()
            if purpose[1] == _SLOT and not self._slots.pop(block.id, None):
                continue  # It went with its engine.
            wanted = purpose[0] in self.engines and self._spare_bytes + block.size <= MOST_SPARE
            if wanted and (not shared or self._default_stream_is_idle()):
                self._allocator.take_back(block)
                self._spare.setdefault(purpose, []).append(block)
                self._spare_bytes += block.size
            else:
                self._allocator.deallocate(block.address, 0)

    def _default_stream_is_idle(self) -> bool:
        try:
            return mark_foreign(self._backend, self._journal, 0) is None
        except Error:  # After a fault, whoever uses the GPU next will hear of it.
            return False
