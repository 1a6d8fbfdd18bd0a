"""``demo``, ``run`` and ``build``, as a user meets them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trt_async
from tests.conftest import no_gpu
from tests.models import save
from tests.support import command

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_demo_says_which_backend_it_uses_and_passes(log, monkeypatch, gpu):
    if not gpu and not no_gpu():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = command("demo", "--log", log)
    assert result.returncode == 0, result.stderr
    assert ("Using TensorRT" if gpu else "Using the dry-run backend") in result.stdout
    report = trt_async.check(log)
    assert (report.verdict, report.runtime_proof) == ("passed", gpu)


def test_run_prints_figures_and_verdicts(backend, double, log):
    options = ["--shapes=x:2x4", "--callers=8", "--max-batch=8", "--requests=50", "--log", log]
    result = command("run", double, "--backend", backend, *options)
    assert result.returncode == 0, result.stderr
    for word in ("Latency", "Throughput", "Memory", "Verdict: passed"):
        assert word in result.stdout
    assert trt_async.check(log).runs[0].inferences == 50


def test_run_names_the_first_bad_tensor_and_markup_stays_text(tmp_path):
    text = 'bad (float[4] x) => (float[4] y) { "[red]root" = Sqrt(x) y = Neg("[red]root") }'
    np.savez(tmp_path / "inputs.npz", x=np.array([1, -1, -2, 4], np.float32))
    options = ["--debug", "--inputs", tmp_path / "inputs.npz", "--backend=dry-run"]
    output = " ".join(command("run", save(tmp_path, text), *options).stdout.split())
    assert "first bad tensor is '[red]root' (float32[4]), written by Sqrt_0: 2 NaN" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--minShapes"),
        (["--shapes=x:big"], "a shape is spelt name:1x3x224x224, got 'x:big'"),
        (["--optShapes=x:2x4", "--shapes=x:3x4"], "has the shape (3, 4)"),
        (["--shapes=x:1x4", "--inputs=nope.npz"], "cannot read nope.npz"),
    ],
)
def test_an_unusable_call_exits_2_with_a_message(double, arguments, message):
    result = command("run", double, "--backend=dry-run", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert "Traceback" not in result.stderr


def test_build_writes_a_plan_and_a_failure_leaves_the_old_one(double, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    plan = tmp_path / "out" / "double.plan"
    plan.parent.mkdir()
    assert command("build", double, "-o", plan, "--optShapes=x:2x4").returncode == 0
    plan.write_bytes(old := plan.read_bytes()[:100])
    assert command("build", double, "-o", plan, "--optShapes=x:2x4").returncode == 0
    built = plan.read_bytes()
    assert len(built) > len(old)
    assert built[1:4] == b"trt"
    assert command("build", double, "-o", plan).returncode == 2
    assert (plan.read_bytes(), list(plan.parent.iterdir())) == (built, [plan])


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_the_demo_runs(tmp_path, log, source):
    def run(*arguments):
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("uv", "build", "--wheel", "--out-dir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    run("uv", "venv", "--python", sys.executable, "env")
    install, program = ("uv", "pip", "install", "--python", "env"), "env/bin/trt-async"

    run(*install, f"trt-async @ {url}")  # The base install is enough to analyse a log.
    assert "with runtime proof" in run(program, "check", ROOT / "tests/data/resnet50-h100.jsonl")
    run(*install, f"trt-async[dry-run] @ {url}")
    assert "Verdict: passed" in run(program, "demo", "--log", log)
    assert "Verdict: passed" in run(program, "check", log)


def test_run_checks_a_batched_model_on_the_example_that_it_is_given(tmp_path):
    text = "look (int64[n] i) => (float[n] y) { j = Sub(i, offset)  y = Gather(table, j) }"
    model = save(tmp_path, text, table=np.arange(10, dtype="f"), offset=np.array(1000))
    np.savez(tmp_path / "real.npz", i=[1001, 1005])
    line = ["run", model, "--backend", "dry-run", "--max-batch", 4, "--requests", 5]
    refused = command(*line)
    assert (refused.returncode, "--example" in refused.stderr) == (2, True)
    assert command(*line, "--example", tmp_path / "real.npz").returncode == 0


def test_build_checks_a_lower_precision_and_refuses_one_that_overflows(tmp_path):
    text = "square (float[1, 4] x) => (float[1, 4] y) { y = Mul(x, x) }"
    model, plan = save(tmp_path, text), tmp_path / "model.plan"
    np.savez(large := tmp_path / "large.npz", x=np.full((1, 4), 1000, "f"))
    refused = command("build", model, "-o", plan, "--fp16", "--example", large)
    assert (refused.returncode, "Mul" in refused.stderr, plan.exists()) == (2, True, False)
    built = command("build", model, "-o", plan, "--bf16", "--example", large)
    assert "Output 'y' has a relative error of 0.000" in built.stdout
    assert plan.stat().st_size
