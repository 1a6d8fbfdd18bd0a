"""The flags of ``tritonserver``. Each either works as it does there, or is refused by its name.

Those that are only another name for one of ours are with ours, in ``serve_flags``.
"""

from fnmatch import fnmatchcase
from typing import Annotated, Any

from typer import BadParameter, Option

from trt_async.cli.command import Command
from trt_async.errors import InvalidInput

_PANEL = "As in Triton"
_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def _truth(text: object) -> bool:
    if (value := _TRUTHS.get(str(text).lower())) is None:
        raise BadParameter(f"it is true or false, got {text!r}")
    return value


def _switch(meaning: str, default: str) -> Any:
    return Option(
        parser=_truth,
        metavar="true|false",
        help=meaning,
        show_default=default,
        rich_help_panel=_PANEL,
    )


# Typer makes a bool into a flag with no value, and Triton's have one. So these are ints.
ExitOnError = Annotated[int, _switch("Do not start if a model cannot be loaded.", "true")]
StrictReadiness = Annotated[
    int | None,
    _switch("Be ready only if no model is missing.", "true only with --exit-on-error=false"),
]
StrictModelConfig = Annotated[int | None, _switch("Disable auto-completion.", "false")]
AllowHttp = Annotated[int, _switch("HTTP cannot be turned off.", "true")]
AllowGrpc = Annotated[int | None, _switch("Serve gRPC.", "true with a repository")]
AllowMetrics = Annotated[int | None, _switch("Open the metrics port, 8002.", "false")]
DisableAutoComplete = Annotated[
    bool,
    Option(
        "--disable-auto-complete-config",
        help="Each model must declare its tensors, and ask for batching if it wants it.",
        rich_help_panel=_PANEL,
    ),
]
LogVerbose = Annotated[
    int,
    Option(
        min=0,
        help="Print events on standard error: with 1 all but the debug level, with 2 all.",
        rich_help_panel=_PANEL,
    ),
]

#: For each group of flags that are refused, what to do instead.
_INSTEAD = {
    "grpc-address metrics-address": "Use --host, which is the address of every port.",
    "grpc-use-ssl grpc-server-cert grpc-server-key": (
        "Use --tls-cert and --tls-key, which are for HTTP and gRPC alike."
    ),
    "grpc-use-ssl-mutual grpc-root-cert http-restricted-api grpc-restricted-protocol": (
        "Use --api-key-file to keep other clients out, or put a proxy in front."
    ),
    "http-thread-count grpc-infer-thread-count reuse-http-port reuse-grpc-port": (
        "Use --workers, which is the number of processes that share the ports."
    ),
    "http-max-input-size": (
        "Each model takes requests as large as its inputs can be. Use --max-body to lower that."
    ),
    "grpc-infer-allocation-pool-size grpc-max-response-pool-size": (
        "Use --budget, which bounds the memory of requests and answers."
    ),
    "grpc-keepalive-* grpc-http2-* grpc-max-connection-age*": (
        "Leave it out. The server pings each minute, lets clients ping as often as they like, and "
        "ends no connection for its age."
    ),
    "http-header-forward-pattern grpc-header-forward-pattern": (
        "Leave it out. A TensorRT model cannot read a request's parameters."
    ),
    "log-file log-format log-info log-warning log-error": (
        "Use --log, for a file of JSON lines with a level on each, or --log-verbose."
    ),
    "trace-*": "Use OpenTelemetry's SDK for spans, or --log and `trt-async report --trace`.",
    "allow-gpu-metrics allow-cpu-metrics metrics-interval-ms metrics-config": (
        "Leave it out. Metrics are read at each scrape of /metrics. For the GPU's own, use DCGM."
    ),
    "cuda-memory-pool-byte-size cuda-virtual-address-size model-load-gpu-limit": (
        "Use --memory-limit, which bounds all the memory that is taken on each GPU."
    ),
    "min-supported-compute-capability enable-peer-access": "Use --device to choose the GPUs.",
    "rate-limit rate-limit-resource": (
        "Use the parameter lanes, in a model's config.pbtxt, to limit its executions at once."
    ),
    "backend-directory backend-config repoagent-directory": (
        "Leave it out. TensorRT runs every model, and --plugin loads a library of plugins."
    ),
    "cache-config cache-directory response-cache-byte-size": (
        "Leave it out. Answers are not cached."
    ),
    "model-load-thread-count model-load-retry-count": (
        "Leave it out. The first models load in turn, and --model-control-mode poll tries one "
        "again when its files change."
    ),
    "model-namespacing": "Give each model a name that no other repository has.",
    "model-config-name": "Make config.pbtxt a link to the configuration that you want.",
    "host-policy buffer-manager-thread-count": (
        "Leave it out. To choose the cores or the NUMA node, start the server with numactl."
    ),
    "allow-sagemaker sagemaker-* allow-vertex-ai vertex-ai-*": (
        "Only the Open Inference Protocol is served, on --port and --grpc-port."
    ),
    "id": "Leave it out. The server's name is fixed.",
}


class ServeCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in (argument.partition("=")[0] for argument in args):
            for patterns, instead in _INSTEAD.items():
                if any(fnmatchcase(flag, f"--{pattern}") for pattern in patterns.split()):
                    raise InvalidInput(f"Triton's {flag} is not supported. {instead}")
        return super().parse_args(ctx, args)
