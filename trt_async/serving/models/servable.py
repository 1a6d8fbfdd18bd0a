"""The one interface for whatever can be served. An engine has it through ``EngineServable``."""

from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from prometheus_client.core import Metric

from trt_async.errors import Error
from trt_async.events import Shape
from trt_async.models.signature import Signature, TensorSpec
from trt_async.runtime.bundler import Place, Placer
from trt_async.runtime.engine import EngineStatistics
from trt_async.sequences.state import State
from trt_async.serving.interface import CustomParameters, Inference, Models
from trt_async.serving.models.spec import ModelSpec
from trt_async.tensors.stack import Stack


class Runner(Protocol):
    """Whatever takes one request at a time: a servable, or one of its sequences."""

    def infer(
        self,
        inputs: Mapping[str, Any],
        request: Inference,
        *,
        outputs: Collection[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Awaitable[dict[str, Any]]:
        """The inputs and the options are the request's, in the servable's own terms.

        A decoupled model awaits ``request.respond``, and leaves the version of each answer as 0.
        """


class OpenSequence(Runner, Protocol):
    def close(self) -> None: ...


class Requests(Protocol):
    """Like requests that are given to a servable together. Each is known by its position."""

    request: Inference  # All that they share. It has no inputs.
    labels: list[str]  # Their ids.

    def contexts(self) -> list[dict[str, Any]]:
        """What an engine's events are to say of each."""

    def fork(self) -> Inference:
        """A ``request`` for some of them, on whose behalf other models are called."""

    def ended(
        self,
        positions: Sequence[int],
        outputs: dict[str, Stack] | Error,
        request: Inference | None = None,
        parameters: CustomParameters | None = None,
        started: float = 0.0,
        executed: float = 0.0,
    ) -> None:
        """A Python model adds the last four, of which the times are as in an ``Inference``."""


class Submitted(Protocol):
    def withdraw(self, position: int) -> Inference | None:
        """Cancel one, and return any fork that it is in. It may yet be named to ``ended``."""

    def expire(self) -> None:
        """Call this once their timeout is over."""


class Stacker(Protocol):
    def has_room(self, count: int) -> bool:
        """Otherwise they have to be given to ``infer``, as some may be refused."""

    def submit(
        self, inputs: Mapping[str, Stack], requests: Requests, priority: int, timeout: float | None
    ) -> Submitted:
        """An input is read only on the loop, and not once its request has been withdrawn."""


class Described(Protocol):
    """What clients are told of a model follows from this."""

    signature: Signature  # As callers see it, so with any constants and without any state.
    all_inputs: Mapping[str, TensorSpec]  # With the state.
    state: State | None
    constants: tuple[str, ...]  # The inputs that a sequence is given once, in ``initial``.
    max_batch: int | None  # With None, it does not join requests.
    metadata: Mapping[str, Any]


class Servable(Described, Runner, Protocol):
    """One replica of one version of a model."""

    max_sequences: int
    on_device: frozenset[str]  # The inputs and outputs that are as good on the GPU as on the host.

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

    def bundler(self, inputs: Mapping[str, Place], outputs: Mapping[str, Place]) -> Placer | None:
        """The way to submit requests that lie so in shared memory, other than ``infer``."""

    def stacker(
        self, inputs: Mapping[str, Stack], outputs: tuple[str, ...] | None
    ) -> Stacker | None:
        """The way to submit requests whose inputs are stacks like these, other than ``infer``."""

    def sequence(self, initial: Mapping[str, Any]) -> OpenSequence | None:
        """None if it keeps nothing between steps."""

    async def aclose(self) -> None: ...


class PythonHost(Protocol):
    """Runs Python models. A server has one only if it allows them."""

    async def load(self, spec: ModelSpec, models: Models) -> tuple[ModelSpec, Servable]:
        """Return the spec as its code has completed it. That code may call ``models``."""

    def collect(self) -> Iterable[Metric]:
        """The metrics that the models' code has made."""
