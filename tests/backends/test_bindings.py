"""Real TensorRT, as far as it goes with no GPU."""

import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import trt_async
from benchmarks.meters import heap_mib
from tests.models import ROWS, save
from tests.support import python
from trt_async.backends.nvidia import destruction
from trt_async.backends.nvidia.building import build_file
from trt_async.backends.nvidia.library import find_library
from trt_async.backends.nvidia.plans import describe, remedy_for
from trt_async.events import BuildProgressed
from trt_async.models.options import LoadOptions

BINDINGS = os.environ.get("TRT_ASYNC_TEST_BINDINGS")


@pytest.mark.skipif(not BINDINGS, reason="needs the builds of TensorRT that nox installs")
@pytest.mark.parametrize(
    ("build", "package", "line", "stream_first"),
    [
        ("10", "tensorrt_lean", "10", True),
        ("11", "tensorrt_lean", "11", False),
        ("rtx-1.5", "tensorrt_rtx", "rtx", True),
        ("rtx-1.6", "tensorrt_rtx", "rtx", False),
    ],
)
def test_the_allocator_gets_the_right_stream_through_each_binding(
    build, package, line, stream_first
):
    environment = os.environ | {"PYTHONPATH": str(Path(BINDINGS, build))}
    result = python("-m", "tests.backends.through_bindings", package, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == {
        "line": line,
        "stream first": stream_first,
        "streams": [5, 6, None, None, 8, 9],
        "failures": 2,
        "live": 0,
    }


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx")


def test_a_plan_is_built_with_progress(rtx, double):
    events = []
    plan = build_file(double, LoadOptions(ROWS), events.append)
    assert bytes(plan)[1:4] == b"trt"
    states = {event.state for event in events if isinstance(event, BuildProgressed)}
    assert states == {"started", "stepped", "finished"}


def test_an_object_taken_over_from_its_binding_is_freed_with_its_wrapper(rtx, tmp_path):
    text = "wide (float[1, 2048] x) => (float[1, 2048] y) { y = MatMul(x, w) }"
    model = save(tmp_path, text, w=np.random.default_rng(0).random((2048, 2048), np.float32))
    plan = build_file(model, LoadOptions(), lambda event: None)
    destruction.destroy_without_gil(plan)
    assert plan in [reference() for reference in destruction._watched]
    assert bytes(plan)[1:4] == b"trt"
    before = heap_mib()
    del plan
    assert before - heap_mib() > 15


def test_a_build_stops_at_the_step_after_it_is_cancelled(rtx, double):
    states, cancel = [], threading.Event()

    def emit(event):
        if isinstance(event, BuildProgressed):
            states.append(event.state)
            cancel.set()

    with pytest.raises(trt_async.Closed, match="cancelled"):
        build_file(double, LoadOptions(ROWS, cancel=cancel), emit)
    assert "cancelled" in states
    assert "stepped" not in states


def test_an_unknown_operator_is_named_with_its_remedy(rtx, tmp_path):
    model = save(tmp_path, "custom (float[4] x) => (float[4] y) { y = Frobnicate(x) }")
    with pytest.raises(trt_async.InvalidModel, match=r"(?s)pass plugins=.*TensorRT: .*Frobnicate"):
        build_file(model, LoadOptions(), lambda event: None)


def test_a_plugin_library_is_loaded_or_named(rtx, tmp_path):
    with pytest.raises(trt_async.InvalidModel, match=r"plugin library .*missing\.so"):
        find_library().load_plugins([str(tmp_path / "missing.so")])
    find_library().load_plugins(["libBrokenLocale.so.1"])  # Any that is not yet loaded will do.
    assert "libBrokenLocale" in Path("/proc/self/maps").read_text()


def test_a_selector_is_refused_on_a_line_that_has_none(rtx, double):
    with pytest.raises(trt_async.Unavailable, match="line rtx has no algorithm selector"):
        build_file(double, LoadOptions(ROWS, select=list), lambda event: None)


@pytest.mark.parametrize(
    ("complaint", "remedy"),
    [  # Fragments of the messages in the 10.16 and RTX 1.5 libraries.
        ("is generated on an incompatible device, expecting compute", "another GPU"),
        ("does not support the current compute capability", "another GPU"),
        ("not compatible with this version of TensorRT", "another TensorRT version"),
        ("IPluginCreator not found in Plugin Registry", "plugins="),
        ("IRuntime::getEngineHostCodeAllowed() is false", "allow_host_code=True"),
        ("Platform specific tag mismatch detected. TensorRT plan files", "operating system"),
        ("built with EngineCapability::kDLA_STANDALONE, use cuDLA APIs", "standalone DLA"),
        ("dla/dlaUtils.cpp (171) - DLA Error in deserialize", "built for a DLA"),
        ("engine->deserialize(start, size, weights, runtime, cudlaHandle) failed", "truncated"),
        ("Failed to deserialize plugin library with size 9", "stored in it does not load"),
        ("CUDA driver version is insufficient for CUDA runtime version", "update the driver"),
    ],
)
def test_each_complaint_about_a_plan_has_its_remedy(complaint, remedy):
    assert remedy in remedy_for([complaint])


def test_a_format_that_is_not_linear_in_a_later_profile_is_refused(rtx):
    formats = [rtx.TensorFormat.LINEAR, rtx.TensorFormat.CHW32]
    engine = SimpleNamespace(
        num_io_tensors=1,
        num_optimization_profiles=2,
        get_engine_stat=lambda stat: -1,
        get_tensor_name=lambda index: "x",
        get_tensor_mode=lambda name: rtx.TensorIOMode.INPUT,
        get_tensor_location=lambda name: rtx.TensorLocation.DEVICE,
        get_tensor_dtype=lambda name: rtx.float32,
        get_tensor_format=lambda name, profile=0: formats[profile],
    )
    with pytest.raises(trt_async.InvalidModel, match="'x' has the format CHW32 in profile 1"):
        describe(rtx, engine, "model.plan")
