"""The one interface for whatever can be served. An engine has it through ``EngineServable``."""

from collections.abc import Awaitable, Collection, Mapping
from typing import Any, Protocol

from trt_async.events import Shape
from trt_async.execution.pool import Pool
from trt_async.models.signature import Signature, TensorSpec
from trt_async.runtime.bundler import Bundler, Place
from trt_async.runtime.engine import EngineStatistics
from trt_async.sequences.state import State


class Runner(Protocol):
    """Whatever takes one request at a time: a servable, or one of its sequences."""

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Collection[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Awaitable[dict[str, Any]]: ...


class OpenSequence(Runner, Protocol):
    def close(self) -> None: ...


class Described(Protocol):
    """What clients are told of a model follows from this."""

    signature: Signature  # As callers see it, so without any state.
    all_inputs: Mapping[str, TensorSpec]  # With the state.
    state: State | None
    max_batch: int | None  # With None, it does not join requests.
    metadata: Mapping[str, Any]


class Servable(Described, Runner, Protocol):
    """One replica of one version of a model."""

    max_sequences: int
    foreign_code: list[str]  # Where it has plugins from, other than TensorRT's own.
    pool: Pool  # It pins the shared memory for a bundler.

    @property
    def ready(self) -> bool: ...

    @property
    def closed(self) -> bool: ...

    def statistics(self) -> EngineStatistics: ...

    def waiting(self, priorities: Collection[int], most: int) -> int:
        """The requests of these priorities in its queue. A count under ``most`` may be too high."""

    async def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """For inputs of these shapes. What it cannot tell is left out, or is -1."""

    def record_cancelled(self) -> None:
        """Put on record the end of a request that was cancelled before it could be submitted."""

    def bundler(self, inputs: Mapping[str, Place], outputs: Mapping[str, Place]) -> Bundler | None:
        """The way to submit requests that lie so in shared memory, other than ``infer``."""

    def sequence(self, initial: Mapping[str, Any]) -> OpenSequence: ...

    async def aclose(self) -> None: ...
