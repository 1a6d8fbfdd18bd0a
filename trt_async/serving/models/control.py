"""Model control: keeps what is served in step with the repository, when asked or by polling.

A change runs in a task of its own, so it is finished even if whoever asked for it leaves. Changes
to one model take turns. Each either switches to all of its new versions, or leaves all as it was.
No change waits for one model's turn while it has another's, so ensembles cannot cause a deadlock.
Nor does one wait for a request, which may hang, or may itself have asked for the change.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from trt_async.errors import Closed, Error, InvalidInput, Unavailable
from trt_async.models.signature import Profile
from trt_async.serving.interface import still_starting
from trt_async.serving.models.inventory import Inventory, Stamps, is_unfit, stamp_of
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.models.startup import Startup
from trt_async.serving.models.version import Version

Mode = Literal["none", "explicit", "poll"]


class Control:
    def __init__(self, inventory: Inventory, mode: Mode) -> None:
        if mode != "none" and inventory.source is None:
            raise InvalidInput(f"the model control mode {mode!r} needs a model repository")
        self.tasks: TaskGroup | None = None  # While the server runs.
        self._inventory = inventory
        self._catalog = inventory.catalog
        self._rollouts = inventory.rollouts
        self._mode = mode
        self._turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._asked_for: set[str] = set()  # The other models were loaded only as members.

    @property
    def is_changing(self) -> bool:
        return any(turn.locked() for turn in self._turns.values())

    async def start(
        self, specs: Sequence[ModelSpec], names: Sequence[str], *, exit_on_error: bool
    ) -> list[Error]:
        """Load these, and what the mode loads from the repository.

        With ``exit_on_error`` the first failure is raised. Otherwise the failures are returned.
        """
        if self._mode != "explicit" or "*" in names:
            names = await self._inventory.names()
        self._asked_for.update(names, [spec.name for spec in specs])
        return await Startup(self._inventory, exit_on_error=exit_on_error).run(specs, names)

    async def load(self, name: str, config: str = "") -> None:
        self._check_explicit("load", name)
        await self._inventory.check_listed(name)  # A client's mistake is not a failed rollout.
        self._asked_for.add(name)
        await self._detached(name, partial(self._load, name, config))

    async def unload(self, name: str, dependents: bool = False) -> None:
        """As in Triton, to unload a model that is not loaded does nothing."""
        self._check_explicit("unload", name)
        if name in self._turns or name in self._rollouts.failures or self._catalog.versions(name):
            await self._detached(name, partial(self._unload, name, dependents))

    async def rebuild(self, version: Version, ranges: Profile) -> None:
        """Replace a version by one with other ranges, unless it has been replaced by then."""
        await self._detached(version.spec.name, partial(self._rebuild, version, ranges))

    async def poll(self) -> list[Error]:
        """Look at the repository once, and return what went wrong."""
        inventory = self._inventory
        try:
            names = await inventory.names()
        except Error as error:  # A repository that is away for a moment has not become empty.
            return [error]
        for name in {*self._catalog.names(), *self._rollouts.failures} - {*names}:
            await self._detached(name, partial(self._unload, name))
        errors = []
        for name in sorted(names, key=lambda name: name in inventory.members):  # Ensembles last.
            try:
                if await inventory.is_stale(name):
                    await self._detached(name, partial(self._load, name))
            except Closed:
                raise
            except Error as error:
                errors.append(error)
        return errors

    def _check_explicit(self, verb: str, name: str) -> None:
        if self._mode != "explicit":
            raise Unavailable(
                f"cannot {verb} model {name!r}: explicit model load / unload is not allowed, as "
                f"the model control mode is {self._mode!r} and not 'explicit'"
            )
        if self._catalog.starting:
            raise still_starting(name)

    async def _detached(self, name: str, change: Callable[[], Awaitable[None]]) -> None:
        done = anyio.Event()
        failure: Error | None = _stopped(name)

        async def run() -> None:
            nonlocal failure
            try:
                await change()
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

    async def _load(self, name: str, config: str = "", within: tuple[str, ...] = ()) -> None:
        """An ensemble gives up its turn while its members load, and so has to be read again.

        It is loaded for the ensembles that it is ``within``. If they form a cycle, it is refused.
        """
        read = partial(self._inventory.read, name, polling=self._mode == "poll", config=config)
        async with self._turns[name]:
            specs, stamps = await read()
            if not (members := self._inventory.members.get(name)):
                await self._replace(name, specs, stamps)
                return
        errors = await self._load_members(members, (*within, name))
        async with self._turns[name]:
            await self._replace(name, *await read())
        if errors:  # That member's older version is still being served.
            raise errors[0]

    async def _load_members(self, members: list[str], within: tuple[str, ...]) -> list[Error]:
        """One that is being served stays as it is, unless its files have changed."""
        inventory, errors = self._inventory, []

        async def load(name: str) -> None:
            try:
                is_missing = self._mode == "explicit" and not self._catalog.versions(name)
                if is_missing or await inventory.is_stale(name):
                    await self._load(name, within=within)
            except Error as error:
                errors.append(error)

        listed = await inventory.names()
        async with anyio.create_task_group() as tasks:
            for name in members:
                if name in listed and name not in within:  # The ensemble says what it lacks.
                    tasks.start_soon(load, name)
        return errors

    async def _replace(self, name: str, specs: list[ModelSpec], stamps: Stamps) -> None:
        """Versions whose files have not changed stay as they are."""
        inventory, served = self._inventory, self._catalog.versions(name)
        kept = {
            number: version
            for version in served
            if (key := (name, number := version.spec.version)) in stamps
            and inventory.stamps[key] == stamps[key]
            and not is_unfit(version)
        }
        new = [self._with_served_ranges(spec) for spec in specs if spec.version not in kept]
        versions = await inventory.load(new, polling=self._mode == "poll")
        self._rollouts.failures.pop(name, None)
        if new or len(kept) < len(served):
            self._roll_out(name, [*versions, *kept.values()], stamps)

    def _with_served_ranges(self, spec: ModelSpec) -> ModelSpec:
        """So a new version is built, and may fail, before it takes the old one's requests."""
        for served in reversed(self._catalog.versions(spec.name)):
            if spec.open_axes and spec.open_axes == served.spec.open_axes:
                return spec.with_ranges(served.spec.open_ranges)
        return spec

    async def _rebuild(self, old: Version, ranges: Profile) -> None:
        inventory, name = self._inventory, old.spec.name
        async with self._turns[name]:
            if old.is_retired:
                return
            stamp = inventory.stamps[name, old.spec.version]
            if stamp is not None and stamp != await anyio.to_thread.run_sync(stamp_of, old.spec):
                raise Unavailable("its files have changed since it was loaded, so load it again")
            (new,) = await inventory.loader.load([old.spec.with_ranges(ranges)])
            others = [each for each in self._catalog.versions(name) if each is not old]
            self._roll_out(name, [new, *others], inventory.stamps.copy())

    def _roll_out(self, name: str, versions: list[Version], stamps: Stamps) -> None:
        if self.tasks is None:
            raise _stopped(name)
        for retired in self._inventory.switch(name, versions, stamps):
            self.tasks.start_soon(self._inventory.drain, retired, False)

    async def _unload(self, name: str, dependents: bool = False) -> None:
        async with self._turns[name]:
            members = _members_of(self._catalog.versions(name)) if dependents else set()
            self._asked_for.discard(name)
            for retired in self._inventory.unload(name):
                if retired.in_use and self.tasks is not None:
                    self.tasks.start_soon(self._inventory.drain, retired, True)
                else:
                    await self._inventory.drain(retired, True)
        for member in sorted(members):
            if member not in self._asked_for | _members_of(self._catalog.all()):
                await self._unload(member, dependents)


def _members_of(versions: Iterable[Version]) -> set[str]:
    return {step.model for version in versions for step in version.spec.steps}


def _stopped(name: str) -> Closed:
    return Closed(f"the server stopped before model {name!r} was changed")
