"""A run that is kept in a list, with no loop and no file."""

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
        self.emit(RunStarted("dry-run", line, mode="scenario"))

    def stream_id(self, handle: int) -> int:
        return handle

    def _append(self, event: Event) -> None:
        # No lock could keep a destructor out. Instead, an event's number is its place in the
        # list, and whoever comes between writes the same numbers.
        force_setattr(event, "run", self._run)
        earliest = len(self.events)
        self.events.append(event)
        for index in range(earliest, len(self.events)):
            force_setattr(self.events[index], "seq", index + 1)
