import pytest

import trt_async
from trt_async.gates import algorithm_gate, algorithm_surface, missing_parts
from trt_async.owners.algorithms import inspected
from trt_async.testing import Scenario

FLAGS = dict.fromkeys(
    ["selector_owner", "result_lifetime", "timing", "context", "io", "variant"], True
)


@pytest.mark.parametrize("flag", FLAGS)
def test_each_false_flag_is_a_named_blocker(flag):
    assert algorithm_gate("10", **FLAGS).passed
    result = algorithm_gate("10", **FLAGS | {flag: False})
    assert (result.verdict, result.blockers) == (
        "failed",
        (f"{flag.replace('_', '-')}: not ready",),
    )


def test_a_line_without_the_selector_is_a_blocker_whatever_the_flags():
    result = algorithm_gate("11", **FLAGS)
    assert result.verdict == "not-applicable"
    assert result.blockers == ("line 11 has no IAlgorithmSelector",)


@pytest.mark.parametrize("line", ["8", "10", "11", "rtx", "unknown"])
def test_the_known_surface_is_ready_on_8_and_10_and_says_why_not_elsewhere(line):
    result = algorithm_surface(line)
    assert result.passed == (line in ("8", "10"))
    assert result.passed or f"line {line}" in result.blockers[0]
    assert not result.runtime_proof


def test_a_line_that_does_not_exist_is_refused():
    with pytest.raises(trt_async.InvalidInput, match="a line is one of 8, 10, 11, rtx"):
        algorithm_surface("12")


def test_a_builds_log_gives_the_six_flags():
    with Scenario() as s:
        s.choose(s.selector(), "conv", {1: 2.0, 2: 1.0})
    assert s.report.gates["algorithms"].checks == algorithm_gate("10", **FLAGS).checks


def test_the_inspector_stands_in_and_says_which_parts_it_lacks():
    tensor = {"Name": "x", "Dimensions": [1, 3], "Format/Datatype": "Row major linear FP32"}
    layer = {"Name": "conv", "LayerType": "gemm", "TacticName": "sm90"}
    seen = inspected(1, layer | {"Inputs": [tensor], "Outputs": [tensor]})
    assert (seen.tactic, seen.layouts[0].format) == ("sm90", "Row major linear FP32")
    assert missing_parts(seen) == ("timing", "io")
    assert missing_parts(inspected(1, {"Name": "bare"})) == ("timing", "context", "io", "variant")
    with Scenario("rtx") as s:
        s.emit(seen)
    result = s.report.gates["algorithms"]
    assert result.verdict == "not-applicable"
    assert result.notes == ("1 snapshots from the inspector, lacking: timing, io",)
