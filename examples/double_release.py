"""Two clean-up paths release one buffer. The owner frees it once, and records the second try."""

from trt_async.testing import Scenario

with Scenario() as s:
    buffer = s.allocate(4096)
    s.free(buffer)  # In the error handler,
    s.free(buffer)  # and again in the finally.

print(s.report)
