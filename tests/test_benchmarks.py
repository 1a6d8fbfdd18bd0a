"""What runs and judges the benchmarks. The cases themselves need a GPU."""

import os
import threading

import anyio
import numpy as np
import onnx
import pytest

from benchmarks import meters, models, networks, runner, targets
from benchmarks.targets import NEAR, Row
from benchmarks.work import Work
from tests.support import python


async def steady(harness, unlogged):
    yield
    for turn in range(1, 9):
        yield {"turn": turn}


async def unprepared(harness, unlogged):
    raise ValueError("it has no model")
    yield


async def crashing(harness, unlogged):
    yield
    yield {"before the crash": 1}
    os._exit(1)


async def hanging(harness, unlogged):
    yield
    threading.Event().wait()


def test_a_case_that_dies_or_hangs_does_not_stop_the_others(tmp_path, capfd):
    cases = [(case, "asyncio") for case in (unprepared, crashing, hanging, steady)]
    results = runner.measure(cases, 2, tmp_path, to_measure=5, backend="dry-run")
    assert results.figures == {"asyncio": {"turn": [1, 2], "before the crash": [1]}}
    assert results.problems == [
        "unprepared on asyncio died while it prepared",
        "hanging on asyncio took too long in round 1",
        "crashing on asyncio died in round 2",
    ]
    printed = capfd.readouterr()
    assert printed.out.index("turn = 1") < printed.out.index("died in round 2")
    assert "it has no model" in printed.err
    assert "in hanging" in printed.err


def test_each_loop_is_held_to_its_own_bound(capsys):
    seen = {"asyncio": {"ms": [1, 2, 9], "rate": [93]}, "trio": {"ms": [3.1], "rate": [93]}}
    rows = [Row("Latency", "ms", "<=", 5, trio=NEAR), Row("Rate", "rate", ">=", 95, trio=90)]
    targets.show(seen, [*rows, Row("Shown", "ms"), Row("Not run", "other", "<=", 1)])
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-3:]] == [
        "Latency 2 3.1 asyncio <= 5 met; trio <= 3 MISSED",
        "Rate 93 93 asyncio >= 95 MISSED; trio >= 90 met",
        "Shown 2 3.1",
    ]


WORK = Work([{"x": np.full((1, 2), n)} for n in (1.0, 2.0)], [[[1, 1]], [[2, 2]]])


@pytest.mark.parametrize("answer", [[[1, 2]], [[np.nan, 1]], [1, 1]])
async def test_every_meter_notices_a_wrong_answer(answer):
    async def infer(inputs):
        await anyio.sleep(0)
        return {"y": answer}

    for meter in (
        lambda: meters.throughput(infer, WORK, 2, 0, ramp=0),
        lambda: meters.open_loop(infer, WORK, 10_000, 0.02, ramp=0),
        lambda: meters.throughput_beside(meters.busy_thread, infer, WORK, 2, 0.01, ramp=0),
    ):
        with pytest.raises(AssertionError, match=r"request \d got"):
            await meter()
    with pytest.raises(AssertionError, match=r"request \d got"):
        meters.threaded_throughput(lambda inputs: {"y": answer}, WORK, 2, 0.01, ramp=0)


@pytest.mark.both_loops
async def test_a_busy_task_is_measured_even_if_nothing_is_answered(anyio_backend):
    found = await meters.throughput_beside(
        meters.busy_task, lambda inputs: anyio.sleep_forever(), WORK, 2, 0.01, patience=0
    )
    assert found == (0, meters.REFUSED)


@pytest.mark.parametrize("name", ["detector", "upscaler", "recommender", "speech", "encoder"])
def test_a_models_text_has_the_shapes_that_it_declares(name, tmp_path):
    networks.save(*models.TEXTS[name](), path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)


def test_the_audits_benchmark_goes_on_without_a_model_that_fails(tmp_path):
    (tmp_path / "small-bert.onnx").write_bytes(b"no model")
    line = ["--dry-run", "--models", tmp_path, "--requests=200", "--seconds=40"]
    done = python("-m", "benchmarks.auditing", *line, "bert", "perceptron")
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("bert FAILED", "requests/s with the audit", "with 0 false alarms"):
        assert words in done.stdout
