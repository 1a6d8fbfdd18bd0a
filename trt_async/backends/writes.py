"""Writes memory into files in the background, with POSIX asynchronous I/O.

The C library does that on threads of its own, one for each file, which never need the GIL. A Python
thread has to win the GIL before and after each copy, and under load that costs as much as the copy.
"""

import ctypes
import errno
import functools
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

#: ``struct aiocb``, as 64-bit Linux has it: the file, the operation, the source and its size, how
#: to notify, and the offset in the file.
_CONTROL = struct.Struct("ii8xPN12xi80xq32x")
_LIO_WRITE = _LIO_NOWAIT = _SIGEV_NONE = 1

#: A file, an offset in it, and the address and size of what goes there.
Span = tuple[int, int, int, int]


class _Library(NamedTuple):
    begin: Callable[..., int]
    error: Callable[[int], int]
    written: Callable[[int], int]
    suspend: Callable[..., int]  # It alone can wait, and it alone lets go of the GIL.


@functools.cache
def _library() -> _Library | None:
    if sys.platform != "linux" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    try:
        held, released = ctypes.PyDLL("librt.so.1"), ctypes.CDLL("librt.so.1")
    except OSError:
        return None
    held.aio_error.argtypes = held.aio_return.argtypes = [ctypes.c_void_p]
    held.aio_return.restype = ctypes.c_ssize_t
    return _Library(held.lio_listio, held.aio_error, held.aio_return, released.aio_suspend)


def is_available() -> bool:
    return not _inherited and _library() is not None


def _after_fork() -> None:
    """A child inherits the library's count of idle threads, and would wait for one for ever."""
    global _inherited
    _inherited = _library.cache_info().currsize > 0


_inherited = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

#: Until a write is seen to end, the C library may use its memory, whoever else has dropped it.
_unfinished: set["Write"] = set()


class Write:
    """Copies spans of memory. Any thread may ask after it, and one must see it end.

    Until then it refers to ``kept``, which must keep the memory and the files. It fails if the
    memory is unmapped meanwhile, as a closed ``SharedMemory``'s is.
    """

    __slots__ = ("_controls", "_kept", "_left", "_library", "_size", "failed", "refused")

    def __init__(self, spans: Sequence[Span], kept: object) -> None:
        library, pack, count = _library(), _CONTROL.pack, len(spans)
        assert library is not None
        self.failed = False
        self._library = library
        self._size = sum([span[3] for span in spans])
        packed = [pack(file, _LIO_WRITE, *what, _SIGEV_NONE, at) for file, at, *what in spans]
        memory = (ctypes.c_char * _CONTROL.size * count).from_buffer_copy(b"".join(packed))
        first = ctypes.addressof(memory)
        self._controls = range(first, first + count * _CONTROL.size, _CONTROL.size)
        self._left = self._controls  # Those that have not been seen to end.
        self._kept: object = memory, kept
        _unfinished.add(self)
        listed = struct.pack(f"{count}P", *self._controls)
        #: The library had no thread or no memory for some of it. The rest still has to end.
        self.refused = library.begin(_LIO_NOWAIT, listed, count, None) != 0

    def is_done(self) -> bool:
        kept, left, error = self._kept, self._left, self._library.error
        if kept is not None:
            while left and error(left[-1]) != errno.EINPROGRESS:
                left = left[:-1]
            self._left = left
            if left:
                return False
            self.failed = sum(map(self._library.written, self._controls)) != self._size
            self._kept = None
            _unfinished.discard(self)
        return True

    def wait(self) -> None:
        kept = self._kept  # noqa: F841 (another thread may see the end while this one sleeps)
        while not self.is_done():
            self._library.suspend(struct.pack("P", (self._left or self._controls)[-1]), 1, None)
