"""Gives Triton's Python models NumPy 1, so that they run as they are written.

Triton 2.51 was built for NumPy 1. Under NumPy 2 it gives wrong inputs and empty outputs, with no
error. Its interpreter ignores ``PYTHONPATH``, but takes the packages of the ``python3`` on PATH.
"""

import os
import sys
import sysconfig
import venv
from pathlib import Path

ADVICE = "TRITON_NUMPY must name a folder made by: pip install --target FOLDER 'numpy<2'"


def numpy_folder():
    """The folder that ``TRITON_NUMPY`` names, if it has NumPy 1."""
    folder = Path(os.environ.get("TRITON_NUMPY") or os.devnull).resolve()
    return folder if any(folder.glob("numpy-1.*.dist-info")) else None


def variables(folder):
    """Make an environment in ``folder`` with NumPy 1 and then our packages. Put it on PATH."""
    if not (numpy := numpy_folder()):
        raise FileNotFoundError(ADVICE)
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "packages.pth").write_text("\n".join([str(numpy), *filter(None, sys.path)]))
    return os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
