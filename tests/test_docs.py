"""Runs every sample in the README and the docs.

A page's ``python`` blocks run in order, in one namespace, on the dry-run backend. So do the lines
of its ``sh`` blocks that call ``trt-async``, ``jq`` or ``duckdb``. A block that follows the
comment ``<!-- needs a GPU -->`` runs only where there is one. The tutorial runs as one script.
"""

import ast
import inspect
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest

import trt_async
from tests.support import python
from trt_async.backends import open_backend
from trt_async.models.sample import perceptron, save_perceptron

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
TUTORIAL = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r"^(<!-- needs a GPU -->\n)?```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language, gpu=False):
    found = BLOCK.findall(page.read_text())
    return [code for mark, kind, code in found if kind == language and bool(mark) == gpu]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith(("trt-async", "jq", "duckdb"))]


def pages(has):
    return pytest.mark.parametrize("page", [*filter(has, PAGES)], ids=lambda page: page.name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    async def record():
        async with trt_async.open_harness("run.jsonl", backend="dry-run") as harness:
            engine = await harness.load("model.onnx")
            for _ in range(100):
                await engine.infer({"x": np.ones((8, 256), np.float32)})

    monkeypatch.chdir(tmp_path)
    save_perceptron("model.onnx", rows=8)
    save_perceptron("dynamic.onnx")
    anyio.run(record)
    return tmp_path


async def execute(page, codes):
    namespace = {"__name__": "sample"}
    for code in codes:
        result = eval(compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(result):
            await result


@pages(lambda page: blocks(page, "python"))
def test_the_python_samples_run(page, folder, monkeypatch):
    dry_run = lambda name, device: open_backend("dry-run")  # noqa: E731
    monkeypatch.setattr("trt_async.runtime.harness.open_backend", dry_run)
    anyio.run(execute, page, blocks(page, "python"))


@pytest.mark.gpu
@pages(lambda page: blocks(page, "python", gpu=True))
def test_the_samples_that_need_a_gpu_run(page, folder):
    assert python("-m", "trt_async", "build", "model.onnx", "-o", "model.plan").returncode == 0
    anyio.run(execute, page, blocks(page, "python", gpu=True))


@pages(lambda page: "def test_" in "".join(blocks(page, "python")))
def test_the_samples_that_are_tests_pass(page, folder):
    tests = [code for code in blocks(page, "python") if "def test_" in code]
    (folder / "test_sample.py").write_text("\n".join(tests))
    result = python("-m", "pytest", "-p", "trt_async.testing.plugin", "test_sample.py")
    assert result.returncode == 0, result.stdout


def test_the_tutorial_runs_as_it_is_written(tmp_path):
    pytest.importorskip("httptools")
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = "".join(blocks(TUTORIAL, "sh")).replace("8000", str(free.getsockname()[1]))
    script = "trap 'kill $! 2>/dev/null || true' EXIT\n" + script
    options = {"env": os.environ | {"PATH": PATH, "no_proxy": "*"}, "cwd": tmp_path, "text": True}
    result = subprocess.run(["bash", "-ec", script], capture_output=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    [answer] = json.loads(re.search(r'{"model_name.*}', result.stdout)[0])["outputs"]
    np.testing.assert_allclose(answer["data"], perceptron(np.full(256, 0.5)), atol=1e-5)
    assert result.stdout.count("Verdict: passed, with no runtime proof") >= 3
    assert "<h1>Passed</h1>" in (tmp_path / "report.html").read_text()


@pages(lambda page: page != TUTORIAL and commands(page))
def test_the_commands_run(page, folder):
    for line in commands(page):
        if not shutil.which(line.split()[0], path=PATH):
            pytest.skip(f"needs {line.split()[0]}")
        result = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            env=os.environ | {"PATH": PATH},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"


@pages(lambda page: True)
def test_every_link_to_a_file_leads_to_one(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_source_file_that_the_architecture_names_exists():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    assert names
    assert [name for name in names if not any((ROOT / "trt_async").rglob(name))] == []


def test_ci_runs_the_readmes_test_command():
    _, tests = blocks(ROOT / "README.md", "sh")
    assert tests in (ROOT / ".ci" / "run").read_text()
