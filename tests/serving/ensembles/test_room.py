"""Requests that wait for room in an ensemble, or in one of its steps."""

import anyio
import pytest

from tests.serving.ensembles.support import PLAIN, X, chain
from tests.serving.ensembles.test_requests import Gate
from tests.serving.models.support import ask
from tests.support import gather
from trt_async import Expired
from trt_async.serving.models.ensembles.admission import Room

pytestmark = pytest.mark.both_loops

LEVELS = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"


@pytest.fixture(params=["memory", "max_inflight_requests"])
def member(request, repository, monkeypatch):
    """It is the only step of an ensemble that has room for one request."""
    repository.function("f", gate := Gate(), PLAIN + LEVELS)
    if request.param == "memory":
        for name in "_AT_FIRST", "_FEWEST", "_BYTES":
            monkeypatch.setattr(f"trt_async.serving.models.ensembles.admission.{name}", 1)
        repository.ensemble(*chain("f"))
    else:
        repository.ensemble(*chain("f"), "max_inflight_requests: 1")
    return gate


async def test_the_most_urgent_gets_room_first(dry, repository, member):
    async def send(label, priority):
        await ask(served, X, id=label, priority=priority)

    async with repository.serving(dry) as served, anyio.create_task_group() as tasks:
        for label, priority in zip("abcdef", [3, 3, 0, 2, 1, 0], strict=True):
            tasks.start_soon(send, label, priority)
            await anyio.wait_all_tasks_blocked()
        member.open.set()
    assert "".join(request.id for request in member.requests) == "aecdfb"


async def test_a_request_expires_while_it_waits_for_room(dry, repository, member):
    async with repository.serving(dry) as served:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, served, X)
            await anyio.wait_all_tasks_blocked()
            with anyio.fail_after(10):
                (error,) = await gather(ask(served, X, timeout_us=1000))
            member.open.set()
        assert type(error) is Expired
        assert "no room in the ensemble within 0.001 s" in str(error)
        await ask(served, X)
        assert len(member.requests) == 2


@pytest.mark.parametrize("has_turn", [False, True])
async def test_a_cancelled_waiter_keeps_no_room(has_turn):
    async def wait():
        with scope:
            await room.enter(1, 0)
            room.leave()

    room, scope = Room(1), anyio.CancelScope()
    await room.enter(1, 0)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
        if has_turn:
            room.leave()
    assert (room.free, room.waiting) == (has_turn, 0)
