"""Priorities, queue policies and replicas, and the figures that they leave."""

import contextlib
import json

import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families

import trt_async
from tests import models
from tests.serving.models.support import ask, engine_of, serving, spec_of
from tests.support import gather, logged, until
from trt_async import Expired, InvalidInput, Overloaded
from trt_async.events import Inferred
from trt_async.serving.models.policies import terms_of
from trt_async.serving.models.spec import ModelSpec, QueuePolicy

LEVELS = {"priority_levels": 3, "default_priority": 2}
HOUR = 3600 * 10**6


@pytest.fixture
def stuck(dry, tmp_path, paused):
    """A request holds the only lane until the block ends. ``queue`` adds one behind it."""

    @contextlib.asynccontextmanager
    async def stuck(**fields):
        spec = spec_of(tmp_path, options={"lanes": 1}, **fields)
        async with serving(dry, spec) as served, anyio.create_task_group() as tasks:
            engine = engine_of(dry)

            async def queue(name, **request):
                before = engine.statistics().queued
                tasks.start_soon(lambda: ask(served, id=name, **request))
                await until(lambda: engine.statistics().queued > before)

            with paused():
                tasks.start_soon(ask, served)
                await until(lambda: engine.statistics().running)
                yield served, queue

    return stuck


def order(harness, log):
    return [c["request_id"] for event in logged(harness, log, Inferred) for c in event.context]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [(LEVELS, "1 0 9 2 3"), ({"queue_policy": QueuePolicy()}, "3 0 9 2 1"), ({}, "0 1 2 3 9")],
    ids=["levels", "no levels", "no configuration"],
)
@pytest.mark.both_loops
async def test_requests_start_by_their_priority_levels(dry, log, stuck, fields, expected):
    async with stuck(**fields) as (_, queue):
        for level in (3, 0, 9, 2, 1):
            await queue(str(level), priority=level)
    assert order(dry, log) == expected.split()


@pytest.mark.parametrize(
    ("policy", "asked", "seconds"),
    [
        (None, 500_000, 0.5),
        (QueuePolicy(), 500_000, None),
        (QueuePolicy(default_timeout_us=10**6), 500_000, 1),
        (QueuePolicy(default_timeout_us=10**6, allow_timeout_override=True), 500_000, 0.5),
        (QueuePolicy(default_timeout_us=10**6, allow_timeout_override=True), HOUR, 1),
    ],
)
def test_a_request_may_shorten_its_timeout_if_the_policy_allows(tmp_path, policy, asked, seconds):
    assert terms_of(ModelSpec("m", 1, tmp_path, queue_policy=policy), 0, asked).timeout == seconds


@pytest.mark.both_loops
async def test_each_level_has_its_own_policy(dry, log, stuck):
    policies = {
        1: QueuePolicy("delay", HOUR, allow_timeout_override=True),
        2: QueuePolicy(max_queue_size=1),
        3: QueuePolicy(default_timeout_us=1000),
    }
    async with stuck(priority_queue_policies=policies, **LEVELS) as (served, queue):
        await queue("usual")
        with pytest.raises(Overloaded, match=r"^model 'm': .*max_queue_size"):
            await ask(served)
        await queue("late", priority=1, timeout_us=1000)
        await until(lambda: engine_of(dry).statistics().expired)
        await until(lambda: engine_of(dry).statistics().queued == 2)
        await queue("on time", priority=1)
        with pytest.raises(Expired, match=r"^model 'm': "):
            await ask(served, priority=3)
    assert order(dry, log) == ["on time", "late", "usual"]
    assert (await samples(served))["nv_inference_request_failure_total", "m", "REJECTED", "1"] == 2


async def samples(served):
    families = text_string_to_metric_families((await served.metrics()).decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


async def test_statistics_and_metrics_count_rows_batches_and_failures(dry, stuck):
    async with stuck(joined=True) as (served, queue):
        await queue("one", x=models.rows(1))
        await queue("two", x=models.rows(2))
        assert (await samples(served))["nv_inference_pending_request_count", "m", "1"] == 2
        with pytest.raises(InvalidInput):
            await ask(served, models.rows(5))
    (figures,) = await served.statistics("m")
    assert (figures["inference_count"], figures["execution_count"]) == (4, 2)
    sizes = {each["batch_size"]: each["compute_infer"]["count"] for each in figures["batch_stats"]}
    assert sizes == {1: 1, 3: 1}
    success, fail, waited, ran = map(
        figures["inference_stats"].get, ("success", "fail", "queue", "compute_infer")
    )
    assert [each["count"] for each in (success, fail, waited, ran)] == [3, 1, 3, 3]
    assert 0 < waited["ns"] < waited["ns"] + ran["ns"] < success["ns"]

    page = await served.metrics()
    assert b'# TYPE nv_inference_count counter\nnv_inference_count{model="m",version="1"} 4' in page
    assert (await samples(served))["trt_async_requests_total", "m"] == 3


async def test_http_timings_are_kept_only_for_models_that_exist(dry, tmp_path):
    async with serving(dry, spec_of(tmp_path)) as served:
        served.observe("m", 200, 0.001)
        served.observe_many("m", 200, [0.002, 60])
        served.observe("stranger", 404, 0.001)
        seen = await samples(served)
    name = "trt_async_http_request_seconds"
    assert [seen[f"{name}_bucket", le, "m", "200"] for le in ("0.001", "10.0", "+Inf")] == [1, 2, 3]
    assert seen[f"{name}_sum", "m", "200"] == pytest.approx(60.003)
    assert not any("stranger" in key for key in seen)


async def test_requests_avoid_a_replica_that_is_busy_or_has_failed(dry, tmp_path, paused):
    async with (
        trt_async.open_harness(backend="dry-run") as other,
        serving([dry, other], spec_of(tmp_path)) as served,
    ):
        async with anyio.create_task_group() as tasks:
            with paused():
                tasks.start_soon(ask, served)
                await until(lambda: engine_of(dry).statistics().running)
                for _ in range(3):
                    await ask(served)
        assert [engine_of(each).statistics().requests for each in (dry, other)] == [1, 3]
        assert (await served.statistics())[0]["execution_count"] == 4
        assert [run["inferences"] for run in json.loads(await served.verdicts())["runs"]] == [1, 3]

        await engine_of(dry).aclose()
        assert not any(isinstance(y, Exception) for y in await gather(ask(served), ask(served)))
        assert not await served.is_ready()


def test_one_models_default_level_is_as_urgent_as_anothers(tmp_path):
    plain = ModelSpec("plain", 1, tmp_path)
    levelled = ModelSpec("levelled", 1, tmp_path, priority_levels=3, default_priority=2)
    usual = terms_of(plain, 0, 0).priority
    first, default, last = (terms_of(levelled, level, 0).priority for level in (1, 0, 3))
    assert first < usual == default < last
