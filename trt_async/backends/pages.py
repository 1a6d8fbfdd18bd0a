"""Host memory for the pinned pool, and the ways to copy arrays into it.

A fork must not make the pages copy-on-write, or the parent's next write would leave the GPU with
the old ones. So they are shared with a child.

NumPy lets go of the GIL for each array that it copies. Beside a busy thread, to get it back takes
far longer than the copy. So a short copy is made with the GIL held, and a long one is a write to
anonymous files, which goes on in the background. The kernel lets one thread at a time write to a
file, so the pages are stripes of several.
"""

import contextlib
import ctypes
import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.backends import writes

_SMALL = 1 << 13  # Bytes. Such pieces are quickest to join as ``bytes``, though that copies twice.
_SHORT = 1 << 15  # Such a copy is over before another thread could be asked for it.
_LARGE = 8 << 20  # Such a piece is worth giving up the GIL for.
_FILES, _STRIPE = 4, 1 << 20
_MAP_FIXED = 0x10


class _File(int):
    """It is closed with its last reference. A write that outlasted it could reach another file."""

    def __del__(self, close: Any = os.close) -> None:
        close(self)


class HostPages:
    """``array`` stays readable after ``close``. With a ``file``, they are the start of that."""

    def __init__(self, size: int, *, striped: bool = False, file: int | None = None) -> None:
        self.pages = mmap.mmap(-1, max(size, 1)) if file is None else mmap.mmap(file, size)
        self.array = np.frombuffer(self.pages, np.uint8)[:size]
        self.address: int = self.array.ctypes.data
        self.on_device = self.address
        self._bytes = self.array.data
        self._files: list[_File] = []
        if striped and size >= _STRIPE and writes.is_available():
            with contextlib.suppress(AttributeError, OSError):  # It may have no more files.
                self._files = _map_stripes(self.address, size)

    def write(self, offset: int, pieces: list[NDArray[Any]], size: int) -> None:
        if size <= _SMALL * len(pieces):
            self._bytes[offset : offset + size] = b"".join([piece.tobytes() for piece in pieces])
            return
        _check_size(pieces, size)
        for piece in pieces:
            target = self.array[offset : (offset := offset + piece.nbytes)]
            if piece.nbytes > _LARGE or not piece.flags.c_contiguous:
                target.view(piece.dtype).reshape(piece.shape)[...] = piece
            else:
                target.data[:] = piece.reshape(-1).view(np.uint8).data

    def writes_in_background(self, piece: NDArray[Any]) -> bool:
        return piece.nbytes > _SHORT and piece.flags.c_contiguous and bool(self._files)

    def start_write(
        self, offset: int, pieces: list[NDArray[Any]], size: int, owner: object
    ) -> writes.Write | None:
        files, spans, at = self._files, [], offset
        if files and size > _SMALL * len(pieces):
            _check_size(pieces, size)
            for piece in pieces:
                end = at + piece.nbytes
                if not self.writes_in_background(piece):
                    self.write(at, [piece], end - at)
                    at = end
                    continue
                shift = piece.ctypes.data - at
                while at < end:
                    length = min(end - at, _STRIPE - at % _STRIPE)
                    spans.append((files[at // _STRIPE % len(files)], at, at + shift, length))
                    at += length
            if not spans:
                return None
            if not (write := writes.Write(spans, (pieces, files, owner))).refused:
                return write
            write.wait()
        self.write(offset, pieces, size)
        return None

    def close(self) -> None:
        self._files = []


def _check_size(pieces: list[NDArray[Any]], size: int) -> None:
    if sum([piece.nbytes for piece in pieces]) != size:
        raise ValueError("an input has changed its size since it came")


def _map_stripes(address: int, size: int) -> list[_File]:
    """Each stripe has the same offset in its file as in memory, so the files have holes."""
    starts = range(0, size, _STRIPE)
    files = [_File(os.memfd_create("trt-async staging")) for _ in starts[:_FILES]]
    for index, start in enumerate(starts):
        file, length = files[index % len(files)], min(_STRIPE, size - start)
        os.posix_fallocate(file, start, length)
        _map_over(address + start, length, mmap.MAP_SHARED, file, start)
    return files


def make_private(pages: NDArray[np.uint8]) -> None:
    """In a forked child, put pages of its own in place of some that its parent goes on using."""
    address, content = pages.ctypes.data, pages.tobytes()
    _map_over(address, len(content), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    ctypes.memmove(address, content, len(content))


def _map_over(address: int, size: int, flags: int, file: int = -1, offset: int = 0) -> None:
    """A failure may leave nothing mapped there."""
    kinds = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    call = ctypes.CFUNCTYPE(ctypes.c_void_p, *kinds)(("mmap", ctypes.CDLL(None)))
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if call(address, size, access, flags | _MAP_FIXED, file, offset) != address:
        raise MemoryError("the system could not map pages for a pinned array")
