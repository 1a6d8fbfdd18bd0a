"""Host memory for staging, which a backend may pin.

NumPy lets go of the GIL for each array that it copies. Beside a busy event loop, a worker takes far
longer to get it back than the copy takes, and thirty-two times a batch that starves the GPU. So
memory for joining is an anonymous file, into which one ``pwritev`` copies a whole batch.
"""

import contextlib
import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_PIECES = 1024  # Linux's IOV_MAX.


class HostPages:
    """``array`` stays readable after ``close``."""

    def __init__(self, size: int, *, joining: bool = False) -> None:
        self._file: int | None = None
        self.pages = (self._map_file(size) if joining else None) or _map_anonymous(size)
        self.array = np.frombuffer(self.pages, np.uint8)[:size]
        self.address: int = self.array.ctypes.data

    def _map_file(self, size: int) -> mmap.mmap | None:
        """None where the system has no such files, or this process may not have one more."""
        try:
            self._file = os.memfd_create("trt-async staging")
            os.posix_fallocate(self._file, 0, size)
            return mmap.mmap(self._file, size)
        except (AttributeError, OSError):
            HostPages.close(self)
            return None

    def concatenate(self, pieces: list[Any], out: NDArray[Any]) -> None:
        if self._file is not None and 1 < len(pieces) <= _MOST_PIECES:
            shape, dtype = out.shape[1:], out.dtype
            alike = all(piece.dtype == dtype and piece.shape[1:] == shape for piece in pieces)
            if alike and sum(map(len, pieces)) == len(out):
                with contextlib.suppress(ValueError):  # One of them is not contiguous.
                    if os.pwritev(self._file, pieces, out.ctypes.data - self.address) == out.nbytes:
                        return
        np.concatenate(pieces, out=out)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


def _map_anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
