"""Requests that an engine reads from a front end's shared memory, and answers there."""

import asyncio
import contextlib
import random
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests import models
from tests.serving.frontends.support import ask, filled, linked, pinned, taken
from tests.serving.models.support import SQUARE, SUM, Shelf, declared, engine_of, serving, spec_of
from tests.support import during_captures, gather, logged, until
from trt_async import Expired, InferenceError, InvalidInput, LengthBuckets, Overloaded
from trt_async.events import Declined, Dropped, Inferred, Leased, Unpinned
from trt_async.execution.pool import Pool
from trt_async.execution.transfers import Transfers
from trt_async.runtime.bundler import Place
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.serving.frontends.intake import Intake
from trt_async.serving.interface import Inference
from trt_async.serving.models import ServedModels
from trt_async.serving.models.spec import QueuePolicy

JOINED = {"joined": True, "warm_lanes": True}
LOOKUP = "m (int64[n, 1] x) => (float[n, 1] y) { y = Gather(table, x) }"


@pytest.fixture
def singly(monkeypatch):
    """The requests that were not bundled."""
    requests, infer = [], ServedModels.infer

    def counting(served, request):
        requests.append(request.id)
        return infer(served, request)

    monkeypatch.setattr(ServedModels, "infer", counting)
    return requests


@contextlib.asynccontextmanager
async def bundling(harness, spec, x, singly=None):
    async with serving(harness, spec) as served, linked(served) as ends:
        await pinned(ends, x)
        if singly:
            singly.clear()
        ends.served = served
        yield ends


@pytest.fixture
def stuck(dry, tmp_path, paused):
    """A request holds the only lane until the block ends. ``queue`` adds others behind it."""

    @contextlib.asynccontextmanager
    async def stuck(options=None, **fields):
        spec = spec_of(tmp_path, options={"lanes": 1, **(options or {})}, **JOINED, **fields)
        async with bundling(dry, spec, filled(0)) as ends:
            ends.engine = engine = engine_of(dry)

            async def queue(values, waiting, **request):
                asked = [ask(ends, filled(v), id=str(v), **request) for v in values]
                tasks = list(map(asyncio.create_task, asked))
                await until(lambda: engine.statistics().queued == waiting)
                return tasks

            with paused():
                ends.first, ends.queue = asyncio.create_task(ask(ends, filled(0))), queue
                await until(lambda: engine.statistics().running)
                ends.resume = dry._device.backend.memory.running.set
                yield ends
            await asyncio.wait([ends.first])

    return stuck


def labels(harness, log):
    """Of each batch."""
    events = logged(harness, log, Inferred)
    return [[c.get("request_id") for c in event.context] for event in events if event.context]


@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.parametrize(("rows", "width"), [(1, 4), (3, 4), (1, 1 << 15), (2, 1 << 18)])
async def test_each_request_gets_its_own_answer_with_no_task(
    harness, log, tmp_path, singly, rows, width, joined
):
    text = models.DOUBLE.replace("4", str(width))
    spec = spec_of(tmp_path, text, joined=joined, warm_lanes=True)
    async with bundling(harness, spec, filled(0, rows, width)) as ends:
        for _ in range(4):  # A burst takes more segments, which are pinned in their turn.
            singly.clear()
            inputs = [filled(value, rows, width) for value in range(13)]
            for x, answer in zip(
                inputs, await gather(*(ask(ends, x) for x in inputs)), strict=True
            ):
                assert_array_equal(answer["y"], 2 * x)
            del answer
            await pinned(ends, inputs[0])
        (counts,) = await ends.served.statistics()
        assert len(singly) == 0
    answered = [id for event in logged(harness, log, Inferred) for id in event.requests]
    assert len(set(answered)) == len(answered) == 2 + 4 * 15
    assert counts["inference_stats"]["success"]["count"] == len(answered)
    assert counts["inference_count"] == rows * len(answered)
    assert engine_of(harness).statistics().requests == len(answered)


async def test_bundles_are_split_to_fill_batches_and_keep_their_order(dry, log, stuck):
    async with stuck() as ends:
        tasks = [*await ends.queue(range(1, 4), 3), *await ends.queue(range(4, 11), 10)]
        ends.resume()
        for value, answer in enumerate(await asyncio.gather(*tasks), 1):
            assert_array_equal(answer["y"], 2 * filled(value))
    batches = labels(dry, log)
    assert batches[:2] == [list("1234"), list("5678")]
    assert [label for batch in batches[2:] for label in batch] == ["9", "10"]


