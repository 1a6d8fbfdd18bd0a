"""A stream-ordered CUDA memory pool."""

import contextlib
import weakref
from collections import defaultdict
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from trt_async._worker import janitor
from trt_async.backends.nvidia.driver import Device, check
from trt_async.backends.nvidia.memory import RETENTION, GpuMemory
from trt_async.backends.nvidia.plain import PlainMemory
from trt_async.backends.nvidia.streams import CudaStream
from trt_async.errors import DeviceFault, Error

_NATURAL_ALIGNMENT = 512
_PER_THREAD_STREAM = 2
_Attribute = cu.CUmemPool_attribute

_spare_pools: defaultdict[int, list[tuple[Any, CudaStream]]] = defaultdict(list)  # By device.


def open_memory(device: Device) -> GpuMemory:
    """A pool, on any GPU that has them."""
    return Pool(device) if device.has_pools() else PlainMemory(device)


class Pool(GpuMemory):
    """Borrows a CUDA pool, which is emptied for the next harness when the last reference goes.

    None is destroyed: ``cuMemPoolDestroy`` has crashed when the collector called it.
    """

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        try:
            self._pool, self._anchor = _spare_pools[device.ordinal].pop()
        except IndexError:
            self._pool, self._anchor = _new_pool(device)
        put_back = partial(_put_back, device, self._pool, self._anchor)
        weakref.finalize(self, janitor().submit, put_back).atexit = False
        self._blocks: dict[int, tuple[int, int]] = {}  # The true start of each, and its stream.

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
                self.adopt(on)  # TensorRT frees on a stream that it has made for the purpose.
            check(cu.cuMemFreeAsync(start, on))
            self._retain()

    def adopt(self, stream: int) -> None:
        self._anchor.hold_back(stream)

    def trim(self) -> None:
        with self.device.current():
            check(cu.cuMemPoolTrimTo(self._pool, 0))

    def _used_and_reserved(self) -> tuple[int, int]:
        used = self._get(_Attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
        return used, self._get(_Attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)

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


def _new_pool(device: Device) -> tuple[Any, CudaStream]:
    """A pool, and a stream that is idle and older than any of its allocations."""
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    with device.current():
        return check(cu.cuMemPoolCreate(properties)), CudaStream(device)


def _put_back(device: Device, pool: Any, anchor: CudaStream) -> None:
    with contextlib.suppress(Error), device.current():
        nothing = cu.cuuint64_t(0)  # Frees that are still queued then reach the driver too.
        check(cu.cuMemPoolSetAttribute(pool, _Attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, nothing))
        check(cu.cuMemPoolTrimTo(pool, 0))
        if not int(
            check(cu.cuMemPoolGetAttribute(pool, _Attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT))
        ):
            _spare_pools[device.ordinal].append((pool, anchor))
