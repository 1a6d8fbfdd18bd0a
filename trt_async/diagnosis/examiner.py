"""Runs each step in a process of its own, and judges a probe by the log that it leaves."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import msgspec

from trt_async.analysis.verdicts import check
from trt_async.diagnosis import child
from trt_async.diagnosis.child import Note
from trt_async.diagnosis.probes import PROBES
from trt_async.errors import InvalidLog
from trt_async.events import Inferred, Interface
from trt_async.events.reader import read
from trt_async.gates import Verdict


class Shown(StrEnum):
    PROVEN = "proven"
    DRY_RUN = "dry-run"
    LACKING = "lacking"
    FAILED = "failed"


@dataclass(frozen=True)
class Examiner:
    backend: str
    device: int
    timeout: float  # Seconds, for each step.

    def survey(self) -> list[Note]:
        return self._run(child.SURVEY, Path(os.devnull))

    def probe(self, name: str, log: Path) -> tuple[Shown, str]:
        """What the probe shows, and why."""
        notes = self._run(name, log)
        if problems := [note.text for note in notes if note.kind == "problem"]:
            return Shown.FAILED, "; then ".join(problems)
        if notes:
            return Shown.LACKING, notes[0].text
        return judge(log, PROBES[name].interface)

    def _run(self, step: str, log: Path) -> list[Note]:
        with tempfile.TemporaryDirectory() as folder:
            (notes := Path(folder, child.NOTES)).touch()
            arguments = [step, self.backend, str(self.device), folder, str(log)]
            try:
                done = subprocess.run(
                    [sys.executable, "-P", "-m", child.__name__, *arguments],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=self.timeout,
                    env=_environment(),
                )
                ending = _bad_ending(done.returncode, done.stderr)
            except subprocess.TimeoutExpired:
                ending = f"it did not finish in {self.timeout:g} seconds"
            found = msgspec.json.Decoder(Note).decode_lines(notes.read_bytes())
        return [*found, Note("problem", ending)] if ending else found


def judge(log: Path, interface: Interface | None) -> tuple[Shown, str]:
    """Only the gates can say that a path is proven, and only of real TensorRT."""
    try:
        run = check(log).runs[-1]
    except (InvalidLog, IndexError):
        return Shown.FAILED, "it left no log"
    if run.verdict is not Verdict.PASSED and (reasons := [*run.blockers, *run.findings]):
        return Shown.FAILED, str(reasons[0])
    if interface is None:
        inferences = (event for event in read(log) if isinstance(event, Inferred))
        count = sum(event.run == run.run and event.path == "replay" for event in inferences)
        what, proven = "replays", run.runtime_proof
    else:
        usage = run.interfaces[interface]
        count = 0 if usage.shown == "unused" else usage.callbacks
        what, proven = f"calls to {interface}", usage.shown == "proven"
        if proven and usage.blockers:
            return Shown.FAILED, usage.blockers[0]
    if not count:
        return Shown.FAILED, f"the log shows no {what}"
    return Shown.PROVEN if proven else Shown.DRY_RUN, f"{what}: {count:,}"


def _environment() -> dict[str, str]:
    """The child imports what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _bad_ending(code: int, stderr: bytes) -> str | None:
    if code == 0:
        return None
    said = stderr.decode(errors="replace").strip().splitlines()
    last = f": {said[-1]}" if said else ""
    if code < 0:
        return f"it crashed ({signal.strsignal(-code)}){last}"
    return f"it ended with status {code}{last}"
