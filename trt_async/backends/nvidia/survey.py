"""The driver, GPU and TensorRT that this process finds, and what is wrong with them."""

import contextlib
import importlib
import importlib.metadata
from collections.abc import Callable

from trt_async.backends import lacks_gpu_packages
from trt_async.backends.nvidia import compatibility
from trt_async.backends.nvidia.library import find_library
from trt_async.errors import Error, Unavailable

#: Takes a subject and what was found of it, as soon as that is known.
Tell = Callable[[str, str], None]

_HOPPER = (9, 0)


def survey(ordinal: int, found: Tell) -> list[str]:
    """Return each problem, with its remedy. One problem does not hide another."""
    try:
        compatibility.require_linux()
    except Unavailable as error:
        return [str(error)]
    problems = []
    found("Driver", _describe_driver())

    capability = None
    try:
        capability = _survey_gpu(ordinal, found)
    except ImportError as error:
        found("GPU", "not looked for")
        problems.append(str(lacks_gpu_packages(error)))
    except Error as error:
        found("GPU", "none that can be used")
        problems.append(str(error))

    found("TensorRT", _describe_tensorrt())
    try:
        library = find_library()
        compatibility.check_driver(library.trt)
    except Unavailable as error:
        problems.append(str(error))
    else:
        is_rtx = library.trt.__name__ == "tensorrt_rtx"
        if is_rtx and library.version.startswith("1.7.") and capability == _HOPPER:
            problems.append(
                "TensorRT-RTX 1.7 refuses to load a plan on this GPU. Install trt-async's 'rtx' "
                "extra, which gives 1.6."
            )
    return problems


def _describe_driver() -> str:
    if (cuda := compatibility.driver_cuda()) is None:
        return "none"
    supports = f"for CUDA {cuda[0]}.{cuda[1]}"
    with contextlib.suppress(ImportError):
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return f"{pynvml.nvmlSystemGetDriverVersion()}, {supports}"
    return supports


def _survey_gpu(ordinal: int, found: Tell) -> tuple[int, int]:
    from trt_async.backends.nvidia.driver import Device
    from trt_async.backends.nvidia.pool import open_memory

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found("cuda-bindings", importlib.metadata.version("cuda-bindings"))
    device = Device(ordinal)
    major, minor = device.compute_capability()
    free = open_memory(device).available() / 2**30
    pools = "memory pools" if device.has_pools() else "no memory pools, so plain allocations"
    found("GPU", f"{device.name}, compute capability {major}.{minor}, {free:.1f} GiB free, {pools}")
    return major, minor


def _describe_tensorrt() -> str:
    if (name := compatibility.installed_package()) is None:
        return "none"
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError):
        return f"{name}, which does not load"
    cuda = compatibility.tensorrt_cuda(trt)
    return f"{name} {trt.__version__}" + (f", for CUDA {cuda}" if cuda else "")
