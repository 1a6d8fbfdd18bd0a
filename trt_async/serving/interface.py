"""What a transport needs of the models behind it.

HTTP and gRPC each turn their messages into an ``Inference``, and call a ``Models``. That is either
the real thing, in the process that has the GPU, or a front end's proxy for it. So everything here
can be sent between processes, and a transport cannot tell which of the two it has.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trt_async.errors import Error, Unavailable
from trt_async.events import Kind, Refusal, Shape
from trt_async.models.signature import TensorSpec
from trt_async.serving.strings import Strings
from trt_async.serving.trace_context import TraceHeaders

Tensor = NDArray[Any] | Strings
#: Those of a request or of a response that mean something only to one model and its clients.
CustomParameters = dict[str, bool | int | float | str]

#: The bytes of one request's decoupled responses that may be on their way before its model waits.
#: Each counts ``RESPONSE_OVERHEAD`` more than its tensors, and the last may go past the limit.
RESPONSE_WINDOW = 256 << 10
RESPONSE_OVERHEAD = 1 << 10


class NotFound(Error):
    """No such model or version is being served."""


class TooLarge(Error):
    """A request is over its model's limit, or could never fit in the server's budget."""


class TooSlow(Error):
    """The client took too long to send a message."""


class Unsupported(Error):
    """We lack this method, or it cannot serve this model. Or a Python model has given this code."""


class AlreadyExists(Error):
    """A Python model has given this code."""


class Cancelled(Error):
    """A Python model has given this code."""


class Unknown(Error):
    """A Python model has given this code."""


def unknown_model(name: str, served: Iterable[str]) -> NotFound:
    return NotFound(f"unknown model {name!r}, expected one of {list(served)}")


def still_starting(name: str) -> Unavailable:
    return Unavailable(f"model {name!r} is not ready, because the server is still loading")


def unknown_version(name: str, served: Iterable[int]) -> NotFound:
    return NotFound(f"model {name!r} has version {', '.join(map(str, served))} and no other")


class ModelInfo(Struct, frozen=True):
    """One version of a model, as clients see it: with no state or control inputs."""

    name: str
    version: int
    platform: str
    max_batch_size: int  # If it is not 0, each shape below begins with a batch axis of -1.
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_input_bytes: int  # The total size of the tensors in the largest valid request.
    labels: dict[str, tuple[str, ...]]  # By output, for classification.
    config: dict[str, Any]  # Triton's ModelConfig, as its HTTP endpoint gives it.
    kind: Kind = "engine"
    optional: frozenset[str] = frozenset()  # The inputs that a request may leave out.
    decoupled: bool = False  # Whether a request gets any number of responses.


class Expected(Struct, eq=False, gc=False):
    """The outputs that a request is expected to get. Like requests share one."""

    shapes: dict[str, Shape]
    nbytes: int
    dtypes: dict[str, np.dtype[Any]] = {}
    exact: bool = True  # Otherwise an axis is a guess.


class Estimate(Expected, eq=False, gc=False):
    """For a model that is no engine. Its shapes are flat, and that of BYTES counts the bytes."""

    recent: dict[str, deque[int]] = {}  # The bytes of each output in the last few answers.


class Inference(Struct, gc=False):
    """A request, in the protocol's own terms. Its inputs have their model's names and types."""

    model: str
    version: int  # 0 is the latest, whichever that is when it arrives.
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...] | None = None  # None is all of them.
    id: str = ""
    priority: int = 0  # As in Triton: 1 is the most urgent, and 0 is the model's default.
    timeout_us: int = 0  # 0 is the model's default.
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    trace: TraceHeaders | None = None
    #: For a step: whether its client is still there to be answered. It is asked once the step has
    #: run. If not, the sequence ends, because the client may send the same step again.
    client_waits: Callable[[], Awaitable[bool]] | None = None
    parameters: CustomParameters | None = None  # Requests may share these, so never change them.
    #: A decoupled model needs this. It is awaited for each response but the last, in order.
    respond: "Respond | None" = None

    # These are for a request that another model makes, in the engine's process.
    #: The requests that wait for this one: an ensemble's, or those of a Python model's batch.
    callers: "tuple[Inference, ...]" = ()
    device_outputs: tuple[str, ...] = ()  # An engine leaves these on the GPU.
    binding: Any = None  # For a nested ensemble, the members that the outer one holds for it.
    #: Whether it may wait for room in an ensemble, as its callers cannot be keeping that from it.
    may_wait: bool = False
    device: int | None = None  # The index of the harness that an engine has to run it on, if any.

    # The models set these.
    warm_up: bool = False  # It is a sample from the configuration, and is not counted.
    expected: Expected | None = None
    submitted: bool = False  # An engine has it, and so will record its end.
    started: float = 0.0  # When an instance of a Python model began on it, by ``perf_counter``.
    executed: float = 0.0  # The seconds for which it ran there, if its response ended the batch.
    answer_parameters: CustomParameters | None = None
    answer_labels: dict[str, tuple[str, ...]] | None = None  # If they are not the model's own.
    stage: Any = None  # Its ``OpenStage``, if it is a pipeline or another model made it.


class Answer(Struct, gc=False):
    """A Python model, and so an ensemble, may leave an output out, or give it another type or shape
    than it has declared. A decoupled model's last answer is empty if it only ends the responses."""

    version: int  # The version that ran the request.
    outputs: dict[str, Tensor]
    labels: dict[str, tuple[str, ...]] | None = None  # That version's, if it has been replaced.
    parameters: CustomParameters | None = None

    @property
    def is_only_the_end(self) -> bool:
        return not self.outputs and self.parameters is None


