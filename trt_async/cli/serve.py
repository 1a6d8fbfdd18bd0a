from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from trt_async import Engine, Error, Harness, InvalidInput, Unavailable, Verdict
from trt_async.cli import flags, workload
from trt_async.cli import serve_flags as own
from trt_async.cli.served_devices import logs_for, open_harnesses, parse_devices
from trt_async.cli.served_models import ModelFlags
from trt_async.cli.terminal import EXIT_CODES, console, errors, plain
from trt_async.cli.verdicts import print_report
from trt_async.models.shape_flags import ShapeFlags

_GRPC_PORT = 8001


def serve(
    models: own.Models = None,
    model_repository: own.Repository = None,
    model_control_mode: own.ControlMode = own.Mode.none,
    load_model: own.LoadModels = None,
    repository_poll_secs: own.PollSeconds = None,
    host: own.Host = "127.0.0.1",
    port: own.Port = 8000,
    grpc_port: own.GrpcPort = None,
    grpc: own.Grpc = True,
    grpc_compression: own.GrpcCompression = own.Level.none,
    metrics_port: own.MetricsPort = None,
    workers: own.Workers = None,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    axes: flags.Axes = None,
    precision: flags.PrecisionName = None,
    fp16: flags.Fp16 = False,
    bf16: flags.Bf16 = False,
    max_error: own.MaxError = None,
    max_batch: own.MaxBatch = None,
    max_queue: own.MaxQueue = None,
    state: own.State = None,
    mask: own.Mask = None,
    example: own.Example = None,
    warmup: own.Warmup = True,
    max_body: own.MaxBody = None,
    budget: own.Budget = 1 << 30,
    read_timeout: own.ReadTimeout = 60,
    write_timeout: own.WriteTimeout = 60,
    drain: own.Drain = 25,
    backend: flags.Backend = "tensorrt",
    device: own.Devices = "0",
    memory_limit: flags.MemoryLimit = None,
    cache: flags.Cache = True,
    nvtx: flags.Nvtx = False,
    plugins: flags.Plugins = None,
    log: flags.Log = None,
    log_max_bytes: own.LogMaxBytes = 100 << 20,
    log_total_bytes: own.LogTotalBytes = 1 << 30,
) -> None:
    """Serve models over HTTP and gRPC, in the Open Inference Protocol (KServe v2).

    An option spelt NAME=VALUE is for that model alone. Exits 1 if a gate or the GPU failed.
    """
    with _needing("serve"):
        from trt_async.serving import server
        from trt_async.serving.frontends.processes import default_workers
        from trt_async.serving.frontends.settings import Settings
        from trt_async.serving.models import ServedModels

    given = ModelFlags(
        ShapeFlags.parse(shapes, min_shapes, opt_shapes, max_shapes, axes),
        [*(precision or ()), *["fp16"] * fp16, *["bf16"] * bf16],
        *(max_batch, max_queue, state, mask, example, max_error),
    )
    mode = model_control_mode.value
    _check_source(models, model_repository, given, mode, load_model, repository_poll_secs)
    devices = parse_devices(device)
    logs = logs_for(len(devices), log, log_max_bytes, log_total_bytes)
    if not grpc and grpc_port is not None:
        raise InvalidInput("--grpc-port cannot go with --no-grpc")
    if grpc and grpc_port is None and model_repository:
        grpc_port = _GRPC_PORT
    with _needing("triton"):
        if grpc_port is not None:
            import_module("trt_async.serving.grpc")
        source = None
        if model_repository:
            from trt_async.serving.repository import Repository

            source = Repository(model_repository)

    async def load(harness: Harness, file: Path, **options: Any) -> Engine:
        options["plugins"] = [*(plugins or ()), *options.get("plugins", ())]
        return await workload.load(harness, file, **options)

    @asynccontextmanager
    async def open_models() -> AsyncIterator[ServedModels]:
        specs = given.specs(models or ())
        options = {"backend": backend, "memory_limit": memory_limit, "cache": cache, "nvtx": nvtx}
        warm = None if source else partial(given.warm_up, [spec.name for spec in specs])
        async with open_harnesses(devices, logs, **options) as harnesses:
            served = ServedModels(
                harnesses,
                specs,
                source=source,
                mode=model_control_mode.value,
                load_models=load_model or (),
                poll_seconds=repository_poll_secs or 15,
                on_error=_warn,
                load=load,
                warm=warm if warmup else _leave_cold,
            )
            async with served.running():
                yield served

    def announce(served: ServedModels, bound: server.Ports) -> None:
        names = ", ".join(dict.fromkeys(info.name for info in served.table())) or "no models"
        shown = f"[{host}]" if ":" in host else host
        line = f"Serving {names} ({backend}) at http://{shown}:{bound.http}"
        line += f", gRPC at {shown}:{bound.grpc}" if bound.grpc else ""
        line += f", metrics at {shown}:{bound.metrics}" if bound.metrics else ""
        console.print(plain(line), soft_wrap=True)

    ports = server.Ports(port, grpc_port, metrics_port)
    settings = Settings(
        budget, max_body, read_timeout, write_timeout, drain, mode == "none", grpc_compression.value
    )
    workers = default_workers() if workers is None else workers
    if report := server.run(open_models, host, ports, workers, settings, announce):
        print_report(report)
        if report.verdict is Verdict.FAILED:  # An idle server's run may well be inconclusive.
            raise typer.Exit(EXIT_CODES[report.verdict])


def _check_source(
    models: flags.Texts,
    repository: Path | None,
    given: ModelFlags,
    mode: str,
    load_models: flags.Texts,
    poll_seconds: float | None,
) -> None:
    """No option is ignored."""
    if bool(models) == bool(repository):
        raise InvalidInput("give either models, as NAME=FILE, or --model-repository")
    if repository and (used := given.given()):
        raise InvalidInput(
            f"{used[0]} cannot go with --model-repository. Put it in the model's config.pbtxt."
        )
    if mode != "none" and not repository:
        raise InvalidInput(f"--model-control-mode {mode} needs --model-repository")
    if load_models and mode != "explicit":
        raise InvalidInput("--load-model needs --model-control-mode explicit")
    if poll_seconds is not None and mode != "poll":
        raise InvalidInput("--repository-poll-secs needs --model-control-mode poll")


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Unavailable(f"this command needs trt-async's {extra!r} extra: {error}") from error


def _warn(error: Error) -> None:
    errors.print("[bold yellow]warning:[/]", plain(error, lines=True), soft_wrap=True)


async def _leave_cold(*model: object) -> None:
    pass
