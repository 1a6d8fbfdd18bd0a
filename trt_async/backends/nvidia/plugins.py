"""Plugin libraries, which last as the process does."""

import ctypes
import os
import threading
from typing import Any

from trt_async.backends.nvidia.shims import Shims
from trt_async.errors import InvalidModel
from trt_async.events import Line
from trt_async.owners import ErrorOwner, Journal
from trt_async.owners.scope import Scope, failure

_ENTRY_POINTS = ("getCreators", "getPluginCreators")
_DUPLICATE = "exists already"


class PluginLibraries:
    """Registers each library once, however often and by whatever path it is asked for."""

    def __init__(self, trt: Any, shims: Shims, line: Line) -> None:
        self._trt = trt
        self._shims = shims
        self._line = line
        self._registered: set[int] = set()  # By the loader's handle, which is one for each file.
        self._lock = threading.Lock()
        self._refused: set[int] = set()

    def load(self, path: str) -> None:
        with self._lock:
            registry = self._trt.get_plugin_registry()
            before, was_loaded = len(registry.all_creators), _is_loaded(path)
            try:
                library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise InvalidModel(
                    f"cannot load the plugin library {path}: {error}. Check the path, and that it "
                    f"was built for this machine and for TensorRT {self._trt.__version__}."
                ) from error
            handle = library._handle
            # Many libraries register their plugins as they are loaded, and need no entry point.
            done = handle in self._registered or len(registry.all_creators) > before
            if not done and any(hasattr(library, name) for name in _ENTRY_POINTS):
                theirs = was_loaded and handle not in self._refused
                try:
                    self._register(registry, path, theirs=theirs)
                except InvalidModel:
                    self._refused.add(handle)
                    raise
            self._registered.add(handle)

    def _register(self, registry: Any, path: str, *, theirs: bool) -> None:
        """``theirs`` says that the program loaded the library, and so may have registered it."""
        # The registry has no logger until there is a runtime or a builder. Its complaints go to a
        # scope of their own, or they would be taken for the cause of a later failure.
        errors = ErrorOwner(Journal(lambda event: None, self._line))
        errors.require_attach()
        previous = registry.error_recorder
        with Scope() as scope:
            registry.error_recorder = self._shims.error_recorder(errors)
            try:
                handle = registry.load_library(path)
            finally:
                registry.error_recorder = previous
                errors.close()
            duplicate = any(_DUPLICATE in message for message in scope.messages)
            if handle is not None or (duplicate and theirs):
                return
            del scope.messages[1:]  # The rest are about clearing up.
            remedy = (
                "Another library has registered a plugin of the same name: load only one copy."
                if duplicate
                else f"Build it for TensorRT {self._trt.__version__}, and export setLoggerFinder."
            )
            raise failure(InvalidModel, f"TensorRT refuses the plugin library {path}", remedy)


def _is_loaded(path: str) -> bool:
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
