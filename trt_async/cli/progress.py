"""Progress bars for a build, drawn from its events."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.markup import escape
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TimeElapsedColumn

from trt_async.cli.terminal import errors, plain
from trt_async.events import BuildProgressed, Event


class BuildBars:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars: dict[str, TaskID] = {}

    def show(self, event: Event) -> None:
        if not isinstance(event, BuildProgressed):
            return
        if event.state == "started":
            label = escape(plain(event.phase).plain)
            self._bars[event.phase] = self._progress.add_task(f"  {label}", total=event.steps)
        elif event.phase in self._bars:
            self._progress.update(self._bars[event.phase], completed=event.done)
            if event.state == "finished":
                self._progress.remove_task(self._bars.pop(event.phase))


@contextmanager
def working(what: str) -> Iterator[BuildBars]:
    columns = (SpinnerColumn(), "{task.description}", BarColumn(), TimeElapsedColumn())
    quiet = not errors.is_terminal
    with Progress(*columns, console=errors, transient=True, disable=quiet) as progress:
        progress.add_task(escape(plain(what).plain), total=None)
        yield BuildBars(progress)
