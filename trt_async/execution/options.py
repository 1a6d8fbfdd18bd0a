"""The choices that ``load`` offers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from trt_async._arguments import check_count, listed
from trt_async.errors import InvalidInput, InvalidType
from trt_async.models.options import LoadOptions, Precision
from trt_async.models.signature import Axes, Shapes
from trt_async.owners.algorithms import AlgorithmHandler
from trt_async.scheduling.work import Limits
from trt_async.sequences.layouts import length_buckets
from trt_async.sequences.slots import SlotLayout
from trt_async.tensors.padding import LengthBuckets, row_buckets


@dataclass(frozen=True)
class Options:
    shapes: Shapes | Sequence[Shapes] | None
    max_batch: int | None
    lengths: LengthBuckets | None
    lanes: int | None
    graphs: int | None
    max_queue: int
    max_queue_bytes: int
    debug: bool | Sequence[str]
    profile: bool
    algorithms: bool | AlgorithmHandler
    plugins: Sequence[str | os.PathLike[str]]
    allow_host_code: bool
    example: Mapping[str, Any] | None
    axes: Axes | None
    precision: Precision | None
    max_error: float | None
    state: Mapping[str, str] | None
    mask: str | None
    constants: tuple[str, ...]
    max_sequences: int
    max_workspace: int | None
    audit: bool = True

    def __post_init__(self) -> None:
        check_count("max_queue", self.max_queue, 0)
        check_count("max_queue_bytes", self.max_queue_bytes, 0)
        for name, least in (("max_batch", 1), ("lanes", 1), ("graphs", 0), ("max_workspace", 1)):
            check_count(name, getattr(self, name), least, optional=True)
        if self.precision not in (None, "fp16", "bf16"):
            raise InvalidInput(f"precision is 'fp16', 'bf16' or None, got {self.precision!r}")
        if self.max_error is not None:
            if not isinstance(self.max_error, Real) or isinstance(self.max_error, bool):
                raise InvalidType(f"max_error is a number or None, got {self.max_error!r}")
            if not self.max_error > 0:
                raise InvalidInput(f"max_error must be above 0, got {self.max_error!r}")
            if self.precision is None:
                raise InvalidInput("max_error limits a conversion, so it needs precision")
        if not isinstance(self.lengths, LengthBuckets | None):
            raise InvalidType(f"lengths is a LengthBuckets, got {type(self.lengths).__name__}")
        if not isinstance(self.audit, bool):
            raise InvalidType(f"audit is True or False, got {self.audit!r}")
        check_count("max_sequences", self.max_sequences, 1)
        if not isinstance(self.state, Mapping | None):
            raise InvalidType(f"state is {{input: output}}, got {type(self.state).__name__}")
        listed("state's outputs", list((self.state or {}).values()), str)
        if self.mask is not None and not (self.state and isinstance(self.mask, str)):
            raise InvalidInput(f"mask names an input of a model with state=, got {self.mask!r}")
        if self.state and self.lengths:
            raise InvalidInput("lengths cannot go with state, for its padding would be kept")
        if self.constants and self.lengths:
            raise InvalidInput("lengths cannot go with constants, which a mask of theirs can pad")

    @property
    def has_sequences(self) -> bool:
        return bool(self.state or self.constants)

    @property
    def why_no_graphs(self) -> str | None:
        if self.debug:
            return "a replay would deliver no debug tensors"
        return "a replay would report no layer times" if self.profile else None

    @property
    def is_audited(self) -> bool:
        """A step must not run twice, and a trace or a profile is of the caller's inputs alone."""
        shares = (self.max_batch or 1) > 1 or self.lengths is not None
        return self.audit and shares and not (self.has_sequences or self.why_no_graphs)

    def for_scheduler(self, slots: SlotLayout | None, size_class: int, weights: int) -> Limits:
        """By default there is room for a graph for every bucket.

        A batching engine has fewer lanes, since each has scratch memory for a whole batch. One
        with state has fewer still, since each has a whole batch of that too.
        """
        lengths = len(self.lengths.sizes) if self.lengths else 1
        buckets = len(row_buckets(self.max_batch or 1)) * lengths
        buckets += bool(self.lengths and self.is_audited)  # The audit may need a further length.
        if slots:  # Prompts, which have other shapes, should not crowd out the later steps.
            buckets = buckets * len(length_buckets(slots.state)) + 8
        graphs = max(16, buckets) if self.graphs is None else self.graphs
        return Limits(
            self.lanes or (8 if not self.max_batch else 2 if slots else 4),
            0 if self.why_no_graphs else graphs,
            self.max_batch or 1,
            self.max_queue,
            self.max_queue_bytes,
            size_class,
            weights,
            self.is_audited,
        )

    def for_backend(self) -> LoadOptions:
        marked = () if isinstance(self.debug, bool) else listed("debug", self.debug, str)
        return LoadOptions(
            self.shapes,
            self.max_batch,
            self.axes,
            self.precision,
            state=tuple(key for key in self.state or () if isinstance(key, str)),
            debug=marked if self.debug else None,
            select=self.algorithms if callable(self.algorithms) else None,
            plugins=tuple(
                os.fspath(path) for path in listed("plugins", self.plugins, str | os.PathLike)
            ),
            allow_host_code=self.allow_host_code,
            max_workspace=self.max_workspace,
        )
