"""The profiles that a build adds for small batches, and the choice among profiles."""

import numpy as np
import pytest

from tests.models import save
from trt_async.backends.nvidia import building
from trt_async.models.options import LoadOptions
from trt_async.models.ranges import small_batch_profiles
from trt_async.models.signature import Signature, TensorSpec
from trt_async.tensors.layout import find_profile


def specs(**shapes):
    return {name: TensorSpec(name, np.dtype(np.float32), shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("span", "added"),
    [
        ((1, 2, 2), []),
        ((1, 8, 8), [1]),
        ((1, 32, 32), [1, 8]),
        ((0, 256, 256), [1, 16]),
        ((1, 4, 64), [1]),
        ((16, 64, 64), [16]),
        ((8, 8, 8), []),
    ],
)
def test_the_sizes_are_well_below_opt_and_within_the_range(span, added):
    wide = {"x": tuple((rows,) for rows in span)}
    profiles = small_batch_profiles(specs(x=(-1,)), wide, {"x": [""]}, ())
    assert profiles == tuple({"x": ((span[0],), (rows,), (rows,))} for rows in added)


def test_inputs_whose_first_axes_differ_in_range_have_no_batch_to_narrow():
    wide = {"x": ((1,), (32,), (32,)), "z": ((1,), (64,), (64,))}
    assert small_batch_profiles(specs(x=(-1,), z=(-1,)), wide, {"x": [""], "z": [""]}, ()) == ()


STEP = """step (float[n, t] x, float[2, m, 4] h, float[3, n] tied, float[2] gain)
    => (float[n, t] y, float[2, m, 4] g, float[3, n] u, float[2] v) {
    y = Neg(x)  g = Neg(h)  u = Neg(tied)  v = Neg(gain) }"""
INPUTS = specs(x=(-1, -1), h=(2, -1, 4), tied=(3, -1), gain=(2,))
NAMES = {"x": ["n", "t"], "h": ["", "m", ""], "tied": ["", "n"], "gain": [""]}


def step_profile(rows):
    return {
        "x": ((1, 1), (rows, 8), (rows, 8)),
        "h": ((2, 1, 4), (2, rows, 4), (2, rows, 4)),
        "tied": ((3, 1), (3, rows), (3, rows)),
        "gain": ((2,), (2,), (2,)),
    }


def test_every_batch_axis_is_narrowed_and_no_other():
    assert small_batch_profiles(INPUTS, step_profile(8), NAMES, ["h"]) == (step_profile(1),)


def test_rtx_gets_no_more_profiles_though_its_builder_takes_them(tmp_path, monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    add, indices = trt.IBuilderConfig.add_optimization_profile, []

    def record(config, profile):
        indices.append(add(config, profile))
        return indices[-1]

    monkeypatch.setattr(trt.IBuilderConfig, "add_optimization_profile", record)
    for shapes in (step_profile(8), [step_profile(8), step_profile(1)]):
        options = LoadOptions(shapes, max_batch=8, state=("h",))
        building.build_file(save(tmp_path, STEP), options, lambda event: None)
    assert indices == [0, 0, 1]


@pytest.mark.parametrize(
    ("shape", "index"),
    [((32, 60), 0), ((2, 60), 1), ((2, 10), 2), ((17, 64), 0), ((5, 10), 1), ((33, 1), None)],
)
def test_of_the_profiles_that_fit_the_one_with_the_nearest_opt_is_chosen(shape, index):
    profiles = (
        {"x": ((1, 1), (32, 64), (32, 64))},
        {"x": ((1, 1), (2, 64), (32, 64))},
        {"x": ((1, 1), (2, 8), (4, 64))},
    )
    assert find_profile(Signature(specs(x=(-1, -1)), {}, profiles), {"x": shape}) == index
