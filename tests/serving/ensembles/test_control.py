"""Ensembles and their members come, change and go."""

import json

import anyio
import numpy as np
import pytest

from tests.serving.ensembles.support import DECOUPLED, NEGATE, PLAIN, ROWS, X, chain, step
from tests.serving.ensembles.test_requests import Gate
from tests.serving.models.support import ask
from tests.serving.repository import test_open_axes
from tests.serving.repository.support import RELU, tensor
from tests.support import gather, until
from trt_async import InvalidModel, Unavailable
from trt_async.serving.classification import answered_by
from trt_async.serving.interface import Inference, NotFound

pytestmark = pytest.mark.both_loops

EXPLICIT = {"mode": "explicit", "load_models": ["m"]}
ANY_LENGTH = "max_batch_size: 2 " + tensor("input", "x", -1) + tensor("output", "y", -1)


def names(served):
    return sorted(info.name for info in served.table())


async def reason(served, name="m"):
    return next(entry.get("reason") for entry in await served.index() if entry["name"] == name)


@pytest.mark.parametrize("at_start", [False, True])
async def test_to_load_an_ensemble_loads_its_members(dry, repository, at_start):
    repository.function("spare")
    repository.engine("negate")
    repository.ensemble(*chain("negate"), name="z")
    repository.ensemble(*chain("z", "negate", "z"))
    async with repository.serving(dry, mode="explicit", load_models=["m"] * at_start) as served:
        if not at_start:
            assert await gather(*map(served.load, ["m", "z", "m"])) == [None] * 3
        assert names(served) == ["m", "negate", "z"]
        np.testing.assert_array_equal(await ask(served, X), -X)
        await served.unload("m")
        assert names(served) == ["negate", "z"]


async def test_a_load_may_bring_an_ensembles_configuration_and_keeps_a_members(dry, repository):
    repository.engine("negate")
    repository.function("f")
    repository.ensemble(*chain("f"))
    async with repository.serving(dry, **EXPLICIT) as served:
        await served.load("negate", '{"max_batch_size": 16}')
        config = json.dumps(served.find("m").config).replace('"f"', '"negate"')
        await served.load("m", config)
        np.testing.assert_array_equal(await ask(served, X), -X)
        assert served.find("negate").max_batch_size == 16


async def test_ensembles_that_contain_each_other_are_refused_and_hang_nothing(dry, repository):
    repository.ensemble(*chain("b"), name="a")
    repository.ensemble(*chain("a"), name="b")
    errors = []
    options = {"mode": "explicit", "load_models": ["a"], "on_error": errors.append}
    async with repository.serving(dry, exit_on_error=False, **options) as served:
        with anyio.fail_after(60):
            errors += await gather(served.load("a"), served.load("b"))
        assert ["form a cycle" in str(error) for error in errors] == [True] * 4
        repository.function("f")
        repository.ensemble(*chain("f"), name="a")
        await served.load("b")
        repository.ensemble(*chain("b"), name="a")
        with pytest.raises(InvalidModel, match="form a cycle"):
            await served.load("a")
        await ask(served, X, model="b")


async def test_polling_loads_an_ensemble_once_its_member_can_be(dry, repository):
    repository.ensemble(*chain("z"))
    repository.engine("z", config="max_batch_size: -1")
    async with repository.serving(dry, mode="poll", exit_on_error=False) as served:
        assert "that model is not loaded: model 'z'" in await reason(served)
        await served._control.poll()
        assert served._rollouts.counts["m", "failed"] == 1
        for _ in range(2):
            repository.engine("z")
            assert await served._control.poll() == []
            assert (await served.is_ready("m"), await reason(served)) == (True, None)
            repository.remove("z")
            assert len(await served._control.poll()) == 1
            assert not await served.is_ready("m")


async def test_it_is_not_ready_while_a_member_is_gone_or_does_not_fit(dry, repository):
    async def is_refused(cause):
        assert (await served.is_ready("m"), await served.is_ready()) == (False, True)
        assert cause in await reason(served)
        with pytest.raises(Unavailable) as refusal:
            await ask(served, X)
        assert (cause in str(refusal.value), first.requests) == (True, [])

    repository.function("first", first := Gate(is_open=True))
    repository.function("f")
    repository.ensemble(*chain("f"), name="inner")
    repository.ensemble(*chain("first", "inner"))
    async with repository.serving(dry, **EXPLICIT) as served:
        await served.unload("f")
        await is_refused("step[0] (model 'f') cannot run, as that model is not loaded")
        repository.function("f", config=PLAIN.replace('"y"', '"z"'))
        await served.load("f")
        await is_refused("no longer fits: step[0] (model 'f') has no output 'y'")
        repository.function("f", config=DECOUPLED)
        await served.load("f")
        await is_refused("would become decoupled")
        await served.load("m")
        assert (await served.is_ready("m"), served.find("m").decoupled) == (True, True)


@pytest.mark.parametrize("second", ["e", "inner"])
async def test_a_request_keeps_the_versions_that_it_arrived_with(dry, repository, second):
    async def gets(y):
        np.testing.assert_array_equal(await ask(served, X), y)

    repository.function("first", first := Gate())
    repository.engine("e")
    repository.ensemble(*chain("e"), name="inner")
    repository.ensemble(*chain("first", second))
    async with repository.serving(dry, **EXPLICIT) as served, anyio.create_task_group() as tasks:
        tasks.start_soon(gets, -X)
        await until(lambda: first.requests)
        repository.engine("e", RELU, version=2)
        await served.load("e")
        tasks.start_soon(gets, X)
        await until(lambda: first.requests[1:])
        tasks.start_soon(served.unload, "e")
        await until(lambda: not served.versions("e"))
        first.open.set()
        await until(lambda: not dry.statistics().engines)


