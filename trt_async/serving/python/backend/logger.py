"""Triton's ``Logger``, which writes to the server's standard error."""

from enum import Enum

from .texts import write_lines


class LogLevel(Enum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    VERBOSE = "verbose"


class Logger:
    INFO, WARNING, ERROR, VERBOSE = LogLevel

    _source = ""
    _verbose = False

    @classmethod
    def log(cls, message: str, level: LogLevel = LogLevel.INFO) -> None:
        if level is not LogLevel.VERBOSE or cls._verbose:
            # Further lines are indented, so that a request's text cannot pass for another entry.
            write_lines(f"[{level.value}] {cls._source}: {message}".replace("\n", "\n    "))

    @classmethod
    def log_info(cls, message: str) -> None:
        cls.log(message)

    @classmethod
    def log_warn(cls, message: str) -> None:
        cls.log(message, LogLevel.WARNING)

    @classmethod
    def log_error(cls, message: str) -> None:
        cls.log(message, LogLevel.ERROR)

    @classmethod
    def log_verbose(cls, message: str) -> None:
        cls.log(message, LogLevel.VERBOSE)
