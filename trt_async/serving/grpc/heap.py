"""How far this process's heap has grown beyond what its requests are known to hold.

gRPC shows nothing of a message until it is whole, so an idle stream looks just like one that has
stalled after 60 MiB. The allocator can tell them apart, at least in total.
"""

import ctypes
import sys
from functools import cache


class _Mallinfo2(ctypes.Structure):
    """See mallinfo(3)."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@cache
def _glibc() -> ctypes.CDLL | None:
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "mallinfo2"):
        library.mallinfo2.restype = _Mallinfo2
        return library
    return None


def allocated() -> int:
    """The bytes that malloc has handed out, or 0 if it does not tell. glibc's does, since 2.33."""
    if glibc := _glibc():
        info = glibc.mallinfo2()
        return int(info.uordblks + info.hblkhd)
    return 0


def trim(spare: float) -> None:
    """Hand free pages back to the kernel, if there are more than ``spare`` bytes of them.

    Each of gRPC's threads would otherwise keep the most that it has ever used.
    """
    if (glibc := _glibc()) and glibc.mallinfo2().fordblks > spare:
        glibc.malloc_trim(ctypes.c_size_t(0))


class Growth:
    def __init__(self) -> None:
        self._baseline = allocated()
        self.measurable = self._baseline > 0

    def beyond(self, held: int) -> int:
        now = allocated()
        self._baseline = min(self._baseline, now)
        return max(now - held - self._baseline, 0)

    def forgive(self, held: int) -> None:
        """Call this while gRPC can be hiding nothing, so that any growth has another cause."""
        growth = self.beyond(held)
        self._baseline += growth
