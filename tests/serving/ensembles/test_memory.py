"""What a request holds while it runs, and what is left of it afterwards."""

import gc
import weakref
from contextlib import suppress

import anyio
import numpy as np
import pytest

from tests.serving.ensembles.support import DECOUPLED, ROWS, XY, X, chain, step
from tests.serving.ensembles.test_requests import Gate, count
from tests.serving.models.support import ask
from tests.serving.repository.support import tensor
from trt_async import Error, InferenceError
from trt_async.serving.interface import Answer, Inference

pytestmark = pytest.mark.both_loops

MIB = 1 << 20
ANY_LENGTH = ROWS + tensor("input", "x", -1) + tensor("output", "y", -1)
JOIN = ROWS + tensor("input", "x", 4) + tensor("input", "z", 4) + tensor("output", "y", 4)


async def ignore(response):
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("ending", ["answered", "failed", "cancelled"])
@pytest.mark.parametrize("model", ["count", "chain", "fork", "branch", "stream", "nested"])
async def test_a_requests_tensors_go_when_it_ends(dry, repository, no_collector, model, ending):
    """A front end gets a cancelled request's block back only when nothing refers to its inputs."""

    async def last(inputs, request):
        if ending == "failed":
            raise InferenceError("no")
        if ending == "cancelled":
            await anyio.lowlevel.checkpoint()  # The other branch begins meanwhile.
            scope.cancel()
            await anyio.sleep_forever()
        return {"y": X}

    async def talk(inputs, request):
        await request.respond(Answer(0, {"y": inputs["x"]}))
        return await last(inputs, request)

    async def call():
        seen.append(weakref.ref(x := X.copy()))
        with scope, suppress(Error):
            await served.infer(Inference(model, 0, {"x": x}, respond=ignore))
            assert ending == "answered"

    seen, scope = [], anyio.CancelScope()
    repository.function("count", talk, DECOUPLED)
    repository.function("f")
    repository.function("last", last)
    repository.function("join", config=JOIN)
    repository.ensemble(*chain("f", "last"), name="chain")
    branches = step("last", "x", "l"), step("last", "x", "r")
    repository.ensemble(*branches, step("join", "l z=r", "y"), name="fork")
    both = ROWS + XY + tensor("output", "z", 4)
    repository.ensemble(step("f", "x", "z"), step("last", "x", "y"), name="branch", config=both)
    repository.ensemble(*chain("count", "last"), name="stream")
    repository.ensemble(*chain("stream", "fork"), name="nested")
    async with repository.serving(dry) as served:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call)
        await anyio.wait_all_tasks_blocked()
        assert [each() for each in seen] == [None]


@pytest.mark.parametrize("model", ["m", "outer"])
@pytest.mark.parametrize(
    ("size", "is_first", "running"),
    [(16, False, 500), (16 * MIB, False, 32), (4096 * MIB, False, 2), (8 * MIB, True, 64)],
)
async def test_large_intermediates_make_requests_wait(
    dry, repository, model, size, is_first, running
):
    """The small tensor of the first step must not be taken for the largest."""

    async def decode(inputs, request):
        await anyio.lowlevel.checkpoint()
        return {"y": np.broadcast_to(np.float32(0), (1, size // 4))}

    async def slow(inputs, request):
        await gate({"x": X}, request)
        return {"y": X}

    gate = Gate(is_open=True)
    repository.function("small", config=ANY_LENGTH)
    repository.function("decode", decode, ANY_LENGTH)
    repository.function("slow", slow, ANY_LENGTH)
    repository.ensemble(*chain("small", "decode", "slow"), config=ANY_LENGTH)
    repository.ensemble(*chain("m"), config=ANY_LENGTH, name="outer")
    async with repository.serving(dry) as served, anyio.create_task_group() as tasks:
        if not is_first:
            await ask(served, X, 0, model)
        gate = Gate()
        for _ in range(500):
            tasks.start_soon(ask, served, X, 0, model)
        await anyio.wait_all_tasks_blocked()
        queued = sum(served.version(m, 0).engines[0].statistics().queued for m in ("m", "outer"))
        assert (len(gate.requests), queued) == (running, 500 - running)
        gate.open.set()
    assert len(gate.requests) == 500


async def test_requests_that_end_together_make_no_more_room_than_they_had(dry, repository):
    async def decode(inputs, request):
        await anyio.lowlevel.checkpoint()
        return {"y": np.broadcast_to(np.float32(0), (1, 2 * MIB))}

    async def slow(inputs, request):
        return await gate({"x": X}, request)

    gate, batches = Gate(), []
    repository.function("decode", decode, ANY_LENGTH)
    repository.function("slow", slow, ANY_LENGTH)
    repository.ensemble(*chain("decode", "slow"), config=ANY_LENGTH)
    async with repository.serving(dry) as served, anyio.create_task_group() as tasks:
        for _ in range(4 * 64):
            tasks.start_soon(ask, served, X)
        while sum(batches) < 4 * 64:
            await anyio.wait_all_tasks_blocked()
            batches.append(len(gate.requests))
            full, gate = gate, Gate()
            full.open.set()
    assert batches == [64] * 4


async def test_one_vast_intermediate_is_forgotten(dry, repository):
    async def decode(inputs, request):
        return {"y": np.broadcast_to(np.float32(0), (1, 1 << 30)) if request.id else X}

    async def slow(inputs, request):
        return await gate({"x": X}, request)

    gate = Gate(is_open=True)
    repository.function("decode", decode, ANY_LENGTH)
    repository.function("slow", slow, ANY_LENGTH)
    repository.ensemble(*chain("decode", "slow"), config=ANY_LENGTH)
    async with repository.serving(dry) as served, anyio.create_task_group() as tasks:
        for number in range(300):
            await ask(served, X, id="" if number else "vast")
        gate = Gate()
        for _ in range(200):
            tasks.start_soon(ask, served, X)
        await anyio.wait_all_tasks_blocked()
        assert len(gate.requests) == 200
        gate.open.set()


async def test_a_response_does_not_wait_for_the_room_that_its_request_has(dry, repository):
    repository.function("count", count, DECOUPLED)
    repository.ensemble(*chain("count"), "max_inflight_requests: 1", name="inner")
    repository.ensemble(*chain("inner", "inner"))
    async with repository.serving(dry) as served:
        with anyio.fail_after(2):
            answer = await served.infer(Inference("m", 0, {"x": X}, respond=ignore))
    np.testing.assert_array_equal(answer.outputs["y"], 9 * X)
