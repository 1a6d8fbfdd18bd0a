"""Copies that do not fight the event loop for the GIL.

NumPy lets go of the GIL for each array of over 500 elements that it copies, and beside a busy
loop, getting it back takes longer than the copy. Thirty-two times a batch, that starves the GPU.
"""

import ctypes
import os
import sys
from array import array
from collections.abc import Sequence
from itertools import count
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
    """Have Linux copy all the parts in one call, and so in one release of the GIL. It writes a
    process's memory, here our own. A sandbox may refuse that, and then it has done no harm."""
    if _write_memory is None or {part.dtype for part in parts} != {out.dtype}:
        return False
    spans = array("L", (0, 0)) * (1 + len(parts))  # Each an address and a size: struct iovec.
    target, word = spans.buffer_info()[0], spans.itemsize
    try:
        for span, part in zip(count(target, 2 * word), (out, *parts)):
            _locate(part, span, span + word)
    except ValueError:  # It is not contiguous.
        return False
    if sum(spans[3::2]) != out.nbytes:
        return False
    return bool(
        _write_memory(os.getpid(), target + 2 * word, len(parts), target, 1, 0) == out.nbytes
    )


_word, _pointer = ctypes.c_ulong, ctypes.c_void_p

# In Python's stable ABI, and several times as fast as an array's ``ctypes.data``.
_locate = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _pointer, _pointer)(
    ("PyObject_AsReadBuffer", ctypes.pythonapi)
)

_write_memory = None
if sys.platform == "linux":
    _write_memory = ctypes.CFUNCTYPE(
        ctypes.c_ssize_t, ctypes.c_int, _pointer, _word, _pointer, _word, _word
    )(("process_vm_writev", ctypes.CDLL(None)))
