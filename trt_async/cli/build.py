from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from trt_async import InvalidInput, open_blocking
from trt_async.backends.nvidia.building import build_file
from trt_async.cli import flags
from trt_async.cli.arrays import read_arrays
from trt_async.cli.files import PLAN, replacing
from trt_async.cli.progress import working
from trt_async.cli.terminal import console, plain
from trt_async.events import Converted
from trt_async.gates.results import format_bytes
from trt_async.models.options import LoadOptions
from trt_async.models.shape_flags import ShapeFlags, onnx_inputs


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
    max_error: flags.MaxError = None,
    max_batch: Annotated[
        int | None, typer.Option(min=1, help="Give the first axis the range from 1 to this.")
    ] = None,
    max_workspace: Annotated[
        int | None,
        flags.size_option(least=1, help="The most workspace, on TensorRT 10 and 11."),
    ] = None,
    example: Annotated[
        flags.Texts, typer.Option(help="Real inputs, on which to check a lower precision.")
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Keep debug tensors, for `run --debug`.")
    ] = False,
    plugin: flags.Plugins = None,
) -> None:
    """Build a plan from an ONNX file. With TensorRT-RTX this needs no GPU."""
    given = ShapeFlags.parse(shapes, min_shapes, opt_shapes, max_shapes, axes)
    if given.used and given.best:
        console.print("A build runs nothing, so --shapes counts only where --optShapes is silent.")
    with replacing(output, PLAN) as file:
        options = LoadOptions(
            given.ranges(onnx_inputs(onnx), max_batch, runs=False) or None,
            max_batch,
            given.axes or None,
            flags.precision_of(precision, fp16, bf16),
            debug=() if debug else None,
            plugins=tuple(map(str, plugin or ())),
            max_workspace=max_workspace,
        )
        if options.precision:
            _check_precision(onnx, options, example, max_error)
        elif example or max_error is not None:
            flag = "--example" if example else "--max-error"
            raise InvalidInput(f"a build needs {flag} only to check --fp16 or --bf16")
        # On a thread, so that Ctrl-C lands here, and not inside a callback.
        with working(f"Building {onnx}") as bars, ThreadPoolExecutor(1) as thread:
            try:
                size = file.write(thread.submit(build_file, onnx, options, bars.show).result())
            finally:
                options.cancel.set()
    console.print(plain(f"Wrote {output}, {format_bytes(size)}."))


def _check_precision(
    onnx: Path, options: LoadOptions, example: list[str] | None, max_error: float | None
) -> None:
    """On the CPU, since a build may have no GPU, unless there are plugins to run."""
    declared = onnx_inputs(onnx) or {}
    backend = "tensorrt" if options.plugins else "dry-run"
    with open_blocking(logger=False, backend=backend) as harness, harness.events() as events:
        with working(f"Comparing {options.precision} with the original"):
            harness.load(
                onnx,
                options.shapes,
                options.max_batch,
                axes=options.axes,
                precision=options.precision,
                max_error=max_error,
                example=read_arrays(example, declared) if example else None,
            )
        harness.close()
        for event in events:
            if isinstance(event, Converted):
                error = (
                    f"Output {event.output!r} has a relative error of {event.relative_error:.2g}."
                )
                console.print(plain(error, "yellow" if event.level == "warning" else ""))
