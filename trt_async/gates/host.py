"""Tells growth of the process's host memory from what the harness takes to get ready for shapes."""

from collections.abc import Iterator

from trt_async.events import Inferred, Shape
from trt_async.gates.series import Series

HOST = "the process's host memory"

_DRIFT = 32 << 20  # Python and malloc can take this much more without any leak.
# TensorRT-RTX keeps host memory for each change of a context's shape, until the harness replaces
# the context. So each change excuses some growth, but a leak outgrows them all in the end.
_FOR_A_RESHAPE = 4 << 20
_FOR_ALL_RESHAPES = 2 << 30
_RESHAPES = "changes of shape"


class Host:
    """The process's resident memory. It is logged only when it changes, so the latest sample
    stands for every inference until the next."""

    def __init__(self) -> None:
        self.resident: int | None = None
        # A build, or the compilation of a graph, takes more and more while requests are served.
        self.loading: set[int] = set()  # These are engines.
        self.compiling: set[int] = set()  # These are the allocations of the graphs' sample inputs.
        self._series = Series()
        #: The latest in a plain enqueue, by engine and lane. Each such pair is a context.
        self._shapes: dict[tuple[int, int], dict[str, Shape]] = {}
        self._reshapes = 0

    def restart(self, inferences: int) -> None:
        self._series = Series(inferences)
        self._shapes.clear()

    def inferred(self, inferences: int, event: Inferred) -> None:
        if self.loading or self.compiling:
            self.loading.discard(event.engine)
            self.restart(inferences)
            return
        if event.path == "enqueue" and self._shapes.get((event.engine, event.lane)) != event.shapes:
            self._shapes[event.engine, event.lane] = event.shapes
            self._reshapes += 1
        if inferences >= self._series.due and self.resident is not None:
            self._series.add(inferences, {HOST: self.resident, _RESHAPES: self._reshapes})

    def rising(self) -> Iterator[tuple[str, float, int]]:
        for origin, rate, latest in self._series.rising():
            _, earlier = self._series.windows()[0][0]
            excused = min((self._reshapes - earlier[_RESHAPES]) * _FOR_A_RESHAPE, _FOR_ALL_RESHAPES)
            if origin == HOST and latest - earlier[HOST] >= _DRIFT + excused:
                yield origin, rate, latest
