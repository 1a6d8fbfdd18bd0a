import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from trt_async import watching
from trt_async.cli.flags import LOG_HELP
from trt_async.errors import InvalidInput
from trt_async.events.logfile import STANDARD_OUTPUT, check_writable


def watch(
    program: Annotated[list[str], typer.Argument(help="SCRIPT [ARGS], or -m MODULE [ARGS].")],
    log: Annotated[Path, typer.Option(help=LOG_HELP)],
) -> None:
    """Run a Python program, unmodified, and record what its TensorRT runtimes allocate."""
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise InvalidInput(f"there is no script {program[0]}. Give a Python file, or -m MODULE.")
    check_writable(log)
    boot = str(Path(watching.__file__).with_name("boot"))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
        "TRT_ASYNC_WATCH": str(log if str(log) == STANDARD_OUTPUT else log.absolute()),
    }
    os.execve(sys.executable, [sys.executable, *program], environment)
