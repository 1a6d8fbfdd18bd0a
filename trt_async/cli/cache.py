"""``trt-async cache``."""

import contextlib
import time
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.table import Table

from trt_async.cache.store import Store, Untrusted, default_folder, size_limit
from trt_async.cli.terminal import console, errors, plain
from trt_async.errors import InvalidInput
from trt_async.gates.checks import REMEDIES


class Action(StrEnum):
    LIST = auto()
    CLEAR = auto()


def cache(
    action: Annotated[Action, typer.Argument()] = Action.LIST,
    folder: Annotated[Path | None, typer.Option(help="If it is not the default one.")] = None,
) -> None:
    """List or clear the cache of plans, kernels and checks."""
    if (folder := folder or default_folder()) is None:
        raise InvalidInput("this user has no home, and so no cache. Set TRT_ASYNC_CACHE.")
    store = Store(folder, size_limit())
    try:
        entries = store.entries()
        if action is Action.CLEAR:
            store.clear()
    except OSError as error:
        raise InvalidInput(f"cannot {action} {store.folder}: {error.strerror}") from error
    count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    total = f"{count}, {decimal(sum(entry.size for entry in entries))}"
    if action is Action.CLEAR:
        console.print(plain(f"Removed {total}, from {store.folder}"), soft_wrap=True)
        return
    table = Table("Model", "Kind", "Size", "Last used", box=None)
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        table.add_row(plain(entry.label), entry.kind, decimal(entry.size), used)
    if entries:
        console.print(table)
    summary = f"{total} of at most {decimal(store.limit)}, in {store.folder}"
    console.print(plain(summary), soft_wrap=True)
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            store.check_private()
    except Untrusted as error:
        warning = plain(f"it is not used: {error}. {REMEDIES['cache']['untrusted']}")
        errors.print("[bold yellow]warning:[/]", warning, soft_wrap=True)
