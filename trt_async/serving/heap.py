"""What malloc holds in this process, and giving it back while the budget is short.

glibc keeps what a process has freed, which saves it page faults. But the budget moves from one
process to another, and from bodies to shared memory, so what is kept could come to several budgets.
"""

import ctypes
import sys
from functools import cache

from trt_async._heap import can_trim, trim
from trt_async.serving import clock
from trt_async.serving.budget import Budget

TRIM_INTERVAL = 0.05  # Seconds.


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


def keep_heap_warm() -> None:
    """Stop glibc from handing each body's pages back to the kernel, to fault them in again.

    glibc keeps twice the largest block that it has seen freed, for blocks of up to 32 MiB. So this
    frees one such block, whose pages are never touched.
    """
    bytes(30 << 20)


def trim_if_short(budget: Budget, in_use: int) -> None:
    if in_use > budget.limit / 4:
        trim()


async def trim_under_pressure(budget: Budget) -> None:
    """Run until cancelled. With another C library there is nothing to do.

    Reserved room does not count, or a few small gRPC calls would keep every process trimming.
    """
    while can_trim():
        await clock.sleep(TRIM_INTERVAL)
        trim_if_short(budget, budget.filled)


class Growth:
    """How far the heap has grown beyond what requests are known to hold.

    gRPC shows nothing of a message until it is whole, so an idle stream looks just like one that
    has stalled after 60 MiB. The allocator can tell them apart, at least in total.
    """

    def __init__(self) -> None:
        self._baseline = allocated()
        self.measurable = self._baseline > 0

    def beyond(self, held: int) -> int:
        now = allocated()
        self._baseline = min(self._baseline, now)
        return max(now - held - self._baseline, 0)

    def forgive(self, most: int) -> None:
        """Requests can hold ``most`` bytes now, so any further growth has another cause."""
        growth = self.beyond(most)
        self._baseline += growth
