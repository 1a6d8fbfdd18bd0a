import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def compile_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def compile_library(name, source):
        path = tmp_path_factory.mktemp("library") / name
        line = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", path, "-xc", "-"]
        subprocess.run(line, input=source, text=True, check=True)
        return path

    return compile_library


@pytest.fixture(scope="session")
def on_fake_driver(compile_library):
    """The environment for a process whose real cuda-bindings meet a fake libcuda."""
    pytest.importorskip("cuda.bindings")
    driver = compile_library("libcuda.so.1", Path(__file__).with_name("fake_driver.c").read_text())
    found = {"LD_LIBRARY_PATH": str(driver.parent)}
    return lambda cuda=13000, **more: os.environ | found | {"FAKE_CUDA": str(cuda)} | more


@pytest.fixture
def choose():
    """The environment variables that choose one of the builds of TensorRT that nox installs."""
    if not (folder := os.environ.get("TRT_ASYNC_TEST_BINDINGS")):
        pytest.skip("needs the builds of TensorRT that nox installs")
    return lambda name: {
        "PYTHONPATH": str(Path(folder, name)),
        "TRT_ASYNC_TENSORRT": "tensorrt_rtx" if "rtx" in name else "tensorrt_lean",
    }
