"""Gives freed memory back to the system while the budget is short.

glibc keeps what a process has freed, which saves it page faults. But the budget moves from one
process to another, and from bodies to shared memory, so what is kept could come to several budgets.
"""

import ctypes
import sys

from trt_async.serving import clock
from trt_async.serving.budget import Budget

_INTERVAL = 0.05


async def trim_under_pressure(budget: Budget) -> None:
    """Run until cancelled. With another C library there is nothing to do."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    while trim is not None:
        await clock.sleep(_INTERVAL)
        if 4 * budget.used > budget.limit:
            trim(0)
