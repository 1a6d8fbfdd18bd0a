from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from trt_async import Engine, Error, Harness, InvalidInput, Unavailable, Verdict
from trt_async.cli import flags, workload
from trt_async.cli import serve_flags as own
from trt_async.cli import triton_flags as triton
from trt_async.cli.served_devices import logger_for, logs_for, open_harnesses, parse_devices
from trt_async.cli.served_models import ModelFlags
from trt_async.cli.terminal import EXIT_CODES, console, errors, plain
from trt_async.cli.verdicts import print_report
from trt_async.models.shape_flags import ShapeFlags

if TYPE_CHECKING:
    from trt_async.serving.repository import Repositories

_GRPC_PORT = 8001
_METRICS_PORT = 8002


def serve(
    models: own.Models = None,
    model_repository: own.Repositories = None,
    allow_python_models: own.AllowPythonModels = False,
    check: own.Check = False,
    model_control_mode: own.ControlMode = own.Mode.none,
    load_model: own.LoadModels = None,
    repository_poll_secs: own.PollSeconds = None,
    host: own.Host = "127.0.0.1",
    port: own.Port = 8000,
    grpc_port: own.GrpcPort = None,
    grpc: own.Grpc = True,
    grpc_infer_response_compression_level: own.GrpcCompression = own.Level.none,
    metrics_port: own.MetricsPort = None,
    tls_cert: own.TlsCert = None,
    tls_key: own.TlsKey = None,
    api_key_file: own.ApiKeyFile = None,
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
    lengths: own.Lengths = None,
    audit: flags.Audit = True,
    max_queue: own.MaxQueue = None,
    state: own.State = None,
    mask: own.Mask = None,
    constants: own.Constants = None,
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
    pinned_limit: flags.PinnedLimit = 1 << 30,
    cache: flags.Cache = True,
    nvtx: flags.Nvtx = False,
    plugin: flags.Plugins = None,
    log: flags.Log = None,
    log_max_bytes: own.LogMaxBytes = 100 << 20,
    log_total_bytes: own.LogTotalBytes = 1 << 30,
    log_verbose: triton.LogVerbose = 0,
    exit_on_error: triton.ExitOnError = True,
    strict_readiness: triton.StrictReadiness = None,
    disable_auto_complete_config: triton.DisableAutoComplete = False,
    strict_model_config: triton.StrictModelConfig = None,
    allow_http: triton.AllowHttp = True,
    allow_grpc: triton.AllowGrpc = None,
    allow_metrics: triton.AllowMetrics = None,
) -> None:
    """Serve models over HTTP and gRPC, in the Open Inference Protocol (KServe v2).

    An option spelt NAME=VALUE is for that model alone. Exits 1 if a gate or the GPU failed.
    """
    with _needing("serve"):
        from trt_async.cli.serve_access import read_access
        from trt_async.cli.serve_check import Checklist
        from trt_async.serving import server
        from trt_async.serving.frontends.processes import default_workers
        from trt_async.serving.frontends.settings import Settings
        from trt_async.serving.models import ServedModels
        from trt_async.serving.python import PythonModels

    given = ModelFlags(
        ShapeFlags.parse(shapes, min_shapes, opt_shapes, max_shapes, axes),
        [*(precision or ()), *["fp16"] * fp16, *["bf16"] * bf16],
        *(max_batch, max_queue, state, mask, example, max_error, lengths, constants),
        no_audit=not audit,
    )
    mode = model_control_mode.value
    auto_complete = _auto_complete(disable_auto_complete_config, strict_model_config)
    for_repository = {
        f"--model-control-mode {mode}": mode != "none",
        "--allow-python-models": allow_python_models,
        "--exit-on-error=false": not exit_on_error,
        "--disable-auto-complete-config": not auto_complete,
    }
    reading = {"auto_complete": auto_complete, "allow_python": allow_python_models}
    _check_source(models, model_repository, given, for_repository)
    _check_control(mode, load_model, repository_poll_secs)
    devices = parse_devices(device)
    logs = logs_for(len(devices), log, log_max_bytes, log_total_bytes)
    if not allow_http:
        raise InvalidInput(
            "Triton's --allow-http=false is not supported, as HTTP is always served. Leave its "
            "port unpublished, or use --api-key-file."
        )
    ports = server.Ports(
        port,
        _grpc_port(grpc_port, grpc, allow_grpc, by_default=bool(model_repository)),
        _port_if(allow_metrics, metrics_port, _METRICS_PORT),
    )
    server.check_ports(ports)
    if ports.grpc is not None:
        with _needing("triton"):
            import_module("trt_async.serving.grpc")

    if check:
        checklist = Checklist()
        with checklist.checking():
            read_access(tls_cert, tls_key, None)
        with checklist.checking():
            read_access(None, None, api_key_file)
        checklist.check_plugins(plugin or ())
        if model_repository:
            found = _repositories(model_repository, reading, checklist.checking)
            wanted = [name for name in load_model or () if name != "*"]
            checklist.check_models([*found.names(), *wanted], found.read)
        else:
            paths = given.paths(models or ())
            checklist.check_models([*paths], lambda name: [given.spec(name, paths)])
        checklist.conclude()

    access = read_access(tls_cert, tls_key, api_key_file)
    source = _repositories(model_repository, reading) if model_repository else None

    async def load(harness: Harness, file: Path, **options: Any) -> Engine:
        options["plugins"] = [*(plugin or ()), *options.get("plugins", ())]
        return await workload.load(harness, file, **options)

    @asynccontextmanager
    async def open_models() -> AsyncIterator[ServedModels]:
        specs = given.specs(models or ())
        warm = None if source else partial(given.warm_up, [spec.name for spec in specs])
        gpus = devices if backend == "tensorrt" else ()
        async with (
            open_harnesses(
                devices,
                logs,
                logger=logger_for(log_verbose),
                backend=backend,
                memory_limit=memory_limit,
                pinned_limit=pinned_limit,
                cache=cache,
                nvtx=nvtx,
            ) as harnesses,
            PythonModels(harnesses[0], gpus, verbose=bool(log_verbose)) as python,
        ):
            yield ServedModels(
                harnesses,
                specs,
                source=source,
                mode=model_control_mode.value,
                load_models=load_model or (),
                poll_seconds=repository_poll_secs or 15,
                exit_on_error=bool(exit_on_error),
                strict_readiness=bool(
                    not exit_on_error if strict_readiness is None else strict_readiness
                ),
                on_error=_warn,
                load=load,
                warm=warm if warmup else _leave_cold,
                python=python,
            )

    def announce(served: ServedModels, bound: server.Ports) -> None:
        names = ", ".join(dict.fromkeys(info.name for info in served.table())) or "no models"
        shown = f"[{host}]" if ":" in host else host
        scheme = "https" if access.certificate else "http"
        line = f"Serving {names} ({backend}) at {scheme}://{shown}:{bound.http}"
        line += f", gRPC at {shown}:{bound.grpc}" if bound.grpc else ""
        line += f", metrics at {shown}:{bound.metrics}" if bound.metrics else ""
        console.print(plain(line), soft_wrap=True)

    settings = Settings(
        budget,
        max_body,
        read_timeout,
        write_timeout,
        drain,
        grpc_compression=grpc_infer_response_compression_level.value,
        access=access,
    )
    workers = default_workers() if workers is None else workers
    if report := server.run(open_models, host, ports, workers, settings, announce):
        print_report(report)
        if report.verdict is Verdict.FAILED:  # An idle server's run may well be inconclusive.
            raise typer.Exit(EXIT_CODES[report.verdict])


