"""The options of ``trt-async serve``, as far as they can be seen with no server."""

import fnmatch
import re
from unittest import mock

import anyio
import pytest
import typer
from typer.testing import CliRunner

from trt_async import Error
from trt_async.cli import app, served_devices, triton_flags
from trt_async.cli.served_devices import logs_for
from trt_async.cli.served_models import ModelFlags
from trt_async.models.shape_flags import ShapeFlags

pytest.importorskip("httptools")

from trt_async.serving import server
from trt_async.serving.frontends import processes


@pytest.fixture
def serve(monkeypatch):
    """It returns what the server would have been run with, once the models have loaded."""
    calls = []

    async def load(open_models):
        async with open_models() as models, models.running():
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
        ("a=1.onnx --lengths b={}", "--lengths names the model 'b'"),
        ("a=1.onnx --lengths 32,64", "model 'a': --lengths: length buckets are JSON"),
        ("a=1.onnx --port 1 --metrics-port 1", "a port of their own"),
        ("a=1.onnx --port 1 --http-port 2", "--port or --http-port is given twice"),
        ("a=1.onnx --no-grpc --allow-grpc=true", "--allow-grpc=true cannot go with --no-grpc"),
        ("a=1.onnx --allow-http=false", "HTTP is always served"),
        ("a=1.onnx --exit-on-error=false", "--exit-on-error=false needs --model-repository"),
        ("a=1.onnx --strict-model-config=true", "needs --model-repository"),
        ("--strict-model-config=0 --disable-auto-complete-config", "cannot go with --strict"),
        (
            "--grpc-server-cert=a.pem",
            "Triton's --grpc-server-cert is not supported. Use --tls-cert",
        ),
        ("--http-thread-count 8", "--http-thread-count is not supported. Use --workers"),
        ("--trace-config=level=OFF", "--trace-config is not supported. Use OpenTelemetry"),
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


@pytest.mark.parametrize(
    ("flags", "ports"),
    [
        ("--allow-http=true --allow-grpc=true --allow-metrics=true", (8000, 8001, 8002)),
        ("--allow-grpc ON --grpc-port=0 --allow-metrics 1 --metrics-port=9", (8000, 0, 9)),
        (
            "--allow-grpc=false --grpc-port=1 --allow-metrics=off --metrics-port=2",
            (8000, None, None),
        ),
    ],
)
def test_tritons_switches_open_and_close_ports(serve, double, flags, ports):
    pytest.importorskip("grpc")
    assert serve(f"a={double} --max-batch=2 {flags}")[1] == ports


def test_sizes_and_tritons_names_reach_the_server_and_the_harness(serve, double, monkeypatch):
    opened = mock.Mock(wraps=served_devices.open_harness)
    monkeypatch.setattr(served_devices, "open_harness", opened)
    flags = "--budget=1.5GiB --max-body=2MB --exit-timeout-secs=7 --memory-limit=8Gi"
    settings = serve(f"a={double} --max-batch=2 {flags} --pinned-memory-pool-byte-size=64MiB")[3]
    assert (settings.budget, settings.max_body, settings.drain) == (3 << 29, 2_000_000, 7)
    limits = opened.call_args.kwargs
    assert (limits["memory_limit"], limits["pinned_limit"]) == (8 << 30, 64 << 20)


def test_options_come_from_the_environment_unless_they_are_flags(serve, double, monkeypatch):
    given = {
        "PORT": "9000",
        "BUDGET": "2GiB",
        "HOST": "::1",
        "AXES": "n:1,2,4",
        "ALLOW_METRICS": "1",
    }
    for name, value in given.items():
        monkeypatch.setenv(f"TRT_ASYNC_SERVE_{name}", value)
    # Kubernetes sets this for a Service that is named trt-async.
    monkeypatch.setenv("TRT_ASYNC_PORT", "tcp://127.0.0.1:8000")
    host, ports, _, settings, _ = serve(f"a={double} --host=127.0.0.1")
    assert (host, ports, settings.budget) == ("127.0.0.1", (9000, None, 8002), 2 << 30)


def test_the_events_are_printed_by_level_and_as_text(capsys):
    for verbosity in (1, 2):
        logger = served_devices.logger_for(verbosity)
        logger.debug("trt.fine", verbosity=verbosity)
        logger.info("trt.coarse", name="\x1b[2J")
    lines = [line.split(" ", 1)[1] for line in capsys.readouterr().err.splitlines()]
    coarse = r"level='info' event='trt.coarse' name='\x1b[2J'"
    assert lines == [coarse, "level='debug' event='trt.fine' verbosity=2", coarse]


def test_no_flag_of_ours_is_refused_as_tritons():
    command = typer.main.get_command(app).commands["serve"]
    ours = [name.lstrip("-") for each in command.params for name in each.opts]
    refused = " ".join(triton_flags._INSTEAD).split()
    assert [pattern for pattern in refused if fnmatch.filter(ours, pattern)] == []
    advised = re.findall(r"(?<!report )--([\w-]+)", " ".join(triton_flags._INSTEAD.values()))
    assert set(advised) <= set(ours)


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
