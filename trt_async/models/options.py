"""The choices that decide how a model is converted and built."""

import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from trt_async.cache.entries import Entries, Entry, Kind
from trt_async.models.signature import Axes, Shapes
from trt_async.owners.algorithms import AlgorithmHandler

Precision = Literal["fp16", "bf16"]
T = TypeVar("T")

_NOT_IN_KEYS = ("cancel", "cache", "with_room")


class WithRoom(Protocol):
    def __call__(self, attempt: Callable[[], T], /) -> T:
        """Call it again each time that it lacks memory, for as long as more can be freed."""


@dataclass(frozen=True)
class LoadOptions:
    """What a backend needs to know to build or load one model."""

    shapes: Shapes | Sequence[Shapes] | None = None
    max_batch: int | None = None
    axes: Axes | None = None
    precision: Precision | None = None
    state: tuple[str, ...] = ()  # Patterns for the inputs whose batch axis need not be the first.
    debug: tuple[str, ...] | None = None  # The tensors to mark, or None for no debugging.
    select: AlgorithmHandler | None = None
    plugins: tuple[str, ...] = ()
    allow_host_code: bool = False
    max_workspace: int | None = None  # Bytes that a layer may use for its intermediate results.
    cancel: threading.Event = field(default_factory=threading.Event)
    cache: Entries = field(default_factory=Entries)
    with_room: WithRoom = field(default_factory=lambda: operator.call)

    def entry(self, kind: Kind, *more: object) -> Entry:
        """The cache's entry for a model that is loaded with these options."""
        options = {name: v for name, v in vars(self).items() if name not in _NOT_IN_KEYS}
        return self.cache.entry(kind, options, *more)
