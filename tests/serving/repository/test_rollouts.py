"""Good and failed loads, as the index, the metrics and the log show them."""

import shutil

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import models
from tests.serving.models.support import ask, serving
from tests.serving.repository.support import RELU, parameters, write
from tests.support import logged
from trt_async import InvalidModel
from trt_async.events import Rollout

POLL = {"mode": "poll", "poll_seconds": 1}


async def index(served):
    return [tuple(entry.values())[1:] for entry in await served.index()]


async def metrics(served):
    families = text_string_to_metric_families((await served.metrics()).decode())
    return {
        (sample.name.removeprefix("trt_async_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def rollouts(harness, log):
    return [(event.outcome, *event.versions) for event in logged(harness, log, Rollout)]


def put(path, data):
    """The file appears whole, and so does its folder."""
    (draft := path.parents[2] / ".draft").mkdir()
    (draft / path.name).write_bytes(data)
    if path.parent.exists():
        (draft / path.name).replace(path)
        draft.rmdir()
    else:
        draft.rename(path.parent)


async def test_a_failed_rollout_and_its_mending_both_show(dry, tmp_path, log, clock):
    source, errors = write(tmp_path / "models"), []
    first, second = (source.path / f"m/{version}/model.onnx" for version in (1, 2))
    async with serving(dry, source=source, on_error=errors.append, **POLL) as served:
        put(second, b"\x08\x0a\x3a\x7f")
        await clock.advance_until(lambda: errors)
        assert await index(served) == [("1", "READY"), ("2", "UNAVAILABLE", str(errors[0]))]
        page = await metrics(served)
        assert page["rollout_failed", "m"] == page["model_ready", "m", "1"] == 1
        assert await served.is_ready()
        await served._control.poll()  # The same failure is not news.

        put(second, first.read_bytes())
        await clock.advance_until(lambda: served.versions("m") == [2])
        assert (await index(served))[1] == ("2", "READY")
        page = await metrics(served)
    counts = [page["rollouts_total", "m", outcome] for outcome in ("loaded", "failed", "unloaded")]
    assert (counts, page["rollout_failed", "m"], page["model_ready", "m", "2"]) == ([2, 1, 1], 0, 1)
    assert rollouts(dry, log) == [("loaded", 1), ("failed", 2), ("loaded", 2), ("unloaded", 1)]
    failed = logged(dry, log, Rollout)[1]
    assert (failed.level, failed.diagnostic) == ("warning", str(errors[0]))


async def test_a_version_that_could_not_be_reloaded_serves_on_and_says_why(dry, tmp_path, log):
    source = write(tmp_path)
    async with serving(dry, source=source, mode="explicit", load_models=["m"]) as served:
        (config := source.path / "m/config.pbtxt").write_text("max_batch_size: many")
        with pytest.raises(InvalidModel) as failure:
            await served.load("m")
        reason = f"it could not be reloaded: {failure.value}"
        assert await index(served) == [("1", "READY", reason)]
        config.unlink()
        await served.load("m")
        assert await index(served) == [("1", "READY")]
    assert rollouts(dry, log) == [("loaded", 1), ("failed",)]


async def test_a_corrected_example_is_tried_again(dry, tmp_path, log):
    source = write(tmp_path / "models", parameters({"example": "real.npz"}))
    np.savez(example := source.path / "m/real.npz", x=models.rows(1)[:, :3])
    async with serving(dry, source=source, exit_on_error=False, mode="poll") as served:
        assert await served._control.poll() == []  # Nothing has changed, so nothing is loaded.
        for rows in (1, 2):
            np.savez(example, x=models.rows(rows))
            assert await served._control.poll() == []
            await ask(served)
    assert rollouts(dry, log) == [("failed", 1), ("loaded", 1), ("loaded", 1)]


@pytest.mark.parametrize("strict", [False, True])
async def test_one_bad_model_need_not_stop_the_others(dry, tmp_path, strict):
    source, errors = write(tmp_path / "models"), []
    name = 'a "bad" \\ one'
    (write(tmp_path / "a", 'backend: "tensorflow"').path / "m").rename(source.path / name)
    (write(tmp_path / "b", graph=RELU.replace("Relu", "No")).path / "m").rename(source.path / "b")
    options = {"exit_on_error": False, "strict_readiness": strict, "on_error": errors.append}
    async with serving(dry, source=source, mode="poll", **options) as served:
        await ask(served)
        unread, unloadable = (("UNAVAILABLE", str(error)) for error in errors)
        assert await index(served) == [unread, ("1", *unloadable), ("1", "READY")]
        assert (await metrics(served))["rollout_failed", name] == 1
        assert await served.is_ready() is not strict
        for folder in (name, "b"):
            shutil.rmtree(source.path / folder)
        await served._control.poll()
        assert (await served.is_ready(), await index(served)) == (True, [("1", "READY")])
