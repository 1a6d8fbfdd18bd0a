"""The options that only ``serve`` has. Those that Triton has are also spelt as it spells them."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trt_async.cli.flags import LENGTHS_HELP, MAX_ERROR_HELP, Texts, size_option


class Mode(StrEnum):
    none = "none"
    explicit = "explicit"
    poll = "poll"


class Level(StrEnum):
    none = "none"
    low = "low"
    medium = "medium"
    high = "high"


Models = Annotated[Texts, Argument(metavar="[NAME=MODEL]...", help="Plans or ONNX files, by name.")]
Repositories = Annotated[
    list[Path] | None,
    Option("--model-repository", "--model-store", help="A Triton model repository, or several."),
]
AllowPythonModels = Annotated[
    bool, Option("--allow-python-models", help="Run model.py files, with all the server's rights.")
]
Check = Annotated[
    bool, Option("--check", help="List what cannot be served, and exit. It loads nothing.")
]
ControlMode = Annotated[Mode, Option(help="Let clients load models, or follow the repository.")]
LoadModels = Annotated[Texts, Option(help="In explicit mode, a model to start with. * is all.")]
PollSeconds = Annotated[
    float | None, Option(min=0.01, help="In poll mode, the time between looks.", show_default="15")
]

Host = Annotated[str, Option("--host", "--http-address", help="The address to listen on.")]
Port = Annotated[int, Option("--port", "--http-port", min=0, max=65535, help="0 takes a free one.")]
GrpcPort = Annotated[
    int | None, Option(min=0, max=65535, help="8001 with a repository, and otherwise off.")
]
Grpc = Annotated[bool, Option(help="--no-grpc serves a repository over HTTP alone.")]
GrpcCompression = Annotated[Level, Option(help="For gRPC's answers.")]
MetricsPort = Annotated[
    int | None, Option(min=0, max=65535, help="Also serve /metrics here, as Triton does on 8002.")
]
# The files are checked later, by code that is careful of what its errors quote.
TlsCert = Annotated[Path | None, Option(readable=False, help="Serve TLS, with this PEM chain.")]
TlsKey = Annotated[Path | None, Option(readable=False, help="The certificate's private key.")]
ApiKeyFile = Annotated[
    Path | None,
    Option(readable=False, help="It holds a key, which clients send as a bearer token."),
]
Workers = Annotated[
    int | None,
    Option(
        min=0,
        max=256,
        help="Processes that parse requests. With 0, the engine's own does.",
        show_default="half the cores, up to 16",
    ),
]

MaxError = Annotated[Texts, Option(metavar="ERROR", help=MAX_ERROR_HELP)]
MaxBatch = Annotated[Texts, Option(metavar="ROWS", help="Join requests, up to this many rows.")]
Lengths = Annotated[Texts, Option(metavar="JSON", help=LENGTHS_HELP)]
MaxQueue = Annotated[
    Texts,
    Option(metavar="COUNT", help="Requests that may wait. More get 503.", show_default="4096"),
]
State = Annotated[
    Texts,
    Option(metavar="INPUT:OUTPUT", help="An input that the last step's output feeds."),
]
Mask = Annotated[Texts, Option(metavar="INPUT", help="The mask of a state that grows.")]
Constants = Annotated[
    Texts, Option(metavar="INPUT", help="An input that only a sequence's first request brings.")
]
Example = Annotated[
    Texts,
    Option(
        "--example",
        "--inputs",
        metavar="NAME=FILE",
        help="Real inputs, to check and warm a model with: .npz, .npy or name:file.npy.",
    ),
]
Warmup = Annotated[bool, Option(help="Run each model before it is served.")]

MaxBody = Annotated[
    int | None,
    size_option(least=1, help="A larger request gets 413.", show_default="what each model needs"),
]
Budget = Annotated[
    int,
    size_option(least=1, help="For all requests and answers. More get 503.", show_default="1GiB"),
]
ReadTimeout = Annotated[float, Option(min=0.1, help="Seconds for a client to send a request.")]
WriteTimeout = Annotated[float, Option(min=0.1, help="Seconds for a client to read an answer.")]
Drain = Annotated[
    int,
    Option(
        "--drain",
        "--exit-timeout-secs",
        min=0,
        help="Seconds for accepted requests to finish, on SIGTERM.",
    ),
]

Devices = Annotated[str, Option(metavar="0,1", help="The GPUs. Each gets every model.")]
LogMaxBytes = Annotated[
    int,
    size_option(least=0, help="Rotate the log at this size. 0 never does.", show_default="100MiB"),
]
LogTotalBytes = Annotated[
    int,
    size_option(
        least=0, help="Delete the log's oldest files past this. 0 keeps all.", show_default="1GiB"
    ),
]
