"""Writes an array into a file in the background, with POSIX asynchronous I/O.

The C library does that on threads of its own, which never need the GIL. A Python thread has to win
the GIL before and after each copy, and under load that costs every thread as much as the copy does.
"""

import ctypes
import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

_SIGEV_NONE = 1


class _Control(ctypes.Structure):
    """``struct aiocb``, as 64-bit Linux has it."""

    _fields_ = (
        ("file", ctypes.c_int),
        ("operation_and_priority", ctypes.c_int * 2),
        ("source", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("signal", ctypes.c_char * 12),
        ("notify", ctypes.c_int),
        ("reserved", ctypes.c_char * 80),
        ("offset", ctypes.c_int64),
        ("spare", ctypes.c_char * 32),
    )


class _Library(NamedTuple):
    write: Callable[..., int]
    error: Callable[..., int]
    written: Callable[..., int]
    suspend: Callable[..., int]  # It alone can wait, and it alone lets go of the GIL.


@functools.cache
def _library() -> _Library | None:
    if sys.platform != "linux" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    try:
        held, released = ctypes.PyDLL("librt.so.1"), ctypes.CDLL("librt.so.1")
    except OSError:
        return None
    held.aio_return.restype = ctypes.c_ssize_t
    return _Library(held.aio_write, held.aio_error, held.aio_return, released.aio_suspend)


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
    """Copies a contiguous array. Any thread may ask after it, and one must see it end.

    Until then it keeps the array and the ``owner`` of the file. It raises ``OSError`` if it cannot
    begin. It fails if the array's memory is unmapped meanwhile, as a closed ``SharedMemory``'s is.
    """

    __slots__ = ("_control", "_kept", "_library", "failed")

    def __init__(self, array: NDArray[Any], file: int, offset: int, owner: object) -> None:
        library = _library()
        assert library is not None
        self.failed = False
        self._library = library
        self._kept: object = array, owner
        self._control = ctypes.pointer(
            _Control(file, (0, 0), array.ctypes.data, array.nbytes, b"", _SIGEV_NONE, b"", offset)
        )
        _unfinished.add(self)
        if library.write(self._control):
            _unfinished.discard(self)
            raise OSError("the C library has no thread for a write")

    def is_done(self) -> bool:
        if self._kept is not None:
            if self._library.error(self._control) == errno.EINPROGRESS:
                return False
            self.failed = self._library.written(self._control) != self._control.contents.size
            self._kept = None
            _unfinished.discard(self)
        return True

    def wait(self) -> None:
        while not self.is_done():
            self._library.suspend(ctypes.byref(self._control), 1, None)
