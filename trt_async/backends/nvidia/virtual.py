"""Device memory whose addresses stay reserved while the memory behind them is given up."""

import contextlib
import functools
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.nvidia.driver import capturing, check
from trt_async.backends.nvidia.memory import GpuMemory
from trt_async.errors import DeviceFault, OutOfMemory

#: Bytes that weights leave free if others could make room. Contexts and kernels need memory too,
#: and the driver does not say that it was for lack of memory that one could not be made.
HEADROOM = 256 << 20


class VirtualMemory:
    """It counts what it maps in ``memory``, which also has to give back what it keeps spare."""

    def __init__(self, memory: GpuMemory) -> None:
        self._memory = memory
        self._device = memory.device
        self._sizes: dict[int, int] = {}  # As they were asked for.

    @functools.cached_property
    def _properties(self) -> Any:
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._device.ordinal
        return properties

    @functools.cached_property
    def _access(self) -> Any:
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self._device.ordinal
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        return access

    @functools.cached_property
    def _granularity(self) -> int:
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(check(cu.cuMemGetAllocationGranularity(self._properties, least)))

    def _rounded(self, size: int) -> int:
        return size + -size % self._granularity

    def reserve(self, size: int, alignment: int) -> int:
        with self._device.current():
            alignment = max(alignment, self._granularity)
            address = int(check(cu.cuMemAddressReserve(self._rounded(size), alignment, 0, 0)))
        self._sizes[address] = size
        return address

    def map(self, address: int, *, crowded: bool) -> None:
        memory, size = self._memory, self._rounded(self._sizes[address])
        if memory.available() < (wanted := size + HEADROOM * crowded):
            memory.trim()
            if (shortfall := wanted - memory.available()) > 0:
                raise OutOfMemory.lacking(shortfall, "the GPU is out of memory")
        with self._device.current(), capturing:  # Any of these may wait for the whole device.
            handle = check(cu.cuMemCreate(size, self._properties, 0))
            try:
                check(cu.cuMemMap(address, size, 0, handle, 0))
            finally:
                cu.cuMemRelease(handle)  # The mapping keeps the memory.
            try:
                check(cu.cuMemSetAccess(address, size, [self._access], 1))
            except BaseException:
                cu.cuMemUnmap(address, size)
                raise
        memory.mapped[address] = self._sizes[address], size

    def unmap(self, address: int) -> None:
        _, size = self._memory.mapped.pop(address)
        # After a fault there is nothing left to free.
        with contextlib.suppress(DeviceFault), self._device.current(), capturing:
            check(cu.cuMemUnmap(address, size))

    def free(self, address: int, stream: int | None) -> None:
        if address in self._memory.mapped:
            with contextlib.suppress(DeviceFault):  # To unmap is not ordered by any stream.
                if stream is None:
                    self._memory.drain()
                else:
                    self._memory.synchronize(stream)
            self.unmap(address)
        with contextlib.suppress(DeviceFault), self._device.current():
            check(cu.cuMemAddressFree(address, self._rounded(self._sizes.pop(address))))
