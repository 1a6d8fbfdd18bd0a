"""Whichever TensorRT is installed. Nothing here needs a GPU."""

import functools
import importlib
import os
import threading
from collections.abc import Iterable
from typing import Any

from trt_async.backends.nvidia.compatibility import check_driver, installed_package, what_to_install
from trt_async.backends.nvidia.plugins import PluginLibraries
from trt_async.backends.nvidia.shims import Shims
from trt_async.backends.plug import Plug
from trt_async.errors import Unavailable
from trt_async.events import Line
from trt_async.owners import LoggerOwner


def line_of(trt: Any) -> Line:
    if "rtx" in trt.__name__:
        return Line.RTX
    major = trt.__version__.split(".")[0]
    return next((line for line in Line if line == major), Line.UNKNOWN)


class Library:
    """TensorRT keeps the first logger that it is given, for the whole process.

    So there is one, and it passes each message to the owner that its thread works for.
    """

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.line = line_of(trt)
        self.version = str(trt.__version__)
        release = tuple(map(int, self.version.split(".")[:2]))
        if release < (10, 0) and self.line is not Line.RTX:
            raise Unavailable(f"TensorRT {self.version} is too old: trt_async needs 10.1 or later")
        #: Before 10.13, a failure in ``infer_shapes`` is raised without the GIL, which is a crash.
        self.can_infer_shapes = self.line is Line.RTX or release >= (10, 13)
        self.shims = Shims(trt)
        self._plugins = PluginLibraries(trt, self.shims, self.line)
        self._listeners: list[LoggerOwner] = []
        self._thread = threading.local()
        self.logger = self.shims.shared_logger(self._listener)

    def logger_socket(self, owner: LoggerOwner) -> Plug:
        def put(present: LoggerOwner | None) -> None:
            if present is None:
                self._listeners.remove(owner)
            else:
                self._listeners.append(owner)

        return Plug(owner, put)

    def work_for(self, owner: LoggerOwner) -> None:
        self._thread.owner = owner

    def load_plugins(self, paths: Iterable[str]) -> None:
        if hasattr(self.trt, "init_libnvinfer_plugins"):  # The lean runtime has none.
            self.trt.init_libnvinfer_plugins(self.logger, "")
        for path in paths:
            self._plugins.load(path)

    def _listener(self) -> LoggerOwner | None:
        listeners = self._listeners.copy()
        own = getattr(self._thread, "owner", None)
        return own if own in listeners else next(reversed(listeners), None)


@functools.cache
def library_of(trt: Any) -> Library:
    return Library(trt)


def find_library() -> Library:
    """The TensorRT to build and run with."""
    name = installed_package()
    if name is None:
        wanted = os.environ.get("TRT_ASYNC_TENSORRT") or "TensorRT"
        raise Unavailable(
            f"{wanted} is not installed. {what_to_install()} With no GPU, use the dry-run backend."
        )
    try:
        library = library_of(importlib.import_module(name))
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} is installed, but does not load: {error}") from error
    if library.version.startswith("10.0."):  # It cannot be given scratch memory with its size.
        raise Unavailable(f"TensorRT {library.version} is too old: trt_async needs 10.1 or later")
    if library.line is not Line.RTX:  # Which can build whatever the driver is.
        check_driver(library.trt)
    return library
