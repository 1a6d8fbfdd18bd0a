"""The kernels that TensorRT-RTX compiles as it runs, in its runtime caches and in ours on disk.

RTX corrupts the heap if a context is called while another that shares its runtime cache compiles.
So such contexts take turns. An engine has two runtime caches, so that a plain enqueue does not wait
while a graph's kernels are tuned. A replay calls no context, and never waits.

Each call to serialise or deserialise a runtime cache leaks a little (``leaks.py``). So an entry on
disk lists the shapes that it has kernels for, and a load that meets no others never serialises.
"""

import threading
from typing import Any

import msgspec
import numpy as np

from trt_async.backends.nvidia import leaks
from trt_async.cache.entries import Entry
from trt_async.events import Shape

#: Bytes. RTX takes about a second to read 20 MB back, which would soon cost more than it saves.
LARGEST_SAVED = 32 << 20

_REMEMBERED = 4096
_LENGTH = 8  # The bytes at an entry's end that give the length of the kernels, before its shapes.

Shapes = tuple[Shape, ...]


class Kernels:
    """Owns one runtime cache, and the configuration for the contexts that use it."""

    def __init__(self, entry: Entry) -> None:
        self.turn = threading.RLock()
        self.config: Any = None
        self.latest: Any = None  # A serialised copy, with which another runtime cache can begin.
        self._seen: set[Shapes] = set()
        self._covered: frozenset[Shapes] = frozenset()  # Those that ``latest`` has kernels for.
        self._unsaved = False
        self._may_copy = leaks.may_copy_kernels()
        self._copies = 0
        self._entry = entry
        self._cache: Any = None
        self._old: list[Any] = []

    def open(self, trt: Any, engine: Any, *, tuned: bool, other: "Kernels") -> None:
        """Tuning costs host memory for each shape, and by default swaps kernels in later, behind a
        graph's back. So only a graph's context tunes, and at once.

        With no entry on disk, it begins with the kernels of the engine's ``other`` runtime cache.
        """
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        self.config = engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self.config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if tuned else strategies.NONE
        )
        self._cache = self.config.create_runtime_cache()
        if not self._may_copy:
            self._entry.skip("this process has reached its limit on what TensorRT-RTX leaks")
        elif not self._read():
            if tuned:  # A request is waiting for the other kind, and must not wait for a turn.
                other.snapshot()
            seed = self if other.latest is None else other
            if seed.latest is not None:
                # Untuned kernels do not cover a shape that is to be tuned.
                self._covered = frozenset() if tuned else seed._covered
                self.latest, self._unsaved = seed.latest, self._unsaved and seed is self
                self._copies += 1
                self._cache.deserialize(self.latest)
        self._seen = set(self._covered)
        self.config.set_runtime_cache(self._cache)

    def _read(self) -> bool:
        if (stored := self._entry.read()) is None:
            return False
        length = int.from_bytes(stored[-_LENGTH:])
        kernels = memoryview(stored)[:length]
        self._copies += 1
        if not self._cache.deserialize(kernels):
            self._entry.reject("TensorRT refuses it, as it does after a change of driver")
            return False
        self._covered = msgspec.json.decode(stored[length:-_LENGTH], type=frozenset[Shapes])
        self.latest, self._unsaved = kernels, False
        return True

    def ran(self, shapes: Shapes) -> None:
        """Only a shape that is new to them can have added any."""
        if len(self._seen) < _REMEMBERED:
            self._seen.add(shapes)

    def snapshot(self) -> None:
        """Bring ``latest`` up to date, unless it is already too large to be saved."""
        is_full = self.latest is not None and memoryview(self.latest).nbytes > LARGEST_SAVED
        if len(self._seen) > len(self._covered) and self._may_copy and not is_full:
            with self.turn:
                self._copies += 1
                self.latest = self._cache.serialize()
                self._covered, self._unsaved = frozenset(self._seen), True

    def save(self) -> None:
        self.snapshot()
        if self._unsaved and self.latest is not None and self._cache is not None:
            self._unsaved, kernels = False, np.frombuffer(self.latest, np.uint8)
            if kernels.size <= LARGEST_SAVED:
                shapes = msgspec.json.encode(self._covered, enc_hook=int)
                rest = shapes + kernels.size.to_bytes(_LENGTH)
                self._entry.write(np.concatenate([kernels, np.frombuffer(rest, np.uint8)]))

    def set_aside(self) -> None:
        """Let it be opened afresh. To destroy the runtime cache now would hold the GIL."""
        self.snapshot()
        self._seen.clear()
        self._old += [self.config, self._cache]
        self.config = self._cache = None

    def close(self) -> None:
        if self._copies:
            leaks.left_behind.append(self._copies)
        self.config = self._cache = self.latest = None
        self._old.clear()
