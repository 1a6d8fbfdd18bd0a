"""Keeps the ranges of open axes in the cache, so that a restart asks for the plan that is there.

As with any entry, a failure to read or write one costs only time. Both functions may block.
"""

from contextlib import suppress

import msgspec

from trt_async.cache.keys import digest
from trt_async.cache.store import Damaged, Store
from trt_async.models.signature import Profile
from trt_async.serving.models.spec import ModelSpec


def read(store: Store | None, spec: ModelSpec) -> Profile:
    with suppress(OSError, Damaged, msgspec.DecodeError):
        if store and (data := store.read(_name(spec))) is not None:
            return msgspec.json.decode(data[:], type=Profile)
    return {}


def write(store: Store | None, spec: ModelSpec) -> None:
    with suppress(OSError):
        if store:
            store.write(_name(spec), spec.name, msgspec.json.encode(spec.open_ranges))


def _name(spec: ModelSpec) -> str:
    return f"{digest(str(spec.file), spec.open_axes)}.ranges"
