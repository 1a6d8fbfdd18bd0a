"""Which versions are being served, and which one a request is for."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from trt_async.runtime.engine import Engine
from trt_async.runtime.servable import EngineServable
from trt_async.serving.interface import Inference, still_starting, unknown_model, unknown_version
from trt_async.serving.models.spec import Generation, ModelSpec
from trt_async.serving.models.version import Version


class Catalog:
    def __init__(self) -> None:
        self.starting = True  # Until the first models have loaded.
        self.retired: list[Version] = []  # They take only the steps of their open sequences.
        self.on_change: list[Callable[[], object]] = []
        self._models: dict[str, list[Version]] = {}  # The latest of each is last.

    def names(self) -> list[str]:
        return list(self._models)

    def versions(self, name: str) -> list[Version]:
        return self._models.get(name, [])

    def all(self) -> list[Version]:
        return [version for name in self.names() for version in self.versions(name)]

    def find(self, name: str, number: int) -> Version:
        if not (versions := self.versions(name)):
            raise still_starting(name) if self.starting else unknown_model(name, self.names())
        if not number:
            return versions[-1]
        for version in versions:
            if version.spec.version == number:
                return version
        raise unknown_version(name, [version.spec.version for version in versions])

    def find_for_step(self, request: Inference, held: Version | None = None) -> Version:
        """A sequence stays with the version that it started on, even once another is the latest.

        Any other request is for the version that an ensemble has ``held`` for it, if there is one.
        """
        name, number = request.model, request.version
        for holder in (*self.versions(name), *self.retired):
            if holder.spec.name == name and holder.sequences and holder.sequences.holds(request):
                if not request.sequence_start:
                    return holder
                if holder is not (held or self.find(name, number)):
                    holder.sequences.disown(request)
        return held or self.find(name, number)

    def end_sequence(self, request: Inference) -> None:
        """End the sequence that this request belongs to, if it is open."""
        name = request.model
        for holder in (*self.versions(name), *self.retired):
            if holder.spec.name == name and holder.sequences and holder.sequences.holds(request):
                holder.sequences.disown(request)

    def replace(self, name: str, versions: Iterable[Version]) -> list[Version]:
        """Serve these versions from now on, and return the versions that they retire."""
        before = self._models.pop(name, [])
        if after := sorted(versions, key=lambda version: version.spec.version):
            self._models[name] = after
        self.retired += (retired := [version for version in before if version not in after])
        for version in retired:
            version.is_retired = True
        self._changed()
        return retired

    def started(self) -> None:
        self.starting = False
        self._changed()

    def _changed(self) -> None:
        for callback in self.on_change.copy():
            callback()

    def tidy(self) -> None:
        for version in (*self.all(), *self.retired):
            if version.sequences:
                version.sequences.end_idle()
        self.retired = [each for each in self.retired if self._keeps(each)]

    def _keeps(self, retired: Version) -> bool:
        return any(not engine.closed for engine in retired.engines)


class LiveCatalog(Catalog):
    """Follows a dict of engines. Its owner may change it at any time, and closes the engines."""

    def __init__(
        self, engines: Mapping[str, Engine], backend: str, generations: Mapping[str, Generation]
    ) -> None:
        super().__init__()
        self.starting = False  # Its owner has loaded the engines.
        self._engines = engines
        self._followed: dict[str, Engine] = {}  # The engine that each version was made from.
        self._backend = backend
        self._generations = generations

    def names(self) -> list[str]:
        return list(self._engines)

    def versions(self, name: str) -> list[Version]:
        engine, known = self._engines.get(name), self._models.get(name, [])
        if engine is self._followed.get(name):
            return known
        self._followed.pop(name, None)
        known = []
        if engine is not None:
            generation = self._generations.get(name)
            spec = ModelSpec(name, 1, Path(), decoupled=bool(generation), generation=generation)
            known = [Version(spec, [EngineServable(engine)], self._backend, shared=True)]
            self._followed[name] = engine
        self.replace(name, known)
        return known

    def tidy(self) -> None:
        for name in list(self._models):  # This notices those that have been removed.
            self.versions(name)
        super().tidy()

    def _keeps(self, retired: Version) -> bool:
        return retired.in_use
