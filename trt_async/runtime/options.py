"""The choices that ``load`` offers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from trt_async.backends.base import LoadOptions
from trt_async.backends.signature import Shapes
from trt_async.errors import InvalidInput, InvalidType
from trt_async.owners.algorithms import AlgorithmHandler
from trt_async.runtime.batching import LengthBuckets, row_buckets


def check_count(name: str, value: object, least: int) -> None:
    if value is not None:
        if not isinstance(value, int) or isinstance(value, bool):
            raise InvalidType(f"{name} is a whole number, got {value!r}")
        if value < least:
            raise InvalidInput(f"{name} must be at least {least}, got {value}")


@dataclass(frozen=True)
class Options:
    shapes: Shapes | Sequence[Shapes] | None
    max_batch: int | None
    lengths: LengthBuckets | None
    lanes: int | None
    graphs: int | None
    max_queue: int
    debug: bool | Sequence[str]
    profile: bool
    algorithms: bool | AlgorithmHandler
    plugins: Sequence[str | os.PathLike[str]]
    allow_host_code: bool

    def __post_init__(self) -> None:
        for name, least in (("max_batch", 1), ("lanes", 1), ("graphs", 0), ("max_queue", 0)):
            check_count(name, getattr(self, name), least)
        for name in ("debug", "plugins"):
            if isinstance(getattr(self, name), str | os.PathLike):
                raise InvalidType(f"{name} is a list, even of one")
        if not isinstance(self.lengths, LengthBuckets | None):
            raise InvalidType(f"lengths is a LengthBuckets, got {type(self.lengths).__name__}")

    @property
    def most_lanes(self) -> int:
        """Each lane has a context for every graph, and buckets multiply the graphs."""
        return self.lanes or (8 if not self.max_batch else 4 if self.lengths else 6)

    @property
    def most_graphs(self) -> int:
        """By default, room for every bucket."""
        if self.graphs is not None:
            return self.graphs
        lengths = len(self.lengths.sizes) if self.lengths else 1
        return max(16, len(row_buckets(self.max_batch or 1)) * lengths)

    def for_backend(self) -> LoadOptions:
        marked = () if isinstance(self.debug, bool) else tuple(self.debug)
        return LoadOptions(
            self.shapes,
            self.max_batch,
            debug=marked if self.debug else None,
            select=self.algorithms if callable(self.algorithms) else None,
            plugins=tuple(os.fspath(path) for path in self.plugins),
            allow_host_code=self.allow_host_code,
        )
