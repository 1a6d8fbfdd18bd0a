"""A pipeline is on record as one request, with its stages."""

import anyio
import pytest

import trt_async
from tests import models
from tests.runtime.test_tracing import children, telemetry  # noqa: F401
from tests.serving.python.support import TENSORS, ask, statistics
from tests.serving.python.test_calls import DECOUPLED, forwarding, stream
from tests.serving.support import traceparent
from tests.support import gather, logged, until
from trt_async import InferenceError, InvalidInput
from trt_async.events import MAX_STAGES, STAGE_KEY, Inferred, PipelineEnded

BATCHED = "max_batch_size: 4 dynamic_batching {}"

#: The first batch waits to be told. Each makes one call for all of its requests.
ONE_CALL = """
def execute(self, requests):
    tell("begun"); wait("go")
    call("engine", np.float32([1, 2])).exec()
    return [answer(x_of(request)) for request in requests]
"""


@pytest.fixture
def repository(repository):
    (folder := repository.path / "engine" / "1").mkdir(parents=True)
    models.save(folder, "g (float[2] x) => (float[2] y) { y = Neg(x) }", "model.onnx")
    return repository


def outline(event):
    return [(stage.model, stage.parent, stage.outcome) for stage in event.stages]


async def one_and_then_three(served, repository):
    async def later(number):
        await repository.wait("begun")
        await ask(served, [[1]], trace={"traceparent": traceparent(number, "01")})

    async def release():
        await until(lambda: statistics(served).queued + statistics(served).running == 4)
        repository.tell("go")

    await gather(ask(served, [[1]]), *map(later, (1, 2, 3)), release())


async def test_nested_calls_are_stages_of_one_request(dry, repository, log):
    repository.add("m", forwarding("inner"))
    repository.add("inner", forwarding("engine"), "instance_group { count: 2 }")
    async with repository.serving(dry) as served:
        await ask(served, [1, 2], id="mine")
        await ask(served, [1, 2], "engine")
        assert served.report().requests.total == served.report().requests.answered == 2
    [event] = logged(dry, log, PipelineEnded)
    assert outline(event) == [
        ("m", 0, "answered"),
        ("inner", 0, "answered"),
        ("engine", 1, "answered"),
    ]
    first, inner, engine = event.stages
    assert (event.context, inner.instances) == ({"request_id": "mine"}, 2)
    assert first.wait_us <= inner.start_us <= engine.start_us
    assert engine.start_us + engine.total_us <= inner.start_us + inner.total_us <= first.total_us
    assert [each.context for each in logged(dry, log, Inferred)] == [({STAGE_KEY: engine.id},), ()]


async def test_a_batchs_call_is_a_stage_of_each_of_its_requests(dry, repository, log):
    repository.add("m", ONE_CALL, BATCHED)
    async with repository.serving(dry) as served:
        await one_and_then_three(served, repository)
        assert served.report().requests.total == 4
    calls = [event.stages[1].id for event in logged(dry, log, PipelineEnded)]
    assert len(calls) == 4 > len(set(calls)) == len(logged(dry, log, Inferred))


async def test_a_model_that_loops_lists_only_so_many_stages(dry, repository, log):
    loop = "[call('engine', x_of(requests[0])).exec() for _ in range(99)]"
    repository.add("m", forwarding("engine", loop))
    async with repository.serving(dry) as served:
        await ask(served, [1, 2])
        assert served.report().requests.total == 1
    [event] = logged(dry, log, PipelineEnded)
    assert (len(event.stages), event.stages[0].omitted) == (MAX_STAGES, 101 - MAX_STAGES)


async def test_a_failure_within_is_not_also_a_refusal(dry, repository, log):
    repository.add("m", forwarding("engine", "call('absent', x_of(requests[0])).exec()"))
    error = "pb.InferenceResponse(error=pb.TritonError('at 0x7f0000001000'))"
    send = "requests[0].get_response_sender().send"
    repository.add(
        "d", f"def execute(self, requests): {send}({error}); {send}(None, FINAL)", DECOUPLED
    )
    async with repository.serving(dry) as served:
        for x in ([1, 2, 3], [[1]]):  # The engine refuses the first, and the server the second.
            with pytest.raises(InvalidInput):
                await ask(served, x)
        await stream(served, [1], "d")
        report = served.report()
        assert served.version("m", 0).tally.failed == {"BACKEND": 1, "OTHER": 1}
    assert str(report.requests) == "0 answered, 2 failed, 0 cancelled, 0 expired, 1 refused"
    assert report.verdict == "inconclusive"
    called, streamed = logged(dry, log, PipelineEnded)
    assert outline(called) == [("m", 0, "failed"), ("engine", 0, "failed")]
    assert "at <address>" in streamed.diagnostic


