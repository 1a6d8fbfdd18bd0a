"""Who called into TensorRT, and what the callbacks have to tell that caller.

A callback has no argument that says which request it serves, and no way to raise. But it runs
on the thread that made the call, so both directions go through a context variable.
"""

from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from trt_async.errors import CallbackError, DeviceFault, Error, OutOfMemory
from trt_async.events import ErrorReported
from trt_async.owners.journal import describe


@dataclass(eq=False, repr=False)
class Scope:
    """Attributes the callbacks made in a ``with`` block, and raises what they raised."""

    engine: int = 0
    phase: str = ""
    request: int = 0
    origin: str = ""
    stream: int | None = None  # The stream that the caller itself will wait for.
    pageable: bool = False  # What TensorRT allocates is weights, which may be paged out later.

    allocations: list[int] = field(default_factory=list, init=False)
    messages: list[str] = field(default_factory=list, init=False)  # TensorRT's complaints.
    reports: list[ErrorReported] = field(default_factory=list, init=False)
    exceptions: list[BaseException] = field(default_factory=list, init=False)
    refusal: str = field(default="", init=False)
    vetoed: bool = field(default=False, init=False)
    shortfall: int = field(default=1, init=False)
    _token: "Token[Scope | None]" = field(init=False)

    def out_of_memory(self, what: str) -> OutOfMemory:
        error = OutOfMemory.lacking(0 if self.vetoed else self.shortfall, f"{what}: {self.refusal}")
        error.vetoed = self.vetoed
        return error

    def forget_refusal(self) -> None:
        """Before another try, whose failure may have another cause."""
        self.refusal = ""
        self.messages.clear()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _current.reset(self._token)
        if not isinstance(error, DeviceFault):
            raise_first(self.exceptions)


_current: ContextVar[Scope | None] = ContextVar("trt_async.scope", default=None)
active_scope = _current.get


def current_scope() -> Scope:
    return _current.get() or Scope()


def raise_first(exceptions: list[BaseException]) -> None:
    """Empty a list of exceptions from callbacks, and raise for the first, if any."""
    if exceptions:
        cause = exceptions[0]
        exceptions.clear()
        if isinstance(cause, DeviceFault):
            raise cause
        raise CallbackError(f"a callback raised {describe(cause)}") from cause


def failure(kind: type[Error], what: str, remedy: str = "") -> Error:
    """The error for a ``False`` or ``None`` from TensorRT, whose reason went to a callback."""
    scope = current_scope()
    if scope.refusal:
        return scope.out_of_memory(what)
    said = "".join(f"\nTensorRT: {message}" for message in dict.fromkeys(scope.messages[:8]))
    return kind(f"{what}. {remedy}".rstrip() + said)