@contextlib.asynccontextmanager
async def front_ends(harness, spec, x, count=3):
    async with serving(harness, spec) as served, contextlib.AsyncExitStack() as stack:
        intake = Intake(served)
        every = []
        for _ in range(count):
            every.append(ends := await stack.enter_async_context(linked(served, intake=intake)))
            for _ in range(2):  # A large answer keeps its block for a while, so it takes two.
                await pinned(ends, x)
            await until(lambda: not taken(every[-1]))
        yield every


@pytest.fixture
def bundles(monkeypatch):
    """For each bundle that is submitted, the number of its requests and of their segments."""
    seen, submit = [], Dispatcher.submit_bundles

    def noting(dispatcher, served, given):
        seen.extend((bundle.count, len(bundle.blocks)) for bundle in given)
        submit(dispatcher, served, given)

    monkeypatch.setattr(Dispatcher, "submit_bundles", noting)
    return seen


@pytest.mark.parametrize("width", [4, 1 << 18])
async def test_the_requests_of_several_front_ends_make_one_call(
    harness, log, tmp_path, bundles, width
):
    spec = spec_of(tmp_path, models.DOUBLE.replace("4", str(width)), **JOINED)
    inputs = [filled(value, 1, width) for value in range(3)]
    async with front_ends(harness, spec, inputs[0]) as every:
        bundles.clear()
        asked = [ask(every[n], x, id=str(n) * (n > 0)) for n, x in enumerate(inputs)]
        assert_array_equal([answer["y"] for answer in await gather(*asked)], 2 * np.array(inputs))
    assert bundles == [(3, 3)]
    assert [set(batch) for batch in labels(harness, log)] == [{None, "1", "2"}]


async def test_a_front_end_that_dies_takes_only_its_own_requests_from_a_bundle(
    dry, log, tmp_path, paused, bundles
):
    spec = spec_of(tmp_path, options={"lanes": 1}, **JOINED)
    async with front_ends(dry, spec, filled(0)) as every:
        statistics = engine_of(dry).statistics
        with paused():
            first = asyncio.create_task(ask(every[0], filled(0)))
            await until(lambda: statistics().running)
            tasks = [asyncio.create_task(ask(every[n % 3], filled(n))) for n in range(6)]
            await until(lambda: statistics().queued == 6)
            every[1].proxy.close()
            await until(lambda: statistics().queued == 4)
        await first
        for n, answer in enumerate(await gather(*tasks)):
            if n % 3 == 1:
                assert type(answer) is trt_async.Closed
            else:
                assert_array_equal(answer["y"], 2 * filled(n))
    assert bundles[-2:] == [(4, 2), (2, 1)]
    assert [event.reason for event in logged(dry, log, Dropped)] == ["cancelled"] * 2


async def test_a_batch_names_every_segment_that_it_uses(dry, tmp_path, monkeypatch):
    """The ledger could not otherwise tell that one was unpinned too early."""
    jobs, collect = [], Transfers.collect
    async with front_ends(dry, spec_of(tmp_path, **JOINED), filled(0)) as every:
        monkeypatch.setattr(
            Transfers, "collect", lambda t, job: (jobs.append(job), collect(t, job))
        )
        await gather(*(ask(ends, filled(1)) for ends in every))
        segments = [segment for ends in every for segment in ends.link._segments.values()]
        blocks = {lease.id for segment in segments for lease in segment._leases.values()}
        job = jobs.pop()
        assert (len(blocks), blocks <= job.uses, blocks <= job.writes) == (3, True, True)


async def test_requests_get_their_replies_if_their_bundle_cannot_be_made(
    dry, tmp_path, monkeypatch
):
    def out_of_memory(*arguments):
        raise MemoryError

    async with front_ends(dry, spec_of(tmp_path, **JOINED), filled(0)) as every:
        with monkeypatch.context() as patch:
            patch.setattr(Place, "within", out_of_memory)
            failures = await gather(*(ask(ends, filled(1)) for ends in every))
        assert ["MemoryError" in str(failure) for failure in failures] == [True] * 3
        assert not every[0].link.models.version("m", 0).in_use
        assert_array_equal((await ask(every[0], filled(1)))["y"], 2 * filled(1))


