"""Loads and launches the kernel in ``slot_copies.ptx``."""

import ctypes
import functools
from importlib import resources
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.nvidia.driver import check

_THREADS = 256
_UNITS_A_BLOCK = 8 * _THREADS  # Enough to make up for each thread's reading of the tables.
_MOST_BLOCKS = 1024
_TYPES = (ctypes.c_uint64, ctypes.c_uint64)


@functools.cache
def _kernel() -> Any:
    """A library's kernel belongs to no context, so it serves every GPU, and a green context."""
    source = resources.files(__package__).joinpath("slot_copies.ptx").read_bytes() + b"\0"
    library = check(cu.cuLibraryLoadData(source, [], [], 0, [], [], 0))
    return check(cu.cuLibraryGetKernel(library, b"copy_slots"))


def launch(stream: Any, rows_at: int, rows: int, copies_at: int, copies: int, units: int) -> None:
    grid = (min(-(-units // _UNITS_A_BLOCK), _MOST_BLOCKS), copies, rows)
    arguments = ((rows_at, copies_at), _TYPES)
    check(cu.cuLaunchKernel(_kernel(), *grid, _THREADS, 1, 1, 0, stream, arguments, 0))
