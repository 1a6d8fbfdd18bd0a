import numpy as np
import onnx
import pytest

import trt_async
from tests.models import save
from tests.support import logged
from trt_async.events import AlgorithmSeen, Declined, LayerTimed

# The square root of a negative number, with products on each side to keep the layers apart.
POISONED = """
    poisoned (float[8, 64] x) => (float[8, 64] y) {
        first = MatMul(x, w1)
        clean = Softmax(first)
        second = MatMul(clean, w2)
        root = Sqrt(second)
        third = MatMul(root, w3)
        y = Softmax(third)
    }"""
X = {"x": np.random.default_rng(0).random((8, 64), np.float32)}


@pytest.fixture
def poisoned(tmp_path):
    w1, w2, w3 = np.random.default_rng(1).random((3, 64, 64), np.float32) / 8
    path = save(tmp_path, POISONED, w1=w1, w2=-w2, w3=w3)
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    onnx.save(model, path)
    return path


async def test_a_nan_is_traced_to_its_layer(backend, poisoned, log):
    async with trt_async.open_harness(log, backend=backend) as harness:
        trace = await (await harness.load(poisoned, debug=True)).trace(X)
    print(*trace.tensors, sep="\n")
    assert "make_root" in trace.first_bad.layer
    assert (trace.first_bad.nans, trace.first_bad.infs) == (8 * 64, 0)
    assert trace.tensors[0].nans == 0 < trace.tensors[0].maximum
    assert np.isnan(trace.outputs["y"]).all()
    gate = trt_async.check(log).runs[0].gates["debug"]
    assert (gate.verdict, gate.runtime_proof) == ("passed", backend == "tensorrt")


async def test_a_mask_is_not_blamed_for_what_it_did_not_do(dry, tmp_path):
    text = """masked (float[2, 4] x, bool[2, 4] real) => (float[2, 4] y) {
        masked = Where(real, x, never)
        shares = Softmax(masked)
        shifted = Add(shares, x)
        logarithm = Log(shifted)
        y = Mul(logarithm, shares)
    }"""
    engine = await dry.load(save(tmp_path, text, never=np.array(-np.inf, "f")), debug=True)
    real = np.tri(2, 4, dtype=bool)
    trace = await engine.trace({"x": np.ones((2, 4), "f"), "real": real})
    assert (trace.tensors[0].infs, trace.first_bad) == (5, None)
    trace = await engine.trace({"x": np.zeros((2, 4), "f"), "real": real})
    assert trace.first_bad.layer == "Log_3"
    trace = await engine.trace({"x": np.ones((2, 4), "f"), "real": real & False})
    assert trace.first_bad.layer == "Where_0"


async def test_chosen_tensors_are_copied_under_a_byte_cap(harness, poisoned):
    engine = await harness.load(poisoned, debug=True)
    first, second = (await engine.trace(X)).tensors[:2]
    trace = await engine.trace(X, copy=[first.tensor, second.tensor], max_bytes=8 * 64 * 4)
    assert (list(trace.copies), trace.too_large) == ([first.tensor], [second.tensor])
    assert trace.copies[first.tensor].max() == first.maximum


async def test_a_tensor_that_never_arrives_is_reported(harness, poisoned):
    engine = await harness.load(poisoned, debug=["clean"])
    trace = await engine.trace(X, copy=["nowhere"])
    # TensorRT-RTX accepts mark_debug, and then does not deliver the tensor.
    on_rtx = harness.backend == "tensorrt" and harness.report().runs[0].header.line == "rtx"
    assert trace.missing == ["clean"] * on_rtx + ["nowhere"]
    assert [f.check for f in harness.report().findings] == ["arrival"] * len(trace.missing)


async def test_debugging_is_off_unless_asked_for(harness, poisoned):
    engine = await harness.load(poisoned)
    await engine.infer(X)
    assert harness.report().runs[0].interfaces["IDebugListener"].shown == "unused"
    with pytest.raises(trt_async.InvalidInput, match="debug=True"):
        await engine.trace(X)


async def test_the_profiler_and_the_inspector_give_events(harness, poisoned, log):
    engine = await harness.load(poisoned, profile=True, algorithms=True)
    for _ in range(5):
        await engine.infer(X)
    times, snapshots = logged(harness, log, LayerTimed), logged(harness, log, AlgorithmSeen)
    assert {event.request for event in times} == {1, 2, 3, 4, 5}
    assert sum(event.ms for event in times) > 0
    assert any(event.tactic and event.layouts for event in snapshots)
    assert "layer times" in logged(harness, log, Declined)[0].reason
    assert "lacking: timing" in harness.report().runs[0].gates["algorithms"].notes[0]
