"""Models come, change and go while requests are being served."""

import os
import threading

import anyio
import numpy as np
import pytest

from tests.serving.models.support import SQUARE, SUM, Shelf, X, ask, serving, spec_of, step
from tests.support import gather, until
from trt_async import Closed, Harness, InvalidModel, Unavailable
from trt_async.serving.classification import answered_by
from trt_async.serving.interface import Inference, NotFound

pytestmark = pytest.mark.both_loops


def explicit(harness, shelf, **options):
    return serving(harness, source=shelf, mode="explicit", load_models=["m"], **options)


async def states(served):
    return [tuple(entry.values())[1:] for entry in await served.index()]


async def until_states(served, *expected):
    with anyio.fail_after(60):
        while await states(served) != list(expected):
            await anyio.sleep(0.001)


@pytest.mark.parametrize("mode", ["none", "poll"])
async def test_control_is_refused_unless_it_is_explicit(dry, tmp_path, mode):
    async with serving(dry, source=Shelf(m=[spec_of(tmp_path)]), mode=mode) as served:
        for change in (served.load, served.unload):
            with pytest.raises(Unavailable, match=f"model 'm': .* not allowed.*'{mode}'"):
                await change("m")
        await ask(served)


async def test_models_are_loaded_and_unloaded_only_from_the_repository(dry, tmp_path):
    shelf, tables = Shelf(m=[spec_of(tmp_path)], spare=[spec_of(tmp_path, name="spare")]), []
    async with explicit(dry, shelf) as served:
        served.on_change.append(lambda: tables.append([info.name for info in served.table()]))
        ready = {"name": "m", "version": "1", "state": "READY"}
        assert await served.index() == [ready, {"name": "spare"}]
        assert await served.index(ready_only=True) == [ready]
        with pytest.raises(NotFound, match="not in the repository"):
            await served.load("../m")
        await served.unload("spare")
        await served.load("spare")
        await served.unload("m")
        assert tables == [["m", "spare"], ["spare"]]
        assert list(dry.statistics().engines) == ["spare"]
        assert await states(served) == [("1", "UNAVAILABLE", "unloaded"), ("1", "READY")]
        await served.load("m")
        await ask(served)


async def test_a_swap_under_load_loses_no_request(dry, tmp_path):
    shelf, seen = Shelf(m=[spec_of(tmp_path, joined=True)]), []

    async def client():
        while seen[-1:] != [2]:
            answer = await served.infer(Inference("m", 0, {"x": X}))
            np.testing.assert_array_equal(answer.outputs["y"], [2 * X, X * X][answer.version - 1])
            seen.append(answer.version)

    async with explicit(dry, shelf) as served:
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(client)
            await until(lambda: seen)
            shelf["m"] = [spec_of(tmp_path, SQUARE, 2, warm_lanes=True, options={"lanes": 1})]
            await served.load("m")
            assert served.versions("m") == [2]
        await until_states(served, ("1", "UNAVAILABLE", "unloaded"), ("2", "READY"))
    assert set(seen) == {1, 2}


async def test_open_sequences_finish_on_the_version_that_they_started_on(dry, tmp_path):
    fields = {"joined": True, "options": {"state": {"before": "after"}}}
    shelf = Shelf(m=[spec_of(tmp_path, SUM, **fields)])
    async with explicit(dry, shelf) as served:
        await step(served, "old", "start")
        shelf["m"] = [spec_of(tmp_path, SUM.replace("Add", "Sub"), 2, **fields)]
        await served.load("m")
        assert await step(served, "new", "start") == -1
        assert await states(served) == [("1", "UNLOADING"), ("2", "READY")]
        assert await step(served, "old", "end") == 2
        await until_states(served, ("1", "UNAVAILABLE", "unloaded"), ("2", "READY"))
        await served.unload("m")  # With a sequence open.
        assert dry.statistics().engines == {}


async def test_classes_have_the_labels_of_the_version_that_answered(dry, tmp_path):
    fields = {"joined": True, "options": {"state": {"before": "after"}}}
    shelf = Shelf(m=[spec_of(tmp_path, SUM, labels={"y": ("old",)}, **fields)])
    async with explicit(dry, shelf) as served:
        first = served.find("m")
        await step(served, "old", "start")
        shelf["m"] = [spec_of(tmp_path, SUM, 2, labels={"y": ("new",)}, **fields)]
        await served.load("m")
        await step(served, "new", "start")
        for asked, key in ((served.find("m"), "old"), (first, "new")):
            answer = await served.infer(Inference("m", 0, {"x": X}, sequence_id=key))
            assert answered_by(served, asked, answer).labels == {"y": (key,)}


