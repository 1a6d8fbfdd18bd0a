"""Drivers, packages and systems that do not go together. Each gets its cause and its remedy."""

import os
import re
import shutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import trt_async
from tests.support import command, python
from trt_async.backends import why_no_gpu
from trt_async.backends.nvidia import compatibility, library

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

OPEN = """
import trt_async
try:
    trt_async.open_blocking().close()
    print("opened")
except trt_async.Unavailable as error:
    print(error)
"""


def opening(environment, before=""):
    result = python("-c", before + OPEN, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("name", ["10", "11", "rtx-1.6"])
def test_a_driver_older_than_tensorrts_cuda_is_refused_at_open(on_fake_driver, choose, name):
    said = opening(on_fake_driver(12080, **choose(name)))
    assert re.match(r"the NVIDIA driver is too old: it supports CUDA 12\.8, .* for CUDA 13\.", said)
    assert re.search(r"580 or later, .* with tensorrt-(lean|rtx)-cu12, .* cuda-compat-13", said)


@pytest.mark.parametrize("cuda", [13000, 14020])
def test_an_older_minor_version_or_a_newer_driver_is_accepted(on_fake_driver, choose, cuda):
    """This TensorRT is built with CUDA 13.4."""
    assert opening(on_fake_driver(cuda, **choose("11"))) == "opened\n"


@pytest.mark.parametrize("name", ["10", "rtx-1.6"])
def test_a_tensorrt_that_is_no_wheel_is_known_by_its_library(
    on_fake_driver, choose, tmp_path, name
):
    for package in Path(choose(name)["PYTHONPATH"]).iterdir():
        if package.suffix != ".dist-info":
            (tmp_path / package.name).symlink_to(package)
    environment = on_fake_driver(12080, **choose(name)) | {"PYTHONPATH": str(tmp_path)}
    assert "is built for CUDA 13" in opening(environment)


def test_a_tensorrt_whose_cuda_cannot_be_told_is_not_refused(on_fake_driver):
    stranger = "from tests.watching import fake_tensorrt as trt\n"
    check = "from trt_async.backends.nvidia.compatibility import *\ncheck_driver(trt)\n"
    result = python("-c", stranger + check + "print(driver_cuda())", env=on_fake_driver(12000))
    assert result.stdout == "(12, 0)\n", result.stderr


def test_rtx_still_builds_on_an_old_driver(monkeypatch):
    if compatibility.installed_package() != "tensorrt_rtx":
        pytest.skip("needs TensorRT-RTX")
    monkeypatch.setattr(compatibility, "driver_cuda", lambda: (11, 8))
    assert library.find_library().line == "rtx"


@pytest.mark.parametrize(
    ("cuda", "code", "remedy"),
    [
        (11080, 0, "supports only CUDA 11.8). Update it to 525"),
        (13000, 100, "CUDA_VISIBLE_DEVICES"),
        (13000, 803, "reboot"),
        (13000, 804, "cannot use a cuda-compat package"),
    ],
)
def test_a_driver_that_does_not_start_gets_its_remedy(on_fake_driver, cuda, code, remedy):
    assert remedy in opening(on_fake_driver(cuda, FAKE_CUDA_INIT=str(code)))


def test_every_error_after_which_cuda_says_to_restart_is_a_fault():
    cu = pytest.importorskip("cuda.bindings.driver")
    from trt_async.backends.nvidia.driver import error_for

    texts = {code: " ".join((code.__doc__ or "").split()) for code in cu.CUresult}
    final = r"terminated and relaunched|cannot be used anymore|uncorrectable"
    fatal = {code for code, text in texts.items() if re.search(final, text)}
    if not fatal:
        pytest.skip("these cuda-bindings do not document their errors")
    assert {700, 810, 911} <= fatal
    assert {code for code in texts if isinstance(error_for(code), trt_async.DeviceFault)} == fatal


@pytest.mark.parametrize(
    ("driver", "package", "extras"),
    [
        ((12, 6), "tensorrt", ["system-cu12"]),
        ((13, 0), "tensorrt", ["system-cu13"]),
        (None, "tensorrt", ["system-cu12", "system-cu13"]),
        ((12, 6), None, ["cu12", "system-cu12"]),
        ((14, 0), None, ["cu13", "rtx", "system-cu13"]),
    ],
)
def test_a_missing_package_names_the_extras_that_suit(monkeypatch, driver, package, extras):
    monkeypatch.setattr(compatibility, "driver_cuda", lambda: driver)
    monkeypatch.setattr(compatibility, "installed_package", lambda: package)
    monkeypatch.setitem(sys.modules, "trt_async.backends.nvidia.backend", None)
    assert re.findall(r"(?<= )'([\w-]+)'", why_no_gpu()) == extras
    assert set(extras) <= PROJECT["optional-dependencies"].keys()


@pytest.mark.parametrize("extra", ["system-cu12", "system-cu13"])
def test_the_system_extras_bring_no_tensorrt(extra):
    names = [re.match(r"[\w-]+", line)[0] for line in PROJECT["optional-dependencies"][extra]]
    assert names == ["cuda-bindings", "nvidia-ml-py"]


def test_tensorrt_10_0_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(library, "installed_package", lambda: "json")
    monkeypatch.setattr(library, "library_of", lambda trt: SimpleNamespace(version="10.0.1"))
    with pytest.raises(trt_async.Unavailable, match=r"10\.0\.1 is too old.* 10\.1 or later"):
        library.find_library()


def test_the_demo_says_in_a_sentence_that_the_gpus_packages_are_missing():
    program = "import sys, trt_async.cli; sys.modules['cuda'] = None; trt_async.cli.main()"
    lines = python("-c", program, "demo").stdout.splitlines()
    assert lines[1] == "The packages for running on a GPU are not installed."


def test_the_doctor_shows_what_it_finds_and_the_remedy(on_fake_driver, choose):
    result = command("doctor", env=on_fake_driver(12040, **choose("10")))
    said = " ".join(result.stdout.split())
    assert result.returncode == 2
    assert "for CUDA 12.4" in said
    assert "GPU Fake [bold]GPU, compute capability 9.0, 1.0 GiB free, no memory pools" in said
    assert "TensorRT tensorrt_lean 10.16.1.11, for CUDA 13" in said
    assert "problem: the NVIDIA driver is too old" in said


def test_the_doctor_tells_every_problem_at_once(on_fake_driver):
    environment = on_fake_driver(FAKE_CUDA_INIT="803", TRT_ASYNC_TENSORRT="absent")
    first, second = command("doctor", env=environment).stdout.split("problem:")[1:]
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in first
    assert "absent is not installed. Install trt-async's 'cu13' or 'rtx' extra" in second


def test_the_doctor_knows_which_rtx_refuses_hopper(on_fake_driver, tmp_path):
    (tmp_path / "tensorrt_rtx.py").write_text(
        "from tests.watching.fake_tensorrt import *\n__version__ = '1.7.1.116'"
    )
    environment = on_fake_driver(PYTHONPATH=str(tmp_path), TRT_ASYNC_TENSORRT="tensorrt_rtx")
    result = command("doctor", env=environment)
    assert (result.returncode, "which gives 1.6" in result.stdout) == (2, True), result.stdout


def test_the_doctor_is_inconclusive_with_a_runtime_that_cannot_build(on_fake_driver, choose):
    result = command("doctor", "profiler", env=on_fake_driver(**choose("11")))
    assert (result.returncode, "go together" in result.stdout) == (3, True), result.stdout
    assert "the lean runtime cannot build" in result.stdout


PLUGINS = """
import sys, trt_async
from trt_async.backends.nvidia.library import find_library
from trt_async.owners.scope import Scope
library = find_library()
registry = library.trt.get_plugin_registry()
before = len(registry.all_creators)
for path in sys.argv[1:]:
    with Scope() as scope:
        try:
            if path.startswith("theirs="):
                registry.load_library(path.removeprefix("theirs="))
            else:
                library.load_plugins([path])
            print(len(registry.all_creators) - before, scope.messages)
        except trt_async.InvalidModel as error:
            print(" ".join(str(error).split()))
"""


@pytest.fixture(params=["10", "11"])
def plugins(request, choose):
    """A real plugin library, and a function that loads libraries and says how each fared."""
    chosen = choose(request.param)
    [real] = Path(chosen["PYTHONPATH"]).glob("*/libnvinfer_vc_plugin.so*")

    def load(*paths):
        result = python("-c", PLUGINS, *paths, env=os.environ | chosen)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return real, load


def test_a_plugin_library_is_registered_once_by_any_of_its_names(plugins, tmp_path):
    real, load = plugins
    (link := tmp_path / "link.so").symlink_to(real)
    assert load(real, real, link) == ["1 []"] * 3
    assert load(f"theirs={real}", real) == ["1 []"] * 2


def test_a_second_copy_of_a_plugin_library_is_named(plugins, tmp_path):
    real, load = plugins
    copy = shutil.copy(real, tmp_path / "copy.so")
    _, refusal, again = load(real, copy, copy)
    assert re.search(r"copy\.so.* load only one copy.* ROIAlign_TRT exists already", refusal)
    assert again == refusal


def test_a_plugin_library_that_tensorrt_refuses_is_named(plugins, compile_library):
    broken = compile_library("broken.so", "void *getCreators(int *n) { *n = 0; return 0; }")
    [refusal] = plugins[1](broken)
    assert re.search(r"refuses the plugin library .*broken\.so.*TensorRT: .*setLogger", refusal)
