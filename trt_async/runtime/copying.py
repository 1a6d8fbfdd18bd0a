"""Copies that do not fight the event loop for the GIL.

NumPy lets go of the GIL for each array of over 500 elements that it copies, and beside a busy
loop, getting it back takes longer than the copy. Thirty-two times a batch, that starves the GPU.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMPY_THRESHOLD = 500
_LARGEST_HELD = 1 << 15  # Bytes that are copied with the GIL held: a few microseconds' worth.


def copy(view: NDArray[Any]) -> NDArray[Any]:
    if view.size <= _NUMPY_THRESHOLD or view.nbytes > _LARGEST_HELD:
        return view.copy()
    return np.ndarray(view.shape, view.dtype, bytearray(view.tobytes()))


def concatenate(parts: Sequence[NDArray[Any]], out: NDArray[Any]) -> None:
    """Along the first axis, into a contiguous array."""
    worth_it = len(parts) > 1 and parts[0].size > _NUMPY_THRESHOLD
    if not (worth_it and _gather(parts, out)):
        np.concatenate(parts, out=out)


def _gather(parts: Sequence[NDArray[Any]], out: NDArray[Any]) -> bool:
    """Have Linux copy all the parts in one call, and so in one release of the GIL. It reads a
    process's memory, here our own. A sandbox may refuse that, and then it has done no harm."""
    if _read_memory is None or not all(
        p.flags.c_contiguous and p.dtype == out.dtype for p in parts
    ):
        return False
    if sum(part.nbytes for part in parts) != out.nbytes:
        return False
    spans = np.array([(a.ctypes.data, a.nbytes) for a in (out, *parts)], np.uintp)  # struct iovec
    target, sources = spans.ctypes.data, spans[1:].ctypes.data
    return bool(_read_memory(os.getpid(), target, 1, sources, len(parts), 0) == out.nbytes)


_read_memory = None
if sys.platform == "linux":
    _word, _pointer = ctypes.c_ulong, ctypes.c_void_p
    _read_memory = ctypes.CFUNCTYPE(
        ctypes.c_ssize_t, ctypes.c_int, _pointer, _word, _pointer, _word, _word
    )(("process_vm_readv", ctypes.CDLL(None)))
