"""A buffer is released on one stream while another may still read it. One wait is the cure."""

from trt_async.testing import Scenario

for careful in (False, True):
    with Scenario() as s:
        image = s.allocate(1 << 20, on="copy")
        s.wait("compute", on="copy")
        s.use(image, on="compute")
        if careful:
            s.wait("copy", on="compute")
        s.free(image, on="copy")

    print("With the wait:" if careful else f"With no wait, on the streams {s.streams}:")
    print(s.report)
