"""The flags that ``build``, ``run`` and ``serve`` share."""

import json
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import anyio
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import trt_async
from tests.models import rows, save
from tests.support import command
from trt_async import InvalidInput, InvalidModel
from trt_async._sizes import parse_size
from trt_async.cli import app, build, run, workload
from trt_async.cli.arrays import read_arrays
from trt_async.models.shape_flags import ShapeFlags
from trt_async.serving import server

CACHES = """caches (float[n, t] "past.0", float[n, t] "past.1", float[1] gain, float shift)
    => (float[n, t] y) { a = Add("past.0", "past.1")  b = Mul(a, gain)  y = Add(b, shift) }"""
LOOKUP = "lookup (int64[n] i) => (float[n] y) { j = Sub(i, offset)  y = Gather(table, j) }"
TABLE = {"table": np.arange(10, dtype="f"), "offset": np.array(1000)}


def parse(used=None, low=None, best=None, high=None, axes=None):
    return ShapeFlags.parse(*(flag and flag.split() for flag in (used, low, best, high, axes)))


def test_shapes_are_spelt_as_in_trtexec():
    found = parse("'input:0':1x3,b:scalar c: b:scalar").used
    assert found == {"input:0": (1, 3), "b": (), "c": ()}


def test_axes_are_spelt_much_as_shapes_are():
    found = parse(axes="length:1,64,512 a:0:2,8,'b+1':4").axes
    assert found == {"length": (1, 64, 512), "a:0": (2, 8, 8), "b+1": (4, 4, 4)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"used": "x:2"}, (2, 2, 2)),
        ({"low": "x:1"}, (1, 1, 1)),
        ({"best": "x:2"}, (2, 2, 2)),
        ({"high": "x:8"}, (8, 8, 8)),
        ({"low": "x:1", "high": "x:8"}, (1, 8, 8)),
        ({"low": "x:1", "best": "x:2"}, (1, 2, 2)),
        ({"best": "x:2", "high": "x:8"}, (2, 2, 8)),
        ({"low": "x:1", "high": "x:8", "used": "x:3"}, (1, 3, 8)),
        ({"low": "x:1", "best": "x:2", "high": "x:8", "used": "*:3"}, (1, 2, 8)),
        ({"low": "*:1", "best": "x:2", "high": "*:9 x*:8"}, (1, 2, 8)),
    ],
)
def test_a_missing_bound_is_filled_in_as_trtexec_does(flags, expected):
    assert parse(**flags).ranges({"x": (-1,)}, None)["x"] == tuple((size,) for size in expected)


def test_shapes_alone_leaves_room_for_a_batch_but_not_in_a_setting_or_a_plan():
    flags = parse("x:2x4,t:1")
    found = flags.ranges({"x": (-1, 4), "t": (1,)}, 8)
    assert found == {"x": ((2, 4), (2, 4), (8, 4)), "t": ((1,), (1,), (1,))}
    assert flags.ranges(None, 8) == {}


def test_an_entry_for_one_model_beats_one_for_all():
    flags = parse(best="a=x:1 x:2", axes="t:3 b=t:4")
    first, second = (flags.for_model(name, "ab") for name in "ab")
    assert (first.best, first.axes) == ({"x": (1,)}, {"t": (3, 3, 3)})
    assert (second.best, second.axes) == ({"x": (2,)}, {"t": (4, 4, 4)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"best": "x:1 x:2"}, r"--optShapes gives 'x' twice: \(1,\) and \(2,\)"),
        ({"axes": "t:1 t:2"}, "--axes gives 't' twice"),
        ({"axes": "t"}, "an axis is spelt"),
        ({"axes": "t:1x2x3"}, "an axis is spelt"),
        ({"axes": "t:1,2,3,4"}, "an axis is spelt"),
        ({"axes": "t:1,2,big"}, "an axis is spelt"),
    ],
)
def test_a_flag_that_cannot_be_used_is_named(flags, message):
    with pytest.raises(InvalidInput, match=message):
        parse(**flags)


