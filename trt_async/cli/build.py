from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from trt_async.backends.base import LoadOptions
from trt_async.backends.nvidia.building import build_file
from trt_async.cli import flags
from trt_async.cli.files import PLAN, replacing
from trt_async.cli.progress import working
from trt_async.cli.terminal import console, plain
from trt_async.gates.results import format_bytes


def build(
    onnx: Annotated[Path, typer.Argument(help="The ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the plan.")],
    min_shapes: flags.MinShapes = "",
    opt_shapes: flags.OptShapes = "",
    max_shapes: flags.MaxShapes = "",
    debug: Annotated[
        bool, typer.Option("--debug", help="Keep debug tensors, for `run --debug`.")
    ] = False,
    plugins: flags.Plugins = None,
) -> None:
    """Build a plan from an ONNX file. With TensorRT-RTX this needs no GPU."""
    options = LoadOptions(
        flags.parse_ranges(min_shapes, opt_shapes, max_shapes),
        debug=() if debug else None,
        plugins=tuple(map(str, plugins or ())),
    )
    with (
        replacing(output, PLAN) as file,
        working(f"Building {onnx}") as bars,
        ThreadPoolExecutor(1) as thread,  # So that Ctrl-C lands here, not inside a callback.
    ):
        try:
            size = file.write(thread.submit(build_file, onnx, options, bars.show).result())
        finally:
            options.cancel.set()
    console.print(plain(f"Wrote {output}, {format_bytes(size)}."))
