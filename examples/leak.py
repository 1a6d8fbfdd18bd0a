"""A request takes memory and never gives it back. The finding says whose it was."""

from trt_async.testing import Scenario

with Scenario() as s, s.engine("resnet50.plan"):
    weights = s.allocate(50 << 20)
    with s.request():
        s.free(s.allocate(4096))
    with s.request():
        s.allocate(4096, origin="workspace")  # Forgotten.
    s.free(weights)

print(s.report)
