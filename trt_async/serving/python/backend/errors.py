"""Triton's two kinds of error, and how any exception of a model's is told to its clients."""

import os
import traceback
from enum import IntEnum

from .texts import brief, plain, write_lines


class TritonModelException(Exception):
    pass


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """It is given in a response, and is not raised."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = tuple(ErrorCode)[:4]
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = tuple(ErrorCode)[4:]

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        self._message = plain(message)
        self._code = ErrorCode(code)

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code


class Explainer:
    """``folder`` is the model's, which holds its versions."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "")
        self._repository = os.path.dirname(folder)
        self._printed: set[tuple[type, str]] = set()

    def explain(self, error: BaseException) -> str:
        """Name the last line of the model's own that led to it. Print its traceback once."""
        places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            places.append((error.filename or "", error.lineno))
        where = ""
        for file, line in places:
            if file.startswith(self._folder):
                where = f" (at {os.path.relpath(file, self._repository)}, line {line})"
        if (type(error), where) not in self._printed:
            self._printed.add((type(error), where))
            write_lines("".join(traceback.format_exception(error)))
        return brief(_summary(error) + where)


def _summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # Its own __str__ raised.
        return type(error).__name__
