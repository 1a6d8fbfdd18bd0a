"""``trt-async run`` with a file of many rows, and ``--save``."""

import io
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from rich.console import Console
from typer.testing import CliRunner

import trt_async
from tests.models import DOUBLE, rows, save
from tests.support import command
from trt_async import InvalidInput
from trt_async.cli import app, progress
from trt_async.cli.archive import saving
from trt_async.cli.arrays import read_arrays

LARGE = 600_000  # Rows, which are enough for an array to be mapped.


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(model, flags):
    line = ["run", str(model), "--backend=dry-run", *flags.split()]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def saved(path="out.npz"):
    with np.load(path) as file:
        return dict(file)


def test_more_rows_than_the_queue_holds_are_answered_in_order(backend, double, log):
    np.save("x.npy", x := rows(10_001))
    flags = ["--max-batch=2", "--inputs=x.npy", "--save=out.npz", "--log", log]
    result = command("run", double, "--backend", backend, *flags)
    assert result.returncode == 0, result.stderr
    assert "10,001 in requests of 2" in result.stdout
    assert list(saved()) == ["y"]
    np.testing.assert_array_equal(saved()["y"], 2 * x, strict=True)
    assert trt_async.check(log).verdict == "passed"


@pytest.mark.parametrize(
    ("first_axis", "flags", "step"),
    [
        ("n", "--max-batch=8", 8),
        ("n", "--minShapes=x:1x4 --maxShapes=*:6x4", 6),
        ("n", "--axes=n:1,2,7", 7),
        ("n", "--axes=n:1,2,7 --max-batch=3", 3),
        ("1", "", 1),
        ("5", "", 5),
    ],
)
def test_a_request_has_as_many_rows_as_the_model_runs(tmp_path, first_axis, flags, step):
    np.savez_compressed("in.npz", x=(x := rows(20)))
    model = save(tmp_path, DOUBLE.replace("[n,", f"[{first_axis},"))
    assert f"20 in requests of {step} " in run(model, f"--inputs=in.npz --save=out.npz {flags}")
    np.testing.assert_array_equal(saved()["y"], 2 * x)


def test_a_file_is_sent_once_unless_it_fits_or_is_to_be_timed(double):
    np.save("x.npy", rows(20))
    assert "20 in requests of 8" in run(double, "--inputs=x.npy --max-batch=8")
    assert "3 from 1 callers" in run(double, "--inputs=x.npy --max-batch=8 --requests=3")
    assert "200 from 1 callers" in run(double, "--inputs=x.npy --max-batch=20")


def test_it_says_when_rows_share_a_request_unchecked(tmp_path):
    np.save("x.npy", rows(20))
    warning, model = "nothing has checked", save(tmp_path, DOUBLE)
    assert warning in run(model, "--inputs=x.npy --axes=n:1,8")
    assert warning not in run(model, "--inputs=x.npy --max-batch=8")
    assert warning not in run(model, "--inputs=x.npy --axes=n:1")


def test_an_input_with_no_rows_goes_whole_with_every_request(tmp_path):
    text = """(float[n, 4] x, float[4] gain) => (float[n, 4] "/a/y", int64[n] best) {
        "/a/y" = Mul(x, gain)  best = ArgMax<axis = 1, keepdims = 0>(x) }"""
    np.savez("in.npz", x=(x := rows(11)), gain=(gain := np.arange(4, dtype="f")))
    run(save(tmp_path, text), "--inputs=in.npz --axes=n:1,3 --save=out.npz")
    np.testing.assert_array_equal(saved()["/a/y"], x * gain, strict=True)
    np.testing.assert_array_equal(saved()["best"], x.argmax(1), strict=True)


def test_the_outputs_of_one_request_are_saved_whatever_their_shapes(tmp_path):
    text = """(float[n, 4] x) => (float total, float[4, n] turned) {
        total = ReduceMax<keepdims = 0>(x)  turned = Transpose(x) }"""
    np.save("x.npy", x := rows(9))
    assert "for one request" in run(save(tmp_path, text), "--inputs=x.npy --save=out.npz")
    np.testing.assert_array_equal(saved()["total"], x.max(), strict=True)
    np.testing.assert_array_equal(saved()["turned"], x.T, strict=True)


def test_bf16_is_saved_as_fp32_and_an_empty_output_keeps_its_shape(tmp_path):
    with saving(tmp_path / "out.npz") as archive:
        archive.add({"y": np.array([1.5, -3], ml_dtypes.bfloat16), "none": rows(0)}, None)
    np.testing.assert_array_equal(saved()["y"], np.array([1.5, -3], "f"), strict=True)
    assert saved()["none"].shape == (0, 4)


