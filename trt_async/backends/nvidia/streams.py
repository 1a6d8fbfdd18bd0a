"""CUDA streams and events. Closing ignores errors: after a fault, every call gives one.

Every call here releases the GIL, because any of them can wait for a lock in the driver.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from trt_async.backends.moves import Move
from trt_async.backends.nvidia import ptx
from trt_async.backends.nvidia.driver import Device, check, error_for, pieces

_NOT_READY = 600
_NON_BLOCKING = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
SLEEPING = _UNTIMED | int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)

#: Events that nobody needs any more, by device and flags. They last as the process does.
_spare_events: defaultdict[tuple[int, int], deque[Any]] = defaultdict(deque)


class Mark:
    """A point on a stream. It borrows a CUDA event, so that its finalizer need not call CUDA."""

    event: Any = None

    def __init__(self, device: Device, stream: Any, flags: int = _UNTIMED) -> None:
        self._spare = _spare_events[device.ordinal, flags]
        try:
            self.event = self._spare.pop()
        except IndexError:
            with device.current():
                self.event = check(cu.cuEventCreate(flags))
        check(cu.cuEventRecord(self.event, stream))

    def __del__(self) -> None:
        if self.event is not None:
            self._spare.append(self.event)


def is_idle(stream: Any) -> bool:
    (code,) = cu.cuStreamQuery(stream)
    if code and code != _NOT_READY:
        raise error_for(code)
    return not code


class CudaStream:
    """Owns its stream. To submit work needs no current context, so a caller is never given one."""

    def __init__(self, device: Device, *, urgent: bool = False, stream: Any = None) -> None:
        if stream is None:
            code, _, highest = cu.cuCtxGetStreamPriorityRange()
            priority = check((code, highest)) if urgent else 0
            stream = check(cu.cuStreamCreateWithPriority(_NON_BLOCKING, priority))
        self._device = device
        self._stream = stream
        self._event = check(cu.cuEventCreate(SLEEPING))
        self._failure: Any = None  # What CUDA answered, until ``check`` has raised it.
        self.handle = int(stream)

    def copy_in(self, address: int, host: int, size: int) -> None:
        for offset, length in pieces(host, size):
            check(cu.cuMemcpyHtoDAsync(address + offset, host + offset, length, self._stream))

    def copy_out(self, address: int, host: int, size: int) -> None:
        for offset, length in pieces(host, size):
            check(cu.cuMemcpyDtoHAsync(host + offset, address + offset, length, self._stream))

    def read(self, address: int, host: NDArray[np.uint8]) -> None:
        check(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, host.size, self._stream))

    def write(self, address: int, host: NDArray[np.uint8]) -> None:
        check(cu.cuMemcpyHtoDAsync(address, host.ctypes.data, host.size, self._stream))

    def copy(self, target: int, source: int, size: int) -> None:
        check(cu.cuMemcpyDtoDAsync(target, source, size, self._stream))

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int
    ) -> None:
        copy = cu.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch = source, source_pitch
        copy.dstDevice, copy.dstPitch = target, target_pitch
        copy.WidthInBytes, copy.Height = width, rows
        with self._device.current():
            check(cu.cuMemcpy2DAsync(copy, self._stream))

    def fill(self, address: int, element: bytes, count: int) -> None:
        with self._device.current():
            if len(element) < 8:
                put = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}
                value = int.from_bytes(element, "little")
                check(put[len(element)](address, value, count, self._stream))
                return
            # CUDA sets at most four bytes at a time. The rest are set a byte at a time, since
            # compute-sanitizer takes a strided fill of wider elements to overrun its buffer.
            word = element[4:]
            value = int.from_bytes(word, "little")
            check(cu.cuMemsetD32Async(address, value, 2 * count, self._stream))
            for index, byte in enumerate(element[:4]):
                if byte != word[index]:
                    check(cu.cuMemsetD2D8Async(address + index, 8, byte, 1, count, self._stream))

    def move(self, moves: Sequence[Move], table: int, rows: int, clock: int) -> None:
        ptx.move_rows(self._stream, moves, table, rows, clock)

    def write_time(self, address: int) -> None:
        ptx.write_time(self._stream, address)

    def mark(self, *, for_host: bool = False) -> Mark:
        return Mark(self._device, self._stream, SLEEPING if for_host else _UNTIMED)

    def follow(self, mark: Mark) -> None:
        check(cu.cuStreamWaitEvent(self._stream, mark.event, 0))

    def hold_back(self, handle: int) -> None:
        """Make a stream that is not ours wait for this one."""
        check(cu.cuEventRecord(self._event, self._stream))
        check(cu.cuStreamWaitEvent(handle, self._event, 0))

    def launch(self, graph: Any) -> None:
        (code,) = cu.cuGraphLaunch(graph.executable, self._stream)
        if code:
            raise error_for(code)

    def done(self) -> bool:
        (code,) = cu.cuStreamQuery(self._stream)
        if code == _NOT_READY:
            return False
        if code:
            self._failure = code
        return True

    def wait(self, mark: Mark | None = None) -> None:
        # cuStreamSynchronize would spin.
        event = mark.event if mark else self._event
        (code,) = (0,) if mark else cu.cuEventRecord(event, self._stream)
        if code := code or cu.cuEventSynchronize(event)[0]:
            self._failure = code

    def check(self) -> None:
        if code := self._failure:
            self._failure = None
            raise error_for(code)

    def close(self) -> None:
        cu.cuEventDestroy(self._event)
        cu.cuStreamDestroy(self._stream)
