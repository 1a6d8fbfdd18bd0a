"""The clock of the server's deadlines and periodic checks.

They call ``clock.now()`` and ``clock.sleep()`` through this module, so that a test can put in a
clock that moves only when it is told to.
"""

from time import monotonic as now

from anyio import sleep

__all__ = ["now", "sleep"]
