"""However a request ends, it ends in one event, and lets go of its inputs."""

import contextlib
import gc
import weakref
from collections import Counter

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import save
from tests.support import gather, logged, until
from trt_async.events import Dropped, Event, Inferred

pytestmark = pytest.mark.both_loops

LOOK = "look (int64[n] i) => (float[n] y) { y = Gather(table, i) }"


@pytest.fixture
def lookup(tmp_path):
    return save(tmp_path, LOOK, table=np.arange(10, dtype="f"))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def endings(events):
    """Each request's id, with how it ended."""
    for event in events:
        if isinstance(event, Dropped):
            yield event.request, event.reason
        elif isinstance(event, Inferred):
            outcome = "answered" if event.status == "ok" else "failed"
            yield from ((request, outcome) for request in event.requests)


async def test_every_request_ends_in_exactly_one_event(dry, lookup, log, paused):
    engine = await dry.load(lookup, max_batch=4, lanes=1, max_queue=4)

    async def ask(index, scope=None):
        with scope or anyio.CancelScope(), contextlib.suppress(trt_async.Error):
            await engine.infer({"i": np.array([index])})

    running, queued = anyio.CancelScope(), anyio.CancelScope()
    async with anyio.create_task_group() as tasks:
        with paused():
            for arguments in [(1, running), (2, queued), (3,), (99,), (4,), (5,), (0.5,)]:
                tasks.start_soon(ask, *arguments)
                await anyio.wait_all_tasks_blocked()
            await anyio.sleep(0.01)
            running.cancel()
            queued.cancel()
            await anyio.wait_all_tasks_blocked()
    await engine.aclose()
    await ask(6)

    events = logged(dry, log, Event)
    expected = "cancelled cancelled answered failed answered overloaded invalid closed"
    assert sorted(endings(events)) == list(enumerate(expected.split(), 1))
    waits = {event.request: event.queued_us for event in events if isinstance(event, Dropped)}
    assert waits[2] >= 10_000
    shared = Counter(n for event in events if isinstance(event, Inferred) for n in event.others)
    assert shared == {1: 1, 3: 1, 4: 1, 5: 1}  # The cancelled one ran on, and a batch failed.


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("max_batch", [None, 4])
async def test_a_failed_request_lets_go_of_its_inputs_with_no_collector(
    dry, lookup, warm, max_batch
):
    engine = await dry.load(lookup, {"i": ((1,), (1,), (4,))}, max_batch, lanes=1, max_queue=4)
    if warm:
        await engine.warmup({"i": (1,)})
    alive, errors = weakref.WeakValueDictionary(), Counter()

    async def ask(number, values):
        alive[number] = indices = np.array(values)
        try:
            await engine.infer({"i": indices})
        except trt_async.Error as error:
            errors[type(error).__name__] += 1

    await gather(*map(ask, range(12), [[99]] * 10 + [[0.5], [[1]]]))
    assert errors.keys() == {"InferenceError", "Overloaded", "InvalidType", "InvalidInput"}
    await until(lambda: not alive)


@pytest.mark.usefixtures("no_collector")
async def test_a_cancelled_request_lets_go_of_its_inputs_with_no_collector(dry, lookup, paused):
    engine = await dry.load(lookup, max_batch=4, lanes=1)
    alive = weakref.WeakValueDictionary()

    async def ask(number):
        alive[number] = indices = np.array([1])
        with anyio.move_on_after(0.01):
            await engine.infer({"i": indices})

    with paused():
        await gather(*map(ask, range(4)))
    await until(lambda: not alive)
