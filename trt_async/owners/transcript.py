"""A run that is kept in a list, with no loop and no file."""

import threading
import uuid

from msgspec.structs import force_setattr

from trt_async.events import Event, Line, RunStarted
from trt_async.owners.journal import Journal


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


class Transcript(Journal):
    """Its streams are only numbers, so each is its own id. It is never runtime evidence."""

    def __init__(self, line: Line) -> None:
        super().__init__(self._append, line)
        self.events: list[Event] = []
        self._run = new_run_id()
        self._appending = threading.RLock()
        self.emit(RunStarted("dry-run", line, mode="scenario"))

    def stream_id(self, handle: int) -> int:
        return handle

    def _append(self, event: Event) -> None:
        with self._appending:
            self.events.append(event)
            force_setattr(event, "run", self._run)
            force_setattr(event, "seq", len(self.events))
