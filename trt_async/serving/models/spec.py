"""A plain description of one version of a model to serve, from a repository or from flags."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidModel
from trt_async.events import Kind
from trt_async.models.signature import Profile
from trt_async.serving.models.open_axes import OpenAxes


@dataclass(frozen=True)
class DeclaredTensor:
    """Neither shape has the batch axis. An axis of any size is -1.

    In a repository, a missing type or empty ``dims`` are taken from the engine.
    """

    name: str
    dtype: np.dtype[Any] | None
    dims: tuple[int, ...]  # As clients see it.
    reshape: tuple[int, ...] | None = None  # As the engine sees it, if that differs.
    optional: bool = False

    @property
    def engine_dims(self) -> tuple[int, ...]:
        return self.dims if self.reshape is None else self.reshape

    def for_shape(self, actual: tuple[int, ...]) -> Self:
        """As in Triton, a model's scalar may be declared as one element, with no reshape."""
        is_scalar = not actual and set(self.engine_dims) == {1}
        return replace(self, reshape=()) if is_scalar else self


@dataclass(frozen=True)
class QueuePolicy:
    """A late request is refused or, with ``"delay"``, waits behind the rest of its level."""

    timeout_action: Literal["reject", "delay"] = "reject"
    default_timeout_us: int = 0  # 0 is none.
    allow_timeout_override: bool = False
    max_queue_size: int = 0  # In requests. 0 leaves only the engine's own limits.


@dataclass(frozen=True)
class Control:
    """An input that the server fills in for each step of a sequence."""

    name: str
    kind: Literal["start", "end", "ready", "corrid"]
    dtype: np.dtype[Any]
    false_true: tuple[float, float] = (0, 1)  # Not for "corrid".


@dataclass(frozen=True)
class ImplicitState:
    """Neither ``dims`` nor ``initial`` has the batch axis.

    With no ``initial`` it starts as zeros, and an axis that grows starts with the size 1.
    """

    input: str
    output: str
    dtype: np.dtype[Any]
    dims: tuple[int, ...]
    initial: NDArray[Any] | None = None
    #: For an axis of ``dims``, the input and the axis of that which the file says it is equal to.
    follows: Mapping[int, tuple[str, int]] = field(default_factory=dict)

    @property
    def first_dims(self) -> tuple[int, ...]:
        if self.initial is not None:
            return self.initial.shape
        return tuple(1 if size == -1 else size for size in self.dims)


@dataclass(frozen=True)
class SequenceBatching:
    idle_timeout_us: int = 1_000_000
    controls: tuple[Control, ...] = ()
    states: tuple[ImplicitState, ...] = ()  # They are added to the ``state`` of the load.
    direct: bool = False  # Whether the configuration has Triton's direct strategy.
    on_host: bool = False  # Whether the server carries ``states``, and the load gets none of them.

    @property
    def host_states(self) -> tuple[ImplicitState, ...]:
        return self.states if self.on_host else ()


@dataclass(frozen=True)
class Generation:
    """The arguments of ``Sequence.generate``, for a model that runs it for each request."""

    steps: int  # A request may ask for fewer.
    feedback: Mapping[str, str] = field(default_factory=dict)
    positions: str | None = None
    stop: Mapping[str, Sequence[int]] | None = None


@dataclass(frozen=True)
class WarmupSample:
    """Its inputs are as a client would send them, so with the batch axis if the model has one."""

    name: str
    inputs: Mapping[str, Any]  # Arrays or, for a Python model, also ``Strings``.


@dataclass(frozen=True)
class PythonSettings:
    instances: tuple[
        tuple[str, str, int], ...
    ]  # The name, kind and GPU of each, once it is loaded.
    environment: Path | None
    ragged: frozenset[str]  # The inputs whose shapes may differ within a batch.
    sequences: int  # The most that one instance may have open.
    #: Gives the spec for the configuration, in JSON, that ``auto_complete_config`` has returned.
    #: It is None if that is not to be run.
    completed: "Callable[[str], ModelSpec] | None" = None
    #: Seconds that ``execute`` may go without a response, before its instance is killed.
    patience: float = 300.0


@dataclass(frozen=True, eq=False)
class Step:
    """Each map is from the names of the member's tensors to those of the ensemble's."""

    index: int  # Its place in the configuration.
    model: str
    version: int  # 0 is the latest.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def __str__(self) -> str:
        return f"step[{self.index}] (model {self.model!r})"


@dataclass(frozen=True)
class ModelSpec:
    """Only the first three fields are needed. Whatever is left out is completed from the engine.

    ``max_batch_size`` is Triton's: the most rows of one request, or 0 for a model with no batch
    axis. If ``joined``, it is also the load's ``max_batch``, unless ``options`` have one. If it is
    None, a request has no such limit. Requests are then batched if ``options`` say so, or if there
    is a ``config``, as in a repository, and the engine has a batch axis.
    """

    name: str
    version: int
    file: Path
    options: Mapping[str, Any] = field(default_factory=dict)  # For ``Harness.load``, less ``name``.
    max_batch_size: int | None = None
    joined: bool | None = False  # With None, requests are batched if the checks at load allow it.
    inputs: tuple[DeclaredTensor, ...] = ()
    outputs: tuple[DeclaredTensor, ...] = ()  # If there are any, only these are served.
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # By output.
    priority_levels: int = 0
    default_priority: int = 0
    queue_policy: QueuePolicy | None = None  # With None, a request's own timeout always holds.
    priority_queue_policies: Mapping[int, QueuePolicy] = field(default_factory=dict)  # By level.
    sequence_batching: SequenceBatching | None = None
    warmup: tuple[WarmupSample, ...] = ()
    warm_lanes: bool = True  # Whether ``Engine.warmup`` runs before it is served.
    config: Mapping[str, Any] = field(default_factory=dict)  # Triton's ModelConfig, as in JSON.
    config_file: Path | None = None  # For errors to name.
    open_axes: OpenAxes | None = None  # Those of an ONNX file that were given no range.
    kind: Kind = "engine"
    decoupled: bool = False
    generation: Generation | None = None  # An engine is decoupled if it has this, and only then.
    python: PythonSettings | None = None
    steps: tuple[Step, ...] = ()  # An ensemble's. Each comes after those whose outputs it reads.
    max_inflight_requests: int = 0  # For each of those steps. 0 is no limit.

    @property
    def open_ranges(self) -> Profile:
        """The ranges of the inputs that have open axes. There are none until a shape is seen."""
        shapes = self.options.get("shapes") or {}
        names = self.open_axes.inputs if self.open_axes else ()
        return {name: shapes[name] for name in names if name in shapes}

    @property
    def host_states(self) -> tuple[ImplicitState, ...]:
        batching = self.sequence_batching
        return batching.host_states if batching else ()

    def with_ranges(self, ranges: Profile) -> Self:
        shapes = {**self.options.get("shapes", {}), **ranges}
        return replace(self, options={**self.options, "shapes": shapes})


class Unreadable(InvalidModel):
    """A model's files cannot be served. ``version`` is the one that was being read, or else 0."""

    def __init__(self, message: str, version: int = 0) -> None:
        super().__init__(message)
        self.version = version


class Source(Protocol):
    """Where model control finds models. Its methods may block, and raise only ``Error``s."""

    def names(self) -> list[str]: ...

    def read(self, name: str, override: str = "") -> list[ModelSpec]:
        """Return a spec for each version to serve. ``override`` is a client's configuration."""

    def fingerprint(self, name: str) -> str:
        """A cheap value that changes whenever the result of ``read`` or a model's file may have."""
