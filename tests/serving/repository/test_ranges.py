"""An ONNX file loads with the ranges that its configuration implies."""

import numpy as np
import pytest

from tests.serving.models.support import ask, serving
from tests.serving.repository.support import parameters, read
from trt_async import InvalidModel

BUCKETS = '{"axis": 1, "sizes": [3, 6], "fill": {"x": 0, "z": 0}}'


def model(tmp_path, axes, dims, texts, more=""):
    graph = f"g (float[{axes}] x, float[{axes}] z) => (float[{axes}] y) {{ y = Add(x, z) }}"
    inputs = (f'input {{ name: "{name}" data_type: TYPE_FP32 dims: [{dims}] }}' for name in "xz")
    return read(tmp_path, " ".join(["max_batch_size: 8", *inputs, parameters(texts), more]), graph)


@pytest.mark.parametrize(
    ("axes", "dims", "texts", "expected"),
    [
        ("rows, 4", "4", {}, ((1, 4), (8, 4), (8, 4))),
        ("rows, width", "4", {}, ((1, 4), (8, 4), (8, 4))),
        ("?, ?", "4", {}, ((1, 4), (8, 4), (8, 4))),
        ("rows, width", "-1", {"axes": "width:2,3,5"}, ((1, 2), (8, 3), (8, 5))),
        ("?, width", "-1", {"axes": "width:2,3,5"}, ((1, 2), (8, 3), (8, 5))),
        ("rows, width", "4", {"axes": "rows:1,2,8"}, ((1, 4), (2, 4), (8, 4))),
        ("?, ?", "-1", {"minShapes": "*:1x2", "maxShapes": "*:8x5"}, ((1, 2), (8, 5), (8, 5))),
        ("a, b", "-1", {"minShapes": "x:1x2", "maxShapes": "x:8x5"}, ((1, 2), (8, 5), (8, 5))),
        ("rows, width", "-1", {"lengths": BUCKETS}, ((1, 1), (8, 6), (8, 6))),
        ("rows, width", "-1", {"shapes": "x:1x6"}, ((1, 6), (1, 6), (8, 6))),
    ],
)
async def test_parameters_come_first_and_then_the_dims(dry, tmp_path, axes, dims, texts, expected):
    spec = model(tmp_path, axes, dims, texts)
    engine = await dry.load(spec.file, **spec.options)
    assert list(engine.profiles) == [{"x": expected, "z": expected}]


@pytest.mark.parametrize(
    ("axes", "remedy"), [("rows, width", '"width:MIN,OPT,MAX"'), ("rows, ?", "minShapes")]
)
def test_sequences_with_an_open_axis_are_refused_with_the_parameter_to_add(tmp_path, axes, remedy):
    with pytest.raises(InvalidModel, match=rf"\['x', 'z'\].*{remedy}"):
        model(tmp_path, axes, "-1", {}, "sequence_batching {}")


async def test_a_file_with_no_configuration_is_served_unjoined_if_its_rows_mix(dry, tmp_path):
    graph = "g (float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }"
    async with serving(dry, read(tmp_path, None, graph)) as served:
        assert "dynamic_batching" not in served.find("m").config
        np.testing.assert_allclose(await ask(served, np.ones((2, 4), "f")), 0.5)
