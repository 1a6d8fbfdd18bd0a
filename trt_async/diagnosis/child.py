"""One step of a diagnosis, run as a program, so that a crash takes nothing else with it.

It adds notes to a file as it goes. Standard output would not do, for native code writes there.
"""

import sys
from pathlib import Path
from typing import Literal

import msgspec

from trt_async.backends import open_backend
from trt_async.backends.nvidia.survey import survey
from trt_async.diagnosis.probes import PROBES, Bench, Lacking
from trt_async.errors import Error

SURVEY = "survey"
NOTES = "notes.jsonl"


class Note(msgspec.Struct, frozen=True):
    kind: Literal["found", "problem", "lacking"]
    text: str
    subject: str = ""


def main(step: str, backend: str, device: str, folder: str, log: str) -> None:
    def note(entry: Note) -> None:
        with Path(folder, NOTES).open("ab") as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    def found(subject: str, text: str) -> None:
        note(Note("found", _encodable(text), subject))

    problems = []
    try:
        if step != SURVEY:
            PROBES[step].run(Bench(backend, int(device), Path(folder), Path(log)))
        elif backend == "tensorrt":
            problems = survey(int(device), found)
        else:
            open_backend(backend)
    except Lacking as lacking:
        note(Note("lacking", str(lacking)))
    except Error as error:
        problems = [str(error)]
    for problem in problems:
        note(Note("problem", _encodable(problem)))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


if __name__ == "__main__":
    main(*sys.argv[1:])
