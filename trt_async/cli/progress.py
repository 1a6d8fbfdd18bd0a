"""Progress bars. Those of a build are drawn from its events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.markup import escape
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TaskID,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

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
    with _progress(TimeElapsedColumn()) as progress:
        progress.add_task(escape(plain(what).plain), total=None)
        yield BuildBars(progress)


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that moves the bar on."""
    with _progress(MofNCompleteColumn(), TimeRemainingColumn()) as progress:
        yield partial(progress.advance, progress.add_task(what, total=total))


def _progress(*figures: ProgressColumn) -> Progress:
    columns: list[str | ProgressColumn] = [SpinnerColumn(), "{task.description}", BarColumn()]
    return Progress(
        *columns, *figures, console=errors, transient=True, disable=not errors.is_terminal
    )
