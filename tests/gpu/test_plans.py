import json

import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows
from trt_async.backends.nvidia.building import build_file
from trt_async.backends.nvidia.library import find_library
from trt_async.models.options import LoadOptions

pytestmark = pytest.mark.gpu


@pytest.fixture
def plan(double):
    return bytes(build_file(double, LoadOptions(ROWS), lambda event: None))


async def test_an_ultralytics_engine_loads_with_its_metadata(tmp_path, plan):
    header = json.dumps({"task": "detect"}).encode()
    path = tmp_path / "yolo.engine"
    path.write_bytes(len(header).to_bytes(4, "little") + header + plan)
    async with trt_async.open_harness() as harness:
        engine = await harness.load(path)
        assert engine.metadata == {"task": "detect"}
        np.testing.assert_array_equal((await engine.infer({"x": rows(2)}))["y"], 2 * rows(2))


def _from_the_future(plan):
    """An RTX plan gives its minor version in its header, and again in the engine's."""
    newer = bytearray(plan)
    newer[0x19] = newer[0x8D] = 99
    return newer


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (lambda plan: plan[: len(plan) // 2], "truncated"),
        (lambda plan: plan[:10], "truncated"),
        (lambda plan: _from_the_future(plan), "another TensorRT"),
    ],
    ids=["half", "stub", "version"],
)
async def test_a_plan_that_cannot_load_gets_its_remedy(tmp_path, plan, spoil, remedy):
    path = tmp_path / "bad.plan"
    path.write_bytes(spoil(plan))
    async with trt_async.open_harness() as harness:
        with pytest.raises(trt_async.InvalidModel, match=f"(?s){remedy}.*TensorRT: "):
            await harness.load(path)
        assert harness.statistics().live_bytes == 0
    assert not harness.report().findings
    assert harness.report().runs[0].interfaces["IErrorRecorder"].shown == "proven"


async def test_a_weight_stripped_plan_is_refused_by_name(tmp_path, plan, monkeypatch):
    """TensorRT-RTX cannot build one for this GPU, so a real engine is made to say that it is."""
    engines, said = find_library().trt.ICudaEngine, []
    ask = engines.get_engine_stat

    def stripped(engine, stat):
        said.append((stat.name, ask(engine, stat)))
        return 4096

    (path := tmp_path / "model.plan").write_bytes(plan)
    monkeypatch.setattr(engines, "get_engine_stat", stripped)
    async with trt_async.open_harness() as harness:
        with pytest.raises(trt_async.InvalidModel, match="is a weight-stripped plan"):
            await harness.load(path)
        assert harness.statistics().live_bytes == 0
    assert said == [("STRIPPED_WEIGHTS_SIZE", -1)]
