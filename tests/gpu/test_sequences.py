"""Sequences with each kind of state, against the same sequences alone and against PyTorch."""

import numpy as np
import pytest

import trt_async
from tests.gpu.stateful import KINDS, assert_close, run, run_together
from tests.gpu.test_real_models import assert_proven
from tests.support import sanitized

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "anyio_backend"), [("fixed", "trio"), ("in-place", "asyncio"), ("growing", "asyncio")]
)
async def test_64_sequences_that_come_and_go_get_what_each_gets_alone(log, tmp_path, name):
    kind, random = KINDS[name], np.random.default_rng(0)
    kind.save(path := tmp_path / "model.onnx")
    # The longer ones outgrow the first length bucket, which has 64 positions.
    scripts = [kind.steps(random, count) for count in random.integers(1, 93, 64)]
    expected = kind.by_pytorch(scripts)
    async with trt_async.open_harness(log) as harness:
        engine = await harness.load(path, max_batch=8, lanes=2, **kind.options)
        cold = await run_together(engine, scripts, kind.output, random)
        await engine.warmup()
        before = engine.statistics()
        warm = await run_together(engine, scripts, kind.output, random)
        after = engine.statistics()
        alone = [await run(engine, steps, kind.output) for steps in scripts]
    assert_close(alone, expected)
    for together in (cold, warm):
        assert_close(together, alone)
        assert_close(together, expected)
    executions = after.executions - before.executions
    assert executions < 0.75 * sum(map(len, scripts))
    assert after.replays - before.replays > 0.75 * executions
    assert_proven(log)


@pytest.mark.parametrize("name", KINDS)
def test_compute_sanitizer_finds_nothing_in_sequences(tmp_path, name):
    KINDS[name].save(path := tmp_path / "model.onnx")
    assert sanitized("-m", "tests.gpu.stateful", name, path) == "passed"
