"""What is the same about a GPU's memory, however it is allocated."""

import contextlib
import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pynvml
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from trt_async.backends.nvidia.driver import Device, capturing, check

RETENTION = 256 << 20  # Free bytes that are kept, so that the reserve does not shrink at each wait.


class GpuMemory(ABC):
    """It lasts until the last reference goes, for held outputs outlive the harness."""

    def __init__(self, device: Device) -> None:
        self.device = device
        #: For each address that ``virtual.py`` has mapped, the bytes asked for and those taken.
        self.mapped: dict[int, tuple[int, int]] = {}
        self._gpu = _management_handle(device)

    @abstractmethod
    def allocate(self, size: int, alignment: int, stream: int | None) -> int: ...

    @abstractmethod
    def free(self, address: int, stream: int | None) -> None: ...

    @abstractmethod
    def trim(self) -> None: ...

    @abstractmethod
    def _used_and_reserved(self) -> tuple[int, int]: ...

    def adopt(self, stream: int) -> None:  # noqa: B027 (only a pool's memory needs it)
        """Tell compute-sanitizer that a new stream comes after the host's earlier waits."""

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
        used, reserved = self._used_and_reserved()
        for asked, taken in self.mapped.copy().values():
            used, reserved = used + asked, reserved + taken
        own = self._process_bytes()
        return used, reserved, None if own is None else max(own - reserved, 0)

    def available(self) -> int:
        return self.device.available()

    def _process_bytes(self) -> int | None:
        """This process's alone, or None where NVML cannot tell, as in a PID namespace."""
        if self._gpu is not None:
            with contextlib.suppress(pynvml.NVMLError):
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpu):
                    if process.pid == os.getpid() and process.usedGpuMemory is not None:
                        return int(process.usedGpuMemory)
        return None


def _management_handle(device: Device) -> Any:
    try:
        pynvml.nvmlInit()
        bus = check(cu.cuDeviceGetPCIBusId(32, device.handle)).split(b"\0")[0]
        return pynvml.nvmlDeviceGetHandleByPciBusId(bus)
    except pynvml.NVMLError:
        return None
