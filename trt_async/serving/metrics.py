"""Prometheus metrics. All but the HTTP timings are read from the harness when it is scraped."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from trt_async.gates import Verdict
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

_OF_ENGINES = {
    "requests": (CounterMetricFamily, "Requests answered, with outputs or an error."),
    "executions": (CounterMetricFamily, "Runs of the model. A batch is one."),
    "replays": (CounterMetricFamily, "Executions that replayed a CUDA graph."),
    "failed": (CounterMetricFamily, "Requests answered with an error."),
    "cancelled": (CounterMetricFamily, "Requests whose callers left."),
    "expired": (CounterMetricFamily, "Requests that could not start within their timeouts."),
    "overloaded": (CounterMetricFamily, "Requests refused because the queue was full."),
    "queued": (GaugeMetricFamily, "Requests that wait for a lane."),
    "running": (GaugeMetricFamily, "Requests that have a lane."),
    "lanes": (GaugeMetricFamily, "Open lanes."),
    "graphs": (GaugeMetricFamily, "Cached CUDA graphs."),
}


class Metrics:
    """With a registry of its own, so that two apps can share a process."""

    def __init__(self, harness: Harness, engines: Mapping[str, Engine]) -> None:
        self._harness = harness
        self._engines = engines
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._seconds = Histogram(
            "trt_async_http_request_seconds",
            "Inference requests, from their headers to their answers.",
            ("model", "status"),
            registry=self._registry,
            buckets=_SECONDS,
        )
        self._series: dict[tuple[str, int], Histogram] = {}  # Quicker than labels().

    def observe(self, model: str, status: int, seconds: float) -> None:
        if (series := self._series.get((model, status))) is None:
            series = self._series[model, status] = self._seconds.labels(model, status)
        series.observe(seconds)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engines = {name: engine.statistics() for name, engine in self._engines.items()}
        for field, (kind, meaning) in _OF_ENGINES.items():
            family = kind(f"trt_async_{field}", meaning, labels=["model"])
            for name, statistics in engines.items():
                family.add_metric([name], getattr(statistics, field))
            yield family

        memory = GaugeMetricFamily("trt_async_device_bytes", "Device memory.", labels=["kind"])
        measured = self._harness.statistics()
        for which in ("live", "pool_used", "pool_reserved", "unattributed"):
            if (size := getattr(measured, f"{which}_bytes")) is not None:
                memory.add_metric([which], size)
        yield memory

        (run,) = self._harness.report().runs
        verdicts = GaugeMetricFamily(
            "trt_async_verdict", "1 for each gate's verdict so far.", labels=["gate", "verdict"]
        )
        said = {"all": run.verdict} | {gate: result.verdict for gate, result in run.gates.items()}
        for gate, verdict in said.items():
            for possible in Verdict:
                verdicts.add_metric([gate, possible.value], verdict is possible)
        yield verdicts
        yield GaugeMetricFamily("trt_async_findings", "Findings so far.", len(run.findings))
        yield GaugeMetricFamily(
            "trt_async_healthy", "0 once the GPU has failed.", self._harness.healthy
        )