def test_inputs_come_from_npy_and_npz_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", 1)
    np.save("at 10:30.npy", 2)
    np.savez("rest.npz", c=3)
    assert read_arrays(["a.npy"], ["x"]) == {"x": 1}
    texts, names = ["a.npy", "b:0:at 10:30.npy", "rest.npz"], ["a", "b:0", "c"]
    assert read_arrays(texts, names) == {"a": 1, "b:0": 2, "c": 3}
    for texts, message in (
        (["at 10:30.npy"], r"is for \['at 10:30'\], but the inputs are .* name:file.npy"),
        (["rest.npz", "c:a.npy"], r"gives \['c'\] a second time"),
        (["c:rest.npz"], "names its own arrays"),
    ):
        with pytest.raises(InvalidInput, match=message):
            read_arrays(texts, names)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def engines(monkeypatch):
    """Each engine that a command loads. A server gets as far as loading and warming."""
    loaded, load = [], workload.load

    async def record(harness, model, **options):
        loaded.append((await load(harness, model, **options), options))
        return loaded[-1][0]

    def only_load(open_models, *arguments):
        async def main():
            async with open_models() as models, models.running():
                pass

        anyio.run(main)

    monkeypatch.setattr(workload, "load", record)
    monkeypatch.setattr(server, "run", only_load)
    return loaded


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--shapes=past.*:2x3", ((2, 3), (2, 3), (2, 3))),
        ("--shapes=past.0:2x3 --shapes=past.1:2x3,gain:1 --max-batch=4", ((2, 3), (2, 3), (4, 3))),
        ("--minShapes=past.*:1x1 --maxShapes=past.*:2x3", ((1, 1), (2, 3), (2, 3))),
        ("--axes n:1,2,3 --axes t:4,5,6", ((1, 4), (2, 5), (3, 6))),
        ("--axes t:4,5,6 --max-batch=4", ((1, 4), (4, 5), (4, 6))),
    ],
)
def test_every_command_takes_the_same_ranges(tmp_path, engines, flags, expected):
    path = save(tmp_path, CACHES, "model.ONNX")
    assert not invoke("run", path, "--backend=dry-run", "--requests=2", *flags.split()).exit_code
    assert not invoke("serve", f"m={path}", "--backend=dry-run", *flags.split()).exit_code
    assert [engine.profiles[0]["past.1"] for engine, _ in engines] == [expected] * 2
    pytest.importorskip("tensorrt_rtx")
    assert not invoke("build", path, "-o", tmp_path / "model.plan", *flags.split()).exit_code


def test_shapes_beside_axes_chooses_what_is_run_or_warmed(tmp_path, engines):
    path, flags = save(tmp_path, CACHES), ["--axes=n:1,2,3,t:4,5,6", "--shapes=past.*:3x7"]
    for arguments in (["run", path], ["serve", f"m={path}"]):
        with pytest.raises(InvalidInput, match=r"has the shape \(3, 7\), expected \(1, 4\) to"):
            invoke(*arguments, "--backend=dry-run", *flags)


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("", None), ("--fp16", "fp16"), ("--bf16", "bf16"), ("--precision=fp16 --fp16", "fp16")],
)
def test_every_command_passes_the_precision_on(double, engines, monkeypatch, flags, precision):
    built, flags = [], ["--max-batch=2", *flags.split()]
    monkeypatch.setattr(build, "build_file", lambda _, options, emit: built.append(options) or b"")
    invoke("build", double, "-o", double.with_suffix(".plan"), *flags)
    invoke("run", double, "--backend=dry-run", "--requests=1", *flags)
    invoke("serve", f"m={double}", "--backend=dry-run", *flags)
    passed = [built[0].precision, *(options["precision"] for _, options in engines)]
    assert passed == [precision] * 3


