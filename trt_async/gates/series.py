"""Tells steady growth from warm-up, one-off steps, noise and caches that fill."""

import math
from collections.abc import Iterator
from itertools import chain, pairwise

MIN_INFERENCES = 40
WINDOWS = 4
_MOST_POINTS = 256
_FEW_POINTS = 6  # In a window. With fewer, chance alone can make the floors of noise rise.


class Series:
    """Bytes by origin against inferences, thinned out as it grows so that its size is bounded."""

    def __init__(self, start: int = 0) -> None:
        self.due = self._start = start
        self._stride = 1
        self._points: list[tuple[int, dict[str, int]]] = []

    def add(self, inferences: int, sizes: dict[str, int]) -> None:
        self._points.append((inferences, sizes))
        if len(self._points) > _MOST_POINTS:
            del self._points[1::2]
            self._stride = math.ceil((inferences - self._start) / len(self._points))
        self.due = inferences + self._stride

    def windows(self) -> list[list[tuple[int, dict[str, int]]]]:
        """The second half in equal parts, the first being warm-up. Empty if it is too short."""
        if not self._points or self._points[-1][0] - self._start < MIN_INFERENCES:
            return []
        middle = (self._start + self._points[-1][0]) / 2
        late = [point for point in self._points if point[0] >= middle]
        if len(late) < 2 * WINDOWS:
            return []
        edges = [len(late) * k // WINDOWS for k in range(WINDOWS + 1)]
        return [late[start:end] for start, end in pairwise(edges)]

    def rising(self) -> Iterator[tuple[str, float, int]]:
        """Each origin that grows, its bytes for each inference, and its latest size."""
        windows = self.windows()
        for origin, latest in windows[-1][-1][1].items() if windows else ():
            values = [[sizes.get(origin, 0) for _, sizes in window] for window in windows]
            if rate := steady_rate([window[0][0] for window in windows], values):
                yield origin, rate, latest


def steady_rate(starts: list[int], windows: list[list[int]]) -> float:
    """Bytes for each inference, or 0 for anything but steady growth."""
    floors, peaks = [min(window) for window in windows], [max(window) for window in windows]
    steps = pairwise(zip(starts, floors, strict=True))
    rates = [(high - low) / (end - start) for (start, low), (end, high) in steps]
    falls = any(after < before for before, after in pairwise(chain(*windows)))
    steady = (
        min(rates) > 0  # A one-off cost rises once.
        and all(floors[k + 2] > peaks[k] for k in range(WINDOWS - 2))  # Noise keeps its range.
        and not (falls and len(windows[0]) < _FEW_POINTS)
        and peaks[-1] > peaks[-2]  # A cache that has filled is flat at the end,
        and rates[-1] > 0.4 * rates[0]  # and one that is nearly full slows down.
    )
    return (floors[-1] - floors[0]) / (starts[-1] - starts[0]) if steady else 0
