"""The metrics that Python models make. A series lasts until all that made it have been unloaded."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count, pairwise

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from trt_async.errors import InvalidInput

MAX_SERIES = 10_000  # Of one version of a model. Each of a histogram's buckets is one.

_NAME = re.compile(r"(?!trt_async_|nv_inference_)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__|le$)[a-zA-Z_][a-zA-Z0-9_]*")


@dataclass(slots=True)
class _Series:
    number: int
    bounds: list[float]
    counts: list[int]
    value: float = 0  # A histogram's sum.
    owners: set[object] = field(default_factory=set)


@dataclass(slots=True)
class _Family:
    description: str
    kind: str
    series: dict[frozenset[tuple[str, str]], _Series] = field(default_factory=dict)
    owners: set[object] = field(default_factory=set)


class Registry:
    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._series: dict[int, _Series] = {}
        self._numbers = count()
        self._sizes: Counter[object] = Counter()  # By owner.

    def add_family(self, owner: object, name: str, description: str, kind: str) -> None:
        if not _NAME.fullmatch(name):
            raise InvalidInput(f"{name!r} is not a metric's name, or it begins as the server's do")
        family = self._families.get(name) or _Family(description, kind)
        if family.kind != kind:
            raise InvalidInput(f"the metric {name!r} is a {family.kind} already")
        self._join(owner, family.owners, 1)
        self._families[name] = family

    def add_series(
        self, owner: object, name: str, labels: dict[str, str], bounds: list[float]
    ) -> int:
        if wrong := [label for label in labels if not _LABEL.fullmatch(label)]:
            raise InvalidInput(f"{wrong[0]!r} cannot be the name of a label")
        if not all(low < high for low, high in pairwise(bounds)):
            raise InvalidInput(f"a histogram's buckets must ascend, got {bounds}")
        bounds = [bound for bound in bounds if bound < float("inf")]
        known = self._families[name].series
        if (series := known.get(key := frozenset(labels.items()))) is None:
            series = _Series(next(self._numbers), bounds, [0] * (len(bounds) + 1))
        self._join(owner, series.owners, len(series.counts))
        known[key] = self._series[series.number] = series
        return series.number

    def change(self, method: str, number: int, value: float) -> None:
        series = self._series[number]
        series.value = value if method == "set" else series.value + value
        if method == "observe":
            series.counts[bisect_left(series.bounds, value)] += 1

    def value(self, number: int) -> float:
        return self._series[number].value

    def forget(self, owner: object) -> None:
        for name, family in list(self._families.items()):
            for key, series in list(family.series.items()):
                series.owners.discard(owner)
                if not series.owners:
                    del family.series[key], self._series[series.number]
            family.owners.discard(owner)
            if not family.owners:
                del self._families[name]
        del self._sizes[owner]

    def collect(self) -> Iterator[Metric]:
        for name, family in self._families.items():
            stem, kind = name, family.kind
            if kind == "counter":  # The client library would rename one that lacks this suffix.
                stem = name.removesuffix("_total") or name
                kind = "unknown" if stem == name else kind
            metric = Metric(stem, family.description, kind)
            for key, series in family.series.items():
                labels = dict(key)
                if kind != "histogram":
                    metric.add_sample(name, labels, series.value)
                    continue
                bounds = [*map(floatToGoString, series.bounds), "+Inf"]
                for bound, total in zip(bounds, accumulate(series.counts), strict=True):
                    metric.add_sample(f"{name}_bucket", labels | {"le": bound}, total)
                metric.add_sample(f"{name}_count", labels, sum(series.counts))
                metric.add_sample(f"{name}_sum", labels, series.value)
            yield metric

    def _join(self, owner: object, owners: set[object], size: int) -> None:
        if owner not in owners:
            if self._sizes[owner] + size > MAX_SERIES:
                raise InvalidInput(f"a model may make {MAX_SERIES:,} series of metrics")
            self._sizes[owner] += size
            owners.add(owner)
