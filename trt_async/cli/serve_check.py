"""``serve --check``: lists what cannot be served, and loads nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import typer

from trt_async.cli.terminal import UNUSABLE, console, plain
from trt_async.errors import Error, InvalidInput
from trt_async.serving.models import ModelSpec
from trt_async.serving.models.preflight import check_spec


class Checklist:
    """Goes on after a problem, so that one run shows them all."""

    def __init__(self) -> None:
        self._problems = 0

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._problems += 1
            console.print("[bold red]error:[/]", plain(error, lines=True), soft_wrap=True)

    def check_plugins(self, paths: Sequence[Path]) -> None:
        for path in paths:
            with self.checking():
                if not path.is_file():
                    raise InvalidInput(f"--plugin: {path} is not a file")

    def check_models(self, names: Sequence[str], read: Callable[[str], list[ModelSpec]]) -> None:
        read = cache(read)  # An ensemble asks for its members.
        for name in dict.fromkeys(names):
            specs = []
            with self.checking():
                specs = read(name)
            for spec in specs:
                with self.checking():
                    check_spec(spec, read)
                    line = plain(f"model {name!r}, version {spec.version}")
                    console.print("[green]ok:[/]", line, soft_wrap=True)

    def conclude(self) -> None:
        found = {0: "no problems", 1: "1 problem"}.get(self._problems, f"{self._problems} problems")
        console.print(f"Found {found}. No model was loaded.")
        raise typer.Exit(UNUSABLE if self._problems else 0)
