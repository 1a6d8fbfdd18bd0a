"""Reads the inputs that ``--inputs`` and ``--example`` name."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from trt_async.errors import InvalidInput


def read_arrays(texts: Iterable[str], inputs: Collection[str] | None) -> dict[str, Any]:
    """Each text is an .npz file, an .npy file, or ``name:file.npy``. An .npy file with no name is
    for the model's only input, or else for the one that it is named after."""
    arrays: dict[str, Any] = {}
    for text in texts:
        name, path = _split(text)
        found = _load(path)
        if not isinstance(found, dict):
            sole = next(iter(inputs)) if inputs and len(inputs) == 1 else None
            found = {name or sole or path.stem: found}
        elif name:
            raise InvalidInput(f"{path} names its own arrays, so give it without {name!r}")
        if inputs is not None and (strangers := [key for key in found if key not in inputs]):
            raise InvalidInput(
                f"{path} is for {strangers}, but the inputs are {list(inputs)}. Give an .npz file "
                "with those names, or name:file.npy for each."
            )
        if twice := [key for key in found if key in arrays]:
            raise InvalidInput(f"{path} gives {twice} a second time. Keep one.")
        arrays |= found
    return arrays


def _split(text: str) -> tuple[str, Path]:
    """Both a name and a path may have colons, so the split is where a file begins."""
    if not os.path.exists(text):
        for at, letter in enumerate(text):
            if letter == ":" and os.path.isfile(text[at + 1 :]):
                return text[:at].strip("'"), Path(text[at + 1 :])
    return "", Path(text)


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            found = np.load(file)
            return found if isinstance(found, np.ndarray) else dict(found)
    except Exception as error:
        raise InvalidInput(f"cannot read {path} as an .npz or .npy file: {error}") from error