async def test_a_more_urgent_bundle_goes_first(dry, log, stuck):
    async with stuck() as ends:
        tasks = await ends.queue(range(1, 5), 4, priority=5)
        tasks += await ends.queue(range(5, 9), 8, priority=1)
        ends.resume()
        await asyncio.gather(*tasks)
    assert labels(dry, log) == [list("5678"), list("1234")]


async def test_an_urgent_request_displaces_just_one_of_a_bundle(stuck):
    async with stuck({"max_queue": 4}) as ends:
        tasks = await ends.queue(range(4), 4, priority=5)
        tasks += await ends.queue([9], 4, priority=1)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ends.resume()
        assert list(map(type, await gather(*tasks))) == [dict, dict, dict, Overloaded, dict]


async def test_a_request_that_is_cancelled_leaves_its_bundle(dry, log, stuck):
    async with stuck() as ends:
        tasks = await ends.queue(range(1, 5), 4)
        tasks.pop(2).cancel()
        await until(lambda: taken(ends) == 4)
        assert ends.engine.statistics().queued == 3
        ends.resume()
        for value, answer in zip((1, 2, 4), await asyncio.gather(*tasks), strict=True):
            assert_array_equal(answer["y"], 2 * filled(value))
        (counts,) = await ends.served.statistics()
    assert [label for batch in labels(dry, log) for label in batch] == list("124")
    assert [(e.reason, e.context) for e in logged(dry, log, Dropped)] == [
        ("cancelled", {"request_id": "3"})
    ]
    assert counts["inference_stats"]["fail"]["count"] == 1


async def test_a_cancelled_requests_block_is_not_reused_while_the_gpu_has_it(stuck):
    async with stuck() as ends:
        ends.first.cancel()
        await asyncio.wait([ends.first])
        await ends.link.ping().wait()  # Any reply to the cancellation comes before this one.
        assert taken(ends) == 1
        (task,) = await ends.queue([7], 1)
        ends.resume()
        assert_array_equal((await task)["y"], 2 * filled(7))
        assert taken(ends) == 0


async def test_a_dead_front_ends_memory_lasts_until_the_gpu_has_written_to_it(dry, log, stuck):
    async with stuck() as ends:
        tasks = await ends.queue(range(1, 4), 3)
        ends.proxy.close()
        await ends.link.closed.wait()
        failures = await gather(ends.first, *tasks)
        assert set(map(type, failures)) == {trt_async.Closed}
        assert ends.engine.statistics().cancelled == 3
        dry._device.pool.trim()
        (block,) = [e.block for e in logged(dry, log, Leased) if e.purpose == "shared"]
        is_unpinned = lambda: (block,) in [e.blocks for e in logged(dry, log, Unpinned)]  # noqa: E731
        assert not is_unpinned()
        ends.resume()
        await until(is_unpinned)
    assert dry.healthy


async def test_every_request_of_a_late_bundle_expires(dry, log, stuck):
    async with stuck() as ends:
        late = await gather(*(ask(ends, filled(v), timeout_us=20_000) for v in range(3)))
    assert [(type(error), "model 'm'" in str(error)) for error in late] == [(Expired, True)] * 3
    dropped = logged(dry, log, Dropped)
    assert [(e.reason, e.rows) for e in dropped] == [("expired", 1)] * 3
    assert len({event.request for event in dropped}) == 3


@pytest.mark.parametrize(
    "limit", [{"options": {"max_queue": 5}}, {"queue_policy": QueuePolicy(max_queue_size=5)}]
)
async def test_a_queue_takes_just_as_many_requests_as_it_has_room_for(stuck, limit):
    async with stuck(**limit) as ends:
        tasks = [*await ends.queue(range(3), 3), *await ends.queue(range(4), 5)]
        await until(lambda: sum(task.done() for task in tasks) == 2)
        ends.resume()
        assert list(map(type, await gather(*tasks))) == [dict] * 5 + [Overloaded] * 2


