"""A version's counts of requests, and their form in Triton's statistics."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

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

    def count_success(self, rows: int, started: float, now: float, count: int = 1) -> None:
        self.succeeded += count
        self.rows += count * rows
        self.seconds += count * (now - started)
        self.last = now

    def count_failure(
        self,
        error: BaseException,
        seconds: float,
        count: int = 1,
        *,
        by_engine: bool = False,
        by_python: bool = False,
    ) -> None:
        """With ``by_engine``, leave to ``with_all_of`` whatever an engine's statistics have.

        With ``by_python``, a model's code has run the request, and may have given any error.
        """
        if by_python and isinstance(error, Error):
            reason = "BACKEND"
        elif isinstance(error, Overloaded | Expired):
            reason = "REJECTED"
        elif isinstance(error, InferenceError | OutOfMemory):
            reason = "BACKEND"
        else:
            reason = "OTHER" if isinstance(error, Error) else "CANCELED"
        if reason == "OTHER" or not by_engine:
            self.failed[reason] += count
        self.failed_seconds += count * seconds

    def with_all_of(self, engines: list[EngineStatistics], *, by_size: bool) -> Self:
        """The counts with the requests that the application gave the engines itself.

        Those share batches with the clients', so no count of executions could leave them out.
        """
        rows = sum(size * count for it in engines for size, (count, _) in it.batches.items())
        failed = Counter(
            REJECTED=sum(engine.overloaded + engine.expired for engine in engines),
            CANCELED=sum(engine.cancelled for engine in engines),
            BACKEND=sum(engine.failed for engine in engines),
        )
        return replace(
            self,
            succeeded=sum(engine.requests - engine.failed for engine in engines),
            rows=rows if by_size else rows + self.rows - self.succeeded,
            seconds=sum(engine.queue_seconds + engine.run_seconds for engine in engines),
            failed=self.failed + failed,
        )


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
