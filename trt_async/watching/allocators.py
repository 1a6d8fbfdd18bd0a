"""The allocators that a watched program's runtimes get, and the memory behind them."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.nvidia.compatibility import what_to_install
from trt_async.backends.nvidia.shims import Shims
from trt_async.errors import OutOfMemory, Unavailable
from trt_async.owners import AllocatorOwner, Journal, Memory, Owner
from trt_async.owners.scope import Scope, current_scope
from trt_async.watching.origins import origin

if TYPE_CHECKING:
    from trt_async.backends.nvidia.memory import GpuMemory


class AttributingAllocator(AllocatorOwner):
    """Blames each allocation on a line of the program, and never raises into that program."""

    def __init__(self, journal: Journal, memory: Memory, *, settle: bool) -> None:
        super().__init__(journal, memory, settle=settle)
        if isinstance(memory, TheirMemory):
            memory.report_to(self)

    def allocate(self, size: int, alignment: int, stream: int | None = None) -> int:
        call = current_scope()
        with Scope(call.engine, call.phase, origin=origin(), stream=call.stream) as scope:
            address = super().allocate(size, alignment, stream)
            scope.exceptions.clear()  # They are in the log.
        return address

    def deallocate(
        self, address: int, stream: int | None = None, _exiting: Any = sys.is_finalizing
    ) -> bool:
        # An engine in a global is destroyed while the interpreter is being taken apart, when no
        # module can be relied on. The process's memory is about to go in any case.
        if _exiting():
            return True
        with Scope() as scope:
            freed = super().deallocate(address, stream)
            scope.exceptions.clear()  # A traceback would keep the program's frames alive.
        return freed


class Pools:
    """Memory on whichever GPU the calling thread is using."""

    def __init__(self) -> None:
        self._pools: dict[int, GpuMemory] = {}
        self._homes: dict[int, GpuMemory] = {}

    def current(self) -> "GpuMemory":
        try:
            from trt_async.backends.nvidia.driver import Device, current_ordinal
            from trt_async.backends.nvidia.pool import open_memory
        except ImportError as error:
            raise Unavailable(f"watching needs {error.name}. {what_to_install()}") from error
        ordinal = current_ordinal()
        known = self._pools.get(ordinal)
        return known or self._pools.setdefault(ordinal, open_memory(Device(ordinal)))

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        pool = self.current()
        address = pool.allocate(size, alignment, stream)
        self._homes[address] = pool
        return address

    def free(self, address: int, stream: int | None) -> None:
        self._homes.pop(address).free(address, stream)

    def synchronize(self, stream: int) -> None:
        self.current().synchronize(stream)

    def read(self, address: int, size: int, stream: int) -> NDArray[np.uint8]:
        return self.current().read(address, size, stream)

    def usage(self) -> list[tuple[int, int, int | None]]:
        return [pool.usage() for pool in list(self._pools.values())]


class TheirMemory(Pools):
    """The program's own allocator."""

    def __init__(self, allocator: Any, shims: Shims) -> None:
        super().__init__()
        self._allocator = allocator
        self._shims = shims

    def report_to(self, owner: Owner) -> None:
        """Record its exceptions, which the bindings would turn into plain refusals."""
        self._allocator = self._shims.relay(self._allocator, owner)

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        if not (address := self._shims.allocate(self._allocator, size, alignment, stream or 0)):
            raise OutOfMemory("the program's own allocator refused")
        return address

    def free(self, address: int, stream: int | None) -> None:
        self._shims.deallocate(self._allocator, address, stream or 0)
