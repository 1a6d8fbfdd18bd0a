"""Model control: keeps what is served in step with the repository, when asked or by polling.

A change runs in a task of its own, so it is finished even if whoever asked for it leaves. Changes
to one model take turns. Each either switches to all of its new versions, or leaves all as it was.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from trt_async.cache.keys import digest
from trt_async.errors import Closed, Error, InvalidInput, OutOfMemory, Unavailable
from trt_async.models.signature import Profile
from trt_async.serving.interface import NotFound, still_starting
from trt_async.serving.models.catalog import Catalog
from trt_async.serving.models.fingerprints import fingerprint
from trt_async.serving.models.loader import Loader
from trt_async.serving.models.rollouts import Failure, Rollouts
from trt_async.serving.models.spec import ModelSpec, Source, Unreadable
from trt_async.serving.models.version import Version

Mode = Literal["none", "explicit", "poll"]

_DEEPEST = 8  # The levels of folders in which a model's external weights are watched.
_LOADING = ("LOADING", "")


class Control:
    def __init__(
        self,
        catalog: Catalog,
        loader: Loader,
        rollouts: Rollouts,
        source: Source | None,
        mode: Mode,
    ) -> None:
        if mode != "none" and source is None:
            raise InvalidInput(f"the model control mode {mode!r} needs a model repository")
        self.tasks: TaskGroup | None = None  # While the server runs.
        self._catalog = catalog
        self._loader = loader
        self._rollouts = rollouts
        self._source = source
        self._mode = mode
        self._turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._stamps: dict[tuple[str, int], object] = {}  # The ``_stamp`` of each served version.
        #: The fingerprint of each model's files when it was last read, unless a load of those same
        #: files might go better. A poll leaves a model alone until this changes.
        self._tried: dict[str, str] = {}
        #: The state and reason of each version that is on its way in or out, or has gone.
        self._states: defaultdict[str, dict[int, tuple[str, str]]] = defaultdict(dict)

    async def start(
        self, specs: Sequence[ModelSpec], names: Sequence[str], *, exit_on_error: bool
    ) -> list[Error]:
        """Load these, and what the mode loads from the repository, and then serve them together.

        With ``exit_on_error`` the first failure is raised. Otherwise the failures are returned.
        """
        specs, everything = list(specs), self._mode != "explicit" or "*" in names
        errors: list[Error] = []
        stamps: dict[tuple[str, int], object] = {}
        for name in await self._names() if everything else dict.fromkeys(names):
            try:
                for spec, stamp in await self._read(name, polling=False):
                    specs.append(spec)
                    stamps[name, spec.version] = stamp
            except Error as error:
                if exit_on_error:
                    raise
                errors.append(error)
        keys = [(spec.name, spec.version) for spec in specs]
        if twice := [name for name, version in keys if keys.count((name, version)) > 1]:
            raise InvalidInput(f"two models are named {twice[0]!r}")

        # Graphs take what memory is left, so it is best to load every model before any is warmed.
        # But one load is all or nothing, so a model that may fail alone needs a load of its own.
        groups = [specs] if exit_on_error else _by_model(specs).values()
        versions: list[Version] = []
        for group in groups:
            try:
                versions += await self._load_versions(group)
            except Error as error:
                if exit_on_error:
                    raise
                errors.append(error)
        for name in _by_model([version.spec for version in versions]):
            own = [version for version in versions if version.spec.name == name]
            self._switch(name, own, stamps)
        self._catalog.started()
        return errors

    async def load(self, name: str, config: str = "") -> None:
        self._check_explicit("load", name)
        await self._check_listed(name)  # A client's mistake is not a failed rollout.
        await self._in_turn(name, partial(self._load, polling=False, config=config))

    async def unload(self, name: str) -> None:
        """As in Triton, to unload a model that is not loaded does nothing."""
        self._check_explicit("unload", name)
        if name in self._turns or name in self._rollouts.failures or self._catalog.versions(name):
            await self._in_turn(name, self._unload)

    async def rebuild(self, version: Version, ranges: Profile) -> None:
        """Replace a version by one with other ranges, unless it has been replaced by then."""
        await self._in_turn(version.spec.name, partial(self._rebuild, version, ranges))

    async def poll(self) -> list[Error]:
        """Look at the repository once, and return what went wrong."""
        try:
            names = await self._names()
        except Error as error:  # A repository that is away for a moment has not become empty.
            return [error]
        for name in {*self._catalog.names(), *self._rollouts.failures} - {*names}:
            await self._in_turn(name, self._unload)
        errors = []
        assert self._source is not None
        for name in names:
            try:
                current = await anyio.to_thread.run_sync(self._source.fingerprint, name)
                if self._tried.get(name) != current:
                    await self._in_turn(name, partial(self._load, polling=True))
            except Closed:
                raise
            except Error as error:
                errors.append(error)
        return errors

    async def index(self) -> list[dict[str, str]]:
        entries = []
        names = {*await self._names(), *self._catalog.names(), *self._rollouts.failures}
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
        states, served = dict(self._states.get(name, {})), self._catalog.versions(name)
        failed, reason = self._rollouts.failures.get(name, ((), ""))
        if reason:
            failed = failed or tuple(version.spec.version for version in served) or (0,)
            for number in failed:
                if states.get(number) != _LOADING:
                    states[number] = ("UNAVAILABLE", reason)
        for version in served:
            if not version.ready:
                states[version.spec.version] = ("UNAVAILABLE", "its engine has closed")
            elif version.spec.version in failed:
                states[version.spec.version] = ("READY", f"it could not be reloaded: {reason}")
            else:
                states[version.spec.version] = ("READY", "")
        return states

    def _check_explicit(self, verb: str, name: str) -> None:
        if self._mode != "explicit":
            raise Unavailable(
                f"cannot {verb} model {name!r}: explicit model load / unload is not allowed, as "
                f"the model control mode is {self._mode!r} and not 'explicit'"
            )
        if self._catalog.starting:
            raise still_starting(name)

    async def _names(self) -> list[str]:
        return await anyio.to_thread.run_sync(self._source.names) if self._source else []

    async def _check_listed(self, name: str) -> None:
        """Only a listed name is accepted, so that a client cannot name an arbitrary path."""
        if name not in await self._names():
            raise NotFound(f"cannot load model {name!r}: it is not in the repository")

    async def _read(
        self, name: str, *, polling: bool, config: str = ""
    ) -> list[tuple[ModelSpec, object]]:
        source = self._source
        assert source is not None

        def read() -> tuple[str, list[tuple[ModelSpec, object]]]:
            # The fingerprint comes first, so that a change during the reading is seen later.
            current = source.fingerprint(name)
            return current, [(spec, _stamp(spec)) for spec in source.read(name, config)]

        try:
            await self._check_listed(name)
            self._tried[name], found = await anyio.to_thread.run_sync(read)
        except Error as error:
            if config:  # A client's mistake is not a failed rollout.
                raise
            # Reading is cheap, and a disk may recover, so each poll tries again.
            self._tried.pop(name, None)
            version = error.version if isinstance(error, Unreadable) else 0
            failure = Failure((version,) if version else (), str(error))
            if not polling or failure != self._rollouts.failures.get(name):
                self._rollouts.failed(name, failure)
            raise
        return found

    async def _in_turn(self, name: str, change: Callable[[str], Awaitable[None]]) -> None:
        done = anyio.Event()
        failure: Error | None = _stopped(name)

        async def run() -> None:
            nonlocal failure
            try:
                async with self._turns[name]:
                    await change(name)
                failure = None
            except Error as error:
                failure = error
            finally:
                done.set()

        if self.tasks is not None:
            self.tasks.start_soon(run)
            await done.wait()
        if failure is not None:
            raise failure

    async def _load(self, name: str, *, polling: bool, config: str = "") -> None:
        """Versions whose files have not changed stay as they are."""
        found = await self._read(name, polling=polling, config=config)
        stamps = {(name, spec.version): stamp for spec, stamp in found}
        new = [spec for spec, stamp in found if self._stamps.get((name, spec.version)) != stamp]
        versions = await self._load_versions([self._with_served_ranges(spec) for spec in new])
        self._rollouts.failures.pop(name, None)
        kept = {spec.version for spec, _ in found} - {spec.version for spec in new}
        versions += [each for each in self._catalog.versions(name) if each.spec.version in kept]
        if new or len(kept) < len(self._catalog.versions(name)):
            self._roll_out(name, versions, stamps)

    def _with_served_ranges(self, spec: ModelSpec) -> ModelSpec:
        """So a new version is built, and may fail, before it takes the old one's requests."""
        for served in reversed(self._catalog.versions(spec.name)):
            if spec.open_axes and spec.open_axes == served.spec.open_axes:
                return spec.with_ranges(served.spec.open_ranges)
        return spec

    async def _rebuild(self, old: Version, ranges: Profile, name: str) -> None:
        if old.is_retired:
            return
        stamp = self._stamps[name, old.spec.version]
        if stamp is not None and stamp != await anyio.to_thread.run_sync(_stamp, old.spec):
            raise Unavailable("its files have changed since it was loaded, so load it again")
        (new,) = await self._loader.load([old.spec.with_ranges(ranges)])
        others = [each for each in self._catalog.versions(name) if each is not old]
        self._roll_out(name, [new, *others], self._stamps.copy())

    def _roll_out(
        self, name: str, versions: list[Version], stamps: Mapping[tuple[str, int], object]
    ) -> None:
        if self.tasks is None:
            raise _stopped(name)
        for retired in self._switch(name, versions, stamps):
            self.tasks.start_soon(self._drain, retired, False)

    async def _load_versions(self, specs: Sequence[ModelSpec]) -> list[Version]:
        for spec in specs:
            self._states[spec.name][spec.version] = _LOADING
        try:
            return await self._loader.load(specs)
        except Error as error:
            for name, own in _by_model(specs).items():
                self._rollouts.failed(name, Failure(tuple(s.version for s in own), str(error)))
                if isinstance(error, OutOfMemory):  # There may be room at the next poll.
                    self._tried.pop(name, None)
            raise
        finally:
            for spec in specs:
                self._states[spec.name].pop(spec.version, None)

    async def _unload(self, name: str) -> None:
        """No step could reach the model's open sequences any more, so they are not waited for."""
        self._rollouts.failures.pop(name, None)
        self._tried.pop(name, None)
        self._switch(name, [], {})
        for retired in [each for each in self._catalog.retired if each.spec.name == name]:
            await self._drain(retired, True)

    def _switch(
        self, name: str, versions: list[Version], stamps: Mapping[tuple[str, int], object]
    ) -> list[Version]:
        new = [each.spec.version for each in versions if each not in self._catalog.versions(name)]
        retired = self._catalog.replace(name, versions)
        for version in retired:
            self._stamps.pop((name, version.spec.version), None)
            self._states[name][version.spec.version] = ("UNLOADING", "")
        self._stamps |= {(name, number): stamps.get((name, number)) for number in new}
        if new:
            self._rollouts.loaded(name, sorted(new))
        if gone := [each.spec.version for each in retired if each.spec.version not in new]:
            self._rollouts.unloaded(name, gone)
        return retired

    async def _drain(self, version: Version, end_sequences: bool) -> None:
        await version.drain(end_sequences=end_sequences)
        self._catalog.tidy()
        states, number = self._states[version.spec.name], version.spec.version
        if states.get(number) == ("UNLOADING", ""):
            states[number] = ("UNAVAILABLE", "unloaded")


def _by_model(specs: Sequence[ModelSpec]) -> dict[str, list[ModelSpec]]:
    found: dict[str, list[ModelSpec]] = {}
    for spec in specs:
        found.setdefault(spec.name, []).append(spec)
    return found


def _stopped(name: str) -> Closed:
    return Closed(f"the server stopped before model {name!r} was changed")


def _stamp(spec: ModelSpec) -> object:
    """A value that stays equal for as long as the version's files and configuration do."""
    # A model may keep its weights under any name, so hidden files count too.
    # A Python model also imports from the folder above its version's.
    files = fingerprint(spec.file.parents[bool(spec.python)], _DEEPEST, hidden=True)
    states = spec.sequence_batching.states if spec.sequence_batching else ()
    initial = [state.initial.tobytes() for state in states if state.initial is not None]
    config = {key: value for key, value in spec.config.items() if key != "version_policy"}
    return spec.file, files, config, spec.labels, initial, digest(spec.options.get("example"))
