"""What kind of model a file holds, and what is wrong with it if it holds none."""

import mmap
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from trt_async.errors import InvalidModel
from trt_async.models.weights import LFS_POINTER, find_weights

MAX_METADATA = 16 << 20

_ONNX_OPENING = b"\x08"  # The protobuf tag of ir_version, the first field.


@dataclass(frozen=True)
class ModelFile:
    path: Path
    is_onnx: bool
    offset: int = 0  # Where the plan starts.
    metadata: dict[str, Any] = field(default_factory=dict)
    weights: tuple[Path, ...] = ()  # The files that hold an ONNX model's external weights.

    def read_plan(self) -> mmap.mmap:
        """A copy in anonymous memory which, unlike ``bytes``, is freed without the GIL."""
        try:
            with self.path.open("rb") as file:
                plan = mmap.mmap(-1, max(os.fstat(file.fileno()).st_size - self.offset, 1))
                file.seek(self.offset)
                file.readinto(plan)
        except OSError as error:
            raise InvalidModel(f"cannot read {self.path}: {error.strerror}") from error
        return plan


def identify(model: str | os.PathLike[str]) -> ModelFile:
    path = Path(model).absolute()
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidModel(f"{path} is not a file. Give the path of a plan or an ONNX file.")
        with path.open("rb") as file:
            return _identify(path, file, status.st_size)
    except OSError as error:
        raise InvalidModel(f"cannot read {path}: {error.strerror}. Check the path.") from error


def _identify(path: Path, file: BinaryIO, size: int) -> ModelFile:
    head = file.read(len(LFS_POINTER))
    if not head:
        raise InvalidModel(f"{path} is empty. Export or download it again.")
    if head == LFS_POINTER:
        raise InvalidModel(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if head[4:6] not in (b'{"', b"{}"):
        if head.startswith(_ONNX_OPENING) or path.suffix.lower() == ".onnx":
            return ModelFile(path, is_onnx=True, weights=find_weights(path))
        return ModelFile(path, is_onnx=False)

    # Ultralytics puts a length and that much JSON before the plan.
    length = int.from_bytes(head[:4], "little")
    if length > MAX_METADATA:
        raise InvalidModel(f"{path} claims more than {MAX_METADATA:,} bytes of metadata")
    if 4 + length >= size:
        raise InvalidModel(f"{path} is truncated: no plan follows its metadata. Export it again.")
    file.seek(4)
    try:
        metadata = msgspec.json.decode(file.read(length), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidModel(f"{path} has damaged metadata ({error}). Export it again.") from error
    return ModelFile(path, is_onnx=False, offset=4 + length, metadata=metadata)
