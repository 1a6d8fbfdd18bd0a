"""Finds the files that hold an ONNX model's external weights, and sees that they are whole."""

import os
import stat
from pathlib import Path, PureWindowsPath

from trt_async.errors import InvalidModel
from trt_async.models.outline import external_tensors

LFS_POINTER = b"version https://git-lfs"


def find_weights(model: Path) -> tuple[Path, ...]:
    """Each file once, in the order in which the model first names them."""
    needed: dict[str, int] = {}
    for name, entries in external_tensors(model):
        location = entries.get("location", "")
        numbers = [entries.get(key) or "0" for key in ("offset", "length")]
        sound = all(text.isascii() and text.isdigit() and len(text) < 20 for text in numbers)
        if not sound or not location or "\0" in location:
            raise InvalidModel(
                f"{model} does not say where the data of tensor {name!r} is: {entries}. "
                "It is damaged, so export it again."
            )
        needed[location] = max(needed.get(location, 0), sum(map(int, numbers)))
    for location, size in needed.items():
        _check(model, locate(model, location), size)
    return tuple(dict.fromkeys(locate(model, location) for location in needed))


def locate(model: Path, location: str) -> Path:
    """The location is the model's word, and is confined to its folder. A link in that folder is
    the word of whoever owns the folder, and may lead anywhere, as in a model hub's cache."""
    relative = os.path.normpath(location)
    either = PureWindowsPath(relative)  # It knows both separators, and drives.
    if either.anchor or ".." in either.parts:
        raise InvalidModel(
            f"{model} keeps weights in {location!r}, which is outside its folder. Save it again "
            "with its weights beside it."
        )
    return model.parent / relative


def _check(model: Path, path: Path, needed: int) -> None:
    about = f"{path}, which holds weights of {model.name},"
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidModel(f"{about} is not a file. Put the weights in its place.")
        with path.open("rb") as file:
            head = file.read(len(LFS_POINTER))
    except OSError as error:
        raise InvalidModel(
            f"{about} cannot be read: {error.strerror}. Copy or download it along with the model."
        ) from error
    if head == LFS_POINTER:
        raise InvalidModel(f"{about} is a Git LFS pointer. Run `git lfs pull`.")
    if status.st_size < needed:
        raise InvalidModel(
            f"{about} is truncated: it has {status.st_size:,} bytes of {needed:,}. "
            "Copy or download it again."
        )
