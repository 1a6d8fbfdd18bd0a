"""The kernels that TensorRT-RTX compiles as it runs, in its runtime caches and in ours on disk.

RTX corrupts the heap if a context is called while another that shares its runtime cache compiles.
So such contexts take turns. An engine has two runtime caches, so that a plain enqueue does not wait
while a graph's kernels are tuned. A replay calls no context, and never waits.
"""

import threading
from collections.abc import Hashable
from typing import Any

from trt_async.cache.entries import Entry

#: Bytes. RTX takes about a second to read 20 MB back, which would soon cost more than it saves.
LARGEST_SAVED = 32 << 20

_REMEMBERED = 4096


class Kernels:
    """Owns one runtime cache, and the configuration for the contexts that use it."""

    def __init__(self, entry: Entry) -> None:
        self.turn = threading.RLock()
        self.config: Any = None
        self.latest: Any = None  # A serialised copy, with which another runtime cache can begin.
        self._seen: set[Hashable] = set()
        self._changed = False
        self._entry = entry
        self._cache: Any = None
        self._old: list[Any] = []
        self._saved = 0

    def open(self, trt: Any, engine: Any, *, tuned: bool, seed: Any) -> None:
        """Tuning costs host memory for each shape, and by default swaps kernels in later, behind a
        graph's back. So only a graph's context tunes, and at once."""
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        self.config = engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self.config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if tuned else strategies.NONE
        )
        self._cache = self.config.create_runtime_cache()
        if (stored := self._entry.read()) is not None:
            if self._cache.deserialize(stored):
                self._saved, seed = len(stored), None
                self.latest = stored
            else:
                self._entry.reject("TensorRT refuses it, as it does after a change of driver")
        if seed is not None:
            self._cache.deserialize(seed)
            self.latest = seed
            # The untuned kernels get an entry only once they have more than the tuned ones gave.
            self._saved = 0 if tuned else memoryview(seed).nbytes
        self.config.set_runtime_cache(self._cache)

    def ran(self, shapes: Hashable) -> None:
        """Only a shape that is new to them can have added any."""
        if shapes not in self._seen:
            if len(self._seen) >= _REMEMBERED:
                self._seen.clear()
            self._seen.add(shapes)
            self._changed = True

    def snapshot(self) -> None:
        """Bring ``latest`` up to date."""
        if self._changed:
            with self.turn:
                self._changed = False
                self.latest = self._cache.serialize()

    def save(self) -> None:
        self.snapshot()
        if self.latest is not None and self._cache is not None:
            size = memoryview(self.latest).nbytes
            if self._saved < size <= LARGEST_SAVED:
                self._saved = size
                self._entry.write(self.latest)

    def set_aside(self) -> None:
        """Let it be opened afresh. To destroy the runtime cache now would hold the GIL."""
        self.snapshot()
        self._seen.clear()
        self._old += [self.config, self._cache]
        self.config = self._cache = None

    def close(self) -> None:
        self.config = self._cache = self.latest = None
        self._old.clear()