@pytest.mark.parametrize("name", ["build", "run", "serve"])
def test_every_command_limits_the_error_of_a_conversion(double, engines, monkeypatch, name):
    monkeypatch.setattr(build, "build_file", lambda *arguments: b"")
    line = {
        "build": ["build", double, "-o", double.with_suffix(".plan"), "--max-batch=2"],
        "run": ["run", double, "--backend=dry-run", "--requests=1", "--max-batch=2"],
        "serve": ["serve", f"m={double}", "--backend=dry-run", "--max-batch=2"],
    }[name]
    assert not invoke(*line, "--fp16", "--max-error=0.001").exit_code
    with pytest.raises(InvalidModel, match="max_error is 1e-06"):
        invoke(*line, "--fp16", "--max-error=1e-6")
    with pytest.raises(InvalidInput, match="must be above 0"):
        invoke(*line, "--fp16", "--max-error=0")
    with pytest.raises(InvalidInput, match=r"max.error.*(precision|--fp16)"):
        invoke(*line, "--max-error=0.1")


def test_every_command_takes_fp16_for_a_file_that_has_it(tmp_path, engines):
    pytest.importorskip("tensorrt_rtx")
    half = save(tmp_path, "half (float16[1, 2] x) => (float16[1, 2] y) { y = Add(x, x) }")
    built = invoke("build", half, "-o", plan := tmp_path / "half.plan", "--fp16")
    ran = invoke("run", half, "--backend=dry-run", "--requests=1", "--fp16")
    served = invoke("serve", f"m={half}", "--backend=dry-run", "--fp16")
    assert [each.exit_code for each in (built, ran, served)] == [0, 0, 0]
    assert (plan.read_bytes()[1:4], len(engines)) == (b"trt", 2)


def test_run_and_serve_take_length_buckets(tmp_path, engines):
    path = save(tmp_path, "relu (float[n, t] x) => (float[n, t] y) { y = Relu(x) }")
    flags = ["--backend=dry-run", "--axes=t:1,4,8", "--max-batch=2"]
    text = '{"axis": 1, "sizes": [4, 8], "fill": {"x": 0}}'
    assert not invoke("run", path, *flags, "--requests=1", "--lengths", text).exit_code
    assert not invoke("serve", f"a={path}", f"b={path}", *flags, f"--lengths=b={text}").exit_code
    buckets = trt_async.LengthBuckets(1, [4, 8], {"x": 0})
    assert [options["lengths"] for _, options in engines] == [buckets, None, buckets]


def test_run_limits_its_pinned_memory(double, monkeypatch):
    opened = mock.Mock(wraps=run.open_harness)
    monkeypatch.setattr(run, "open_harness", opened)
    flags = ["--backend=dry-run", "--max-batch=2", "--requests=1", "--pinned-limit=32MiB"]
    assert not invoke("run", double, *flags).exit_code
    assert opened.call_args.kwargs["pinned_limit"] == 32 << 20


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("12B", 12),
        ("8GiB", 8 << 30),
        ("8Gi", 8 << 30),
        ("1.5 kb", 1500),
        ("2T", 2 * 10**12),
    ],
)
def test_a_size_may_have_a_unit(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "GiB", "-1", "1.5", "8iB", "1e9", "\u0668", "9999999999TiB", "0"]
)
def test_a_bad_size_is_refused_with_its_flag(double, text):
    result = invoke("run", double, f"--memory-limit={text}")
    assert (result.exit_code, "'--memory-limit'" in result.output) == (2, True)


COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_drops_a_flag_that_is_given_twice(name):
    single = [p for p in COMMANDS[name].params if p.opts[0].startswith("-") and not p.multiple]
    for option in single:
        flag = option.opts[0]
        if option.secondary_opts:
            with pytest.raises(InvalidInput, match=f"{flag} cannot go with --no-"):
                invoke(name, flag, *option.secondary_opts)
        elif not option.is_flag:
            with pytest.raises(InvalidInput, match=f"{flag} .*is given twice"):
                invoke(name, flag, 1, option.opts[-1], 2)
    assert single


@pytest.mark.parametrize("name", ["build", "run", "serve"])
def test_each_variable_of_the_environment_is_named_after_its_flag(name):
    for option in COMMANDS[name].params:
        if option.opts[0].startswith("-"):
            spelt = {re.sub("(?=[A-Z])|-", "_", flag[2:]).lower() for flag in option.opts}
            assert option.name in spelt