Respond = Callable[[Answer | Error], Awaitable[None]]


class Models(Protocol):
    """The served models. Every method raises only ``Error``s, whose messages name the model.

    An empty name means every model. The version 0 means the latest or, in ``statistics``, all.
    """

    def find(self, name: str, version: int = 0) -> ModelInfo:
        """This never waits. It raises ``NotFound``, or ``Unavailable`` during the start."""

    def versions(self, name: str) -> list[int]: ...

    def table(self) -> list[ModelInfo]:
        """Every version that is served."""

    async def expect(self, request: Inference) -> Expected:
        """Call this before ``infer``, and take room for the answer beside that for the inputs.

        It waits only for an engine, at the first request of its shapes, and never for a step.
        """

    async def infer(self, request: Inference) -> Answer:
        """Cancelling this call cancels the request. The steps of one sequence run in the order of
        these calls, and each waits for the one before it."""

    def observe(self, model: str, status: int, seconds: float) -> None:
        """Count an HTTP request for the metrics, whether or not it got as far as ``infer``."""

    def refused(self, reason: Refusal) -> None:
        """Count an inference request that was turned away before it got as far as ``infer``."""

    async def is_live(self) -> bool: ...

    async def is_ready(self, name: str = "", version: int = 0) -> bool: ...

    async def statistics(self, name: str = "", version: int = 0) -> list[dict[str, Any]]:
        """Triton's ModelStatistics for each version, as its HTTP endpoint gives them."""

    async def index(self, *, ready_only: bool = False) -> list[dict[str, str]]:
        """The repository's models, each with its name and any version, state and reason."""

    async def load(self, name: str, config: str = "") -> None:
        """When this returns, ``find`` in this process gives the new versions.

        ``config`` is Triton's ModelConfig in JSON, to be used in place of the repository's.
        """

    async def unload(self, name: str, dependents: bool = False) -> None:
        """It does not wait for requests in progress. ``dependents`` is Triton's parameter."""

    async def verdicts(self) -> str:
        """The gates' report so far, as JSON."""

    async def metrics(self) -> bytes:
        """The Prometheus page."""