async def test_a_request_that_fails_takes_no_other_of_its_bundle_with_it(
    dry, log, tmp_path, singly
):
    spec = spec_of(tmp_path, **JOINED)
    models.save(spec.file.parent, LOOKUP, table=np.arange(10, dtype="f"))
    async with bundling(dry, spec, np.array([[0]]), singly) as ends:
        answers = await gather(*(ask(ends, np.array([[x]]), id=str(x)) for x in (1, 2, 99, 3, 4)))
    assert type(answers.pop(2)) is InferenceError
    assert [answer["y"].item() for answer in answers] == [1, 2, 3, 4]
    failed = [e.context for e in logged(dry, log, Inferred) if e.status != "ok" and e.requests]
    assert (failed, singly) == ([({"request_id": "99"},)], [])
    assert (dry.report().requests.answered, dry.report().requests.failed) == (6, 1)


async def test_padded_requests_get_answers_of_their_own_lengths(harness, tmp_path, singly):
    text = "m (float[n, t] x) => (float[n, t] y) { y = Add(x, x) }"
    options = {"lengths": LengthBuckets(1, [8], {"x": 0})}
    spec = spec_of(tmp_path, text, options=options, **JOINED)
    async with bundling(harness, spec, filled(0), singly) as ends:
        inputs = [filled(value, 1 + value % 2, 1 + value % 8) for value in range(24)]
        for _ in range(2):
            for x, answer in zip(
                inputs, await gather(*(ask(ends, x) for x in inputs)), strict=True
            ):
                assert_array_equal(answer["y"], 2 * x, strict=True)
    assert singly == []


async def test_a_reshaped_model_is_bundled_too(harness, tmp_path, singly):
    tensors = {
        kind: declared(n, 2, 2, reshape=(4,)) for kind, n in [("inputs", "x"), ("outputs", "y")]
    }
    x = filled(1).reshape(1, 2, 2)
    async with bundling(harness, spec_of(tmp_path, **JOINED, **tensors), x, singly) as ends:
        for value, answer in enumerate(await gather(*(ask(ends, x + v) for v in range(5)))):
            assert_array_equal(answer["y"], 2 * (x + value), strict=True)
        assert singly == []
        with pytest.raises(InvalidInput, match=r"model 'm'.*expected \[-1, 2, 2\]"):
            await ask(ends, filled(1))


async def test_an_output_whose_shape_follows_the_data_is_whole(dry, tmp_path):
    """TensorRT-RTX has no operator whose output's shape follows the data."""
    text = "m (float[n, 4] x) => (int64[2, k] y, float[n, 4] z) { y = NonZero(x)  z = Neg(x) }"
    async with bundling(
        dry, spec_of(tmp_path, text, max_batch_size=0), np.eye(4, dtype="f")
    ) as ends:
        for count in (0, 4, 1, 16, 3, 16):
            x = (np.arange(16) < count).astype("f").reshape(4, 4)
            answer = await ask(ends, x)
            assert_array_equal(answer["y"], np.nonzero(x))
            assert_array_equal(answer["z"], -x)
        assert (await ends.proxy.expect(Inference("m", 0, {"x": x}))).nbytes == 2 * 16 * 8 + 64


async def test_a_new_version_takes_over_with_no_request_lost_or_wrong(dry, tmp_path):
    shelf = Shelf(m=[spec_of(tmp_path, **JOINED)])
    options = {"source": shelf, "mode": "explicit", "load_models": ["m"]}
    async with serving(dry, **options) as served, linked(served) as ends:

        async def client(seed):
            draw, versions = random.Random(seed), set()
            while 2 not in versions:
                x = filled(draw.random())
                task = asyncio.create_task(ends.proxy.infer(Inference("m", 0, {"x": x})))
                if draw.random() < 0.2:
                    await asyncio.sleep(draw.random() / 2000)
                    task.cancel()
                    continue
                versions.add((answer := await task).version)
                assert_array_equal(answer.outputs["y"], x + x if answer.version == 1 else x * x)

        clients = asyncio.gather(*map(client, range(20)))
        await until(lambda: engine_of(dry).statistics().requests > 200)
        shelf["m"] = [spec_of(tmp_path, SQUARE, 2, **JOINED)]
        await served.load("m")
        await clients
        await until(lambda: not taken(ends) and len(dry._engines()) == 1)


