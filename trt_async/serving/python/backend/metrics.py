"""A model's own metrics. The server keeps their values, so all instances add to the same series."""

from collections.abc import Iterable, Mapping
from enum import Enum

from . import messages
from .errors import TritonModelException
from .link import link
from .texts import plain


class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name, self._kind = plain(name), MetricKind(kind)
        link.ask("add_family", self._name, plain(description), self._kind.value)

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> "Metric":
        if (buckets is None) == (self._kind is MetricKind.HISTOGRAM):
            raise TritonModelException("a histogram needs buckets, and no other metric has any")
        named = {plain(name): plain(value) for name, value in (labels or {}).items()}
        bounds = [] if buckets is None else [float(bound) for bound in buckets]
        return Metric(link.ask("add_series", self._name, named, bounds), self._kind)


class Metric:
    def __init__(self, series: int, kind: MetricKind) -> None:
        self._series, self._kind = series, kind

    def increment(self, value: float) -> None:
        if self._kind is MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter cannot be incremented by {value}")
        self._change("increment", value, MetricKind.COUNTER, MetricKind.GAUGE)

    def set(self, value: float) -> None:
        self._change("set", value, MetricKind.GAUGE)

    def observe(self, value: float) -> None:
        self._change("observe", value, MetricKind.HISTOGRAM)

    def value(self) -> float:
        self._check("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(link.ask("value", self._series))

    def _change(self, method: str, value: float, *kinds: MetricKind) -> None:
        self._check(method, *kinds)
        link.send(messages.Ask(0, method, (self._series, float(value))))

    def _check(self, method: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind.value} does not support {method}")
