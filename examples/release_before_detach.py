"""A debug listener is released while TensorRT can still call it. One prerequisite fails."""

from trt_async.gates import debug_snapshot, prerequisites
from trt_async.testing import Scenario

with Scenario() as s:
    listener = s.listener()
    s.tensor(listener, "conv1", [0.5, 1.5])
    listener.release()  # Too soon.
    listener.detach()

for prerequisite in prerequisites(debug_snapshot(s.events, listener.id)):
    print(prerequisite)
print(s.report)
