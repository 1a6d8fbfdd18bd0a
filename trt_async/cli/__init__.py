"""The ``trt-async`` command. Commands are thin, and errors become exit codes here alone."""

import io
import sys

import typer

from trt_async.cli import (
    build,
    cache,
    check,
    demo,
    diff,
    doctor,
    explain,
    report,
    run,
    serve,
    watch,
)
from trt_async.cli.terminal import UNUSABLE, errors, plain
from trt_async.errors import Error

app = typer.Typer(
    help="Await TensorRT, with every allocation and callback on record.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(run.run)
app.command()(build.build)
app.command()(cache.cache)
app.command()(check.check)
app.command()(explain.explain)
app.command()(report.report)
app.command()(diff.diff)
app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(
    watch.watch
)
app.command()(serve.serve)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A tensor's name need not fit the terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="trt-async")
    except Error as error:
        errors.print("[bold red]error:[/]", plain(error, lines=True), soft_wrap=True)
        sys.exit(UNUSABLE)
