"""The ``trt-async`` command. Commands are thin, and errors become exit codes here alone."""

import io
import sys
from functools import partial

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
from trt_async.cli.command import PREFIX, Command
from trt_async.cli.terminal import UNUSABLE, errors, plain
from trt_async.cli.triton_flags import ServeCommand
from trt_async.errors import Error

app = typer.Typer(
    help="Await TensorRT, with every allocation and callback on record.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"auto_envvar_prefix": PREFIX},
)
_add = partial(app.command, cls=Command)
_add()(demo.demo)
_add()(doctor.doctor)
_add()(run.run)
_add()(build.build)
_add()(cache.cache)
_add()(check.check)
_add()(explain.explain)
_add()(report.report)
_add()(diff.diff)
_add(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(
    watch.watch
)
_add(cls=ServeCommand)(serve.serve)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A tensor's name need not fit the terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="trt-async")
    except Error as error:
        errors.print("[bold red]error:[/]", plain(error, lines=True), soft_wrap=True)
        sys.exit(UNUSABLE)
