from pathlib import Path
from typing import Annotated, Any

import typer

from trt_async import Engine, Error, Harness, InvalidInput, Rotating, Unavailable, Verdict
from trt_async.backends.ranges import by_input
from trt_async.cli import driving, flags
from trt_async.cli.arrays import read_arrays
from trt_async.cli.progress import working
from trt_async.cli.shapes import ShapeFlags, onnx_inputs
from trt_async.cli.terminal import EXIT_CODES, console, plain
from trt_async.cli.verdicts import print_report
from trt_async.events import Shape


def serve(
    models: Annotated[
        list[str], typer.Argument(metavar="NAME=MODEL...", help="Plans or ONNX files, by name.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    axes: flags.Axes = None,
    precision: flags.PrecisionName = None,
    fp16: flags.Fp16 = False,
    bf16: flags.Bf16 = False,
    max_batch: flags.MaxBatch = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Requests that may wait for a model. More get 503.")
    ] = 4096,
    max_body: Annotated[int, typer.Option(min=1, help="Bytes in a request. More get 413.")] = 64
    << 20,
    example: Annotated[
        list[str] | None,
        typer.Option(
            "--example",
            "--inputs",
            metavar="NAME=FILE",
            help="Real inputs, to check and warm a model with: .npz, .npy or name:file.npy.",
        ),
    ] = None,
    warmup: Annotated[bool, typer.Option(help="Run each model before it is served.")] = True,
    drain: Annotated[
        int, typer.Option(min=1, help="Seconds for accepted requests to finish, on SIGTERM.")
    ] = 25,
    backend: flags.Backend = "tensorrt",
    device: Annotated[int, typer.Option(min=0, help="Which GPU.")] = 0,
    memory_limit: flags.MemoryLimit = None,
    cache: flags.Cache = True,
    plugins: flags.Plugins = None,
    log: flags.Log = None,
    log_max_bytes: Annotated[
        int, typer.Option(min=0, help="Rotate the log at this size. 0 never rotates it.")
    ] = 100 << 20,
    log_total_bytes: Annotated[
        int, typer.Option(min=0, help="Delete the log's oldest files past this. 0 keeps all.")
    ] = 1 << 30,
) -> None:
    """Serve models over HTTP, in the Open Inference Protocol (KServe v2).

    A shape or axis spelt NAME=x:1x8 is for that model alone. Exits 1 if a gate or the GPU failed.
    """
    try:
        from trt_async.serving import app, server
    except ImportError as error:
        raise Unavailable(f"this command needs trt-async's 'serve' extra: {error}") from error

    if 0 < log_total_bytes < 2 * log_max_bytes:
        raise InvalidInput(
            f"--log-total-bytes ({log_total_bytes}) must be at least twice --log-max-bytes "
            f"({log_max_bytes})"
        )
    target = Rotating(log, log_max_bytes, log_total_bytes or None) if log and log_max_bytes else log

    paths: dict[str, Path] = {}
    for model in models:
        name, _, path = model.partition("=")
        if not path:
            raise InvalidInput(f"a model is spelt NAME=FILE, got {model!r}")
        if name in paths:
            raise InvalidInput(f"two models are named {name!r}")
        app.check_name(name)
        paths[name] = Path(path)
    given = ShapeFlags.parse(shapes, min_shapes, opt_shapes, max_shapes, axes)
    own = {name: given.for_model(name, paths) for name in paths}
    files: dict[str, list[str]] = {name: [] for name in paths}
    for text in example or ():
        name, _, path = text.partition("=")
        if name not in paths or not path:
            raise InvalidInput(f"an example is spelt NAME=NPZ, for one of {[*paths]}, got {text!r}")
        files[name].append(path)
    shared = {
        "precision": flags.precision_of(precision, fp16, bf16),
        "max_batch": max_batch,
        "max_queue": max_queue,
        "plugins": plugins or (),
    }

    async def load(harness: Harness) -> dict[str, Engine]:
        engines, examples = {}, {}
        for name, path in paths.items():
            declared = onnx_inputs(path)
            examples[name] = read_arrays(files[name], declared) or None
            engines[name] = await driving.load(
                harness,
                path,
                name=name,
                shapes=own[name].ranges(declared, max_batch) or None,
                axes=own[name].axes or None,
                example=examples[name],
                **shared,
            )
        for name, engine in engines.items():  # Last, as graphs take what is left.
            wanted = by_input("--shapes", own[name].used, engine.inputs)
            if warmup:
                await _warm_up(engine, bool(max_batch), examples[name], wanted)
        return engines

    def announce(url: str) -> None:
        console.print(plain(f"Serving {', '.join(paths)} ({backend}) at {url}"), soft_wrap=True)

    options = {
        "log": target,
        "backend": backend,
        "device": device,
        "memory_limit": memory_limit,
        "cache": cache,
    }
    served = app.InferenceApp(load, max_body=max_body, **options)
    if report := server.run(served, host, port, drain, announce):
        print_report(report)
        if report.verdict is Verdict.FAILED:  # An idle server's run may well be inconclusive.
            raise typer.Exit(EXIT_CODES[report.verdict])


async def _warm_up(
    engine: Engine, batching: bool, example: dict[str, Any] | None, wanted: dict[str, Shape]
) -> None:
    examples = [driving.usual_extents(engine, profile, batching) for profile in engine.profiles]
    if wanted:
        examples = [examples[0] | wanted]
    try:
        with working(f"Warming up {engine.name}"):
            await engine.warmup(*([example] if example else examples))
    except Error as error:
        hint = "If the model cannot take zeros, pass --example (or --inputs), or --no-warmup."
        raise type(error)(f"cannot warm up {engine.name!r}: {error}. {hint}") from error
