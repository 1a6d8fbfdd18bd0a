"""Builds a plan only if the cache does not have it."""

from collections.abc import Callable
from typing import Any, TypeVar

from trt_async.backends.nvidia.building import build_plan
from trt_async.backends.nvidia.library import Library
from trt_async.errors import InvalidModel
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions
from trt_async.owners import Journal
from trt_async.owners.scope import current_scope

T = TypeVar("T")


def with_plan(
    library: Library,
    journal: Journal,
    file: ModelFile,
    options: LoadOptions,
    use: Callable[[Any], T],
) -> T:
    """Use the cache's plan or, if it has none or ``use`` refuses that, build one."""
    entry = options.entry("plan")
    with entry.locked():
        if (plan := entry.read()) is not None:
            try:
                return use(plan)
            except InvalidModel:
                entry.reject("TensorRT cannot load it")
                current_scope().messages.clear()
        entry.write(plan := build_plan(library, journal, file, options))
    return use(plan)
