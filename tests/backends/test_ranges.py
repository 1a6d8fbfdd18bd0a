"""``shapes``, ``axes`` and ``max_batch``, as each backend resolves them."""

import numpy as np
import pytest

from tests.models import save
from trt_async import InvalidInput
from trt_async.backends.dry_run import model as dry_run
from trt_async.backends.nvidia import building
from trt_async.models import ranges
from trt_async.models.files import identify
from trt_async.models.options import LoadOptions

DECODER = """decoder (float[batch, length] x, float[batch, past, 2] "past.0.key",
    float[batch, past, 2] "past.1.key", float[batch, past, 2] "past.1.value", float t)
    => (float[batch, length] y, float[batch, past, 2] z) {
    y = Mul(x, t)  z = Sum("past.0.key", "past.1.key", "past.1.value") }"""
CACHES = ["past.0.key", "past.1.key", "past.1.value"]
PAST = ((1, 0, 2), (4, 8, 2), (4, 32, 2))
X = ((1, 1), (4, 6), (4, 9))
WHOLE = {"x": X, **dict.fromkeys(CACHES, PAST), "t": ((), (), ())}
AXES = {"length": (1, 6, 9), "past": (0, 8, 32)}


@pytest.fixture(params=["dry-run", "rtx"])
def resolve(request, tmp_path, monkeypatch):
    """The profiles that a backend arrives at. TensorRT-RTX goes on to build them."""

    def on_dry_run(text=DECODER, **options):
        file = identify(save(tmp_path, text))
        return dry_run.DryRunModel(None, file, LoadOptions(**options)).signature.profiles

    def on_rtx(text=DECODER, **options):
        pytest.importorskip("tensorrt_rtx")
        found = []

        def record(*arguments):
            found.extend(ranges.resolve_profiles(*arguments))
            return found

        monkeypatch.setattr(building, "resolve_profiles", record)
        building.build_file(save(tmp_path, text), LoadOptions(**options), lambda event: None)
        return tuple(found)

    return on_dry_run if request.param == "dry-run" else on_rtx


@pytest.mark.parametrize(
    "options",
    [
        {"axes": AXES | {"batch": (1, 4, 4)}},
        {"axes": AXES, "max_batch": 4},
        {"shapes": {"past.*": PAST, "x": X}},
        {"shapes": {"*.key": PAST, "*value": PAST, "x*": X}},
        {"shapes": {"past.0.key": PAST}, "axes": {"length": (1, 6, 9)}},
        {"shapes": {"*": PAST, "x": X, "t*": WHOLE["t"]}},
    ],
)
def test_there_are_many_ways_to_give_the_same_ranges(resolve, options):
    assert resolve(**options) == (WHOLE,)


def test_axes_hold_for_every_profile(resolve):
    short = ((1, 1), (1, 2), (1, 2))
    first, second = resolve(shapes=[{"x": short}, {"x": X}], axes={"past": AXES["past"]})
    assert (first["past.1.key"], second) == (((1, 0, 2), (1, 8, 2), (1, 32, 2)), WHOLE)


def test_an_input_that_is_also_an_output_has_its_axes(resolve):
    text = "echo (float[n, t] s) => (float[n, t] s, float[n, t] y) { y = Neg(s) }"
    assert resolve(text, max_batch=4, axes={"t": (1, 6, 9)}) == ({"s": X},)


def test_the_error_for_a_missing_range_shows_the_call_to_make(resolve):
    with pytest.raises(InvalidInput) as caught:
        resolve(max_batch=4)
    for part in (
        "load(..., axes={'length': (min, opt, max), 'past': (min, opt, max)})",
        "--axes length:min,opt,max --axes past:min,opt,max",
        "The file's axes are named ['batch', 'length', 'past']",
    ):
        assert part in str(caught.value)


def test_axes_with_no_name_are_asked_for_in_shapes(resolve):
    text = 'g (float["?", 3, "?"] x, float[n, t] z) => (float[a, 3, b] y, float[n, t] w) {'
    with pytest.raises(InvalidInput) as caught:
        resolve(text + "y = Neg(x)  w = Neg(z) }", max_batch=4)
    call = "axes={'t': (min, opt, max)}, shapes={'x': ((1, 3, min), (4, 3, opt), (4, 3, max))}"
    assert call in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": {"lenght": (1, 2, 3)}}, r"\['lenght'\], which no input has.*'length', 'past'\]"),
        ({"axes": {"length": 8}}, r"axis 'length' is \(min, opt, max\), got 8"),
        ({"axes": {"length": (1, 2.5, 3)}}, r"axis 'length' is \(min, opt, max\)"),
        ({"axes": {"length": (3, 2, 1)}}, "axis 'length' needs 0 <= min <= opt <= max"),
        ({"axes": [("length", (1, 2, 3))]}, "axes is {axis name: "),
        ({"axes": {"length": (1, 2, 3)}, "shapes": {"x": X}}, r"but shapes gives it \(1, 6, 9\)"),
        ({"shapes": {"cache.*": PAST}}, r"names \['cache.\*'\], but the inputs are"),
        ({"shapes": {"x*x": X}}, r"names \['x\*x'\]"),
        ({"shapes": {"past.*.*": PAST}}, r"at most one \*"),
        ({"shapes": {"past*": PAST, "*.key": PAST}}, "fit input 'past.0.key' equally well"),
        ({"shapes": {"*": PAST}}, r"the range of 'x' must have the form \(-1, -1\)"),
    ],
)
def test_a_range_that_cannot_be_used_is_named(resolve, options, message):
    with pytest.raises(InvalidInput, match=message):
        resolve(**options)


async def test_load_takes_axes(dry, tmp_path):
    engine = await dry.load(save(tmp_path, DECODER), max_batch=4, axes=AXES)
    inputs = dict.fromkeys(CACHES, np.ones((2, 5, 2), "f"))
    outputs = await engine.infer(inputs | {"x": np.ones((2, 9), "f"), "t": np.float32(2)})
    assert (engine.profiles, outputs["y"].sum(), outputs["z"].sum()) == ((WHOLE,), 36, 60)
