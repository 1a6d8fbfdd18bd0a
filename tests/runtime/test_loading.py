import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trt_async
from tests.conftest import no_gpu
from tests.models import DOUBLE, ROWS, rows, save
from trt_async import InvalidInput, InvalidModel, InvalidType, Unavailable
from trt_async.models.files import identify

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


async def test_each_kind_of_bad_file_gets_its_remedy(harness, tmp_path, double):
    whole = double.read_bytes()
    cases = {
        "missing.plan": (None, "No such file.*Check the path"),
        "empty.plan": (b"", "is empty"),
        "pointer.onnx": (LFS, "git lfs pull"),
        "cut.onnx": (whole[: len(whole) // 2], "export it again"),
        "cut.engine": (b"\x20\0\0\0" + b'{"a": 1', "truncated"),
        "text.plan": (b"hello, this is no model at all" * 9, "not an ONNX file|no plan"),
    }
    for name, (content, remedy) in cases.items():
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(InvalidModel, match=remedy):
            await harness.load(tmp_path / name)
    with pytest.raises(InvalidModel, match="not a file"):
        await harness.load(tmp_path)
    assert harness.statistics().live_bytes == 0
    assert (await harness.load(double, ROWS)).ready


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, InvalidInput, r"'x' is dynamic, \(-1, 4\). Give the range"),
        ({"shapes": {"z": ROWS["x"]}}, InvalidInput, r"names \['z'\], but the inputs are \['x'\]"),
        ({"shapes": {"x": (1, 4)}}, InvalidInput, r"is \(min, opt, max\)"),
        ({"shapes": {"x": ((1, 5),) * 3}}, InvalidInput, r"must have the form \(-1, 4\)"),
        ({"shapes": {"x": ROWS["x"][::-1]}}, InvalidInput, "min <= opt <= max"),
        ({"shapes": ROWS, "lanes": 0}, InvalidInput, "lanes must be at least 1"),
        ({"max_batch": "8"}, InvalidType, "max_batch is a whole number"),
        ({"shapes": ROWS, "debug": ["nope"]}, InvalidInput, r"\['nope'\], which no layer writes"),
    ],
)
async def test_bad_options_are_named(harness, double, options, error, message):
    with pytest.raises(error, match=message):
        await harness.load(double, **options)


async def test_a_type_that_cannot_be_handled_is_refused_at_load(harness, tmp_path):
    text = "narrow (float8e4m3fn[4] x) => (float8e4m3fn[4] y) { y = Identity(x) }"
    with pytest.raises(InvalidModel, match=r"'x' has the type (FLOAT8|FP8)|cannot parse"):
        await harness.load(save(tmp_path, text))


async def test_external_weights_load_from_any_directory(harness, tmp_path, monkeypatch):
    weights = np.arange(4 * 512, dtype=np.float32).reshape(4, 512) % 7
    text = "wide (float[1, 4] x) => (float[1, 512] y) { y = MatMul(x, w) }"
    (tmp_path / "deep").mkdir()
    path = save(tmp_path / "deep", text, w=weights)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    monkeypatch.chdir(tmp_path)
    engine = await harness.load("deep/model.onnx")
    outputs = await engine.infer({"x": np.ones((1, 4), np.float32)})
    np.testing.assert_array_equal(outputs["y"], weights.sum(axis=0, keepdims=True))


async def test_an_engine_describes_its_model(harness, tmp_path):
    engine = await harness.load(save(tmp_path, DOUBLE), ROWS, name="twice")
    assert engine.inputs == {"x": trt_async.TensorSpec("x", np.dtype("f"), (-1, 4))}
    assert engine.outputs == {"y": trt_async.TensorSpec("y", np.dtype("f"), (-1, 4))}
    assert (engine.name, engine.metadata, engine.profiles) == ("twice", {}, (ROWS,))
    assert (await engine.infer({"x": rows(1)})).keys() == {"y"}


def test_an_ultralytics_header_is_taken_off_the_plan(tmp_path):
    header = json.dumps({"names": {"0": "person"}}).encode().ljust(264)  # Its first byte is 8.
    path = tmp_path / "yolo.engine"
    path.write_bytes(len(header).to_bytes(4, "little") + header + b"the plan")
    file = identify(path)
    assert (file.metadata, file.read_plan()[:]) == ({"names": {"0": "person"}}, b"the plan")


@given(
    length=st.integers(0, 40) | st.integers(0, 2**32 - 1),
    body=st.binary(max_size=40) | st.sampled_from([b'a":1}plan', b'a":' + b"[" * 99_999]),
    opening=st.sampled_from([b'{"', b"{}", b""]),
    honest=st.booleans(),
)
def test_any_header_is_read_or_refused(tmp_path_factory, length, body, opening, honest):
    path = tmp_path_factory.getbasetemp() / "fuzzed.engine"
    length = max(len(opening + body) - 4, 0) if honest else length
    path.write_bytes(length.to_bytes(4, "little") + opening + body)
    try:
        file = identify(path)
    except InvalidModel:
        return
    assert file.read_plan()[:] == path.read_bytes()[file.offset :]


async def test_a_missing_gpu_is_an_error_and_never_a_switch_to_the_cpu(log):
    with pytest.raises(Unavailable, match="dry-run" if no_gpu() else "no GPU 99"):
        async with trt_async.open_harness(log, device=99):
            pass
    assert not log.exists()


async def test_a_log_that_cannot_be_opened_is_an_error(tmp_path):
    with pytest.raises(trt_async.InvalidLog, match="cannot write the log"):
        async with trt_async.open_harness(tmp_path / "no" / "such.jsonl", backend="dry-run"):
            pass
