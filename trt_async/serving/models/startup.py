"""Loads the models that a server starts with.

Engines load one after another, and each Python model beside them, since it spends its time in other
processes. They are served together once all are warm, and the ensembles follow their members. A
Python model with warm-up samples is warmed only after that, because its code may call the others.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence

import anyio

from trt_async._tasks import unwrapping_task_group
from trt_async.errors import Error, InvalidInput
from trt_async.serving.models.inventory import Inventory, by_model
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.models.version import Version


class Startup:
    """With ``exit_on_error`` the first failure is raised. Otherwise ``run`` returns them all."""

    def __init__(self, inventory: Inventory, *, exit_on_error: bool) -> None:
        self._inventory = inventory
        self._exit_on_error = exit_on_error
        self._errors: list[Error] = []
        self._stamps: dict[tuple[str, int], object] = {}
        self._loaded: list[Version] = []  # And not yet served.
        self._loading = anyio.CancelScope()

    async def run(self, given: Sequence[ModelSpec], names: Iterable[str]) -> list[Error]:
        """Load these specs, these models of the repository, and the members of any ensembles."""
        with self._loading:
            specs = [*given, *await self._read(names)]
            keys = [(spec.name, spec.version) for spec in specs]
            if twice := [name for name, version in keys if keys.count((name, version)) > 1]:
                raise InvalidInput(f"two models are named {twice[0]!r}")
            await self._load_all(by_model(specs))
        if self._exit_on_error and self._errors:
            raise self._errors[0]
        self._inventory.catalog.started()
        return self._errors

    async def _read(self, wanted: Iterable[str]) -> list[ModelSpec]:
        inventory, names, specs = self._inventory, list(dict.fromkeys(wanted)), list[ModelSpec]()
        for name in names:  # The members of an ensemble are added on the way.
            try:
                found, stamps = await inventory.read(name)
                specs += found
                self._stamps |= stamps
                if members := [m for m in inventory.members.get(name, ()) if m not in names]:
                    listed = await inventory.names()
                    names.extend([member for member in members if member in listed])
            except Error as error:
                await self._failed(error)
        return specs

    async def _load_all(self, models: dict[str, list[ModelSpec]]) -> None:
        engines = [own for own in models.values() if not (own[0].python or own[0].steps)]
        if self._exit_on_error:
            # Graphs take what memory is left, so it is best to load every engine before any is
            # warmed. But one load is all or nothing, so one that may fail alone needs its own.
            engines = [[spec for own in engines for spec in own]]
        python = {name: own for name, own in models.items() if own[0].python}
        late = {name for name, own in python.items() if any(spec.warmup for spec in own)}
        members = {n: [s.model for s in own[0].steps] for n, own in models.items() if own[0].steps}
        for name in (ensembles := list(_inner_first(members, members, set()))):
            if late.intersection(members[name]):
                late.add(name)

        others_served = anyio.Event()
        async with unwrapping_task_group() as warming:
            async with unwrapping_task_group() as loading:
                for name, own in python.items():
                    if name in late:
                        warming.start_soon(self._load_late, own, others_served.wait)
                    else:
                        loading.start_soon(self._load, own)
                for group in engines:
                    await self._load(group)
            self._serve(models)
            for name in [name for name in ensembles if name not in late]:
                await self._load_late(models[name], None)
            others_served.set()
        for name in [name for name in ensembles if name in late]:
            await self._load_late(models[name], None)

    async def _load(
        self, specs: list[ModelSpec], before_warming: Callable[[], Awaitable[object]] | None = None
    ) -> None:
        try:
            versions = await self._inventory.load(specs, before_warming=before_warming)
        except Error as error:
            await self._failed(error)
        else:
            self._loaded += versions

    async def _load_late(
        self, specs: list[ModelSpec], before_warming: Callable[[], Awaitable[object]] | None
    ) -> None:
        await self._load(specs, before_warming)
        self._serve([specs[0].name])

    def _serve(self, names: Iterable[str]) -> None:
        for name in names:
            if own := [version for version in self._loaded if version.spec.name == name]:
                self._loaded = [version for version in self._loaded if version not in own]
                self._inventory.switch(name, own, self._stamps)

    async def _failed(self, error: Error) -> None:
        self._errors.append(error)
        if self._exit_on_error:
            self._loading.cancel()
            await anyio.lowlevel.checkpoint()


def _inner_first(
    names: Iterable[str], members: Mapping[str, list[str]], seen: set[str]
) -> Iterator[str]:
    """The ensembles among these, each after those that it contains, unless they form a cycle."""
    for name in names:
        if name in members and name not in seen:
            seen.add(name)
            yield from _inner_first(members[name], members, seen)
            yield name