@pytest.mark.parametrize("into", ["a pipe", "a file", "a socket"])
def test_a_log_on_standard_output_has_it_to_itself(double, tmp_path, into):
    line = [sys.executable, "-m", "trt_async", "run", double, "--backend=dry-run", "--log", "-"]
    line += ["--max-batch=2", "--requests=1"]
    if into == "a file":
        theirs, ours = (log := tmp_path / "out").open("wb"), log.open("rb")
    else:
        ends = os.pipe() if into == "a pipe" else [end.detach() for end in socket.socketpair()]
        ours, theirs = open(ends[0], "rb"), open(ends[1], "wb")  # noqa: SIM115
    with ours, subprocess.Popen(line, stdout=theirs, stderr=subprocess.PIPE, cwd=tmp_path) as child:
        theirs.close()
        early = ours.read()
        assert b"Verdict: passed" in child.communicate()[1]
        events = [json.loads(line)["event"] for line in (early + ours.read()).splitlines()]
    assert (events[0], events[-1]) == ("trt.run.started", "trt.run.ended")
    assert not (tmp_path / "-").exists()


def test_a_build_is_given_its_workspace(double, monkeypatch):
    built = []
    monkeypatch.setattr(build, "build_file", lambda _, options, emit: built.append(options) or b"")
    invoke("build", double, "-o", double.with_suffix(".plan"), "--max-workspace=4KiB")
    assert built[0].max_workspace == 4096


@pytest.mark.parametrize("flags", ["--fp16 --bf16", "--precision=bf16 --fp16", "--precision=int8"])
def test_there_is_one_precision(double, flags):
    with pytest.raises(InvalidInput, match="the precision is either fp16 or bf16"):
        invoke("run", double, *flags.split())


@pytest.mark.parametrize("flags", [["--max-batch=4"], ["--shapes=i:9"]])
def test_a_model_that_cannot_take_made_up_inputs_asks_for_real_ones(tmp_path, flags):
    np.save(tmp_path / "real.npy", np.arange(1000, 1009))
    line = ["run", save(tmp_path, LOOKUP, **TABLE), "--backend=dry-run", "--requests=3", *flags]
    refused = command(*line)
    assert (refused.returncode, "--inputs" in refused.stderr) == (2, True), refused.stderr
    assert not invoke(*line, "--inputs", tmp_path / "real.npy").exit_code


def test_a_server_is_checked_and_warmed_on_real_inputs(tmp_path, engines):
    np.save(tmp_path / "real.npy", [1001, 1005])
    line = ["serve", f"m={save(tmp_path, LOOKUP, **TABLE)}", "--backend=dry-run"]
    with pytest.raises(trt_async.InferenceError, match="--inputs"):
        invoke(*line, "--shapes=i:2")
    assert not invoke(*line, "--max-batch=4", f"--inputs=m={tmp_path / 'real.npy'}").exit_code


def test_inputs_give_a_range_where_nothing_else_does(double, tmp_path, engines):
    np.save(tmp_path / "real.npy", rows(3))
    line = ["run", double, "--backend=dry-run", "--requests=1", "--inputs", tmp_path / "real.npy"]
    assert not invoke(*line).exit_code
    assert engines[0][0].profiles == ({"x": ((3, 4), (3, 4), (3, 4))},)
    with pytest.raises(InvalidInput, match=r"\(3, 4\) in --inputs, but \(2, 4\) in --shapes"):
        invoke(*line, "--minShapes=x:1x4", "--maxShapes=x:4x4", "--shapes=x:2x4")


@pytest.mark.gpu
def test_a_batching_plan_takes_an_npy_file(double, tmp_path):
    plan = tmp_path / "double.plan"
    np.save(tmp_path / "real.npy", rows(3))
    assert command("build", double, "-o", plan, "--max-batch=4").returncode == 0
    done = command("run", plan, "--max-batch=4", "--requests=5", "--inputs", tmp_path / "real.npy")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["run", "serve"])
def test_the_audit_is_on_unless_a_flag_turns_it_off(double, engines, name):
    line = ["run", double, "--requests=1"] if name == "run" else ["serve", f"m={double}"]
    for flags in ([], ["--no-audit"]):
        assert not invoke(*line, "--backend=dry-run", "--max-batch=2", *flags).exit_code
    assert [engine._options.is_audited for engine, _ in engines] == [True, False]
