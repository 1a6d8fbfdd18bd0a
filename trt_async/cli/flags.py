"""The options that several commands share. Shapes are spelt as trtexec spells them."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from trt_async.errors import InvalidInput
from trt_async.events import Shape

MinShapes = Annotated[str, typer.Option("--minShapes", help="As x:1x3x224x224,mask:1x8.")]
OptShapes = Annotated[str, typer.Option("--optShapes", help="The shapes to tune for.")]
MaxShapes = Annotated[str, typer.Option("--maxShapes", help="The largest shapes.")]
Backend = Annotated[str, typer.Option(help="tensorrt, or dry-run for no GPU.")]
Log = Annotated[Path | None, typer.Option(help="Append the events to this file.")]
MaxBatch = Annotated[int | None, typer.Option(min=1, help="Join requests, up to this many rows.")]
MemoryLimit = Annotated[int | None, typer.Option(min=1, help="Bytes of device memory.")]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A plugin library to load.")]


def parse_shapes(flag: str) -> dict[str, Shape]:
    shapes = {}
    for item in filter(None, map(str.strip, flag.split(","))):
        name, _, axes = item.rpartition(":")  # A name may have colons of its own.
        try:
            shape = () if axes == "scalar" else tuple(map(int, axes.split("x")))
        except ValueError:
            name = ""
        if not name:
            raise InvalidInput(f"a shape is spelt name:1x3x224x224, got {item!r}")
        shapes[name.strip("'")] = shape
    return shapes


def parse_ranges(low: str, best: str, high: str) -> dict[str, tuple[Shape, Shape, Shape]] | None:
    """As in trtexec, ``--optShapes`` alone stands for all three."""
    lows, bests, highs = map(parse_shapes, (low, best, high))
    if lacking := sorted((lows.keys() | highs.keys()) - bests.keys()):
        raise InvalidInput(f"--optShapes has no shape for {lacking}")
    ranges = {name: (lows.get(name, s), s, highs.get(name, s)) for name, s in bests.items()}
    return ranges or None


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except Exception as error:
        raise InvalidInput(f"cannot read {path} as an .npz file: {error}") from error
