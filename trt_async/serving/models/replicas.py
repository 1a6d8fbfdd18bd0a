"""The engines of one version, of which each harness has one."""

from collections.abc import Iterable
from dataclasses import dataclass

from trt_async.serving.models.servable import Servable


@dataclass(slots=True, eq=False)
class Replica:
    engine: Servable
    requests: int = 0  # The number in progress.
    sequences: int = 0  # The number that are open.


def least_busy(replicas: Iterable[Replica]) -> Replica:
    """A failed replica goes last, because it refuses at once and so would always seem idle."""
    return min(replicas, key=lambda each: (not each.engine.ready, each.sequences, each.requests))
