"""The CUDA driver: its errors, one device's context, and pinned memory."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.pages import HostPages
from trt_async.errors import DeviceFault, Error, InferenceError, OutOfMemory, Unavailable

#: Waiting for the whole device would invalidate a capture, on any thread. Both take this.
capturing = threading.RLock()

# The errors after which, by cuda.h, "the process must be terminated and relaunched".
_FATAL = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721}
_OUT_OF_MEMORY = 2
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def error_for(code: Any) -> Error:
    if code == _OUT_OF_MEMORY:
        return OutOfMemory("the GPU is out of memory")
    if code in _FATAL:
        return DeviceFault(f"the GPU failed with {code.name}. Restart the process.")
    return InferenceError(f"CUDA answered {code.name}")


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns a status and then, perhaps, a value."""
    if result[0]:
        raise error_for(result[0])
    return result[-1]


def current_ordinal() -> int:
    """The device that this thread is using, as CUDA's runtime would choose it."""
    try:
        code, device = cu.cuCtxGetDevice()
    except Exception:  # There is no driver, as Device will explain.
        return 0
    return 0 if code else int(device)


class Device:
    """Borrows the primary context, which PyTorch and CuPy use too, for the life of the process."""

    def __init__(self, ordinal: int) -> None:
        try:
            check(cu.cuInit(0))
            count = check(cu.cuDeviceGetCount())
        except Exception as error:  # With no driver, cuda-python raises types of its own.
            reason = str(error) if isinstance(error, Error) else "the driver is not installed"
            raise Unavailable(
                f"there is no usable NVIDIA GPU ({reason}). With none, use the dry-run backend."
            ) from error
        if not 0 <= ordinal < count:
            raise Unavailable(f"there is no GPU {ordinal}: this process sees {count}")
        self.ordinal = ordinal
        self.handle = check(cu.cuDeviceGet(ordinal))
        self.name = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        self._context = check(cu.cuDevicePrimaryCtxRetain(self.handle))
        self._context_handle = int(self._context)

    def adopt_thread(self) -> None:
        """For our own threads. In relaxed mode their waits do not upset a stranger's capture."""
        cu.cuCtxSetCurrent(self._context)
        cu.cuThreadExchangeStreamCaptureMode(_RELAXED)

    def is_current(self) -> bool:
        return int(cu.cuCtxGetCurrent()[1] or 0) == self._context_handle

    @contextmanager
    def current(self) -> Iterator[None]:
        """For anybody's thread, which is left as it was found."""
        code, device = cu.cuCtxGetDevice()
        foreign = code or int(device) != int(self.handle)
        if foreign:
            check(cu.cuCtxPushCurrent(self._context))
        mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
        try:
            yield
        finally:
            if mode is not None:
                cu.cuThreadExchangeStreamCaptureMode(mode)
            if foreign:
                cu.cuCtxPopCurrent()


class PinnedMemory(HostPages):
    """One array, pinned in pieces: pinning holds a lock that graph launches also need."""

    PIECE = 4 << 20

    def __init__(self, size: int, *, joining: bool = False) -> None:
        super().__init__(size, joining=joining)
        self.pages.madvise(mmap.MADV_DONTFORK)  # Copy-on-write would leave the GPU the old pages.
        with suppress(OSError):  # Not every kernel has them.
            self.pages.madvise(mmap.MADV_HUGEPAGE)
        self.array.fill(0)  # Take the page faults here, outside the driver's lock.
        self._pinned: list[int] = []
        try:
            for _, address, length in self.pieces(0, size):
                check(cu.cuMemHostRegister(address, length, 0))
                self._pinned.append(address)
        except Error:
            self.close()
            raise

    def pieces(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """A range, cut so that no copy spans two pieces: bytes before, address, length."""
        start, end = offset, offset + size
        while start < end:
            stop = min(end, (start // self.PIECE + 1) * self.PIECE)
            yield start - offset, self.address + start, stop - start
            start = stop

    def close(self) -> None:
        while self._pinned:
            cu.cuMemHostUnregister(self._pinned.pop())
        super().close()
