"""The CUDA driver: its errors, one device's context, and pinned memory."""

import functools
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.nvidia.compatibility import DRIVERS, driver_cuda
from trt_async.backends.pages import HostPages
from trt_async.errors import DeviceFault, Error, InferenceError, OutOfMemory, Unavailable

#: Waiting for the whole device would invalidate a capture, on any thread. Both take this.
capturing = threading.RLock()

# The errors after which, by cuda.h, "the process must be terminated and relaunched" or the context
# "cannot be used anymore", and the two uncorrectable faults of the hardware.
_FATAL = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_OUT_OF_MEMORY = 2
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

#: What to do when the driver does not start, by its error.
_REMEDIES = {
    34: "The libcuda that was loaded is the toolkit's stub: take its folder off LD_LIBRARY_PATH.",
    46: "Another process has it to itself: see the compute mode in nvidia-smi.",
    100: "If the machine has one, check CUDA_VISIBLE_DEVICES, and give a container --gpus.",
    102: "This virtual GPU has no licence.",
    802: "Start nvidia-fabricmanager, which this machine needs.",
    803: "libcuda does not match the kernel's driver: reboot after an update, and take any older "
    "cuda-compat folder off LD_LIBRARY_PATH.",
    804: "This GPU cannot use a cuda-compat package: take it off LD_LIBRARY_PATH, and update the "
    "driver.",
}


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


def _unusable(reason: str, remedy: str = "") -> Unavailable:
    advice = f"{remedy} With no GPU, use the dry-run backend.".lstrip()
    return Unavailable(f"there is no usable NVIDIA GPU ({reason}). {advice}")


def _check_start(result: tuple[Any, ...]) -> Any:
    if (code := result[0]) and code not in _FATAL and code != _OUT_OF_MEMORY:
        raise _unusable(f"CUDA answered {code.name}", _REMEDIES.get(code, ""))
    return check(result)


def _start() -> int:
    """Start the driver, and count its GPUs."""
    if (cuda := driver_cuda()) and cuda[0] < (oldest := min(DRIVERS)):
        raise _unusable(
            f"the driver supports only CUDA {cuda[0]}.{cuda[1]}",
            f"Update it to {DRIVERS[oldest]} or later.",
        )
    try:
        _check_start(cu.cuInit(0))
        return int(_check_start(cu.cuDeviceGetCount()))
    except Unavailable:
        raise
    except Exception as error:  # With no driver, cuda-bindings raises types of its own.
        raise _unusable(str(error) if cuda else "the driver is not installed") from error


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
        count = _start()
        if not 0 <= ordinal < count:
            raise Unavailable(f"there is no GPU {ordinal}: this process sees {count}")
        self.ordinal = ordinal
        self.handle = check(cu.cuDeviceGet(ordinal))
        self.name = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        self._context = _check_start(cu.cuDevicePrimaryCtxRetain(self.handle))
        self._context_handle = int(self._context)

    def has_pools(self) -> bool:
        return bool(self._attribute("MEMORY_POOLS_SUPPORTED"))

    def compute_capability(self) -> tuple[int, int]:
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        return major, minor

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.handle)))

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

    PIECE = 16 << 20  # Under 6 ms of that lock. Each piece also costs a call for every copy.

    def __init__(self, size: int, *, joining: bool = False) -> None:
        super().__init__(size, joining=joining)
        self.pages.madvise(mmap.MADV_DONTFORK)  # Copy-on-write would leave the GPU the old pages.
        with suppress(OSError):  # Not every kernel has them.
            self.pages.madvise(mmap.MADV_HUGEPAGE)
        self.array.fill(0)  # Take the page faults here, outside the driver's lock.
        self._pinned: list[int] = []
        try:
            for _, address, length in self.pieces(0, size):
                check(cu.cuMemHostRegister(address, length, cu.CU_MEMHOSTREGISTER_DEVICEMAP))
                self._pinned.append(address)
        except Error:
            self.close()
            raise

    @functools.cached_property
    def on_device(self) -> int:
        """Where kernels find the first piece."""
        return int(check(cu.cuMemHostGetDevicePointer(self.address, 0)))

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
