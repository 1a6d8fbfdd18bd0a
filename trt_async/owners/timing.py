"""The owners behind ``IProfiler`` and ``IProgressMonitor``: where the time goes."""

import threading
from typing import Literal

from trt_async.events import BuildProgressed, Interface, LayerTimed
from trt_async.owners.base import Owner, callback
from trt_async.owners.journal import Journal, scrub
from trt_async.owners.scope import current_scope


class ProfilerOwner(Owner):
    interface = Interface.PROFILER

    @callback(fallback=None)
    def report_layer_time(self, layer: str, ms: float) -> None:
        scope = current_scope()
        self.journal.emit(LayerTimed(self.id, scope.engine, scope.request, scrub(layer), ms))


class ProgressOwner(Owner):
    """Reports a build's phases, and stops it at the next step once ``cancel`` is set."""

    interface = Interface.PROGRESS_MONITOR

    def __init__(
        self, journal: Journal, engine: int = 0, cancel: threading.Event | None = None
    ) -> None:
        super().__init__(journal)
        self.cancel = cancel or threading.Event()
        self._engine = engine
        self._phases: dict[str, tuple[int, str]] = {}

    @callback(fallback=None)
    def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        self._phases[phase] = (steps, parent or "")
        self._report(phase, "started", 0)

    @callback(fallback=False)
    def step_complete(self, phase: str, step: int) -> bool:
        go_on = not self.cancel.is_set()
        self._report(phase, "stepped" if go_on else "cancelled", step + 1)
        return go_on

    @callback(fallback=None)
    def phase_finish(self, phase: str) -> None:
        self._report(phase, "finished", 0)
        self._phases.pop(phase, None)

    def _report(
        self, phase: str, state: Literal["started", "stepped", "finished", "cancelled"], done: int
    ) -> None:
        steps, parent = self._phases.get(phase, (0, ""))
        self.journal.emit(
            BuildProgressed(self.id, self._engine, scrub(phase), state, done, steps, scrub(parent))
        )