def _check_source(
    models: flags.Texts,
    repository: list[Path] | None,
    given: ModelFlags,
    for_repository: dict[str, bool],
) -> None:
    """No option is ignored. ``for_repository`` says of each that needs one whether it was used."""
    if bool(models) == bool(repository):
        raise InvalidInput("give either models, as NAME=FILE, or --model-repository")
    if repository and (used := given.given()):
        raise InvalidInput(
            f"{used[0]} cannot go with --model-repository. Put it in the model's config.pbtxt."
        )
    for flag, is_used in for_repository.items():
        if is_used and not repository:
            raise InvalidInput(f"{flag} needs --model-repository")


def _check_control(mode: str, load_models: flags.Texts, poll_seconds: float | None) -> None:
    if load_models and mode != "explicit":
        raise InvalidInput("--load-model needs --model-control-mode explicit")
    if poll_seconds is not None and mode != "poll":
        raise InvalidInput("--repository-poll-secs needs --model-control-mode poll")


def _auto_complete(disabled: bool, strict: int | None) -> bool:
    if disabled and strict is not None and not strict:
        raise InvalidInput(
            "--disable-auto-complete-config cannot go with --strict-model-config=false"
        )
    return not (disabled or strict)


def _grpc_port(port: int | None, grpc: bool, allow: int | None, *, by_default: bool) -> int | None:
    if grpc:
        return _port_if(True if allow is None and by_default else allow, port, _GRPC_PORT)
    if port is not None or allow:
        flag = "--allow-grpc=true" if allow else "--grpc-port"
        raise InvalidInput(f"{flag} cannot go with --no-grpc")
    return None


def _port_if(allow: int | None, port: int | None, usual: int) -> int | None:
    """As in Triton, a service that is not allowed is off, even if it has been given a port."""
    if allow is None:
        return port
    return None if not allow else usual if port is None else port


def _repositories(
    paths: list[Path],
    reading: dict[str, bool],
    opening: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> "Repositories":
    """``opening`` may suppress the error of one, which is then left out."""
    with _needing("triton"):
        from trt_async.serving.repository import Repositories, Repository
    opened = []
    for path in paths:
        with opening():
            opened.append(Repository(path, **reading))
    return Repositories(opened)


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