async def test_a_call_may_outlive_a_cancelled_request(dry, repository, log):
    repository.add("m", forwarding("inner"))
    repository.add("inner", ONE_CALL)
    async with repository.serving(dry) as served:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, served)
            await repository.wait("begun")
            tasks.cancel_scope.cancel()
        repository.tell("go")
        await until(lambda: statistics(served, "inner").requests)
        assert served.report().requests.total == served.report().requests.cancelled == 1
    [event] = logged(dry, log, PipelineEnded)
    assert outline(event) == [("m", 0, "cancelled"), ("inner", 0, None)]
    assert [stage.wait_us for stage in event.stages] == [None, None]


async def test_a_crash_is_a_warning_and_a_metric(dry, repository, log):
    repository.add("m", "def execute(self, requests): os._exit(3)")
    async with repository.serving(dry) as served:
        assert b'trt_async_instance_crashes_total{model="m"} 0.0' in await served.metrics()
        with pytest.raises(InferenceError):
            await ask(served)
        await until(lambda: served.report().findings)
        assert b'trt_async_instance_crashes_total{model="m"} 1.0' in await served.metrics()
    assert logged(dry, log, PipelineEnded)[0].stages[0].wait_us is None
    [crash] = trt_async.explain(log).crashes
    assert crash.startswith("instance 0 of m, version 1, crashed: ")


async def test_a_slow_step_of_an_ensemble_gets_the_advice_to_add_instances(dry, repository, log):
    slow = "def execute(self, requests): time.sleep(0.1); return [answer(x_of(requests[0]))]"
    repository.add("slow", slow)
    repository.add("quick")
    steps = [("slow", "x", "a"), ("engine", "a", "b"), ("quick", "b", "y")]
    scheduling = " ".join(
        f'step {{ model_name: "{model}" model_version: -1 input_map {{ key: "x" value: "{x}" }} '
        f'output_map {{ key: "y" value: "{y}" }} }}'
        for model, x, y in steps
    )
    (repository.path / "m" / "1").mkdir(parents=True)
    config = f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {scheduling} }}'
    (repository.path / "m" / "config.pbtxt").write_text(config)
    async with repository.serving(dry) as served:
        assert await gather(*[ask(served, [1, 2]) for _ in range(8)]) == [[-2, -4]] * 8
        assert served.report().requests.total == 8
        [figures] = await served.statistics("m")
        assert figures["inference_count"] == figures["execution_count"] == 8
    logged(dry, log, PipelineEnded)
    [(name, group)] = trt_async.explain(log).pipelines.items()
    assert (name, group.stage, group.cause, group.add_instances) == ("m", "slow", "waited", "slow")
    assert [(stage.model, stage.calls) for stage in group.stages] == [
        (model, 8) for model in ("m", "slow", "engine", "quick")
    ]
    [last] = trt_async.explain(log, request=group.slowest[0].id).matches
    assert last.stages[2].request
    assert "instance_group { count } from 1" in last.remedy


async def test_each_pipeline_has_a_span_under_its_clients(dry, repository, telemetry):  # noqa: F811
    repository.add("m", ONE_CALL, BATCHED)
    async with repository.serving(dry) as served:
        await one_and_then_three(served, repository)
    spans = telemetry.finished()
    pipelines = [span for span in spans if span.name == "pipeline m"]
    assert sorted(span.parent.span_id for span in pipelines if span.parent) == [1, 2, 3]
    reached = []
    for stage in [span for span in spans if span.name == "stage engine"]:
        assert [span.name for span in children(spans, stage)] == ["infer engine"]
        reached += [stage.parent.span_id, *(link.context.span_id for link in stage.links)]
    assert sorted(reached) == sorted(span.context.span_id for span in pipelines)
    assert all(span.attributes["trt_async.run_us"] > 0 for span in pipelines)
