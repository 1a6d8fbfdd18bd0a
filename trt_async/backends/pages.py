"""Host memory for the pinned pool, and the ways to copy arrays into it.

A fork must not make the pages copy-on-write, or the parent's next write would leave the GPU with
the old ones. So they are shared with a child.

NumPy lets go of the GIL for each array that it copies. Beside a busy thread, to get it back takes
far longer than the copy. So a caller copies with the GIL held, and a worker copies many arrays with
one ``pwritev`` into an anonymous file. A write to that file can also go on in the background.
"""

import contextlib
import ctypes
import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.writes import Write

_MOST_PIECES = 1024  # Linux's IOV_MAX.
_SMALL = 1 << 13  # Bytes. Such pieces are quickest to join as ``bytes``, though that copies twice.
_SHORT = 1 << 15  # Such a copy is over before another thread could be asked for it.
_LARGE = 4 << 20  # Such pieces are each worth giving up the GIL for. NumPy is quicker than a write.
_MAP_FIXED = 0x10


class _File(int):
    """It is closed with its last reference. A write that outlasted it could reach another file."""

    def __del__(self, close: Any = os.close) -> None:
        close(self)


class HostPages:
    """``array`` stays readable after ``close``. With a ``file``, they are the start of that."""

    def __init__(self, size: int, *, joining: bool = False, file: int | None = None) -> None:
        self._file: _File | None = None
        if file is not None:
            self.pages = mmap.mmap(file, size)
        else:
            self.pages = (self._map_file(size) if joining else None) or mmap.mmap(-1, max(size, 1))
        self.array = np.frombuffer(self.pages, np.uint8)[:size]
        self.address: int = self.array.ctypes.data
        self.on_device = self.address
        self._bytes = self.array.data

    def _map_file(self, size: int) -> mmap.mmap | None:
        """None where the system has no such files, or this process may not have one more."""
        try:
            self._file = _File(os.memfd_create("trt-async staging"))
            os.posix_fallocate(self._file, 0, size)
            return mmap.mmap(self._file, size)
        except (AttributeError, OSError):
            self._file = None
            return None

    def write(self, offset: int, pieces: list[NDArray[Any]], size: int, *, on_worker: bool) -> None:
        if size <= _SMALL * len(pieces):
            self._bytes[offset : offset + size] = b"".join([piece.tobytes() for piece in pieces])
            return
        if sum([piece.nbytes for piece in pieces]) != size:
            raise ValueError("an input has changed its size since it came")
        if on_worker and size < _LARGE * len(pieces) and self._write_file(offset, pieces) == size:
            return
        for piece in pieces:
            target = self.array[offset : (offset := offset + piece.nbytes)]
            if on_worker or not piece.flags.c_contiguous:
                target.view(piece.dtype).reshape(piece.shape)[...] = piece
            else:
                target.data[:] = piece.reshape(-1).view(np.uint8).data

    def start_write(self, offset: int, array: NDArray[Any], owner: object) -> Write | None:
        if (file := self._file) is not None and array.nbytes > _SHORT and array.flags.c_contiguous:
            with contextlib.suppress(OSError):
                return Write(array, file, offset, (file, owner))
        self.write(offset, [array], array.nbytes, on_worker=False)
        return None

    def _write_file(self, offset: int, pieces: list[Any]) -> int:
        if (file := self._file) is not None and 1 < len(pieces) <= _MOST_PIECES:
            with contextlib.suppress(ValueError):  # One of them is not contiguous.
                return os.pwritev(file, pieces, offset)
        return 0

    def close(self) -> None:
        self._file = None


def make_private(pages: NDArray[np.uint8]) -> None:
    """In a forked child, put pages of its own in place of some that its parent goes on using."""
    address, content = pages.ctypes.data, pages.tobytes()
    kinds = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    call = ctypes.CFUNCTYPE(ctypes.c_void_p, *kinds)(("mmap", ctypes.CDLL(None)))
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if call(address, len(content), access, flags, -1, 0) != address:
        raise MemoryError("a forked child has no memory for its copy of a pinned array")
    ctypes.memmove(address, content, len(content))
