"""Prometheus metrics. All but the HTTP timings are read from the models when they are scraped."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.utils import floatToGoString

from trt_async.events import Refusal
from trt_async.gates import Report, Verdict
from trt_async.gates.results import worst
from trt_async.runtime.engine import EngineStatistics
from trt_async.runtime.harness import Harness
from trt_async.serving.models.catalog import Catalog
from trt_async.serving.models.rollouts import Rollouts
from trt_async.serving.models.servable import PythonHost
from trt_async.serving.models.statistics import REASONS, Counts, executions
from trt_async.serving.models.version import Version

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

_OF_ENGINES = {
    "requests": (CounterMetricFamily, "Requests answered, with outputs or an error."),
    "executions": (CounterMetricFamily, "Runs of the model. A batch is one."),
    "replays": (CounterMetricFamily, "Executions that replayed a CUDA graph."),
    "failed": (CounterMetricFamily, "Requests answered with an error."),
    "cancelled": (CounterMetricFamily, "Requests whose callers left."),
    "expired": (CounterMetricFamily, "Requests that could not start within their timeouts."),
    "overloaded": (CounterMetricFamily, "Requests refused because the queue was full."),
    "queued": (GaugeMetricFamily, "Requests that wait for a lane or an instance."),
    "running": (GaugeMetricFamily, "Requests that have a lane or an instance."),
    "lanes": (GaugeMetricFamily, "Open lanes, or a Python model's live instances."),
    "graphs": (GaugeMetricFamily, "Cached CUDA graphs."),
    "resident": (GaugeMetricFamily, "Engines whose weights are on the GPU."),
    "page_ins": (CounterMetricFamily, "Times that weights have come back from the host."),
}

_TRITON_COUNTERS = {
    "request_success": "Requests answered with outputs.",
    "count": "Rows of those requests.",
    "exec_count": "Runs of the model that succeeded. A batch is one.",
    "request_duration_us": "The time of those requests, from their arrival to their outputs.",
    "queue_duration_us": "The part of it for which they waited to start.",
    "compute_input_duration_us": "Always 0, as copies are timed with the model.",
    "compute_infer_duration_us": "The part of it for which they ran, with their copies.",
    "compute_output_duration_us": "Always 0, as copies are timed with the model.",
}

# The client library would add "_total" to the name of a counter, which Triton's do not have.
_UNTYPED = re.compile(rb"^(# TYPE nv_inference_\w+) untyped$", re.MULTILINE)

_Figures = dict[Version, list[EngineStatistics]]


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(_SECONDS) + 1))
    seconds: float = 0.0


def report_of(harnesses: Iterable[Harness]) -> Report:
    return Report.of([run for harness in harnesses for run in harness.report().runs])


class Metrics:
    """Each instance has its own registry, so that two apps can share a process."""

    def __init__(
        self,
        harnesses: Sequence[Harness],
        catalog: Catalog,
        rollouts: Rollouts,
        python: PythonHost | None,
    ) -> None:
        self._harnesses = harnesses
        self._catalog = catalog
        self._rollouts = rollouts
        self._http: dict[tuple[str, int], _Histogram] = {}
        self._registry = CollectorRegistry()
        self._python = python
        self._registry.register(self)

    def observe(self, model: str, status: int, seconds: Iterable[float]) -> None:
        if (histogram := self._http.get((model, status))) is None:
            if not self._catalog.versions(model):  # A client must not be able to invent labels.
                return
            histogram = self._http[model, status] = _Histogram()
        for each in seconds:
            histogram.counts[bisect_left(_SECONDS, each)] += 1
            histogram.seconds += each

    def page(self) -> bytes:
        return _UNTYPED.sub(rb"\1 counter", generate_latest(self._registry))

    def collect(self) -> Iterator[Metric]:
        figures = {version: version.engine_statistics() for version in self._catalog.all()}
        yield self._of_http()
        yield from _of_engines(figures)
        yield from _as_triton(figures)
        yield from self._of_rollouts()
        yield self._of_memory()
        report = report_of(self._harnesses)
        yield from self._of_gates(report)
        yield self._of_crashes(report)
        if self._python:
            yield from self._python.collect()

    def _of_http(self) -> Metric:
        family = HistogramMetricFamily(
            "trt_async_http_request_seconds",
            "Inference requests, from their headers to their answers.",
            labels=["model", "status"],
        )
        bounds = [*map(floatToGoString, _SECONDS), "+Inf"]
        for (model, status), histogram in self._http.items():
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([model, str(status)], buckets, histogram.seconds)
        return family

    def _of_rollouts(self) -> Iterator[Metric]:
        served = GaugeMetricFamily(
            "trt_async_model_ready", "1 for each served version.", labels=["model", "version"]
        )
        for version in self._catalog.all():
            served.add_metric([version.spec.name, str(version.spec.version)], version.ready)
        changes = CounterMetricFamily(
            "trt_async_rollouts", "Changes to what is served.", labels=["model", "outcome"]
        )
        failing = GaugeMetricFamily(
            "trt_async_rollout_failed", "1 if the model's latest load failed.", labels=["model"]
        )
        counts = self._rollouts.counts
        for name in dict.fromkeys(name for name, _ in counts):
            # A series must be there at 0, or Prometheus cannot see its first increase.
            for outcome in ("loaded", "failed", "unloaded"):
                changes.add_metric([name, outcome], counts[name, outcome])
            failing.add_metric([name], name in self._rollouts.failures)
        yield from (served, changes, failing)

    def _of_memory(self) -> Metric:
        family = GaugeMetricFamily("trt_async_device_bytes", "Device memory.", labels=["kind"])
        measured = [harness.statistics() for harness in self._harnesses]
        for which in ("live", "pool_used", "pool_reserved", "unattributed"):
            sizes = [getattr(each, f"{which}_bytes") for each in measured]
            if None not in sizes:
                family.add_metric([which], sum(sizes))
        return family

    def _of_crashes(self, report: Report) -> Metric:
        family = CounterMetricFamily(
            "trt_async_instance_crashes",
            "Processes of a Python model that ended without being told to.",
            labels=["model"],
        )
        crashes = Counter({each.spec.name: 0 for each in self._catalog.all() if each.spec.python})
        for run in report.runs:
            crashes.update(run.crashes)
        for model, count in crashes.items():
            family.add_metric([model], count)
        return family

    def _of_gates(self, report: Report) -> Iterator[Metric]:
        verdicts = GaugeMetricFamily(
            "trt_async_verdict", "1 for each gate's verdict so far.", labels=["gate", "verdict"]
        )
        said = {"all": report.verdict} | {
            gate: worst(run.gates[gate].verdict for run in report.runs)
            for gate in report.runs[0].gates
        }
        for gate, verdict in said.items():
            for possible in Verdict:
                verdicts.add_metric([gate, possible.value], verdict is possible)
        yield verdicts
        refused = CounterMetricFamily(
            "trt_async_refused", "Requests that an engine or the server refused.", labels=["reason"]
        )
        for reason in get_args(Refusal):
            refused.add_metric([reason], report.refusals.get(reason, 0))
        yield refused
        yield GaugeMetricFamily("trt_async_findings", "Findings so far.", len(report.findings))
        healthy = all(harness.healthy for harness in self._harnesses)
        yield GaugeMetricFamily("trt_async_healthy", "0 once a GPU has failed.", healthy)


def _of_engines(figures: _Figures) -> Iterator[Metric]:
    by_model: dict[str, list[EngineStatistics]] = {}
    for version, engines in figures.items():
        by_model.setdefault(version.spec.name, []).extend(engines)
    for name, (kind, meaning) in _OF_ENGINES.items():
        family = kind(f"trt_async_{name}", meaning, labels=["model"])
        for model, engines in by_model.items():
            family.add_metric([model], sum(getattr(engine, name) for engine in engines))
        yield family


def _as_triton(figures: _Figures) -> Iterator[Metric]:
    labels = ["model", "version"]
    counters = {
        name: UnknownMetricFamily(f"nv_inference_{name}", meaning, labels=labels)
        for name, meaning in _TRITON_COUNTERS.items()
    }
    failures = UnknownMetricFamily(
        "nv_inference_request_failure", "Requests that got no outputs.", labels=[*labels, "reason"]
    )
    pending = GaugeMetricFamily(
        "nv_inference_pending_request_count", "Requests that wait to start.", labels=labels
    )
    for version, engines in figures.items():
        which = [version.spec.name, str(version.spec.version)]
        counts = version.counts(engines)
        values = _triton_counters(counts, engines)
        for name, family in counters.items():
            family.add_metric(which, values.get(name, 0))
        for reason in REASONS:
            failures.add_metric([*which, reason], counts.failed[reason])
        pending.add_metric(which, sum(engine.queued for engine in engines))
    yield from (*counters.values(), failures, pending)


def _triton_counters(counts: Counts, engines: list[EngineStatistics]) -> dict[str, int]:
    return {
        "request_success": counts.succeeded,
        "count": counts.rows,
        "exec_count": executions(engines),
        "request_duration_us": int(counts.seconds * 1e6),
        "queue_duration_us": int(sum(engine.queue_seconds for engine in engines) * 1e6),
        "compute_infer_duration_us": int(sum(engine.run_seconds for engine in engines) * 1e6),
    }
