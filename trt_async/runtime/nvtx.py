"""NVTX ranges, which put requests, batches and maintenance on the timeline of Nsight Systems."""

from collections.abc import Callable
from functools import partial

from trt_async.errors import Unavailable


class Ranges:
    def __init__(self) -> None:
        try:
            import nvtx
        except ImportError as error:
            raise Unavailable("nvtx=True needs: pip install 'trt-async[nvtx]'") from error
        self._nvtx = nvtx
        self.begin("open", 0)()  # The first range loads the profiler's library, which is slow.

    def begin(self, message: str, number: int) -> Callable[[], None]:
        """The result ends the range, on any thread.

        NVTX keeps every message for good, so a number that varies is the range's payload.
        """
        began = self._nvtx.start_range(message, domain="trt_async", payload=number)
        return partial(self._nvtx.end_range, began)
