import platform
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from trt_async.analysis.measures import clip
from trt_async.backends import BACKENDS
from trt_async.cli import flags
from trt_async.cli.progress import working
from trt_async.cli.terminal import EXIT_CODES, UNUSABLE, console, plain
from trt_async.diagnosis.examiner import Examiner, Shown
from trt_async.diagnosis.probes import PROBES
from trt_async.errors import InvalidInput
from trt_async.gates import Verdict

_STYLES = {Shown.PROVEN: "green", Shown.DRY_RUN: "", Shown.LACKING: "dim", Shown.FAILED: "bold red"}
_LONGEST = 2000


def doctor(
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Try only these, by name.")
    ] = None,
    backend: flags.Backend = "tensorrt",
    device: Annotated[int, typer.Option(min=0, help="Which GPU.")] = 0,
    logs: Annotated[Path | None, typer.Option(help="Keep each path's log in this folder.")] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for each path.")] = 120,
) -> None:
    """Check the driver, GPU and TensorRT, and then try each callback path on them.

    Exits 1 if a path failed, 2 if the set-up cannot run, and 3 if no path could be tried.
    """
    if backend not in BACKENDS:
        raise InvalidInput(f"the backend is 'tensorrt' or 'dry-run', got {backend!r}")
    if unknown := [name for name in paths or () if name not in PROBES]:
        raise InvalidInput(f"there is no path {unknown[0]!r}. They are {', '.join(PROBES)}.")
    if logs:
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"cannot make the folder {logs}: {error.strerror}") from error

    examiner = Examiner(backend, device, timeout)
    if not _survey(examiner):
        raise typer.Exit(UNUSABLE)
    counts: Counter[Shown] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name in paths or PROBES:
            with working(f"Trying {name}"):
                shown, why = examiner.probe(name, Path(logs or scratch, f"{name}.jsonl"))
            counts[shown] += 1
            label = Text(f"{name:<23} {shown:<8}", _STYLES[shown])
            console.print(label, plain(clip(why, _LONGEST), lines=True), soft_wrap=True)

    console.print("\nPaths:", ", ".join(f"{counts[s]} {s}" for s in Shown if counts[s]))
    if backend == "dry-run":
        console.print("This was a dry-run on the CPU. It says nothing about a GPU or TensorRT.")
    if counts[Shown.FAILED]:
        raise typer.Exit(EXIT_CODES[Verdict.FAILED])
    if counts.keys() == {Shown.LACKING}:
        raise typer.Exit(EXIT_CODES[Verdict.INCONCLUSIVE])


def _survey(examiner: Examiner) -> bool:
    """Print what there is, and say whether it goes together."""
    with working("Looking at this machine"):
        notes = examiner.survey()
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    found = {"System": system} | {note.subject: note.text for note in notes if note.kind == "found"}
    for subject, text in found.items():
        console.print(Text(f"{subject:<14}", "bold"), plain(text), soft_wrap=True)
    console.print()
    problems = [note.text for note in notes if note.kind == "problem"]
    for problem in problems:
        console.print("[bold red]problem:[/]", plain(problem, lines=True), soft_wrap=True)
    if not problems and examiner.backend == "tensorrt":
        console.print("The driver, the GPU and TensorRT go together.\n")
    return not problems
