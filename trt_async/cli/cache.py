"""``trt-async cache``."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.filesize import decimal
from rich.table import Table

from trt_async.cache.store import Store, default_folder, size_limit
from trt_async.cli.terminal import console, plain
from trt_async.errors import InvalidInput


def cache(
    action: Annotated[Literal["list", "clear"], typer.Argument()] = "list",
    folder: Annotated[Path | None, typer.Option(help="If it is not the default one.")] = None,
) -> None:
    """List or clear the cache of plans, kernels and checks."""
    if (folder := folder or default_folder()) is None:
        raise InvalidInput("this user has no home, and so no cache. Set TRT_ASYNC_CACHE.")
    store = Store(folder, size_limit())
    try:
        entries = store.entries()
        if action == "clear":
            store.clear()
    except OSError as error:
        raise InvalidInput(f"cannot {action} {store.folder}: {error.strerror}") from error
    total = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {decimal(sum(entry.size for entry in entries))}"
    if action == "clear":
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
