"""``serve --check``."""

import re

import pytest
from typer.testing import CliRunner

from tests.serving.repository.support import PLAIN, parameters, write
from tests.support import python
from trt_async.cli import app

pytest.importorskip("httptools")
pytest.importorskip("tritonclient.grpc")

BROKEN = {
    "backend 'tensorflow' is refused": 'backend: "tensorflow"',
    "there is no input 'z'": PLAIN.replace('"x"', '"z"'),
    "there is no output 'z'": PLAIN.replace('"y"', '"z"'),
    "lanes must be at least 1": parameters({"lanes": "0"}),
    "Did you mean 'lanes'": parameters({"lames": "1"}),
    "mask names an input of a model with state": parameters({"mask": "x"}),
}


def check(*arguments):
    result = CliRunner().invoke(
        app, ["serve", "--check", *map(str, arguments)], catch_exceptions=False
    )
    return result.exit_code, result.stdout


def test_it_lists_every_problem(tmp_path):
    first, second = write(tmp_path / "first").path, write(tmp_path / "second").path
    for number, config in enumerate(BROKEN.values()):
        (write(tmp_path / "draft", config).path / "m").rename(second / f"m{number}")
    (write(tmp_path / "draft").path / "m").rename(first / "[red]good")
    flags = [f"--model-repository={path}" for path in (first, tmp_path / "none", second)]
    flags += ["--model-control-mode=explicit", "--load-model=gone", "--plugin=none.so"]
    status, said = check(*flags, "--api-key-file=none", "--tls-key=none")
    causes = ["--tls-cert and --tls-key", "--api-key-file", "none.so", "cannot list", "is in both"]
    causes += [*BROKEN, "has no model 'gone'"]
    problems = re.findall("^error: (.*)", said, re.MULTILINE)
    for cause, problem in zip(causes, problems, strict=True):
        assert cause in problem
    assert "ok: model '[red]good', version 1" in said
    assert (status, f"Found {len(causes)} problems" in said) == (2, True)


def test_it_checks_models_that_are_given_by_name(double):
    status, said = check(f"a={double}", f"b={double}", "c=none.onnx", "--max-batch=a=2")
    a, b, c, _ = said.splitlines()
    assert (status, a) == (2, "ok: model 'a', version 1")
    assert re.match("error: model 'b'.* range", b)
    assert re.match("error: model 'c': cannot read", c)


BARE = """
import socket, sys
from trt_async import Harness, cli
def forbidden(*arguments):
    sys.exit("it was not to be done")
socket.socket.bind = Harness.__init__ = forbidden
sys.modules.update(dict.fromkeys(["cuda", "onnx", "onnxruntime", "tensorrt", "tensorrt_rtx"]))
cli.main()
"""


def test_it_needs_no_gpu_binds_no_port_and_runs_no_code(tmp_path, log):
    source = write(tmp_path / "models", PLAIN, files={"1/model.py": "raise SystemExit(9)"})
    (plugin := tmp_path / "plugin.so").write_text("This is no library.")
    flags = ["--model-repository", source.path, "--plugin", plugin, "--log", log]
    result = python("-c", BARE, "serve", "--check", *flags)
    assert (result.returncode, result.stderr, log.exists()) == (0, "", False)
    assert "Found no problems" in result.stdout
