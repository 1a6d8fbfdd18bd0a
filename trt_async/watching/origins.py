"""Which line of the user's own code is responsible for what is happening now."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType

from trt_async.owners.journal import scrub

_OURS = f"{Path(__file__).parent.parent}{os.sep}"
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")


@functools.cache
def _remoteness(file: str) -> int:
    """0 for the user's own code, 1 for an installed library, 2 for Python's and ours."""
    if file.startswith(_OURS):
        return 2
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return 1
    if file.startswith(_STANDARD):
        return 2
    # A console script only calls the library that is the program.
    return 2 if os.path.dirname(file) == sysconfig.get_path("scripts") else 0


def origin() -> str:
    """The innermost ``file:line`` of the user's, or failing that of a library's."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    file, line = min(frames, key=lambda place: _remoteness(place[0]))
    return "" if _remoteness(file) == 2 else scrub(f"{file}:{line}")
