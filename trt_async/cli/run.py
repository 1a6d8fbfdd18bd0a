import math
from pathlib import Path
from typing import Annotated, Any

import anyio
import numpy as np
import typer

from trt_async import Engine, InvalidInput, Report, open_harness
from trt_async.cli import driving, flags
from trt_async.cli.progress import working
from trt_async.cli.terminal import EXIT_CODES, console, plain
from trt_async.cli.verdicts import print_report
from trt_async.events import Shape
from trt_async.owners import Trace


def run(
    model: Annotated[Path, typer.Argument(help="A plan or an ONNX file.")],
    shapes: Annotated[str, typer.Option(help="The shapes to run, as x:1x3x224x224.")] = "",
    min_shapes: flags.MinShapes = "",
    opt_shapes: flags.OptShapes = "",
    max_shapes: flags.MaxShapes = "",
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz file of inputs, in place of random ones.")
    ] = None,
    example: Annotated[
        Path | None, typer.Option(help="An .npz file of every input, for the checks at load too.")
    ] = None,
    requests: Annotated[int, typer.Option(min=1, help="How many requests to send.")] = 200,
    callers: Annotated[int, typer.Option(min=1, help="How many at a time.")] = 1,
    max_batch: flags.MaxBatch = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Trace one request, and name the first NaN or Inf.")
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Log each layer's time.")] = False,
    backend: flags.Backend = "tensorrt",
    memory_limit: flags.MemoryLimit = None,
    plugins: flags.Plugins = None,
    log: flags.Log = None,
) -> None:
    """Drive a model, and print its latency, throughput, memory and verdicts."""
    given = flags.read_arrays(inputs) if inputs else {}
    real = flags.read_arrays(example) if example else None
    wanted = flags.parse_shapes(shapes)
    ranges = flags.parse_ranges(
        min_shapes, opt_shapes or (shapes if min_shapes else ""), max_shapes
    )
    if ranges is None and wanted and model.suffix == ".onnx":
        ranges = {
            n: (s, s, (max(s[0], max_batch or 0), *s[1:]) if s else s) for n, s in wanted.items()
        }

    async def main() -> Report:
        async with open_harness(log, backend=backend, memory_limit=memory_limit) as harness:
            options = {"max_batch": max_batch, "debug": debug, "profile": profile, "example": real}
            engine = await driving.load(
                harness, model, shapes=ranges, algorithms=True, plugins=plugins or (), **options
            )
            feed = _random_inputs(engine, wanted, bool(max_batch)) | (real or {}) | given
            if debug:
                _print_trace(await engine.trace(feed))
            else:
                with working("Warming up"):
                    await engine.warmup(feed)
                await driving.drive(harness, lambda: engine.infer(feed), requests, callers)
        return harness.report()

    report = anyio.run(main)
    print_report(report)
    raise typer.Exit(EXIT_CODES[report.verdict])


def _random_inputs(engine: Engine, wanted: dict[str, Shape], batching: bool) -> dict[str, Any]:
    """Floats from 0 to 1. Integers are 0 or 1, which suits masks and token ids alike."""
    if strangers := [name for name in wanted if name not in engine.inputs]:
        raise InvalidInput(f"--shapes names {strangers}, but the inputs are {list(engine.inputs)}")
    random, feed = np.random.default_rng(0), {}
    for name, (low, best, high) in engine.profiles[0].items():
        spec = engine.inputs[name]
        extent = wanted.get(name, (low[0], *best[1:]) if batching else best)
        if spec.is_shape_tensor:
            feed[name] = np.array(extent, spec.dtype)
        elif min(extent, default=0) < 0 or math.prod(extent) > max(
            math.prod(profile[name][2]) for profile in engine.profiles
        ):
            raise InvalidInput(f"input {name!r} has the shape {extent}, expected {low} to {high}")
        else:
            values = random.random(extent)
            feed[name] = np.asarray(values if spec.dtype.kind in "fV" else values > 0.5, spec.dtype)
    return feed


def _print_trace(trace: Trace) -> None:
    if (bad := trace.first_bad) is None:
        console.print(f"None of the {len(trace.tensors):,} debug tensors holds a NaN or an Inf.\n")
        return
    story = (
        f"The first bad tensor is {bad.tensor!r} ({bad.dtype}{list(bad.shape)}), written by "
        f"{bad.layer or 'an unknown layer'}: {bad.nans:,} NaN and {bad.infs:,} Inf."
    )
    console.print(plain(story, "bold red"), "\n")