SUM = "(float[n, 4] x, float[n, 4] z) => (float[n, 4] y) { y = Add(x, z) }"
TURN = "(float[n, 4] x) => (float[4, n] y) { y = Transpose(x) }"
SQUARE = "(float[n, 4] x) => (float[n, n] y) { t = Transpose(x)  y = MatMul(x, t) }"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (DOUBLE.replace("[n,", "[8,"), "", "cannot take the last 4. Give a multiple of 8"),
        (SUM, "--max-batch=8", r"needs every input in --inputs, which lacks \['z'\]"),
        (SUM, "--max-batch=8 --inputs=z.npy", "same number of rows, .* {'x': 20, 'z': 19}"),
        (TURN, "--axes=n:1,8", r"rows 0 to 7: .* output 'y' has the shape \(4, 8\) for 8 rows"),
        (SQUARE, "--axes=n:1,8", r"rows 16 to 19: .* rows of \(8,\) and then of \(4,\)"),
        (DOUBLE, "--requests=2", "leave out --requests"),
        (DOUBLE, "--debug", "leave out .*--debug"),
        (DOUBLE, "--save=out.npy", "writes an .npz file"),
        (DOUBLE, "--save=nowhere/out.npz", "cannot write"),
        (DOUBLE, "--log=out.npz", "named twice"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_leaves_no_file(tmp_path, text, flags, message):
    np.save("x.npy", rows(20))
    np.save("z.npy", rows(19))
    model, before = save(tmp_path, text), {"x.npy", "z.npy", "model.onnx"}
    with pytest.raises(InvalidInput, match=message):
        run(model, f"--inputs=x.npy {'' if '--save' in flags else '--save=out.npz'} {flags}")
    assert {path.name for path in tmp_path.iterdir()} == before


def test_a_failure_names_its_rows_and_leaves_the_earlier_outputs(tmp_path):
    table = np.arange(100, dtype="f")
    model = save(tmp_path, "(int64[n] i) => (float[n] y) { y = Gather(table, i) }", table=table)
    flags, indices = "--max-batch=4 --inputs=i.npy --save=out.npz", np.arange(20)
    np.save("i.npy", indices)
    run(model, flags)
    np.save("i.npy", np.where(indices == 9, 100, indices + 1))
    with pytest.raises(trt_async.InferenceError, match="in rows 8 to 11: "):
        run(model, flags)
    np.testing.assert_array_equal(saved()["y"], indices)


def test_only_earlier_outputs_are_replaced(tmp_path):
    model = save(tmp_path, "(float[2, 4] y) => (float[2, 4] z) { z = Neg(y) }")
    for seed in (1, 2):
        np.savez("in.npz", y=rows(4, seed))
        run(model, "--inputs=in.npz --save=out.npz")
        np.testing.assert_array_equal(saved()["z"], -rows(4, seed))
    np.savez("theirs.npz", z=rows(4))
    with pytest.raises(InvalidInput, match="is not an earlier file of outputs"):
        run(model, "--inputs=in.npz --save=theirs.npz")
    np.testing.assert_array_equal(saved("theirs.npz")["z"], rows(4))
    with pytest.raises(InvalidInput, match="named twice"):
        run(model, "--inputs=out.npz --save=./out.npz")


def test_a_terminal_shows_the_rows_that_are_done(double, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "errors", Console(file=screen, force_terminal=True))
    np.save("x.npy", rows(21))
    run(double, "--inputs=x.npy --max-batch=4")
    assert "21/21" in screen.getvalue()


@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_large_inputs_and_outputs_stay_on_disk(tmp_path, write, order):
    x = np.arange(4 * LARGE, dtype="f").reshape((LARGE, 4), order=order) % 1001
    with open("in", "wb") as file:
        write(file, x) if write is np.save else write(file, x=x)
    tracemalloc.start()
    try:
        found = read_arrays(["in"], ["x"], mapped=True)["x"]
        with saving(tmp_path / "out.npz") as archive:
            for part in np.split(found, 100):
                archive.add({"y": part + 1}, len(part))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    np.testing.assert_array_equal(saved()["y"], x + 1)


def test_a_large_file_that_is_damaged_is_named(tmp_path):
    np.save("objects.npy", np.array([bytes(9 << 20)], object))
    np.save("short.npy", rows(LARGE))
    data = (tmp_path / "short.npy").read_bytes()
    (tmp_path / "short.npy").write_bytes(data[:-16])
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("x.npy", "1, 2, 3")
    for name in ("objects.npy", "short.npy", "text.npz"):
        with pytest.raises(InvalidInput, match=f"cannot read {name}"):
            read_arrays([name], ["x"], mapped=True)
