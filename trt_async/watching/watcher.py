"""``trt_async.watch``."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Self

from trt_async.backends.nvidia.compatibility import PACKAGES
from trt_async.backends.nvidia.library import Library, find_library, library_of
from trt_async.backends.plug import Plug
from trt_async.errors import InvalidInput
from trt_async.events import Interface, Status
from trt_async.events.logfile import LogTarget, check_writable
from trt_async.gates import Report
from trt_async.owners import Journal, Memory, Owner
from trt_async.watching.imports import ImportWatch
from trt_async.watching.patches import Patches
from trt_async.watching.session import Session

_only_one = threading.Lock()


def watch(log: LogTarget | None = None, logger: Any = None) -> "Watcher":
    """Record, for a ``with`` block, every TensorRT runtime that the program uses."""
    return Watcher(log, logger)


class Watcher:
    def __init__(self, log: LogTarget | None, logger: Any) -> None:
        self._log = log
        self._logger = logger
        self._undo = ExitStack()
        self._library: Library | None = None
        self._session: Session | None = None
        self._starting = threading.RLock()

    def __enter__(self) -> Self:
        if not _only_one.acquire(blocking=False):
            raise InvalidInput("this process is being watched already")
        with ExitStack() as self._undo:
            self._undo.callback(_only_one.release)
            if self._log is not None:  # A bad path should be an error now, not inside the program.
                check_writable(self._log)
            imports = ImportWatch(PACKAGES, self._imported)
            imports.start()
            self._undo.callback(imports.stop)
            kept = self._undo.pop_all()
        self._undo = kept
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()
        if self._session is not None and self._session.pid == os.getpid():
            self._session.close()

    @property
    def used(self) -> bool:
        """Whether the program has needed TensorRT. Until it does, no event is written."""
        return self._session is not None

    @property
    def journal(self) -> Journal:
        """For making owners by hand."""
        return self._current().journal

    @property
    def memory(self) -> Memory:
        """The GPU's stream-ordered pool, for making owners by hand."""
        return self._current().pools

    def attach(
        self,
        owner: Owner,
        put: Callable[[Any], object],
        get: Callable[[], Any] | None = None,
        *,
        interface: Interface | None = None,
    ) -> Status:
        """Attach an owner by hand, with TensorRT's setter and, if it has one, its getter."""
        shim = self._current().library.shims.of(owner, interface)
        return owner.attach(Plug(shim, put, get), interface=interface)

    def report(self) -> Report:
        return self._session.recording.report() if self._session else Report.of([])

    def _imported(self, trt: ModuleType) -> None:
        library = self._library = library_of(trt)
        Patches(trt, lambda: self._current(library), self._undo)

    def _current(self, library: Library | None = None) -> Session:
        session = self._session
        if session is None or session.pid != os.getpid():  # A forked child has a run of its own.
            with self._starting:
                if self._session is session:
                    library = library or self._library or find_library()
                    self._session = Session(library, self._log, self._logger)
        assert self._session is not None
        return self._session
