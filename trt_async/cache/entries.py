"""One model's cache entries. A failure to read or write one is logged, and costs only time."""

import contextlib
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from trt_async.cache.keys import Unkeyable, digest, file_digest, source_digest
from trt_async.cache.store import Damaged, Store, Untrusted

Kind = Literal["plan", "kernels", "timings", "checks"]
Outcome = Literal["hit", "miss", "damaged", "unwritable", "untrusted", "stalled"]


class Entry:
    """A cache entry. This base class stands for no cache: it always misses, and keeps nothing."""

    def read(self) -> mmap.mmap | None:
        return None

    def write(self, data: Any) -> None:
        pass

    def reject(self, reason: str) -> None:
        """Log that the data which was read could not be used."""

    def skip(self, reason: str) -> None:
        """Log that the entry was not looked up, and why."""

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Read and write the entry in this block, so that concurrent processes make it once."""
        return contextlib.nullcontext()


class Entries:
    """A model's entries. This base class is for a model that is loaded with no cache."""

    def entry(self, kind: Kind, *options: object) -> Entry:
        """``options`` is all that the entry depends on, besides the model's files and machine."""
        return Entry()


class StoredEntries(Entries):
    def __init__(
        self,
        store: Store,
        machine: Sequence[str],
        files: Sequence[Path],
        cancel: threading.Event,
        report: Callable[[Kind, Outcome, str], None],
    ) -> None:
        self.store, self.cancel, self.report = store, cancel, report
        self.label = files[0].name
        self._machine = machine
        self._files = files
        self._stamps = self._stamp()
        self._content: list[str] | None = None
        with contextlib.suppress(OSError):  # The load will say what is wrong with the file.
            self._content = [file_digest(path) for path in files]

    def entry(self, kind: Kind, *options: object) -> Entry:
        if self._content is None:
            return Entry()
        # A layer's timings hold for any model that has such a layer.
        model = () if kind == "timings" else (source_digest(), self._content)
        try:
            return _StoredEntry(self, kind, f"{digest(self._machine, model, options)}.{kind}")
        except Unkeyable:
            return Entry()

    def are_current(self) -> bool:
        """False if a file has been replaced since its digest was taken."""
        return self._stamp() == self._stamps

    def _stamp(self) -> object:
        try:
            statuses = [path.stat() for path in self._files]
        except OSError:
            return object()
        return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]


class _StoredEntry(Entry):
    def __init__(self, owner: StoredEntries, kind: Kind, name: str) -> None:
        self._owner = owner
        self._kind = kind
        self._name = name

    def read(self) -> mmap.mmap | None:
        data, report = None, self._owner.report
        try:
            if self._owner.are_current():
                data = self._owner.store.read(self._name)
        except Damaged as error:
            self.reject(str(error))
        except Untrusted as error:
            report(self._kind, "untrusted", str(error))
        except OSError as error:
            report(self._kind, "miss", str(error))
        else:
            report(self._kind, "miss" if data is None else "hit", "")
        return data

    def write(self, data: Any) -> None:
        owner = self._owner
        try:
            if owner.are_current():
                owner.store.write(self._name, "" if self._kind == "timings" else owner.label, data)
        except Untrusted as error:
            owner.report(self._kind, "untrusted", str(error))
        except OSError as error:
            owner.report(self._kind, "unwritable", str(error))

    def reject(self, reason: str) -> None:
        self._owner.report(self._kind, "damaged", reason)

    def skip(self, reason: str) -> None:
        self._owner.report(self._kind, "miss", reason)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._owner.store.locked(self._name, self._owner.cancel.is_set) as gave_up:
            if gave_up:
                lock = self._owner.store.folder / f"{self._name}.lock"
                self._owner.report(self._kind, "stalled", f"whoever holds {lock} has stopped")
            yield
