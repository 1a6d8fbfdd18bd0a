"""Where owners get memory from."""

import ctypes
import itertools
from types import SimpleNamespace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Memory(Protocol):
    """Device memory, callable from any thread. A stream of None makes the call synchronous."""

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        """Return an address, or raise ``OutOfMemory``."""

    def free(self, address: int, stream: int | None) -> None: ...

    def synchronize(self, stream: int) -> None: ...

    def read(self, address: int, size: int, stream: int) -> NDArray[np.uint8]:
        """Copy to the host, after the work on the stream."""


class VirtualMemory(Protocol):
    """Device addresses, behind which memory can be put and taken away again."""

    def reserve(self, size: int, alignment: int) -> int: ...

    def map(self, address: int, *, crowded: bool) -> None:
        """It can raise ``OutOfMemory``. ``crowded`` says that other engines could make room."""

    def unmap(self, address: int) -> None:
        """No work may be using it."""

    def free(self, address: int, stream: int | None) -> None:
        """Whether it is mapped or not."""


def borrow(address: int, size: int) -> NDArray[np.uint8]:
    """A view of host memory that somebody else keeps alive. Its own views keep *it* alive."""
    if size == 0:
        return np.empty(0, np.uint8)
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


#: The address in a capsule of the given name.
open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SyntheticMemory:
    """Addresses with nothing behind them, for walking an owner through its paces."""

    def __init__(self) -> None:
        self._slots = itertools.count(1)

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        return next(self._slots) << 48

    def free(self, address: int, stream: int | None) -> None:
        pass

    def synchronize(self, stream: int) -> None:
        pass

    def read(self, address: int, size: int, stream: int) -> NDArray[np.uint8]:
        return np.zeros(size, np.uint8)
