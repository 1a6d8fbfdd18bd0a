"""The streams that other libraries are asked to put behind their own, when they share a tensor."""

from collections.abc import Callable

from trt_async.backends.base import Stream

MOST = 32  # Past this many producers that have not finished, some share a stream.


class Intake:
    """Safe from any thread. Two that take the same stream only wait for each other's producer."""

    def __init__(self, new_stream: Callable[[], Stream]) -> None:
        self._new_stream = new_stream
        self._streams: list[Stream] = []

    def idle(self) -> int:
        """A stream that no earlier producer is holding up."""
        for stream in self._streams:
            if stream.done():
                return stream.handle
        if len(self._streams) < MOST:
            self._streams.append(self._new_stream())
        return self._streams[-1].handle

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()
