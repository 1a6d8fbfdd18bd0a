"""The owners behind ``ILogger`` and ``IErrorRecorder``: what TensorRT has to say."""

from trt_async.events import ErrorReported, Interface, Level, Logged
from trt_async.owners.base import Owner, callback
from trt_async.owners.journal import Journal, scrub
from trt_async.owners.scope import active_scope, current_scope


class LoggerOwner(Owner):
    interface = Interface.LOGGER

    @callback(fallback=None)
    def log(self, level: Level, message: str) -> None:
        if level == "debug":  # Tens of thousands of lines for one build.
            return
        message = scrub(message)
        if level == "error":
            current_scope().messages.append(message)
        self.journal.emit(Logged(self.id, message, level=level))


class ErrorOwner(Owner):
    """Where a recorder is attached, TensorRT sends errors to it and not to the logger."""

    interface = Interface.ERROR_RECORDER
    CAPACITY = 64

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal)
        self._unscoped: list[ErrorReported] = []

    @property
    def errors(self) -> list[ErrorReported]:
        """Those of the current ``Scope``: one lane's error must not be read back by another."""
        scope = active_scope()
        return scope.reports if scope else self._unscoped

    @callback(fallback=True)
    def report_error(self, code: str, message: str) -> bool:
        """True tells TensorRT to give up on the call that it is in."""
        error = ErrorReported(self.id, code, scrub(message))
        current_scope().messages.append(error.message)
        if len(self.errors) < self.CAPACITY:
            self.errors.append(error)
        self.journal.emit(error)
        return True
