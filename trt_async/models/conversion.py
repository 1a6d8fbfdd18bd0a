"""A copy of an ONNX file in a lower precision, for as long as it takes to build from it.

The work is done by ``converter``, in a child process: protobuf holds the GIL for as long as it
parses or writes a model, and a process, unlike a thread, can be stopped when the load is cancelled.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from trt_async.errors import Closed, Error, InvalidInput, InvalidModel, Unavailable
from trt_async.models.converter import COMPLAINT, MODEL, WEIGHTS, Exit
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions
from trt_async.owners.journal import scrub

_POLL_SECONDS = 0.05
_NEEDS_EXTRA = "precision needs trt-async's 'precision' extra"


def converter_version() -> str:
    """The converter's name and version, found without importing it."""
    runtime, onnx = _version("onnxruntime"), _version("onnx")
    return f"onnxruntime.transformers.float16 {runtime}, onnx {onnx}"


def _version(package: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    # This search is slow, but finds a build with another name, such as onnxruntime-gpu.
    for distribution in importlib.metadata.packages_distributions().get(package, ()):
        return importlib.metadata.version(distribution)
    raise Unavailable(f"{_NEEDS_EXTRA}: {package} is not installed.")


@contextmanager
def converted(
    file: ModelFile, options: LoadOptions, *, for_cpu: bool = False
) -> Iterator[ModelFile]:
    """The file in ``options.precision``, or the file itself if it needs no change. This blocks.

    ``for_cpu`` adds nodes that make ONNX Runtime round the result of every layer. A bf16 model
    is then of the type fp32 between those nodes.
    """
    if options.precision is None:
        yield file
        return
    if not file.is_onnx:
        raise InvalidInput(
            f"{file.path} is a plan, whose precision is already fixed. "
            "Give the ONNX file, or load the plan without precision."
        )
    target = (options.precision, "cpu" if for_cpu else "gpu")
    with ExitStack() as stack:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="trt-async-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(temporary))
            status = _run_converter(file.path, folder, target, options.cancel)
        except OSError as error:
            raise Unavailable(f"cannot start to convert {file.path}: {error}") from error
        if status == Exit.UNCHANGED:
            yield file
            return
        if status != Exit.DONE:
            raise _failure(status, folder, f"cannot convert {file.path} to {options.precision}")
        copy = replace(file, path=folder / MODEL, weights=(folder / WEIGHTS,))
        try:
            yield copy
        except Error as error:  # The caller has never heard of the copy, which is about to go.
            known_as = f"{file.path} (converted to {options.precision})"
            error.args = (str(error).replace(str(copy.path), known_as),)
            raise


def _run_converter(
    source: Path, folder: Path, target: tuple[str, str], cancel: threading.Event
) -> int:
    program = [sys.executable, "-P", "-m", "trt_async.models.converter"]
    environment = {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "TMPDIR": str(folder),  # ONNX Runtime leaves a file there when it is imported.
        "ORT_DISABLE_TELEMETRY": "1",
    }
    with (
        (folder / COMPLAINT).open("wb") as complaint,
        subprocess.Popen(
            [*program, str(source), str(folder), *target],
            stdin=subprocess.PIPE,  # When this closes, the child knows that its parent has died.
            stdout=subprocess.DEVNULL,
            stderr=complaint,
            env=os.environ | environment,
            start_new_session=True,  # What Ctrl-C means is for the parent to decide.
        ) as child,
    ):
        try:
            while (status := child.poll()) is None:
                if cancel.wait(_POLL_SECONDS):
                    raise Closed("the conversion was cancelled")
            return status
        finally:
            child.kill()
            child.wait()


def _failure(status: int, folder: Path, what: str) -> Error:
    lines = (folder / COMPLAINT).read_text(errors="replace").strip().splitlines()
    said = scrub(lines[-1]) if lines else f"the converter ended with status {status}"
    match status:
        case Exit.REFUSED:
            return InvalidModel(f"{what}: {said}")
        case Exit.NO_PACKAGE:
            return Unavailable(f"{_NEEDS_EXTRA}: {said}.")
        case Exit.CANNOT_WRITE:
            return Unavailable(
                f"{what}: cannot write in {folder.parent} ({said}). "
                "Set TMPDIR to a folder with room for a copy of the model."
            )
    if status < 0:
        return Unavailable(
            f"{what}: the converter was killed by signal {-status}, perhaps for lack of memory."
        )
    return InvalidModel(f"{what}: {said}. Load it without precision, or export it in that type.")
