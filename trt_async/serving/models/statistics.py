"""A version's counts of requests, and their form in Triton's statistics."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from trt_async.errors import Error, Expired, InferenceError, OutOfMemory, Overloaded
from trt_async.runtime.engine import EngineStatistics

REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


@dataclass(slots=True)
class Counts:
    """Requests as clients see them. The engines count what happens to them in between."""

    succeeded: int = 0
    rows: int = 0
    seconds: float = 0.0
    last: float = 0.0  # When one last succeeded, by ``perf_counter``.
    failed: Counter[str] = field(default_factory=Counter)  # By reason.
    failed_seconds: float = 0.0

    def count_failure(self, error: BaseException, seconds: float) -> None:
        if isinstance(error, Overloaded | Expired):
            reason = "REJECTED"
        elif isinstance(error, InferenceError | OutOfMemory):
            reason = "BACKEND"
        else:
            reason = "OTHER" if isinstance(error, Error) else "CANCELED"
        self.failed[reason] += 1
        self.failed_seconds += seconds


def executions(engines: list[EngineStatistics]) -> int:
    """The number of executions that succeeded."""
    return sum(count for engine in engines for count, _ in engine.batches.values())


def as_triton(counts: Counts, engines: list[EngineStatistics], *, by_size: bool) -> dict[str, Any]:
    """ModelStatistics, less the name and version. ``by_size`` says that the engines count rows."""
    last = time.time() - (time.perf_counter() - counts.last) if counts.last else 0
    answered = sum(engine.requests - engine.failed for engine in engines)
    sizes = sorted({rows for engine in engines for rows in engine.batches}) if by_size else []
    return {
        "last_inference": int(last * 1000),
        "inference_count": counts.rows,
        "execution_count": executions(engines),
        "inference_stats": {
            "success": _duration(counts.succeeded, counts.seconds),
            "fail": _duration(counts.failed.total(), counts.failed_seconds),
            "queue": _duration(answered, sum(engine.queue_seconds for engine in engines)),
            **_compute(answered, sum(engine.run_seconds for engine in engines)),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "response_stats": {},
        "batch_stats": [_batches(rows, engines) for rows in sizes],
        "memory_usage": [],
    }


def _batches(rows: int, engines: list[EngineStatistics]) -> dict[str, Any]:
    counts, seconds = zip(*(e.batches[rows] for e in engines if rows in e.batches), strict=True)
    return {"batch_size": rows, **_compute(sum(counts), sum(seconds))}


def _compute(count: int, seconds: float) -> dict[str, dict[str, int]]:
    """The copies in and out are part of the same CUDA graph as the model, and are timed with it."""
    return {
        "compute_input": _duration(count, 0),
        "compute_infer": _duration(count, seconds),
        "compute_output": _duration(count, 0),
    }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": int(seconds * 1e9)}
