"""Reads the inputs that ``--inputs`` and ``--example`` name."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trt_async.errors import InvalidInput

_LARGE = 8 << 20  # Bytes of an array that is worth mapping.


def read_arrays(
    texts: Iterable[str], inputs: Collection[str] | None, *, mapped: bool = False
) -> dict[str, Any]:
    """Each text is an .npz file, an .npy file, or ``name:file.npy``. An .npy file with no name is
    for the model's only input, or else for the one that it is named after.

    If ``mapped``, a large array stays on disk until it is used, so its file must not change.
    """
    arrays: dict[str, Any] = {}
    for text in texts:
        name, path = _split(text)
        found = _load(path, mapped)
        if not isinstance(found, dict):
            sole = next(iter(inputs)) if inputs and len(inputs) == 1 else None
            found = {name or sole or path.stem: found}
        elif name:
            raise InvalidInput(f"{path} names its own arrays, so give it without {name!r}")
        if inputs is not None and (unknown := [key for key in found if key not in inputs]):
            raise InvalidInput(
                f"{path} is for {unknown}, but the inputs are {list(inputs)}. Give an .npz file "
                "with those names, or name:file.npy for each."
            )
        if twice := [key for key in found if key in arrays]:
            raise InvalidInput(f"{path} gives {twice} a second time. Keep one.")
        arrays |= found
    return arrays


def paths_of(texts: Iterable[str]) -> list[Path]:
    return [_split(text)[1] for text in texts]


def _split(text: str) -> tuple[str, Path]:
    """Both a name and a path may have colons, so the split is where a file begins."""
    if not os.path.exists(text):
        for at, letter in enumerate(text):
            if letter == ":" and os.path.isfile(text[at + 1 :]):
                return text[:at].strip("'"), Path(text[at + 1 :])
    return "", Path(text)


def _load(path: Path, mapped: bool) -> Any:
    try:
        with path.open("rb") as file:
            if mapped and file.peek(2).startswith(b"PK"):
                with zipfile.ZipFile(file) as archive:
                    members = archive.infolist()
                    return {m.filename.removesuffix(".npy"): _member(archive, m) for m in members}
            if mapped and path.stat().st_size >= _LARGE:
                return _mapped(file)
            found = np.load(file)
            return found if isinstance(found, np.ndarray) else dict(found)
    except Exception as error:
        raise InvalidInput(f"cannot read {path} as an .npz or .npy file: {error}") from error


def _member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    """It may be compressed, so a large one is first unpacked into a file with no name."""
    with archive.open(entry) as member:
        if entry.file_size < _LARGE:
            return npy.read_array(member)
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(member, file)
            file.seek(0)
            return _mapped(file)


def _mapped(file: IO[bytes]) -> Any:
    major, _ = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C"))
