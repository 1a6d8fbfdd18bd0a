"""What has been read from the repository, and what has become of each version since.

These are the parts of a change to a model. ``Control`` decides when each is done.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

import anyio

from trt_async.cache.keys import digest
from trt_async.errors import Error, OutOfMemory
from trt_async.serving.interface import NotFound
from trt_async.serving.models.catalog import Catalog
from trt_async.serving.models.ensembles.ensemble import ensemble_of
from trt_async.serving.models.ensembles.fit import check_nesting
from trt_async.serving.models.errors import about
from trt_async.serving.models.fingerprints import fingerprint
from trt_async.serving.models.loader import Loader
from trt_async.serving.models.rollouts import Failure, Rollouts
from trt_async.serving.models.spec import ModelSpec, Source, Unreadable
from trt_async.serving.models.version import Version

Stamps = Mapping[tuple[str, int], object]  # The ``stamp_of`` versions, by name and number.

_DEEPEST = 8  # The levels of folders in which a model's external weights are watched.
_LOADING = ("LOADING", "")


class Inventory:
    def __init__(
        self, catalog: Catalog, loader: Loader, rollouts: Rollouts, source: Source | None
    ) -> None:
        self.catalog = catalog
        self.loader = loader
        self.rollouts = rollouts
        self.source = source
        self.stamps: dict[tuple[str, int], object] = {}  # Those of the served versions.
        #: For each model that was an ensemble when it was last read, its members.
        self.members: dict[str, list[str]] = {}
        #: The fingerprint of each model's files when it was last read, unless a load of those same
        #: files might go better.
        self._tried: dict[str, str] = {}
        #: The state and reason of each version that is on its way in or out, or has gone.
        self._states: defaultdict[str, dict[int, tuple[str, str]]] = defaultdict(dict)

    async def names(self) -> list[str]:
        return await anyio.to_thread.run_sync(self.source.names) if self.source else []

    async def check_listed(self, name: str) -> None:
        """Only a listed name is accepted, so that a client cannot name an arbitrary path."""
        if name not in await self.names():
            raise NotFound(f"cannot load model {name!r}: it is not in the repository")

    async def is_stale(self, name: str) -> bool:
        """Whether to load it might change anything. An ensemble also depends on other models."""
        assert self.source is not None
        if name in self.members and (
            name in self.rollouts.failures or any(map(is_unfit, self.catalog.versions(name)))
        ):
            return True
        current = await anyio.to_thread.run_sync(self.source.fingerprint, name)
        return self._tried.get(name) != current

    async def read(
        self, name: str, *, polling: bool = False, config: str = ""
    ) -> tuple[list[ModelSpec], Stamps]:
        source = self.source
        assert source is not None

        def read() -> tuple[str, list[ModelSpec], Stamps]:
            # The fingerprint comes first, so that a change during the reading is seen later.
            current, specs = source.fingerprint(name), source.read(name, config)
            return current, specs, {(name, spec.version): stamp_of(spec) for spec in specs}

        try:
            await self.check_listed(name)
            self._tried[name], specs, stamps = await anyio.to_thread.run_sync(read)
        except Error as error:
            if config:  # A client's mistake is not a failed rollout.
                raise
            # Reading is cheap, and a disk may recover, so each poll tries again.
            self._tried.pop(name, None)
            version = error.version if isinstance(error, Unreadable) else 0
            self._failed(name, Failure((version,) if version else (), str(error)), again=polling)
            raise
        if members := list(dict.fromkeys(step.model for spec in specs for step in spec.steps)):
            self.members[name] = members
        else:
            self.members.pop(name, None)
        return specs, stamps

    async def load(
        self,
        specs: Sequence[ModelSpec],
        *,
        polling: bool = False,
        before_warming: Callable[[], Awaitable[object]] | None = None,
    ) -> list[Version]:
        for spec in specs:
            self._states[spec.name][spec.version] = _LOADING
        try:
            for ensemble in [spec for spec in specs if spec.steps]:
                with about(ensemble):  # Or each in a cycle would only say that the next is missing.
                    check_nesting(ensemble.name, lambda name: self.members.get(name, ()))
            return await self.loader.load(specs, before_warming)
        except Error as error:
            for name, own in by_model(specs).items():
                failure = Failure(tuple(spec.version for spec in own), str(error))
                self._failed(name, failure, again=polling and name in self.members)
                if isinstance(error, OutOfMemory):  # There may be room at the next poll.
                    self._tried.pop(name, None)
            raise
        finally:
            for spec in specs:
                self._states[spec.name].pop(spec.version, None)

    def _failed(self, name: str, failure: Failure, *, again: bool) -> None:
        """What every poll tries ``again`` is put on record only when its failure is a new one."""
        if not again or failure != self.rollouts.failures.get(name):
            self.rollouts.failed(name, failure)

    def switch(self, name: str, versions: list[Version], stamps: Stamps) -> list[Version]:
        """Serve these versions from now on, and return those that have to be drained."""
        new = [each.spec.version for each in versions if each not in self.catalog.versions(name)]
        retired = self.catalog.replace(name, versions)
        for version in retired:
            self.stamps.pop((name, version.spec.version), None)
            self._states[name][version.spec.version] = ("UNLOADING", "")
        self.stamps |= {(name, number): stamps.get((name, number)) for number in new}
        if new:
            self.rollouts.loaded(name, sorted(new))
        if gone := [each.spec.version for each in retired if each.spec.version not in new]:
            self.rollouts.unloaded(name, gone)
        return retired

    async def drain(self, version: Version, end_sequences: bool) -> None:
        await version.drain(end_sequences=end_sequences)
        self.catalog.tidy()
        states, number = self._states[version.spec.name], version.spec.version
        if states.get(number) == ("UNLOADING", ""):
            states[number] = ("UNAVAILABLE", "unloaded")

    def unload(self, name: str) -> list[Version]:
        """Return the versions to drain. No step could reach their open sequences any more."""
        self.rollouts.failures.pop(name, None)
        self._tried.pop(name, None)
        self.members.pop(name, None)
        self.switch(name, [], {})
        retired = [each for each in self.catalog.retired if each.spec.name == name]
        for version in retired:
            if version.sequences:
                version.sequences.end_idle(at_once=True)
        return retired

    async def index(self) -> list[dict[str, str]]:
        entries = []
        names = {*await self.names(), *self.catalog.names(), *self.rollouts.failures}
        for name in sorted(names):
            states = self._states_of(name)
            for number, (state, reason) in sorted(states.items()):
                fields = {"version": str(number or ""), "state": state, "reason": reason}
                entries.append({"name": name} | {k: value for k, value in fields.items() if value})
            if not states:
                entries.append({"name": name})
        return entries

    def _states_of(self, name: str) -> dict[int, tuple[str, str]]:
        """Each version's state and reason. The version 0 stands for the model as a whole."""
        states, served = dict(self._states.get(name, {})), self.catalog.versions(name)
        failed, reason = self.rollouts.failures.get(name, ((), ""))
        if reason:
            failed = failed or tuple(version.spec.version for version in served) or (0,)
            for number in failed:
                if states.get(number) != _LOADING:
                    states[number] = ("UNAVAILABLE", reason)
        for version in served:
            if not version.ready:
                states[version.spec.version] = ("UNAVAILABLE", _why_unready(version))
            elif version.spec.version in failed:
                states[version.spec.version] = ("READY", f"it could not be reloaded: {reason}")
            else:
                states[version.spec.version] = ("READY", "")
        return states


def _why_unready(version: Version) -> str:
    if ensemble := ensemble_of(version):
        return ensemble.problem
    return "its instances are not ready" if version.spec.python else "its engine has closed"


def is_unfit(version: Version) -> bool:
    """Whether it is an ensemble whose members have gone, or have changed too much."""
    ensemble = ensemble_of(version)
    return ensemble is not None and not ensemble.fits


def by_model(specs: Iterable[ModelSpec]) -> dict[str, list[ModelSpec]]:
    found: dict[str, list[ModelSpec]] = {}
    for spec in specs:
        found.setdefault(spec.name, []).append(spec)
    return found


def stamp_of(spec: ModelSpec) -> object:
    """A value that stays equal for as long as the version's files and configuration do."""
    # A model may keep its weights under any name, so hidden files count too.
    # A Python model also imports from the folder above its version's.
    files = fingerprint(spec.file.parents[bool(spec.python)], _DEEPEST, hidden=True)
    states = spec.sequence_batching.states if spec.sequence_batching else ()
    initial = [state.initial.tobytes() for state in states if state.initial is not None]
    config = {key: value for key, value in spec.config.items() if key != "version_policy"}
    return spec.file, files, config, spec.labels, initial, digest(spec.options.get("example"))
