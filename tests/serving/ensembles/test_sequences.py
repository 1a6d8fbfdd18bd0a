"""Sequences that reach a member through an ensemble."""

import anyio
import pytest

from tests.serving.ensembles.support import SEQUENCES, chain
from tests.serving.models.support import SUM, step
from tests.support import gather
from trt_async import InferenceError, InvalidInput

pytestmark = pytest.mark.both_loops

STATE = 'state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 4 }'
SUMMING = SEQUENCES.replace("oldest {}", "oldest {} " + STATE)
EXPLICIT = {"mode": "explicit", "load_models": ["m"]}


@pytest.fixture
async def held(repository):
    """Around a sum, a step that holds up an x of 10 and fails -1, and one that fails a sum of 0."""

    async def before(inputs, request):
        if inputs["x"][0, 0] == 10:
            await released.wait()
        if inputs["x"][0, 0] == -1:
            raise InferenceError("before")
        return {"y": inputs["x"]}

    async def after(inputs, request):
        if inputs["x"][0, 0] == 0:
            raise InferenceError("after")
        return {"y": inputs["x"]}

    released = anyio.Event()
    repository.function("before", before)
    repository.function("after", after)
    repository.engine("sum", SUM, SUMMING)
    repository.ensemble(*chain("sum"), name="inner")
    repository.ensemble(*chain("before", "inner", "after"))
    return released


async def test_steps_keep_their_order_and_their_version(dry, repository, held):
    async def note(*arguments):
        sums.append(await step(served, *arguments))

    sums = []
    async with repository.serving(dry, **EXPLICIT) as served:
        await note("a", "start")
        async with anyio.create_task_group() as tasks:
            for x in 10, 100:
                tasks.start_soon(note, "a", "", x)
                await anyio.wait_all_tasks_blocked()
            repository.engine("sum", SUM.replace("Add", "Sub"), SUMMING, version=2)
            repository.ensemble(*chain("before", "inner"))
            await gather(served.load("sum"), served.load("m"))
            tasks.start_soon(note, "a", "end", 1000)
            await note("b", "start")
            held.set()
    assert sums == [1, -1, 11, 111, 1111]


async def test_a_failure_ends_the_sequence_only_if_its_state_has_moved_on(dry, repository, held):
    async def gone():
        return False

    async with repository.serving(dry) as served:
        await step(served, "a", "start", 2)
        with pytest.raises(InferenceError, match="before"):
            await step(served, "a", x=-1)
        with pytest.raises(InferenceError, match="after"):
            await step(served, "a", x=-2)
        await step(served, "b", "start", client_waits=gone)
        for key in "ab":
            with pytest.raises(InvalidInput, match="is not open"):
                await step(served, key)


@pytest.mark.parametrize("is_last", [False, True])
async def test_a_step_that_is_cancelled_as_it_waits_ends_the_sequence(
    dry, repository, held, is_last
):
    async def refused():
        with pytest.raises(InvalidInput, match="is not open"):
            await step(served, "a")

    async with repository.serving(dry) as served:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(step, served, "a", "start", 10)
            await anyio.wait_all_tasks_blocked()
            async with anyio.create_task_group() as doomed:
                doomed.start_soon(step, served, "a")
                await anyio.wait_all_tasks_blocked()
                doomed.cancel_scope.cancel()
            if not is_last:
                tasks.start_soon(refused)
                await anyio.wait_all_tasks_blocked()
            held.set()
        await refused()
