"""A stream-ordered CUDA memory pool."""

import contextlib
import os
import weakref
from typing import Any

import numpy as np
import pynvml
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from trt_async.backends.nvidia.driver import Device, capturing, check
from trt_async.backends.nvidia.streams import CudaStream
from trt_async.errors import DeviceFault

RETENTION = 256 << 20  # Free bytes that the pool keeps, so that it does not shrink at each wait.

_NATURAL_ALIGNMENT = 512
_PER_THREAD_STREAM = 2
_Attribute = cu.CUmemPool_attribute


class Pool:
    """Owns the CUDA pool until the last reference goes, for held outputs outlive the harness."""

    def __init__(self, device: Device) -> None:
        self.device = device
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device.ordinal
        with device.current():
            self._pool = check(cu.cuMemPoolCreate(properties))
            self._anchor = CudaStream(device)  # Idle, and older than any allocation.
        weakref.finalize(self, _destroy, self._pool, self._anchor).atexit = False
        self._blocks: dict[int, tuple[int, int]] = {}  # The true start of each, and its stream.
        self._gpu = _management_handle(device)

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        padding = alignment if alignment > _NATURAL_ALIGNMENT else 0
        on = _PER_THREAD_STREAM if stream is None else stream
        with self.device.current():
            start = int(check(cu.cuMemAllocFromPoolAsync(size + padding, self._pool, on)))
            self._retain()
            if stream is None:
                check(cu.cuStreamSynchronize(on))
        address = start + -start % alignment if padding else start
        self._blocks[address] = (start, on)
        return address

    def free(self, address: int, stream: int | None) -> None:
        start, allocated_on = self._blocks.pop(address)
        on = _PER_THREAD_STREAM if stream is None else stream
        # After a fault there is nothing left to free.
        with contextlib.suppress(DeviceFault), self.device.current():
            if stream is None:
                self.drain()
            if on not in (0, allocated_on):
                # TensorRT frees on a stream made for the purpose, and compute-sanitizer does not
                # take a new stream to be after the host's earlier waits. This tells it so.
                self._anchor.hold_back(on)
            check(cu.cuMemFreeAsync(start, on))
            self._retain()

    def synchronize(self, stream: int) -> None:
        with self.device.current():
            check(cu.cuStreamSynchronize(stream))

    def drain(self) -> None:
        with self.device.current(), capturing:
            check(cu.cuCtxSynchronize())

    def read(self, address: int, size: int, stream: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        with self.device.current():
            if size:
                check(cu.cuMemcpyDtoHAsync(data.ctypes.data, address, size, stream))
            check(cu.cuStreamSynchronize(stream))
        return data

    def usage(self) -> tuple[int, int, int | None]:
        reserved = self._get(_Attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
        own = self._process_bytes()
        outside = None if own is None else max(own - reserved, 0)
        return self._get(_Attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT), reserved, outside

    def available(self) -> int:
        with self.device.current():
            code, free, _ = cu.cuMemGetInfo()
        return int(check((code, free)))

    def trim(self) -> None:
        with self.device.current():
            check(cu.cuMemPoolTrimTo(self._pool, 0))

    def _get(self, attribute: Any) -> int:
        return int(check(cu.cuMemPoolGetAttribute(self._pool, attribute)))

    def _retain(self) -> None:
        """CUDA's threshold counts the bytes in use too, so it has to move with them."""
        threshold = cu.cuuint64_t(
            self._get(_Attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT) + RETENTION
        )
        cu.cuMemPoolSetAttribute(
            self._pool, _Attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold
        )

    def _process_bytes(self) -> int | None:
        """This process's alone, or None where NVML cannot tell, as in a PID namespace."""
        if self._gpu is not None:
            with contextlib.suppress(pynvml.NVMLError):
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpu):
                    if process.pid == os.getpid() and process.usedGpuMemory is not None:
                        return int(process.usedGpuMemory)
        return None


def _destroy(pool: Any, anchor: CudaStream) -> None:
    anchor.close()
    cu.cuMemPoolDestroy(pool)


def _management_handle(device: Device) -> Any:
    try:
        pynvml.nvmlInit()
        bus = check(cu.cuDeviceGetPCIBusId(32, device.handle)).split(b"\0")[0]
        return pynvml.nvmlDeviceGetHandleByPciBusId(bus)
    except pynvml.NVMLError:
        return None
