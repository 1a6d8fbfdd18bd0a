"""Loads and launches our own two kernels, from the PTX files beside this one."""

import ctypes
import functools
from importlib import resources
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.nvidia.driver import check

_THREADS = 256
_UNITS_A_BLOCK = 8 * _THREADS  # Enough to make up for each thread's reading of the tables.
_MOST_BLOCKS = 1024


@functools.cache
def _kernel(file: str, name: bytes) -> Any:
    """A library's kernel belongs to no context, so it serves every GPU, and a green context."""
    source = resources.files(__package__).joinpath(file).read_bytes() + b"\0"
    library = check(cu.cuLibraryLoadData(source, [], [], 0, [], [], 0))
    return check(cu.cuLibraryGetKernel(library, name))


def copy_slots(
    stream: Any, rows_at: int, rows: int, copies_at: int, copies: int, units: int
) -> None:
    kernel = _kernel("slot_copies.ptx", b"copy_slots")
    grid = (min(-(-units // _UNITS_A_BLOCK), _MOST_BLOCKS), copies, rows)
    arguments = ((rows_at, copies_at), (ctypes.c_uint64, ctypes.c_uint64))
    check(cu.cuLaunchKernel(kernel, *grid, _THREADS, 1, 1, 0, stream, arguments, 0))


def write_time(stream: Any, target: int) -> None:
    kernel, arguments = _kernel("clock.ptx", b"write_time"), ((target,), (ctypes.c_uint64,))
    check(cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0))
