"""Model control: keeps what is served in step with the repository, when asked or by polling.

A change runs in a task of its own, so it is finished even if whoever asked for it leaves. Changes
to one model take turns. Each either switches to all of its new versions, or leaves all as it was.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from trt_async.errors import Closed, Error, InvalidInput, OutOfMemory, Unavailable
from trt_async.serving.interface import NotFound
from trt_async.serving.models.catalog import Catalog
from trt_async.serving.models.fingerprints import fingerprint
from trt_async.serving.models.loader import Loader
from trt_async.serving.models.spec import ModelSpec, Source
from trt_async.serving.models.version import Version

Mode = Literal["none", "explicit", "poll"]

_DEEPEST = 8  # The levels of folders in which a model's external weights are watched.


class Control:
    def __init__(self, catalog: Catalog, loader: Loader, source: Source | None, mode: Mode) -> None:
        if mode != "none" and source is None:
            raise InvalidInput(f"the model control mode {mode!r} needs a model repository")
        self.tasks: TaskGroup | None = None  # While the server runs.
        self._catalog = catalog
        self._loader = loader
        self._source = source
        self._mode = mode
        self._turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._stamps: dict[tuple[str, int], object] = {}  # The ``_stamp`` of each served version.
        self._refused: dict[str, object] = {}  # The stamps with which a load last failed.
        # The fingerprints of the models that need no new reading.
        self._polled: dict[str, str] = {}
        #: The state and reason of each version that is not served, by model and version. The
        #: version 0 stands for a model that could not be read.
        self._states: defaultdict[str, dict[int, tuple[str, str]]] = defaultdict(dict)

    async def start(self, specs: Sequence[ModelSpec], names: Sequence[str]) -> None:
        """Load these, and what the mode loads from the repository. Any failure is raised."""
        specs, everything = list(specs), self._mode != "explicit" or "*" in names
        for name in await self._names() if everything else dict.fromkeys(names):
            for spec, stamp in await self._read(name):
                specs.append(spec)
                self._stamps[name, spec.version] = stamp
        keys = [(spec.name, spec.version) for spec in specs]
        if twice := [name for name, version in keys if keys.count((name, version)) > 1]:
            raise InvalidInput(f"two models are named {twice[0]!r}")
        versions = await self._loader.load(specs)
        for name in dict.fromkeys(spec.name for spec in specs):
            self._catalog.replace(name, [each for each in versions if each.spec.name == name])

    async def load(self, name: str) -> None:
        self._check_explicit("load", name)
        await self._check_listed(name)
        await self._in_turn(name, self._load)

    async def unload(self, name: str) -> None:
        """As in Triton, to unload a model that is not loaded does nothing."""
        self._check_explicit("unload", name)
        if name in self._turns or self._catalog.versions(name):
            await self._in_turn(name, self._unload)

    async def poll(self) -> list[Error]:
        """Look at the repository once, and return what went wrong."""
        try:
            names = await self._names()
        except Error as error:  # A repository that is away for a moment has not become empty.
            return [error]
        for name in {name for name, _ in self._stamps if name not in names}:
            await self._in_turn(name, self._unload)
        errors, polled, self._polled = [], self._polled, {}
        assert self._source is not None
        for name in names:
            try:
                current = await anyio.to_thread.run_sync(self._source.fingerprint, name)
                if polled.get(name) != current:
                    await self._in_turn(name, partial(self._load, retry=False))
                self._polled[name] = current
            except Closed:
                raise
            except Error as error:
                errors.append(error)
        return errors

    async def index(self) -> list[dict[str, str]]:
        entries = []
        for name in sorted({*await self._names(), *self._catalog.names()}):
            states = dict(self._states.get(name, {}))
            for version in self._catalog.versions(name):
                state = ("READY", "") if version.ready else ("UNAVAILABLE", "its engine has closed")
                states[version.spec.version] = state
            if len(states) > 1:
                states.pop(0, None)
            for number, (state_name, reason) in sorted(states.items()):
                fields = {"version": str(number or ""), "state": state_name, "reason": reason}
                entries.append({"name": name} | {k: value for k, value in fields.items() if value})
            if not states:
                entries.append({"name": name})
        return entries

    def _check_explicit(self, verb: str, name: str) -> None:
        if self._mode != "explicit":
            raise Unavailable(
                f"cannot {verb} model {name!r}: explicit model load / unload is not allowed, as "
                f"the model control mode is {self._mode!r} and not 'explicit'"
            )

    async def _names(self) -> list[str]:
        return await anyio.to_thread.run_sync(self._source.names) if self._source else []

    async def _check_listed(self, name: str) -> None:
        """Only a listed name is accepted, so that a client cannot name an arbitrary path."""
        if name not in await self._names():
            raise NotFound(f"cannot load model {name!r}: it is not in the repository")

    async def _read(self, name: str) -> list[tuple[ModelSpec, object]]:
        await self._check_listed(name)
        source = self._source
        assert source is not None
        return await anyio.to_thread.run_sync(lambda: [(s, _stamp(s)) for s in source.read(name)])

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

    async def _load(self, name: str, *, retry: bool = True) -> None:
        """Versions whose files have not changed stay as they are."""
        states, new = self._states[name], []
        stamps = None
        try:
            found = await self._read(name)
            stamps = {(name, spec.version): stamp for spec, stamp in found}
            if not retry and self._refused.get(name) == stamps:
                return
            new = [spec for spec, stamp in found if self._stamps.get((name, spec.version)) != stamp]
            states |= {spec.version: ("LOADING", "") for spec in new}
            versions = await self._loader.load(new)
        except Error as error:
            states |= dict.fromkeys([0, *(s.version for s in new)], ("UNAVAILABLE", str(error)))
            self._refused[name] = None if isinstance(error, OutOfMemory) else stamps
            raise
        self._refused.pop(name, None)
        for number in (0, *(spec.version for spec in new)):
            states.pop(number, None)
        kept = {spec.version for spec, _ in found} - {spec.version for spec in new}
        versions += [each for each in self._catalog.versions(name) if each.spec.version in kept]
        if new or len(kept) < len(self._catalog.versions(name)):
            if self.tasks is None:
                raise _stopped(name)
            for retired in self._switch(name, versions):
                self.tasks.start_soon(self._drain, retired, False)
        self._stamps |= stamps

    async def _unload(self, name: str) -> None:
        """No step could reach the model's open sequences any more, so they are not waited for."""
        self._refused.pop(name, None)
        self._switch(name, [])
        for retired in [each for each in self._catalog.retired if each.spec.name == name]:
            await self._drain(retired, True)

    def _switch(self, name: str, versions: list[Version]) -> list[Version]:
        retired = self._catalog.replace(name, versions)
        for version in retired:
            self._stamps.pop((name, version.spec.version), None)
            self._states[name][version.spec.version] = ("UNLOADING", "")
        return retired

    async def _drain(self, version: Version, end_sequences: bool) -> None:
        await version.drain(end_sequences=end_sequences)
        self._catalog.tidy()
        states, number = self._states[version.spec.name], version.spec.version
        if states.get(number) == ("UNLOADING", ""):
            states[number] = ("UNAVAILABLE", "unloaded")


def _stopped(name: str) -> Closed:
    return Closed(f"the server stopped before model {name!r} was changed")


def _stamp(spec: ModelSpec) -> object:
    """A value that stays equal for as long as the version's files and configuration do."""
    # A model may keep its weights under any name, so hidden files count too.
    files = fingerprint(spec.file.parent, _DEEPEST, hidden=True)
    states = spec.sequence_batching.states if spec.sequence_batching else ()
    initial = [state.initial.tobytes() for state in states if state.initial is not None]
    config = {key: value for key, value in spec.config.items() if key != "version_policy"}
    return spec.file, files, config, spec.labels, initial
