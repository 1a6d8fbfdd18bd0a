"""The options of ``trt-async serve``, as far as they can be seen with no server."""

import anyio
import pytest
from typer.testing import CliRunner

from trt_async import Error
from trt_async.cli import app
from trt_async.cli.served_devices import logs_for
from trt_async.cli.served_models import ModelFlags
from trt_async.models.shape_flags import ShapeFlags

pytest.importorskip("uvicorn")

from trt_async.serving import server
from trt_async.serving.frontends import processes


@pytest.fixture
def serve(monkeypatch):
    """It returns what the server would have been run with, once the models have loaded."""
    calls = []

    async def load(open_models):
        async with open_models():
            pass

    def run(open_models, *arguments):
        anyio.run(load, open_models)
        calls.append(arguments)

    def serve(line):
        arguments = ["serve", "--backend=dry-run", *line.split()]
        assert not CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code
        return calls[-1]

    monkeypatch.setattr(server, "run", run)
    return serve


def test_a_models_own_option_beats_the_one_for_every_model(double):
    shapes = ShapeFlags.parse(None, None, None, None, None)
    state = ["b=h:'h:1',c:d", "b=e:f"]
    given = ModelFlags(shapes, ["a=bf16", "fp16"], ["8", "b=2"], ["a=0"], state, ["b=m"], None)
    a, b = (spec.options for spec in given.specs([f"a={double}", f"b={double}"]))
    names = ("precision", "max_batch", "max_queue", "state", "mask")
    assert list(map(a.get, names)) == ["bf16", 8, 0, None, None]
    assert list(map(b.get, names)) == ["fp16", 2, None, {"h": "h:1", "c": "d", "e": "f"}, "m"]


def test_a_limit_on_the_error_is_for_one_model_or_for_all_that_are_converted(serve, double):
    shapes, unused = ShapeFlags.parse(None, None, None, None, None), [None] * 5
    given = ModelFlags(shapes, ["a=bf16", "b=fp16"], *unused, ["0.01", "a=0.5"])
    specs = given.specs([f"{name}={double}" for name in "abc"])
    assert [spec.options["max_error"] for spec in specs] == [0.5, 0.01, None]
    with pytest.raises(Error, match=r"model 'a'.*needs precision"):
        serve(f"a={double} b={double} --max-batch=2 --precision b=fp16 --max-error a=0.1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "either models"),
        ("model.onnx", "NAME=FILE"),
        ("a=1.onnx a=2.onnx", "two models"),
        ("a/b=1.onnx", "part of a URL"),
        ("a=1.onnx --log-total-bytes=1000", r"at least twice --log-max-bytes \(104857600\)"),
        ("a=1.onnx --max-batch b=2", "--max-batch names the model 'b'"),
        ("a=1.onnx --max-batch 0", "model 'a': --max-batch is a whole number from 1 up"),
        ("a=1.onnx --max-queue a=1 --max-queue a=2", "model 'a': --max-queue is given as each"),
        ("a=1.onnx --state a=h", "model 'a': --state is spelt input:output"),
        ("a=1.onnx --state h:i,h:j", "gives 'h' twice"),
        ("a=1.onnx --precision a=int8", "model 'a': the precision"),
        ("a=1.onnx --fp16 --max-error b=1", "--max-error names the model 'b'"),
        ("a=1.onnx --fp16 --max-error small", "model 'a': --max-error is a number"),
        ("--model-repository . --max-error 1", "--max-error cannot go with --model-repository"),
        ("a=1.onnx --device 0,", "--device is a GPU's number"),
        ("a=1.onnx --model-repository .", "either models"),
        ("a=1.onnx --model-control-mode poll", "needs --model-repository"),
        ("a=1.onnx --no-grpc --grpc-port 0", "cannot go with --no-grpc"),
        ("--model-repository . --max-batch 2", "--max-batch cannot go with --model-repository"),
        ("--model-repository . --load-model a", "needs --model-control-mode explicit"),
        ("--model-repository . --repository-poll-secs 1", "needs --model-control-mode poll"),
    ],
)
def test_an_unusable_option_is_refused_with_its_cause(serve, line, cause):
    with pytest.raises(Error, match=cause):
        serve(line)


def test_grpc_is_on_by_default_only_with_a_repository(serve, double, tmp_path):
    pytest.importorskip("grpc")
    (empty := tmp_path / "repository").mkdir()
    assert serve(f"a={double} --max-batch=2")[:2] == ("127.0.0.1", (8000, None, None))
    assert serve(f"--model-repository={empty}")[1] == (8000, 8001, None)
    line = f"--model-repository={empty} --no-grpc --http-address=::1 --http-port=0"
    assert serve(line)[:2] == ("::1", (0, None, None))


def test_devices_share_a_log_that_does_not_rotate_and_the_total_of_one_that_does(log):
    assert logs_for(2, log, 0, 0) == [log, log]
    first, second = logs_for(2, log, 10, 100)
    assert (first.path, second.path.name) == (log, "run.jsonl.replica1")
    assert first.total_bytes == second.total_bytes == 50


@pytest.mark.parametrize(("cores", "workers"), [(1, 1), (2, 1), (16, 8), (192, 16)])
def test_the_default_workers_leave_cores_for_the_engine(monkeypatch, cores, workers):
    monkeypatch.setattr(processes, "usable_cores", lambda: cores)
    assert processes.default_workers() == workers


@pytest.mark.parametrize(("quota", "cores"), [("max", 64), ("250000", 3), ("9000000", 64)])
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    assert processes.usable_cores(tmp_path) == cores
