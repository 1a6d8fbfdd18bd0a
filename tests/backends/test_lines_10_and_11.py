"""The real bindings of TensorRT 10 and 11, over a stand-in for their libraries.

This shows that each call has the right form, and what comes of each answer. No engine runs.
"""

import json
import os
import platform
from pathlib import Path

import pytest

from tests.support import python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stand-in is for x86-64")


@pytest.fixture(scope="module")
def libraries(compile_library):
    library = compile_library("fake.so", Path(__file__).with_name("fake_nvinfer.c").read_text())
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        for line in (10, 11):
            library.with_name(f"lib{name}.so.{line}").symlink_to(library)
    return library.parent


@pytest.fixture(scope="module", params=["10.3", "10.14", "11.4"])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def facts(release, libraries, on_fake_driver, tmp_path_factory):
    bindings = Path(os.environ.get("TRT_ASYNC_TEST_BINDINGS", ""), f"bindings-{release}")
    if not bindings.exists():
        pytest.skip("needs the bindings of TensorRT that nox installs")
    environment = on_fake_driver(
        PYTHONPATH=str(bindings), TRT_ASYNC_TENSORRT="tensorrt_bindings", FAKE_NVINFER=release[:2]
    )
    environment["FAKE_CUDA_VIRTUAL"] = "1"
    environment["LD_LIBRARY_PATH"] += f":{libraries}"
    folder = tmp_path_factory.mktemp("models")
    result = python("-m", "tests.backends.over_fake_nvinfer", folder, release, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_a_model_is_built_loaded_and_answered_and_the_gates_pass(facts):
    assert facts["verdict"] == "passed"


def test_engines_that_do_not_all_fit_are_paged(facts):
    assert (facts["biases"], facts["paging"]) == ([0, 1, 2, 3] * 2, ["passed", "passed"])


@pytest.mark.parametrize("how", ["built", "cached"])
def test_a_small_batch_runs_in_a_profile_of_its_own_which_the_user_does_not_see(facts, how):
    assert facts[how] == {
        "spans": [[[1, 32, 32], [1, 1, 1], [1, 8, 8]]] if how == "built" else [],
        "shown": [{name: [[1, 4], [32, 4], [32, 4]] for name in "xz"}],
        "chosen": [1, 2, 2, 0, 0, 1],
    }


def test_no_profile_is_added_without_batching_or_to_a_list_of_them(facts):
    assert facts["unbatched"] == [[[1, 32, 32]]]
    assert facts["several"] == [[[[1, 32, 32], [1, 4, 32]]], 2, [1, 1, 0]]


def test_a_model_that_does_not_build_with_the_added_profiles_goes_without(facts):
    assert facts["refused"] == [[[[1, 32, 32], [1, 1, 1], [1, 8, 8]], [[1, 32, 32]]], 0]


def test_a_profile_that_the_builder_refuses_is_an_error(facts):
    assert facts["unwelcome"].startswith("InvalidInput: TensorRT refuses the ranges {'x': ((1, 4)")


def test_the_workspace_is_half_of_what_is_free_or_as_much_of_it_as_is_asked_for(facts):
    assert facts["workspaces"] == [[1 << 29], [1 << 20], [1 << 30]]


def test_shapes_that_do_not_go_together_fail_that_request_alone(facts):
    said = "InvalidInput: the shapes {'x': (2, 4), 'z': (3, 4)} do not go together."
    assert facts["mismatch"] == [said, 0]


def test_a_stripped_plan_is_refused_and_a_refittable_one_with_its_weights_is_not(facts):
    assert "is a weight-stripped plan" in facts["stripped"]
    assert facts["refittable"]


def test_a_shape_tensors_range_is_read_or_the_error_has_the_remedy(facts, release):
    if release == "10.3":
        assert facts["setShapeValues"] == [[2], [3], [5]]
    else:
        assert facts["setShapeValuesV2"] == [[2], [3], [5]]
        assert "shape tensor 'size'" in facts["setShapeValues"]
        assert "trtexec 10.12 or later" in facts["setShapeValues"]


def test_a_profile_that_cannot_be_selected_is_named(facts, release):
    if release == "10.3":
        pytest.skip("its binding crashes")
    assert facts["broken"] == "NoContext: TensorRT cannot select profile 1."


LAYERS = """
import trt_async
from trt_async.backends.nvidia.library import find_library
from trt_async.backends.nvidia.model import TensorRTModel
try:
    TensorRTModel(find_library(), None, None).layers()
except trt_async.Unavailable as error:
    print(error)
"""


@pytest.mark.parametrize("line", ["10", "11"])
def test_the_lean_runtime_is_said_to_have_no_inspector(choose, line):
    result = python("-c", LAYERS, env=os.environ | choose(line))
    assert result.stdout.startswith("tensorrt_lean has no engine inspector, which debug="), result
