"""Checks of arguments that would otherwise go wrong later, and somewhere else."""

from collections.abc import Iterable
from numbers import Integral
from types import UnionType
from typing import Any

from trt_async.errors import InvalidInput, InvalidType


def check_count(name: str, value: object, least: int, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise InvalidType(f"{name} is a whole number, got {value!r}")
    if value < least:
        raise InvalidInput(f"{name} must be at least {least}, got {value}")


def listed(name: str, given: object, kind: type | UnionType) -> tuple[Any, ...]:
    if type(given) is list or (isinstance(given, Iterable) and not isinstance(given, str)):
        items = tuple(given)
        for item in items:  # A request may come this way, and ``all`` takes three times as long.
            if not isinstance(item, kind):
                break
        else:
            return items
    what = getattr(kind, "__name__", kind)
    raise InvalidType(f"{name} is a list of {what}, even of one, got {given!r}")
