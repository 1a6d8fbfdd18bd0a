"""Whether the driver and TensorRT go together, and what to install if they do not.

Only major versions of CUDA are compared, because a program runs on any driver of its own major
version or a later one. The driver's version is that of the ``libcuda`` that this process loads,
so a forward-compatibility package counts. Nothing here needs cuda-bindings or a GPU.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path
from typing import Any

from trt_async.errors import Unavailable

PACKAGES = ("tensorrt", "tensorrt_rtx", "tensorrt_lean")

#: The first release of the driver for each major version of CUDA that the backend runs on.
DRIVERS = {12: 525, 13: 580}

_LIBRARY = re.compile(r"/.*/lib(?:nvinfer|nvinfer_lean|tensorrt_rtx)\.so[.\d]*$", re.MULTILINE)
_COMPILER = re.compile(rb"Cuda compilation tools, release (\d+)\.")
_PIECE = 1 << 20  # Searching holds the GIL, so a library is searched a little at a time.


def require_linux() -> None:
    if (system := platform.system()) != "Linux":
        name = "macOS" if system == "Darwin" else system
        instead = "Use WSL 2, or" if system == "Windows" else "Use"
        raise Unavailable(
            f"the tensorrt backend needs Linux, and this is {name}. {instead} the dry-run backend."
        )


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed or not version else (version.value // 1000, version.value % 1000 // 10)


def installed_package() -> str | None:
    """The first of ``PACKAGES`` that is installed, unless ``TRT_ASYNC_TENSORRT`` names one."""
    chosen = os.environ.get("TRT_ASYNC_TENSORRT")
    return next(filter(importlib.util.find_spec, [chosen] if chosen else PACKAGES), None)


def what_to_install() -> str:
    """The extra that suits this machine, in a sentence."""
    driver = driver_cuda()
    majors = [max(min(driver[0], max(DRIVERS)), min(DRIVERS))] if driver else [*DRIVERS]
    system = " or ".join(f"'system-cu{major}'" for major in majors)
    if package := installed_package():
        return f"Install trt-async's {system} extra, which leaves your {package} package alone."
    full = " or ".join(
        [*(f"'cu{major}'" for major in majors), *(["'rtx'"] if 13 in majors else [])]
    )
    return (
        f"Install trt-async's {full} extra. If the system has a TensorRT already, as NVIDIA's "
        "containers and Jetson do, let Python see it (venv --system-site-packages) and install "
        f"the {system} extra instead."
    )


def check_driver(trt: Any) -> None:
    """On too old a driver, TensorRT crashes as it makes a runtime, or blames the plan."""
    driver = driver_cuda()
    if driver is None:
        return
    needed = _wheel_cuda(trt)
    if needed is None and driver[0] < max(DRIVERS):  # Else the search is not worth its time.
        needed = _library_cuda()
    if needed is None or needed <= driver[0]:
        return
    release = f"{DRIVERS[needed]} or later" if needed in DRIVERS else f"one for CUDA {needed}"
    other = f"{trt.__name__.replace('_', '-')}-cu{driver[0]}"
    swap = f"replace this TensorRT with {other}, " if driver[0] in DRIVERS else ""
    raise Unavailable(
        f"the NVIDIA driver is too old: it supports CUDA {driver[0]}.{driver[1]}, and "
        f"{trt.__name__} {trt.__version__} is built for CUDA {needed}. Update the driver to "
        f"{release}, {swap}or on a data-centre GPU put NVIDIA's cuda-compat-{needed} libraries on "
        "LD_LIBRARY_PATH."
    )


def tensorrt_cuda(trt: Any) -> int | None:
    """The major version of CUDA that a TensorRT is built for, if that can be told."""
    return _wheel_cuda(trt) or _library_cuda()


def _wheel_cuda(trt: Any) -> int | None:
    """Wheels have it in their names. Two that differ share a folder, so then either may be live."""
    if not getattr(trt, "__file__", None):
        return None
    beside = [str(Path(trt.__file__).parents[1])]
    majors = {
        major
        for major in range(min(DRIVERS), max(DRIVERS) + 3)
        if any(importlib.metadata.distributions(name=f"{trt.__name__}_cu{major}_libs", path=beside))
    }
    return majors.pop() if len(majors) == 1 else None


@functools.cache
def _library_cuda() -> int | None:
    """TensorRT has no call for it, but the kernels in its library name their compiler."""
    majors: set[int] = set()
    with contextlib.suppress(OSError):
        mapped = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for path in set(_LIBRARY.findall(mapped)):
            with open(path, "rb") as library:
                tail = b""
                while piece := library.read(_PIECE):
                    majors.update(map(int, _COMPILER.findall(tail + piece)))
                    tail = piece[-64:]
    return min(majors, default=None)  # In doubt, refuse nothing.
