"""Summaries whose size does not depend on how much they are given."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

#: Whole numbers, as floats so that no sum of a damaged log's figures can overflow.
Numbers = NDArray[np.float64]

OTHERS = "(others)"
LONGEST_NAME = 200
MAX_ENGINES = 64  # Past this, further engines are counted together.

_BITS = 8
_BUCKETS = 400


def clip(text: str, length: int = LONGEST_NAME) -> str:
    """Fused layers have long names that differ only at the end, hence the checksum."""
    if len(text) <= length:
        return text
    return f"{text[: length - 9]}…{zlib.crc32(text.encode()):08x}"


def fit(name: str, names: Collection[str], most: int) -> str:
    """What to file a name under: once there are ``most``, further ones go together."""
    name = clip(name)
    return name if name in names or len(names) < most else OTHERS


def entry(table: dict[str, T], name: str, new: Callable[[], T], most: int) -> T:
    if name not in table and (name := fit(name, table, most)) not in table:
        table[name] = new()
    return table[name]


def format_us(us: float) -> str:
    if us < 1000:
        return f"{us:.0f} µs" if us >= 10 or us == int(us) else f"{us:.1f} µs"
    return f"{us / 1e3:.2f} ms" if us < 1e6 else f"{us / 1e6:,.2f} s"


def format_seconds(seconds: float | None) -> str:
    return "unknown" if seconds is None else format_us(round(seconds * 1e6))


def format_context(context: Mapping[str, object]) -> str:
    return clip(" ".join(f"{key}={value}" for key, value in context.items()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def bucketed(values: Numbers) -> Numbers:
    """The middle of the bucket in which a ``Histogram`` counts each value."""
    width = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - _BITS, 0))
    middles: Numbers = np.floor(values / width) * width + np.floor(width / 2)
    return middles


class Histogram:
    """Whole numbers, exact below 256 and within 0.4% above."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.largest = 0

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, value: int) -> None:
        if value > self.largest:
            self.largest = value
        if (spare := value.bit_length() - _BITS) > 0:
            value = (value >> spare << spare) + (1 << spare - 1)
        self.counts[value] += 1

    def extend(self, values: Numbers) -> None:
        self.largest = max(self.largest, int(values.max(initial=0)))
        middles, counts = np.unique(bucketed(values), return_counts=True)
        self.counts.update(dict(zip(map(int, middles.tolist()), counts.tolist(), strict=True)))

    def merge(self, other: "Histogram") -> None:
        self.largest = max(self.largest, other.largest)
        self.counts.update(other.counts)

    def percentile(self, percent: float) -> int:
        """By nearest rank."""
        rank = self.counts.total() * percent / 100
        for value, count in sorted(self.counts.items()):
            rank -= count
            if rank <= 0:
                return min(value, self.largest)
        return self.largest


class Point(NamedTuple):
    time: float
    total: int
    parts: dict[str, int]


class Timeline:
    """Keeps the highest and the last point of each slice of time, and widens the slices to fit."""

    def __init__(self) -> None:
        self._width = 1e-4
        self._slices: dict[int, tuple[Point, Point]] = {}

    def add(self, point: Point) -> None:
        """Time starts at 0, and never goes back."""
        while point.time >= self._width * _BUCKETS:
            points, self._slices = self.points(), {}
            self._width *= 2
            for earlier in points:
                self._place(earlier)
        self._place(point)

    def points(self) -> list[Point]:
        pairs = self._slices.values()
        return [p for peak, last in pairs for p in ((last,) if peak is last else (peak, last))]

    def _place(self, point: Point) -> None:
        index = int(point.time / self._width)
        peak = self._slices[index][0] if index in self._slices else point
        self._slices[index] = (peak if peak.total > point.total else point, point)