@pytest.mark.parametrize("name", ["e", "m"])
async def test_a_step_may_unload_and_load_what_its_own_request_holds(dry, repository, name):
    async def first(inputs, request):
        await served.unload(name)
        await served.load(name)
        return {"y": inputs["x"]}

    repository.function("first", first)
    repository.engine("e")
    repository.ensemble(*chain("first", "e"))
    async with repository.serving(dry, **EXPLICIT) as served:
        with anyio.fail_after(2):
            np.testing.assert_array_equal(await ask(served, X), -X)
        await until(lambda: not served._catalog.retired)


async def test_a_request_that_hangs_does_not_hold_up_polling(dry, repository):
    repository.function("m", stuck := Gate())
    async with repository.serving(dry, mode="poll") as served, anyio.create_task_group() as tasks:
        tasks.start_soon(ask, served, X)
        await until(lambda: stuck.requests)
        repository.remove("m")
        repository.function("new")
        with anyio.fail_after(2):
            assert await served._control.poll() == []
        assert [entry["state"] for entry in await served.index()] == ["READY"]
        stuck.open.set()


async def test_unload_dependents_spares_what_was_asked_for_or_is_still_used(dry, repository):
    for name in "asked", "deep", "shared":
        repository.function(name)
    repository.ensemble(*chain("deep"), name="inner")
    repository.ensemble(*chain("shared"), name="other")
    repository.ensemble(*chain("deep", "asked", "inner", "shared"))
    async with repository.serving(dry, **EXPLICIT) as served:
        await gather(served.load("asked"), served.load("other"))
        await served.unload("m", dependents=True)
        assert names(served) == ["asked", "other", "shared"]
        await served.unload("other", dependents=True)
        await served.unload("asked")
        await served.load("m")
        await served.unload("m", dependents=True)
        assert names(served) == []


async def test_a_step_may_name_a_version(dry, repository):
    for version, graph in (1, NEGATE), (2, RELU):
        repository.engine("e", graph, ROWS + "version_policy { all {} }", version)
    repository.ensemble(step("e", "x", "y", version=1))
    async with repository.serving(dry) as served:
        np.testing.assert_array_equal(await ask(served, X), -X)


async def test_members_with_open_axes_are_rebuilt_and_lose_no_request(dry, repository):
    for name in "ab":
        repository.engine(name, test_open_axes.NEGATE, ANY_LENGTH)
    repository.ensemble(*chain("a", "b", "a"), config=ANY_LENGTH)
    async with repository.serving(dry) as served:
        for lengths in (3,), (3, 9, 2, 9, 3):
            asked = [test_open_axes.negates(served, length) for length in lengths]
            assert await gather(*asked) == [None] * len(lengths)
        await until(lambda: not served._catalog.retired)


async def test_an_unload_does_not_wait_for_a_request_that_waits_for_a_rebuild(dry, repository):
    """The rebuild needs the model's turn, which the unload gets first."""

    async def is_told():
        with pytest.raises(NotFound, match="unknown model 'a'"):
            await ask(served, X)

    repository.engine("a", test_open_axes.NEGATE, ANY_LENGTH)
    repository.ensemble(*chain("a"), config=ANY_LENGTH)
    async with repository.serving(dry, **EXPLICIT) as served:
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks, served._control._turns["a"]:
                for change in (lambda: served.unload("a"), is_told):
                    tasks.start_soon(change)
                    await anyio.wait_all_tasks_blocked()


async def test_python_models_start_together(dry, repository):
    async def load(spec, models):
        loading.append(spec.name)
        await until(lambda: len(loading) == 3)
        return await usual(spec, models)

    loading, usual, repository.load = [], repository.load, load
    for name in "abc":
        repository.function(name)
    async with repository.serving(dry) as served:
        assert names(served) == ["a", "b", "c"]


async def test_one_failure_ends_the_start_without_waiting_for_the_rest(dry, repository):
    async def load(spec, models):
        if spec.name == "a":
            await anyio.sleep_forever()
        raise InvalidModel("it is broken")

    repository.load = load
    for name in "ab":
        repository.function(name)
    with anyio.fail_after(60), pytest.raises(InvalidModel, match=r"model 'b'.*broken"):
        async with repository.serving(dry):
            pass


async def test_an_output_has_the_labels_that_its_member_has_now(dry, repository):
    labelled = 'output { name: "y" data_type: TYPE_FP32 dims: 4 label_filename: "labels" }'
    repository.function("last", config=ROWS + tensor("input", "x", 4) + labelled)
    repository.ensemble(*chain("last"), name="z")
    repository.ensemble(*chain("z"))
    (repository.path / "last/labels").write_text("cat\ndog")

    async def labels():
        answer = await served.infer(Inference("m", 0, {"x": X}))
        return answered_by(served, served.find("m", 0), answer).labels

    async with repository.serving(dry, **EXPLICIT) as served:
        assert await labels() == {"y": ("cat", "dog")}
        await served.load("m")
        assert (await served.statistics("m"))[0]["inference_count"] == 1  # It was not replaced.
        (repository.path / "last/labels").write_text("ant\nbee")
        await served.load("last")
        assert await labels() == {"y": ("ant", "bee")}