async def test_an_unload_also_ends_the_sequences_of_a_version_that_was_replaced(dry, tmp_path):
    fields = {"joined": True, "options": {"state": {"before": "after"}}}
    shelf = Shelf(m=[spec_of(tmp_path, SUM, **fields)])
    async with explicit(dry, shelf) as served:
        await step(served, "old", "start")
        shelf["m"] = [spec_of(tmp_path, SUM, 2, **fields)]
        await served.load("m")
        await served.unload("m")
        assert dry.statistics().engines == {}
        with pytest.raises(NotFound):
            await step(served, "old")


async def test_a_load_sees_a_new_file_with_the_old_ones_size_and_date(dry, tmp_path):
    shelf = Shelf(m=[spec := spec_of(tmp_path)])
    os.utime(spec.file, (0, 0))
    async with explicit(dry, shelf) as served:
        spec.file.write_bytes(spec_of(tmp_path / "new", SQUARE).file.read_bytes())
        os.utime(spec.file, (0, 0))
        await served.load("m")
        np.testing.assert_array_equal(await ask(served), X * X)


@pytest.mark.skipif(os.name != "posix", reason="It makes symbolic links.")
@pytest.mark.parametrize("name", ["linked/weights", ".weights", "a/b/c/d/weights"])
async def test_a_load_sees_a_change_to_any_file_beside_the_model(dry, tmp_path, name):
    shelf = Shelf(m=[spec := spec_of(tmp_path)])
    folder = spec.file.parent
    (tmp_path / "elsewhere").mkdir()
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "circle").symlink_to(".")
    (weights := folder / name).parent.mkdir(parents=True, exist_ok=True)
    weights.write_bytes(b"old")
    async with explicit(dry, shelf) as served:
        first = served.find("m")
        await served.load("m")
        assert served.find("m") is first
        weights.write_bytes(b"newer")
        await served.load("m")
        assert served.find("m") is not first


async def test_the_server_can_stop_while_a_load_reads_the_repository(dry, tmp_path):
    shelf = Shelf(m=[kept := spec_of(tmp_path), spec_of(tmp_path, SQUARE, 2)])
    reading, stopping = threading.Event(), threading.Event()

    def read(name, override):
        reading.set()
        stopping.wait(60)
        return [kept]

    async def load():
        with pytest.raises(Closed, match="stopped before model 'm' was changed"):
            await served.load("m")

    async with anyio.create_task_group() as tasks, explicit(dry, shelf) as served:
        shelf.read = read
        tasks.start_soon(load)
        await until(reading.is_set)
        stopping.set()


async def test_a_failed_load_leaves_the_old_version_serving(dry, tmp_path):
    shelf = Shelf(m=[spec_of(tmp_path)])
    async with explicit(dry, shelf) as served:
        shelf["m"] = [spec_of(tmp_path, SQUARE, 2), broken := spec_of(tmp_path, SQUARE, 3)]
        broken.file.write_bytes(b"")
        with pytest.raises(InvalidModel, match="model 'm', version 3") as failure:
            await served.load("m")
        failed = [(version, "UNAVAILABLE", str(failure.value)) for version in "23"]
        assert await states(served) == [("1", "READY"), *failed]
        assert len(dry.statistics().engines) == 1
        np.testing.assert_array_equal(await ask(served), 2 * X)


async def test_loads_take_turns_and_outlive_their_callers(dry, tmp_path):
    shelf, loads, allowed = Shelf(m=[spec_of(tmp_path)]), [], anyio.Event()

    async def load(harness, file, **options):
        loads.append(file.parent.name)
        if loads[1:]:
            await allowed.wait()
        return await Harness.load(harness, file, **options)

    async with explicit(dry, shelf, load=load) as served:
        shelf["m"] = [*shelf["m"], spec_of(tmp_path, SQUARE, 2)]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(served.load, "m")
            await until_states(served, ("1", "READY"), ("2", "LOADING"))
            tasks.cancel_scope.cancel()
        allowed.set()
        assert await gather(served.load("m"), served.load("m")) == [None, None]
        assert (served.versions("m"), loads) == ([1, 2], ["1", "2"])


async def test_polling_follows_the_repository_and_reports_each_failure_once(dry, tmp_path, clock):
    shelf, errors = Shelf(m=[spec_of(tmp_path)]), []
    options = {"mode": "poll", "poll_seconds": 1, "on_error": errors.append}
    async with serving(dry, source=shelf, **options) as served:
        first, shelf["bad"] = served.find("m"), InvalidModel("model 'bad' has no version")
        await clock.advance_until(lambda: errors)
        spec_of(tmp_path / "new", SQUARE).file.replace(shelf["m"][0].file)
        await clock.advance_until(lambda: served.find("m") is not first)
        np.testing.assert_array_equal(await ask(served), X * X)
        del shelf["m"]
        await clock.advance_until(lambda: not dry.statistics().engines)
        await until_states(served, ("UNAVAILABLE", "model 'bad' has no version"))
    assert [str(error) for error in errors if "'bad'" in str(error)] == [str(shelf["bad"])]
