"""Generated models, each with a planted dependence and with a sound twin that lacks only that."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trt_async
from tests.models import save

WIDTH, VOCABULARY = 6, 50
BUCKETS = [8, 16, 32]

#: Each turns ``h`` into ``g``, and treats each row alone and each position before the later ones.
LAYERS = [
    "g = MatMul(h, w)",
    "g = Add(h, bias)",
    "t = Tanh(h)  g = Add(h, t)",
    "g = LeakyRelu <alpha = 0.3> (h)",
    "g = LayerNormalization(h, gain, bias)",
    "g = CumSum(h, one)",
]
SOURCES = {
    "floats": ("float[n, t, 6] x", "h0 = Identity(x)"),
    "ids": ("int64[n, t] x", "h0 = Gather(table, x)"),
}
_SHAPES = """shape = Shape(h)  n = Gather(shape, zero)  t = Gather(shape, one)
    places = Range(zero, n, one)  place = Reshape(places, column)"""
_IF = "flag = Cast <to = 1> (bad)  leak = Mul(h, flag)"
#: Each computes a ``leak``, which is added to one channel of the output.
FAULTS = {
    "place": [
        f"bad = Equal(place, somewhere)  {_IF}",
        f"bad = GreaterOrEqual(place, somewhere)  {_IF}",
        f"bad = Greater(n, somewhere)  {_IF}",
    ],
    "neighbours": [
        "mean = ReduceMean(h, first)  leak = Sub(h, mean)",
        "top = ReduceMax(h, first)  leak = Sub(top, h)",
        "other = Mod(somewhere, n)  row = Gather(h, other)  leak = Sub(h, row)",
        # One place hears of one other, and of no third.
        "head = Gather(h, first)  gap = Sub(h, head)  bad = Equal(place, somewhere)  "
        "flag = Cast <to = 1> (bad)  leak = Mul(gap, flag)",
    ],
    "padding": [
        "leak = ReduceMean(h, second)",
        "leak = Gather <axis = 1> (h, end)",
        f"bad = Equal(t, bucket)  {_IF}",
        f"bad = GreaterOrEqual(t, bucket)  {_IF}",
    ],
}


@st.composite
def twins(draw):
    """The text of a model with a fault, its weights, and the options to load it with."""
    max_batch = draw(st.sampled_from([2, 5, 8, 32]))
    declared, body = SOURCES[source := draw(st.sampled_from(list(SOURCES)))]
    layers = draw(st.lists(st.sampled_from(LAYERS), max_size=3))
    for i, layer in enumerate(layers):
        names = {"h": f"h{i}", "g": f"h{i + 1}", "t": f"t{i}"}
        body += "  " + re.sub(r"\b[hgt]\b", lambda found, names=names: names[found[0]], layer)
    fault = draw(st.sampled_from(FAULTS[draw(st.sampled_from(list(FAULTS)))]))
    text = f"""m ({declared}) => (float[n, t, 6] y) {{ {body}  h = Identity(h{len(layers)})
        {_SHAPES}  {fault}  planted = Mul(leak, strength)  y = Add(h, planted) }}"""

    random = np.random.default_rng(draw(st.integers(0, 99)))
    shapes = {"w": (WIDTH, WIDTH), "bias": WIDTH, "gain": WIDTH, "table": (VOCABULARY, WIDTH)}
    weights = {name: random.standard_normal(shape, "f") for name, shape in shapes.items()}
    numbers = {"zero": 0, "one": 1, "first": [0], "second": [1], "end": [-1], "column": [-1, 1, 1]}
    numbers |= {"somewhere": draw(st.integers(1, max_batch - 1))}
    numbers |= {"bucket": draw(st.sampled_from(BUCKETS))}
    weights |= {name: np.array(value) for name, value in numbers.items()}
    strength = np.eye(WIDTH, dtype="f")[draw(st.integers(0, WIDTH - 1))]
    weights["strength"] = strength * draw(st.sampled_from([0.05, 1]))

    lengths = trt_async.LengthBuckets(1, BUCKETS, {"x": 0})
    options = {"max_batch": max_batch, "axes": {"t": (1, 8, 32)}, "lengths": lengths}
    if draw(st.booleans()):
        example = random.integers(1, VOCABULARY, (1, 5))
        options["example"] = {"x": example if source == "ids" else weights["table"][example]}
    return text, weights, options


@pytest.fixture(scope="module")
def blocking():
    with trt_async.open_blocking(backend="dry-run", cache=False, logger=False) as harness:
        yield harness


@settings(max_examples=50)
@given(twins())
def test_a_planted_dependence_is_refused_and_its_twin_loads(blocking, tmp_path_factory, twin):
    text, weights, options = twin
    folder = tmp_path_factory.mktemp("twins")
    with pytest.raises(trt_async.InvalidModel, match=r"cannot be batched|the fill changes"):
        blocking.load(save(folder, text, **weights), **options)
    sound = weights | {"strength": np.zeros(WIDTH, "f")}
    with blocking.load(save(folder, text, **sound), graphs=0, **options) as engine:
        assert engine.ready
