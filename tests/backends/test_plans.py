"""Plans from TensorRT-RTX's real builder, which needs no GPU."""

import numpy as np
import pytest

from tests.models import DOUBLE, ROWS, save
from trt_async.backends.nvidia import destruction
from trt_async.backends.nvidia.building import build_file
from trt_async.backends.nvidia.library import find_library
from trt_async.backends.nvidia.plans import has_branches
from trt_async.models.options import LoadOptions

pytest.importorskip("tensorrt_rtx")

BRANCH = """branch (float[n, 4] x, bool flag) => (float[n, 4] y) {
    y = If(flag) <then_branch = a () => (float[n, 4] p) { p = Add(x, x) },
                  else_branch = b () => (float[n, 4] q) { q = Neg(x) }> }"""
CHOICE = "choice (float[n, 4] x, bool flag) => (float[n, 4] y) { q = Neg(x) y = Where(flag, x, q) }"


def build(path):
    return build_file(path, LoadOptions(ROWS), lambda event: None)


@pytest.mark.parametrize(("text", "found"), [(BRANCH, True), (CHOICE, False), (DOUBLE, False)])
def test_an_if_is_found_in_a_plan(tmp_path, text, found):
    assert has_branches(build(save(tmp_path, text))) is found


def test_a_plan_is_freed_by_us_and_only_once_nothing_reads_it(double):
    assert destruction.can_take_over(find_library())
    before = set(destruction._watched)
    view = np.frombuffer(build(double), np.uint8)
    (watched,) = destruction._watched - before
    assert (watched() is not None, view[1:4].tobytes()) == (True, b"trt")
    del view
    assert watched not in destruction._watched