async def test_requests_are_copied_where_nothing_more_may_be_pinned(backend, tmp_path, singly):
    async with (
        trt_async.open_harness(backend=backend, pinned_limit=0) as harness,
        bundling(harness, spec_of(tmp_path, **JOINED), filled(0), singly) as ends,
    ):
        assert_array_equal((await ask(ends, filled(1), id="a"))["y"], 2 * filled(1))
    assert singly == ["a"]


async def test_a_front_ends_block_never_gets_another_owner(dry, tmp_path, monkeypatch):
    monkeypatch.setattr(Pool, "unshare", lambda pool, slab: None)
    async with bundling(dry, spec_of(tmp_path, **JOINED), filled(0)) as ends:
        (segment,) = ends.link._segments.values()
        memory = segment.memory
    dry.empty(len(memory), np.uint8).fill(0xAB)
    assert memory[-1] == 0


@pytest.mark.parametrize("waits", [True, False])
async def test_a_step_whose_client_has_gone_ends_its_sequence(dry, tmp_path, waits):
    async def client_waits():
        return waits

    spec = spec_of(tmp_path, SUM, options={"state": {"before": "after"}})
    async with serving(dry, spec) as served, linked(served) as ends:
        x = filled(1)
        first = ask(ends, x, sequence_id=5, sequence_start=True, client_waits=client_waits)
        _, second = await gather(first, ask(ends, x, sequence_id=5))
    if waits:
        assert_array_equal(second["y"], 2 * x)
    else:
        assert "is not open" in str(second)


async def test_a_step_stays_with_its_version_though_the_next_takes_bundles(dry, tmp_path):
    shelf = Shelf(m=[spec_of(tmp_path, SUM, options={"state": {"before": "after"}})])
    options = {"source": shelf, "mode": "explicit", "load_models": ["m"]}
    async with serving(dry, **options) as served, linked(served) as ends:
        await ask(ends, filled(1), sequence_id=5, sequence_start=True)
        shelf["m"] = [spec_of(tmp_path, version=2, **JOINED)]
        await served.load("m")
        await pinned(ends, filled(0))
        step = Inference("m", 0, {"x": filled(1)}, sequence_id=5)
        assert (await ends.proxy.infer(step)).version == 1


async def test_steps_that_are_cancelled_while_they_await_their_turn_are_on_record(
    dry, tmp_path, paused
):
    spec = spec_of(tmp_path, SUM, options={"state": {"before": "after"}})
    async with serving(dry, spec) as served, linked(served) as ends:
        await ask(ends, filled(1), sequence_id=5, sequence_start=True)
        with paused():
            tasks = [asyncio.create_task(ask(ends, filled(1), sequence_id=5)) for _ in range(3)]
            await until(lambda: engine_of(dry).statistics().running)
            await ends.link.ping().wait()
            for task in tasks:
                task.cancel()
            await until(lambda: dry.report().requests.cancelled == 3)
        await until(lambda: not taken(ends))
    assert dry.report().requests.total == 4


async def test_memory_is_unpinned_while_another_engine_captures(
    harness, log, double, tmp_path, monkeypatch
):
    async with bundling(harness, spec_of(tmp_path, **JOINED), filled(0)) as ends:
        (segment,) = ends.link._segments.values()
        during_captures(monkeypatch, harness, lambda: (segment._leases.clear(), time.sleep(0.05)))
        engine = await harness.load(double, models.ROWS, 4)
        assert engine.statistics().graphs
        assert_array_equal((await ask(ends, filled(1)))["y"], 2 * filled(1))
    assert not logged(harness, log, Declined)


async def test_each_request_of_a_bundle_has_its_span(dry, log, tmp_path, singly, telemetry):
    parent = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    async with bundling(dry, spec_of(tmp_path, **JOINED), filled(0), singly) as ends:
        before = len(telemetry.finished())
        await gather(*(ask(ends, filled(value), id=str(value)) for value in range(4)))
        await ask(ends, filled(0), id="traced", trace=parent)
    *bundled, traced = [span for span in telemetry.finished()[before:] if span.name == "infer m"]
    requests = [each for event in logged(dry, log, Inferred) for each in event.requests]
    about = [(s.attributes["trt_async.request"], s.attributes["trt_async.rows"]) for s in bundled]
    assert about == [(request, 1) for request in requests[-5:-1]]
    assert (singly, traced.parent.span_id) == (["traced"], int("b" * 16, 16))
