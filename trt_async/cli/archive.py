"""Writes the .npz file of ``run --save``, and keeps none of its data in memory."""

import re
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trt_async.cli.files import Kind, replacing
from trt_async.errors import InvalidInput
from trt_async.events import Shape

# Each member has this in an extra field of its header, which readers skip. It tells our files from
# any other .npz, which may be somebody's inputs.
_MARK = b"trt-async outputs"
_EXTRA = struct.pack("<2sH", b"ta", len(_MARK)) + _MARK
OUTPUTS = Kind("file of outputs", re.compile(rb"PK\x03\x04.*" + re.escape(_EXTRA), re.DOTALL))


@dataclass
class _Spool:
    """One output's data so far. A member of a zip file cannot be written beside another."""

    file: IO[bytes]
    dtype: np.dtype[Any]
    shape: Shape


class Archive:
    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder, self._files = folder, files
        self._spools: dict[str, _Spool] = {}

    def add(self, outputs: Mapping[str, Any], rows: int | None) -> None:
        """Append the outputs for this many rows of inputs, or those of the only request."""
        for name, output in outputs.items():
            x = output.astype(np.float32) if output.dtype.kind == "V" else output  # It is bf16.
            if rows is not None and x.shape[:1] != (rows,):
                raise InvalidInput(
                    f"--save needs a row of output for each row of input, but output {name!r} has "
                    f"the shape {x.shape} for {rows} rows"
                )
            if (spool := self._spools.get(name)) is None:
                file = self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                spool = self._spools[name] = _Spool(file, x.dtype, x.shape)
            elif x.shape[1:] == spool.shape[1:]:
                spool.shape = (spool.shape[0] + len(x), *x.shape[1:])
            else:
                raise InvalidInput(
                    f"--save needs rows of one shape, but output {name!r} has rows of "
                    f"{spool.shape[1:]} and then of {x.shape[1:]}"
                )
            spool.file.write(np.ascontiguousarray(x).data)

    def write(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, spool in self._spools.items():
                entry = zipfile.ZipInfo(f"{name}.npy")
                entry.extra = _EXTRA
                header = {"descr": spool.dtype.str, "fortran_order": False, "shape": spool.shape}
                with archive.open(entry, "w", force_zip64=True) as member, spool.file:
                    npy.write_array_header_1_0(member, header)
                    spool.file.seek(0)
                    shutil.copyfileobj(spool.file, member)


@contextmanager
def saving(path: Path) -> Iterator[Archive]:
    """The file appears only if the block ends well."""
    if path.suffix.lower() != ".npz":
        raise InvalidInput(f"--save writes an .npz file, but was given {path}")
    with replacing(path, OUTPUTS) as file, ExitStack() as spools:
        archive = Archive(path.resolve().parent, spools)
        yield archive
        archive.write(file)
