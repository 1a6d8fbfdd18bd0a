"""``trt-async doctor``. ``backends/test_setting_up.py`` has what it says of a bad set-up."""

import os
import re
from pathlib import Path

import onnx
import pytest

import trt_async
from tests.support import command, python
from trt_async.backends.nvidia.library import find_library
from trt_async.diagnosis.examiner import judge
from trt_async.diagnosis.probes import PROBES
from trt_async.events import Interface
from trt_async.models import sample

RECORDED = Path(__file__).with_name("data") / "resnet50-h100.jsonl"


def rows(result):
    found = re.findall(r"^([a-z-]+) +(proven|dry-run|lacking|failed) +(.*)", result.stdout, re.M)
    return {name: (shown, why) for name, shown, why in found}


def shown(result):
    return {name: row[0] for name, row in rows(result).items()}


@pytest.fixture
def at_start(tmp_path, monkeypatch):
    """Has every process that the test starts run some code first."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "sitecustomize.py").write_text


def test_on_the_dry_run_every_probe_runs_and_none_is_proof(tmp_path):
    result = command("doctor", "--backend", "dry-run", "--logs", tmp_path / "logs")
    lacking = ["synchronous-allocator", "algorithm-selector", "error-recorder", "logger"]
    assert shown(result) == dict.fromkeys(PROBES, "dry-run") | dict.fromkeys(lacking, "lacking")
    assert (result.returncode, "proven" in result.stdout) == (0, False)
    assert "says nothing about a GPU" in result.stdout
    assert trt_async.check(tmp_path / "logs" / "profiler.jsonl").runs[0].inferences == 3


@pytest.mark.gpu
def test_on_a_gpu_each_path_is_proven_or_lacking_and_needs_no_onnx(at_start):
    at_start("import sys; sys.modules['onnx'] = sys.modules['onnxruntime'] = None")
    result = command("doctor")
    print(result.stdout)
    lacking = {
        "rtx": ["data-dependent-shapes", "marked-debug-tensors", "algorithm-selector"],
        "11": ["algorithm-selector"],
    }.get(find_library().line, [])
    assert shown(result) == dict.fromkeys(PROBES, "proven") | dict.fromkeys(lacking, "lacking")
    assert result.returncode == 0


SABOTAGE = """
import os, signal, sys
if "profiler" in sys.orig_argv[4:5]:
    os.kill(os.getpid(), signal.SIGSEGV)
if "progress-monitor" in sys.orig_argv[4:5]:
    from trt_async.models import sample
    sample.perceptron = lambda x: 1000
if "output-allocator" in sys.orig_argv[4:5]:
    from trt_async.backends.dry_run.model import DryRunModel
    DryRunModel.close = lambda model: None
"""


def test_a_crash_a_wrong_answer_and_a_leak_each_fail_only_their_own_path(at_start):
    at_start(SABOTAGE)
    paths = ["profiler", "progress-monitor", "output-allocator", "cuda-graphs"]
    result = command("doctor", "--backend", "dry-run", *paths)
    assert [*shown(result).values()] == ["failed", "failed", "failed", "dry-run"]
    crash, wrong, leak, _ = (why for _, why in rows(result).values())
    assert crash == "it crashed (Segmentation fault)"
    assert wrong == "an answer differs from NumPy's"
    assert leak.startswith("ledger/leak")
    assert result.returncode == 1


def test_a_step_that_hangs_is_stopped(at_start):
    at_start("import signal, sys\nif 'survey' in sys.orig_argv: signal.pause()")
    result = command("doctor", "--timeout", 1)
    assert (result.returncode, "did not finish in 1 seconds" in result.stdout) == (2, True)


def test_only_calls_in_a_real_runs_log_are_proof(log):
    assert judge(RECORDED, Interface.GPU_ASYNC_ALLOCATOR)[0] == "proven"
    assert judge(RECORDED, Interface.PROFILER) == ("failed", "the log shows no calls to IProfiler")
    assert judge(log, Interface.PROFILER) == ("failed", "it left no log")
    log.write_text("".join(RECORDED.read_text().splitlines(keepends=True)[:-1]))
    assert judge(log, Interface.GPU_ASYNC_ALLOCATOR)[0] == "failed"


def test_an_unknown_path_is_refused_with_the_right_names():
    result = command("doctor", "allocator")
    assert (result.returncode, "asynchronous-allocator" in result.stderr) == (2, True)


@pytest.mark.parametrize("save", ["save_perceptron", "save_layered", "save_nonzero"])
def test_the_built_in_models_are_valid_and_are_written_without_onnx(tmp_path, save):
    program = f"""
import pathlib, sys
sys.modules["onnx"] = None
from {sample.__name__} import {save}
{save}(pathlib.Path(sys.argv[1]))"""
    assert python("-c", program, tmp_path / "model.onnx").returncode == 0
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
