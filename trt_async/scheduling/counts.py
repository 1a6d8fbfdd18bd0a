"""What the scheduler counts as it goes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

Reason = Literal["cancelled", "expired", "failed", "overloaded", "closed"]


@dataclass(slots=True)
class Traffic:
    """The batches of all the engines on one GPU."""

    begun: int = 0
    #: The priority of each that is running.
    running: dict[object, int] = field(default_factory=dict)


@dataclass(slots=True)
class Tally:
    """The number and the total duration of the successful batches of one size."""

    count: int = 0
    seconds: float = 0.0


@dataclass(slots=True)
class Counts:
    """One engine's, for its statistics. Only the audit's rate depends on them."""

    answered: int = 0
    executions: int = 0
    enqueues: int = 0
    page_ins: int = 0
    # These two are sums over the answered requests.
    queue_seconds: float = 0.0
    run_seconds: float = 0.0
    #: By their rows.
    batches: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    #: The requests that were not answered.
    ended: Counter[Reason] = field(default_factory=Counter)
