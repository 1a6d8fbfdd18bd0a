"""The life that every owner shares, and the guard around every callback."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Concatenate, ParamSpec, Protocol, TypeVar

from trt_async.errors import Unavailable
from trt_async.events import (
    LIFECYCLE,
    CallbackFailed,
    Interface,
    Line,
    OwnerCreated,
    OwnerStepped,
    State,
    Status,
    Step,
    supports,
)
from trt_async.owners.journal import Journal, describe
from trt_async.owners.scope import active_scope, raise_first

P = ParamSpec("P")
T = TypeVar("T")
OwnerT = TypeVar("OwnerT", bound="Owner")


class Socket(Protocol):
    """The place in TensorRT where an owner goes."""

    @property
    def methods(self) -> tuple[str, ...]:
        """The callbacks that the object in place implements."""

    def install(self) -> None: ...

    def remove(self) -> None: ...

    def occupant(self) -> int | None:
        """The id of the owner in place: 0 for none, -1 if foreign, None if unknowable."""


class Owner:
    """Answers one callback interface at once, on TensorRT's thread, and records what it did.

    The three steps never raise. They return a status and record it, so that a wrong step is
    evidence for the gates instead of an exception in somebody's ``finally``.
    """

    interface: ClassVar[Interface]

    def __init__(self, journal: Journal, *, limit: int | None = None) -> None:
        self.journal = journal
        self.id = journal.new_id("owner")
        self.state = State.CREATED
        self.transitions = 0
        self._socket: Socket | None = None
        self._context = 0
        self._running: list[None] = []  # Counts callbacks; append and pop are atomic.
        self._unclaimed: list[BaseException] = []
        self._stepping = threading.RLock()  # Never taken by a callback.
        journal.emit(OwnerCreated(self.id, self.interface, journal.line, limit))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}, {self.state}>"

    @classmethod
    def callbacks(cls) -> tuple[str, ...]:
        """The names of the methods that TensorRT calls."""
        members = [member for base in cls.__mro__ for member in vars(base).items()]
        return tuple(sorted({name for name, member in members if hasattr(member, "guarded")}))

    @property
    def in_flight(self) -> int:
        return len(self._running)

    def attach(
        self, socket: Socket | None = None, *, context: int = 0, interface: Interface | None = None
    ) -> Status:
        """Start to answer callbacks. With a socket, also install the owner in TensorRT."""
        interface = interface or self.interface
        line = self.journal.line
        facts: dict[str, Any] = {"context": context, "interface": interface}
        if line is not Line.UNKNOWN and not supports(line, interface):
            lacking = f"line {line} has no {interface}"
            return self._record(Step.ATTACH, Status.NOT_SUPPORTED, diagnostic=lacking, **facts)
        if socket is not None and (self.state, Step.ATTACH) in LIFECYCLE:
            try:
                socket.install()
            except Exception as error:
                if _occupant(socket) == self.id:  # Leave nothing half attached.
                    with contextlib.suppress(Exception):
                        socket.remove()
                facts |= {"found": _occupant(socket), "diagnostic": describe(error)}
                return self._record(Step.ATTACH, Status.RUNTIME_ERROR, **facts)
            facts |= {"found": _occupant(socket), "methods": _methods(socket)}
        status = self._step(Step.ATTACH, **facts)
        if status is Status.OK:
            self._socket, self._context = socket, context
        return status

    def require_attach(self, socket: Socket | None = None, *, context: int = 0) -> None:
        """Attach, for a caller that cannot go on otherwise."""
        if (status := self.attach(socket, context=context)) is not Status.OK:
            raise Unavailable(f"cannot attach the {self.interface} owner: {status}")

    def detach(self) -> Status:
        socket, self._socket = self._socket, None
        facts: dict[str, Any] = {"context": self._context}
        if socket is not None:
            facts["found"] = _occupant(socket)
            try:
                socket.remove()
            except Exception as error:
                self._socket = socket
                return self._record(
                    Step.DETACH, Status.RUNTIME_ERROR, diagnostic=describe(error), **facts
                )
        return self._step(Step.DETACH, **facts)

    def release(self) -> Status:
        """End the owner's life. It must be detached, and in no callback."""
        if self._running and (self.state, Step.RELEASE) in LIFECYCLE:
            busy = "cannot release an owner while one of its callbacks runs"
            return self._record(Step.RELEASE, Status.NOT_READY, diagnostic=busy)
        return self._step(Step.RELEASE)

    def close(self) -> None:
        """Take whichever of detach and release remain."""
        if self.state is State.ATTACHED:
            self.detach()
        if self.state is not State.RELEASED:
            self.release()

    def raise_pending(self) -> None:
        """Raise for an exception in a callback that ran outside any ``Scope``."""
        raise_first(self._unclaimed)

    def answer(self, name: str, override: Callable[..., T], *args: object) -> T:
        """Run the outermost Python of a callback, so that whatever escapes from it is recorded.

        TensorRT's bindings print such an exception and go on, and nothing else would show it.
        """
        try:
            return override(*args)
        except BaseException as error:
            self._failed(name, error, escaped=True)
            raise

    def deliver(self, name: str, *args: object) -> Any:
        """Make a callback in TensorRT's place: if it raises, go on with 0, for null or false."""
        try:
            return self.answer(name, lambda: getattr(self, name)(*args))
        except BaseException:
            return 0

    def _step(self, step: Step, **facts: Any) -> Status:
        with self._stepping:
            following = LIFECYCLE.get((self.state, step))
            if following is None:
                wrong = f"cannot {step} an owner that is {self.state}"
                return self._record(step, Status.INVALID_STATE, diagnostic=wrong, **facts)
            self.state = following
            self.transitions += 1
            return self._record(step, Status.OK, **facts)

    def _record(self, step: Step, status: Status, **facts: Any) -> Status:
        if status is not Status.OK:
            facts["level"] = "error"
        self.journal.emit(OwnerStepped(self.id, step, status, in_flight=self.in_flight, **facts))
        return status

    def _failed(self, name: str, error: BaseException, *, escaped: bool = False) -> None:
        scope = active_scope()
        kept = scope.exceptions if scope else self._unclaimed
        if not kept:
            kept.append(error)
        request = scope.request if scope else 0
        self.journal.emit(CallbackFailed(self.id, name, describe(error), request, escaped))


def _occupant(socket: Socket) -> int | None:
    try:
        return socket.occupant()
    except Exception:
        return None


def _methods(socket: Socket) -> tuple[str, ...]:
    try:
        return socket.methods
    except Exception:
        return ()


def callback(
    fallback: Any,
) -> Callable[[Callable[Concatenate[OwnerT, P], T]], Callable[Concatenate[OwnerT, P], T]]:
    """Count a method as in flight while it runs, and answer ``fallback`` if it raises."""

    def guard(method: Callable[Concatenate[OwnerT, P], T]) -> Callable[Concatenate[OwnerT, P], T]:
        @functools.wraps(method)
        def guarded(self: OwnerT, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            self._running.append(None)
            try:
                return method(self, *args, **kwargs)
            except BaseException as error:
                self._failed(method.__name__, error)
                return fallback
            finally:
                self._running.pop()

        vars(guarded)["guarded"] = True
        return guarded

    return guard
