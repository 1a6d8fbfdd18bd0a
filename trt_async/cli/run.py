import math
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import anyio
import numpy as np
import typer

from trt_async import Engine, InferenceError, InvalidInput, Report, open_harness
from trt_async.cli import flags, rows, workload
from trt_async.cli.archive import Archive, saving
from trt_async.cli.arrays import paths_of, read_arrays
from trt_async.cli.progress import working
from trt_async.cli.terminal import EXIT_CODES, console, plain
from trt_async.cli.verdicts import print_report
from trt_async.events import Shape
from trt_async.models.files import identify
from trt_async.models.outline import input_axis_names
from trt_async.models.ranges import by_input, matches
from trt_async.models.shape_flags import ShapeFlags, onnx_inputs
from trt_async.models.signature import Profile
from trt_async.owners import Trace
from trt_async.tensors.length_flag import parse_lengths

REQUESTS = 200


def run(
    model: Annotated[Path, typer.Argument(help="A plan or an ONNX file.")],
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    axes: flags.Axes = None,
    precision: flags.PrecisionName = None,
    fp16: flags.Fp16 = False,
    bf16: flags.Bf16 = False,
    max_error: flags.MaxError = None,
    inputs: Annotated[
        flags.Texts,
        typer.Option(
            help="Real inputs, in place of random ones: .npz, .npy or name:file.npy. More rows "
            "than the model runs at once are sent in parts, once."
        ),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(help="Run --inputs once, and write the outputs to this .npz file."),
    ] = None,
    example: Annotated[
        flags.Texts, typer.Option(help="Every input, for the checks at load. By default, --inputs.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, help="How many requests to time.", show_default=str(REQUESTS)),
    ] = None,
    callers: Annotated[
        int | None, typer.Option(min=1, help="How many at a time.", show_default="1")
    ] = None,
    max_batch: flags.MaxBatch = None,
    lengths: flags.Lengths = None,
    audit: flags.Audit = True,
    debug: Annotated[
        bool, typer.Option("--debug", help="Trace one request, and name the first NaN or Inf.")
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Log each layer's time.")] = False,
    backend: flags.Backend = "tensorrt",
    memory_limit: flags.MemoryLimit = None,
    pinned_limit: flags.PinnedLimit = 1 << 30,
    plugin: flags.Plugins = None,
    log: flags.Log = None,
    cache: flags.Cache = True,
    nvtx: flags.Nvtx = False,
) -> None:
    """Drive a model, and print its latency, throughput, memory and verdicts."""
    given, declared = (
        ShapeFlags.parse(shapes, min_shapes, opt_shapes, max_shapes, axes),
        onnx_inputs(model),
    )
    options: dict[str, Any] = {
        "axes": given.axes or None,
        "precision": flags.precision_of(precision, fp16, bf16),
        "max_error": max_error,
        "max_batch": max_batch,
        "lengths": None if lengths is None else parse_lengths(lengths),
        "audit": audit,
        "debug": debug,
        "profile": profile,
        "plugins": plugin or (),
    }

    repeats = bool(requests or callers or debug)
    if save:
        _check_save(
            save, [*paths_of([*(inputs or ()), *(example or ())]), *filter(None, [log])], repeats
        )

    async def main(archive: Archive | None) -> Report:
        async with open_harness(
            log,
            backend=backend,
            memory_limit=memory_limit,
            pinned_limit=pinned_limit,
            cache=cache,
            nvtx=nvtx,
        ) as harness:
            known = declared
            if known is None and (example or (inputs and max_batch)):
                # An example goes in with the load, but only a loaded plan says what it takes.
                async with await workload.load(harness, model, plugins=plugin or ()) as plan:
                    known = {name: spec.shape for name, spec in plan.inputs.items()}
            arrays = read_arrays(inputs or (), known, mapped=True) if known is not None else None
            ranges = given.ranges(declared, max_batch)
            real = read_arrays(example, known) if example else None
            if arrays and known and not example:
                real = _as_example(arrays, _most_rows(model, known, given, max_batch))
            if declared and not given.axes:
                ranges |= _ranges_to_fit((real or {}) | (arrays or {}), declared, ranges, max_batch)
            engine = await workload.load(
                harness, model, shapes=ranges or None, example=real, algorithms=True, **options
            )
            if arrays is None:
                arrays = read_arrays(inputs or (), engine.inputs, mapped=True)
            wanted = by_input("--shapes", given.used, engine.inputs)
            if not max_batch:
                _check_agreement(engine, wanted, arrays)
            lacking = [name for name in engine.inputs if name not in arrays]
            if archive and lacking:
                raise InvalidInput(f"--save needs every input in --inputs, which lacks {lacking}")
            once = None if lacking or repeats else rows.requests_for(engine, arrays, max_batch)
            feed = _random_inputs(engine, wanted, bool(max_batch)) | (real or {}) | arrays
            try:
                if debug:
                    _print_trace(await engine.trace(feed))
                elif once and (once.cut or archive):
                    await rows.send(harness, engine, once, archive)
                else:
                    with working("Warming up"):
                        await engine.warmup(feed)
                    await workload.drive(
                        harness, lambda: engine.infer(feed), requests or REQUESTS, callers or 1
                    )
            except InferenceError as error:
                if real or len(arrays) == len(feed):
                    raise
                hint = "If the model cannot take made-up inputs, give it real ones with --inputs."
                raise InferenceError(f"{error}\n{hint}") from error
        return harness.report()

    with saving(save) if save else nullcontext() as archive:
        report = anyio.run(main, archive)
    if save:
        console.print(plain(f"Wrote {save}."), "\n")
    print_report(report)
    raise typer.Exit(EXIT_CODES[report.verdict])


def _check_save(save: Path, others: list[Path], repeats: bool) -> None:
    if repeats:
        raise InvalidInput(
            "--save runs the inputs once: leave out --requests, --callers and --debug"
        )
    if os.path.realpath(save) in map(os.path.realpath, others):
        raise InvalidInput(f"{save} is named twice, and would be overwritten")


def _most_rows(
    model: Path, declared: dict[str, Shape], given: ShapeFlags, max_batch: int | None
) -> dict[str, int | None]:
    """For each input, the end of its first axis's range, if anything has set one."""
    ranges = by_input("shapes", given.ranges(declared, max_batch), declared)
    names = input_axis_names(model) if given.axes and identify(model).is_onnx else {}
    firsts = {name: axes[0] for name, axes in names.items() if axes}
    most: dict[str, int | None] = {}
    for name, shape in declared.items():
        if shape[:1] != (-1,):
            most[name] = shape[0] if shape else None
            continue
        ends = [max_batch, *given.axes.get(firsts.get(name, ""), ())[-1:]]
        ends += ranges[name][2][:1] if name in ranges else ()
        most[name] = min(filter(None, ends), default=None)
    return most


def _as_example(arrays: dict[str, Any], most_rows: dict[str, int | None]) -> dict[str, Any] | None:
    """``--inputs``, if it has every input, with no more rows than the model runs at once."""
    if len(arrays) < len(most_rows):
        return None
    return {name: x[: most_rows[name]] if x.ndim else x for name, x in arrays.items()}


def _ranges_to_fit(
    arrays: dict[str, Any], declared: dict[str, Shape], ranges: Profile, max_batch: int | None
) -> Profile:
    """For each dynamic input that has an array but no range, the range of just that array."""
    fitted = {}
    for name, x in arrays.items():
        shape, dynamic = x.shape, declared[name]
        if max_batch and shape and dynamic[:1] == (-1,):
            low, high = ((rows, *shape[1:]) for rows in (1, max_batch))
        else:
            low = high = shape
        needs_one = -1 in dynamic[bool(max_batch) :]
        if needs_one and not any(matches(key, name) for key in ranges):
            fitted[name] = (low, high, high)
    return fitted


def _check_agreement(engine: Engine, wanted: dict[str, Shape], arrays: dict[str, Any]) -> None:
    for name in wanted.keys() & arrays.keys():
        if not engine.inputs[name].is_shape_tensor and arrays[name].shape != wanted[name]:
            raise InvalidInput(
                f"input {name!r} has the shape {arrays[name].shape} in --inputs, but "
                f"{wanted[name]} in --shapes. Leave out one of the two."
            )


def _random_inputs(engine: Engine, wanted: dict[str, Shape], batching: bool) -> dict[str, Any]:
    """Floats from 0 to 1. Integers are 0 or 1, which suits masks and token ids alike."""
    extents = workload.usual_extents(engine, engine.profiles[0], batching) | wanted
    random, feed = np.random.default_rng(0), {}
    for name, (low, _, high) in engine.profiles[0].items():
        spec, extent = engine.inputs[name], extents[name]
        if spec.is_shape_tensor:
            feed[name] = np.array(extent, spec.dtype)
            if not spec.shape and len(extent) == 1:
                feed[name] = feed[name].reshape(())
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
        console.print(
            f"The outputs are finite, and none of the {len(trace.tensors):,} debug tensors holds "
            "a NaN or a +Inf.\n"
        )
        return
    story = (
        f"The first bad tensor is {bad.tensor!r} ({bad.dtype}{list(bad.shape)}), written by "
        f"{bad.layer or 'an unknown layer'}: {bad.nans:,} NaN and {bad.infs:,} Inf."
    )
    console.print(plain(story, "bold red"), "\n")
