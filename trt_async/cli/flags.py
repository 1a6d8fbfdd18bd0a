"""The options that several commands share. Those that trtexec has are spelt as it spells them."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from trt_async._sizes import parse_size
from trt_async.errors import InvalidInput
from trt_async.events.logfile import STANDARD_OUTPUT
from trt_async.models.options import Precision
from trt_async.tensors import length_flag

Texts = list[str] | None  # Of a flag that may be given any number of times.


def size_option(*names: str, least: int, **options: Any) -> Any:
    """An option in bytes, which may be spelt as 8GiB."""

    def parse(text: object) -> int:
        try:
            size = parse_size(str(text))
        except InvalidInput as error:
            raise typer.BadParameter(str(error)) from error
        if size < least:
            raise typer.BadParameter(f"it must be at least {least}, got {text!r}")
        return size

    return typer.Option(*names, parser=parse, metavar="SIZE", **options)


def _keep_stdout_for_log(context: typer.Context, log: Path | None) -> Path | None:
    """With ``--log -``, all that the command prints goes to standard error."""
    if str(log) == STANDARD_OUTPUT:
        context.with_resource(redirect_stdout(sys.stderr))
    return log


Shapes = Annotated[
    Texts, typer.Option("--shapes", help="The shapes to use, as x:1x3x224x224,mask:1x8.")
]
MinShapes = Annotated[Texts, typer.Option("--minShapes", help="The smallest. A name may hold a *.")]
OptShapes = Annotated[Texts, typer.Option("--optShapes", help="The shapes to tune for.")]
MaxShapes = Annotated[Texts, typer.Option("--maxShapes", help="The largest shapes.")]
Axes = Annotated[
    Texts, typer.Option("--axes", help="A named axis's min, opt and max, as length:1,64,512.")
]
PrecisionName = Annotated[
    Texts, typer.Option("--precision", metavar="fp16|bf16", help="Convert an fp32 ONNX file.")
]
Fp16 = Annotated[bool, typer.Option("--fp16", help="The same as --precision fp16.")]
Bf16 = Annotated[bool, typer.Option("--bf16", help="The same as --precision bf16.")]
MAX_ERROR_HELP = "Refuse a conversion whose relative error is larger than this."
MaxError = Annotated[float | None, typer.Option(metavar="ERROR", help=MAX_ERROR_HELP)]
Backend = Annotated[str, typer.Option(help="tensorrt, or dry-run for no GPU.")]
LOG_HELP = "Append the events to this file, or with - write them to standard output."
Log = Annotated[Path | None, typer.Option(callback=_keep_stdout_for_log, help=LOG_HELP)]
MaxBatch = Annotated[int | None, typer.Option(min=1, help="Join requests, up to this many rows.")]
AUDIT_HELP = "Check that batching and padding leave real requests' answers alone."
Audit = Annotated[bool, typer.Option(help=AUDIT_HELP)]
Cache = Annotated[bool, typer.Option(help="Keep plans and kernels. TRT_ASYNC_CACHE says where.")]
MemoryLimit = Annotated[int | None, size_option(least=1, help="The most device memory, as 8GiB.")]
PinnedLimit = Annotated[
    int,
    size_option(
        "--pinned-limit",
        "--pinned-memory-pool-byte-size",
        least=0,
        help="The most pinned host memory.",
        show_default="1GiB",
    ),
]
LENGTHS_HELP = f"Pad an axis to the next of these sizes: {length_flag.EXAMPLE}."
Lengths = Annotated[str | None, typer.Option(metavar="JSON", help=LENGTHS_HELP)]
Plugins = Annotated[list[Path] | None, typer.Option(help="A plugin library to load.")]


def precision_of(names: Texts, fp16: bool, bf16: bool) -> Precision | None:
    asked = sorted({*(names or ()), *["fp16"] * fp16, *["bf16"] * bf16})
    match asked:
        case []:
            return None
        case ["fp16"]:
            return "fp16"
        case ["bf16"]:
            return "bf16"
    raise InvalidInput(f"the precision is either fp16 or bf16, got {asked}")


Nvtx = Annotated[bool, typer.Option("--nvtx", help="Mark requests and batches for Nsight Systems.")]
