"""The implementation of ``Models`` in the process that has the GPU."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio

from trt_async._tasks import unwrapping_task_group
from trt_async.errors import Closed, Error
from trt_async.events import Refusal, Shape
from trt_async.gates import Report
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness
from trt_async.serving import clock
from trt_async.serving.answers import Expectations
from trt_async.serving.interface import Answer, Expected, Inference, ModelInfo, NotFound
from trt_async.serving.models.catalog import Catalog, LiveCatalog
from trt_async.serving.models.control import Control, Mode
from trt_async.serving.models.ensembles.members import Members
from trt_async.serving.models.inventory import Inventory
from trt_async.serving.models.loader import Load, Loader, Warm
from trt_async.serving.models.metrics import Metrics, report_of
from trt_async.serving.models.rollouts import Rollouts
from trt_async.serving.models.servable import PythonHost
from trt_async.serving.models.spec import Generation, ModelSpec, Source
from trt_async.serving.models.version import Version
from trt_async.serving.models.widening import Widening
from trt_async.serving.refusal_counts import RefusalCounts, count_refusal
from trt_async.serving.trace_context import continuing_trace, uses_opentelemetry

# Seconds for which an idle sequence may keep its slot past its timeout, and refusals are gathered.
_TIDY_INTERVAL = 0.25


class ServedModels:
    """Serves models with a replica on each of ``harnesses``, which the caller opens and closes.

    Entering ``running()`` loads and warms ``specs``, and the models of the repository ``source``:
    all of them or, if ``mode`` is ``"explicit"``, those in ``load_models``, where ``"*"`` is all.
    If any fails, that is raised or, without ``exit_on_error``, given to ``on_error``. With
    ``"poll"``, the repository is read again every ``poll_seconds``, and ``on_error`` is told once
    of each failure. With ``strict_readiness``, the server is not ready while a model that failed
    to load has no version to serve.

    ``load`` replaces ``Harness.load``, for example to show progress. ``warm(engine, spec)``
    replaces ``engine.warmup()``, for a spec that has ``warm_lanes`` and no samples.

    Each callback in ``on_change`` is called, with no arguments, whenever ``table()`` or
    ``starting`` has changed.
    """

    def __init__(
        self,
        harnesses: Sequence[Harness],
        specs: Sequence[ModelSpec] = (),
        *,
        source: Source | None = None,
        mode: Mode = "none",
        load_models: Sequence[str] = (),
        poll_seconds: float = 15,
        exit_on_error: bool = True,
        strict_readiness: bool = False,
        on_error: Callable[[Error], object] | None = None,
        load: Load = Harness.load,
        warm: Warm | None = None,
        catalog: Catalog | None = None,
        python: PythonHost | None = None,
    ) -> None:
        self._harnesses = harnesses
        self._at_start = (specs, load_models)
        self._poll_seconds = poll_seconds if mode == "poll" else None
        self._exit_on_error = exit_on_error
        self._strict_readiness = strict_readiness
        self._on_error = on_error
        self._reported: set[str] = set()  # The failures that ``on_error`` knows of already.
        self._catalog = catalog = catalog or Catalog()
        emit = harnesses[0]._recording.journal.emit
        self._rollouts = rollouts = Rollouts(emit)
        members = Members(catalog, rollouts, harnesses, self._infer_held)
        loader = Loader(harnesses, load, warm, python, self, members)
        self._inventory = Inventory(catalog, loader, rollouts, source)
        self._control = Control(self._inventory, mode)
        self._widening = Widening(catalog, self._control)
        self._metrics = Metrics(harnesses, catalog, rollouts, python)
        self._refusals = RefusalCounts(emit)
        self._expectations = Expectations(self.output_shapes)
        self._started = anyio.Event()
        self.on_change = catalog.on_change
        self.on_change.append(self._expectations.clear)

    @asynccontextmanager
    async def running(self, *, start: bool = True) -> AsyncIterator[None]:
        """Leaving it cancels any load. The harnesses drain and close the engines that are left.

        A server that answers while the models load passes ``start=False``, and calls ``start``.
        """
        async with unwrapping_task_group() as tasks:
            self._control.tasks = tasks
            tasks.start_soon(self._keep_tidy)
            if self._poll_seconds is not None:
                tasks.start_soon(self._keep_polling, self._poll_seconds)
            try:
                if start:
                    await self.start()
                yield
            finally:
                self._control.tasks = None
                tasks.cancel_scope.cancel()
                self._refusals.flush()

    async def start(self) -> None:
        self._report(await self._control.start(*self._at_start, exit_on_error=self._exit_on_error))
        self._started.set()

    @property
    def starting(self) -> bool:
        return self._catalog.starting

    def is_loading(self) -> bool:
        return self.starting or self._control.is_changing

    async def _keep_tidy(self) -> None:
        while True:
            await clock.sleep(_TIDY_INTERVAL)
            self._catalog.tidy()
            self._refusals.flush()

    async def _keep_polling(self, seconds: float) -> None:
        await self.until_started()
        while True:
            await clock.sleep(seconds)
            try:
                self._report(await self._control.poll())
            except Closed:  # The server is stopping.
                return

    def _report(self, errors: list[Error]) -> None:
        for error in errors:
            if self._on_error and str(error) not in self._reported:
                self._on_error(error)
        self._reported = set(map(str, errors))

    def table(self) -> list[ModelInfo]:
        """Every version that is served. A model's are in ascending order."""
        return [version.info for version in self._catalog.all()]

    def find(self, name: str, version: int = 0) -> ModelInfo:
        return self._catalog.find(name, version).info

    def versions(self, name: str) -> list[int]:
        return [version.spec.version for version in self._catalog.versions(name)]

    def version(self, name: str, number: int) -> Version:
        return self._catalog.find(name, number)

    async def expect(self, request: Inference) -> Expected:
        return await self._expectations.expect(self.find(request.model, request.version), request)

    async def output_shapes(
        self, name: str, version: int, shapes: dict[str, Shape]
    ) -> dict[str, Shape]:
        return await self._catalog.find(name, version).output_shapes(shapes)

    async def infer(self, request: Inference) -> Answer:
        try:
            if request.sequence_id:
                version = self._catalog.find_for_step(request)
            else:
                version = self._catalog.find(request.model, request.version)
            waited = 0.0
            if version.spec.open_axes:
                version, waited = await self._widening.version_for(request, version)
            if request.trace and uses_opentelemetry():
                with continuing_trace(request.trace):
                    return await version.infer(request, waited)
            return await version.infer(request, waited)
        except Error as error:
            if not (request.submitted or request.callers):  # Otherwise it ends in another event.
                count_refusal(self.refused, error)
            raise

    def _infer_held(self, request: Inference, version: Version) -> Awaitable[Answer]:
        """For a step of an ensemble, which has chosen the version and continued the trace."""
        if version.spec.open_axes:
            return self._infer_widened(request, version)
        return version.infer(request)

    async def _infer_widened(self, request: Inference, version: Version) -> Answer:
        version, waited = await self._widening.version_for(request, version)
        return await version.infer(request, waited)

    def refused(self, reason: Refusal) -> None:
        self._refusals.add(reason)

    def observe(self, model: str, status: int, seconds: float) -> None:
        self._metrics.observe(model, status, (seconds,))

    def observe_many(self, model: str, status: int, seconds: Iterable[float]) -> None:
        self._metrics.observe(model, status, seconds)

    async def until_started(self) -> None:
        await self._started.wait()

    async def is_live(self) -> bool:
        return all(harness.healthy for harness in self._harnesses)

    async def is_ready(self, name: str = "", version: int = 0) -> bool:
        """A model that is not served is not ready."""
        if self.starting:
            return False
        if not name:
            missing = self._rollouts.failures.keys() - self._catalog.names()
            if missing and self._strict_readiness:
                return False
            # To unload the member of an ensemble is not to take the server out of service.
            counted = [v for v in self._catalog.all() if self._strict_readiness or not v.spec.steps]
            return await self.is_live() and all(each.ready for each in counted)
        try:
            return self._catalog.find(name, version).ready
        except NotFound:
            return False

    async def statistics(self, name: str = "", version: int = 0) -> list[dict[str, Any]]:
        if not name:
            return [each.statistics() for each in self._catalog.all()]
        found = self._catalog.find(name, version)
        return [
            each.statistics() for each in ([found] if version else self._catalog.versions(name))
        ]

    async def index(self, *, ready_only: bool = False) -> list[dict[str, str]]:
        entries = await self._inventory.index()
        return [entry for entry in entries if not ready_only or entry.get("state") == "READY"]

    async def load(self, name: str, config: str = "") -> None:
        await self._control.load(name, config)

    async def unload(self, name: str, dependents: bool = False) -> None:
        await self._control.unload(name, dependents)

    def report(self) -> Report:
        """The verdicts on every harness so far or, once they have closed, on their whole runs."""
        self._refusals.flush()
        return report_of(self._harnesses)

    async def verdicts(self) -> str:
        return self.report().to_json()

    async def metrics(self) -> bytes:
        self._refusals.flush()
        return self._metrics.page()


def of_engines(
    harness: Harness,
    engines: Mapping[str, Engine],
    generations: Mapping[str, Generation] | None = None,
) -> ServedModels:
    """Serve each engine as version 1 of its key. The mapping may be changed at any time."""
    return ServedModels([harness], catalog=LiveCatalog(engines, harness.backend, generations or {}))
