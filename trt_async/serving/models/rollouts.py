"""What became of each change to a model: for the log, the metrics and the repository's index."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from trt_async.events import Event, Rollout
from trt_async.owners.journal import scrub


class Failure(NamedTuple):
    versions: tuple[int, ...]  # Empty if the model could not be read as far as its versions.
    reason: str


class Rollouts:
    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self.counts: Counter[tuple[str, str]] = Counter()  # By model and outcome.
        self.failures: dict[str, Failure] = {}  # For each model whose latest load failed.

    def loaded(self, name: str, versions: Iterable[int]) -> None:
        self._record(Rollout(scrub(name), tuple(versions), "loaded"))

    def unloaded(self, name: str, versions: Iterable[int]) -> None:
        self._record(Rollout(scrub(name), tuple(versions), "unloaded"))

    def failed(self, name: str, failure: Failure) -> None:
        self.failures[name] = failure
        versions, reason = failure
        self._record(Rollout(scrub(name), versions, "failed", scrub(reason), level="warning"))

    def _record(self, event: Rollout) -> None:
        self.counts[event.name, event.outcome] += 1
        self._emit(event)
