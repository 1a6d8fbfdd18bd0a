from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from trt_async.backends.base import LoadOptions
from trt_async.backends.nvidia.building import build_file
from trt_async.cli import flags
from trt_async.cli.files import PLAN, replacing
from trt_async.cli.progress import working
from trt_async.cli.shapes import ShapeFlags, onnx_inputs
from trt_async.cli.terminal import console, plain
from trt_async.gates.results import format_bytes


def build(
    onnx: Annotated[Path, typer.Argument(help="The ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the plan.")],
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    axes: flags.Axes = None,
    precision: flags.PrecisionName = None,
    fp16: flags.Fp16 = False,
    bf16: flags.Bf16 = False,
    max_batch: Annotated[
        int | None, typer.Option(min=1, help="Give the first axis the range from 1 to this.")
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Keep debug tensors, for `run --debug`.")
    ] = False,
    plugins: flags.Plugins = None,
) -> None:
    """Build a plan from an ONNX file. With TensorRT-RTX this needs no GPU."""
    given = ShapeFlags.parse(shapes, min_shapes, opt_shapes, max_shapes, axes)
    ranges = given.ranges(onnx_inputs(onnx), max_batch, runs=False)
    if given.used and given.best:
        console.print("A build runs nothing, so --shapes counts only where --optShapes is silent.")
    options = LoadOptions(
        ranges or None,
        max_batch,
        given.axes or None,
        flags.precision_of(precision, fp16, bf16),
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
