"""The CUDA driver: its errors, one device's context, and pinned memory."""

import functools
import mmap
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.nvidia.compatibility import DRIVERS, driver_cuda
from trt_async.backends.pages import HostPages
from trt_async.errors import DeviceFault, Error, InferenceError, OutOfMemory, Unavailable

#: Waiting for the whole device would invalidate a capture, on any thread. Both take this.
capturing = threading.RLock()

MEMINFO = Path("/proc/meminfo")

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


def _host_available() -> int:
    with suppress(OSError):
        if found := re.search(r"^MemAvailable: *(\d+) kB", MEMINFO.read_text(), re.MULTILINE):
            return int(found[1]) << 10
    return 0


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

    def why_no_paging(self) -> str | None:
        if self._is_integrated:
            return "this GPU shares its memory with the host"
        if not self._attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
            return "this GPU has no virtual memory management"
        return None

    def available(self) -> int:
        """Bytes that could be allocated now.

        An integrated GPU, as in a Jetson or a DGX Spark, shares the host's memory. There CUDA
        counts the page cache as used, although the kernel gives that up on demand.
        """
        with self.current():
            code, free, _ = cu.cuMemGetInfo()
        return max(int(check((code, free))), _host_available() if self._is_integrated else 0)

    @functools.cached_property
    def _is_integrated(self) -> bool:
        return bool(self._attribute("INTEGRATED"))

    @functools.cached_property
    def shares_addresses(self) -> bool:
        """Whether kernels find pinned memory at the host's own addresses."""
        return bool(self._attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"))

    def find_pinned(self, address: int, size: int) -> int:
        where = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        with self.current():
            ends = [cu.cuPointerGetAttribute(where, at) for at in (address, address + size - 1)]
        if any(code for code, _ in ends):
            return 0
        first, last = (int(found) for _, found in ends)
        return first if last - first == size - 1 else 0

    def compute_capability(self) -> tuple[int, int]:
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        return major, minor

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.handle)))

    def adopt_thread(self) -> None:
        """For our own threads. In relaxed mode their waits do not upset others' captures."""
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


#: Pinning holds a lock that graph launches also need, so it is done in pieces of under 6 ms. They
#: begin at multiples of this, and no copy may span two.
PIECE = 16 << 20


def pieces(address: int, size: int) -> list[tuple[int, int]]:
    """Cut a range of host memory at the pieces' bounds. Return each part's offset and size."""
    if (first := PIECE - address % PIECE) >= size:
        return [(0, size)]
    return [(0, first), *((at, min(PIECE, size - at)) for at in range(first, size, PIECE))]


class PinnedMemory(HostPages):
    def __init__(
        self, device: Device, size: int, *, striped: bool = False, file: int | None = None
    ) -> None:
        super().__init__(size, striped=striped, file=file)
        # Take the page faults here, outside the driver's lock. A file is in use, and is only read.
        if file is None:
            self.array.fill(0)
        else:
            self.array[:: mmap.PAGESIZE].max()
        self._device = device
        self._pinned: list[int] = []
        # Where the GPU has addresses of its own for them, pieces would not be next to each other.
        parts = pieces(self.address, size) if device.shares_addresses else [(0, size)]
        try:
            with device.current():
                for offset, length in parts:
                    flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP
                    check(cu.cuMemHostRegister(self.address + offset, length, flags))
                    self._pinned.append(self.address + offset)
                self.on_device = int(check(cu.cuMemHostGetDevicePointer(self.address, 0)))
        except Error:
            self.close()
            raise

    def close(self) -> None:
        # To unregister may wait for the whole device.
        with suppress(Error), self._device.current(), capturing:
            while self._pinned:
                cu.cuMemHostUnregister(self._pinned.pop())
        super().close()
