"""Gives back to the system the memory that this process has freed, and that glibc would keep."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache


@cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def can_trim() -> bool:
    return _malloc_trim() is not None


def trim() -> None:
    """With another C library there is nothing to do. It lets go of the GIL."""
    if malloc_trim := _malloc_trim():
        malloc_trim(ctypes.c_size_t(0))
