"""Like requests go from front ends through Python models and chains together, with no task."""

import asyncio
import contextlib
import gc
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import models
from tests.runtime.conftest import paused  # noqa: F401
from tests.runtime.test_tracing import telemetry  # noqa: F401
from tests.serving.ensembles.support import NEGATE, PLAIN, ROWS, XY, chain, step
from tests.serving.frontends.support import ask, filled, linked, taken
from tests.serving.python.support import DOUBLE, TENSORS, statistics
from tests.serving.repository.support import parameters, tensor
from tests.support import gather, logged, until
from trt_async import Closed, Expired, InferenceError, InvalidInput, Overloaded
from trt_async.events import MAX_STAGES, STAGE_KEY, Dropped, Inferred, PipelineEnded
from trt_async.serving.frontends.submissions import Submission
from trt_async.serving.interface import Inference
from trt_async.serving.models import pipelines
from trt_async.serving.models.version import Version
from trt_async.serving.protocol import CONFIG_TYPES
from trt_async.serving.python.jobs import Job
from trt_async.serving.strings import BYTES, Strings

BATCHED = ROWS + "dynamic_batching { default_queue_policy { allow_timeout_override: true } } "
TWO = BATCHED + "instance_group { count: 2 } "
ECHO = """
def execute(self, requests):
    given = [pb.get_input_tensor_by_name(request, "x") for request in requests]
    bf16 = lambda x: pb.Tensor.from_dlpack("y", x)
    same = lambda x: bf16(x) if x.triton_dtype() == 14 else pb.Tensor("y", x.as_numpy())
    return [pb.InferenceResponse([same(x)]) for x in given]
"""
#: It waits at a request whose id is "hold", and leaves a file for each that it is given.
HOLDING = """
def execute(self, requests):
    for request in requests:
        tell(f"ran {request.request_id()}")
    if any(request.request_id() == "hold" for request in requests):
        wait("go")
    tell(f"cancelled {[each.request_id() for each in requests if each.is_cancelled()]}")
    return [answer(2 * x_of(request)) for request in requests]
"""


@pytest.fixture
def singly(monkeypatch):
    """The model of each request or step that was not in a bundle."""
    names, infer = [], Version.infer

    def counting(version, *arguments):
        names.append(version.spec.name)
        return infer(version, *arguments)

    monkeypatch.setattr(Version, "infer", counting)
    return names


@pytest.fixture
def serving(dry, repository):
    @contextlib.asynccontextmanager
    async def serving(**options):
        async with repository.serving(dry, **options) as served, linked(served) as ends:
            ends.served = served
            yield ends
            await until(lambda: not taken(ends))
            assert not any(version.in_use for version in served._catalog.all())

    return serving


def configure(repository, name, config):
    (folder := repository.path / name / "1").mkdir(parents=True, exist_ok=True)
    (folder.parent / "config.pbtxt").write_text(config)
    return folder


def add_engine(repository, config=BATCHED, graph=NEGATE, **constants):
    config += 'parameters { key: "lanes" value { string_value: "1" } }'
    models.save(configure(repository, "engine", config), graph, "model.onnx", **constants)


def add_ensemble(repository, steps, config=PLAIN):
    scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }}"
    configure(repository, "m", f'platform: "ensemble" {config} {scheduling}')


def add_chain(repository, first=DOUBLE, config=BATCHED):
    """It multiplies by -4."""
    repository.add("first", first, config, XY)
    add_engine(repository)
    repository.add("last", DOUBLE, BATCHED, XY)
    add_ensemble(repository, chain("first", "engine", "last"))


def send(ends, *ids, **fields):
    """Each request's input follows from its place."""
    asked = [ask(ends, filled(at), id=str(each), **fields) for at, each in enumerate(ids)]
    return [asyncio.create_task(each) for each in asked]


async def check(tasks, factor, but=()):
    for at, task in enumerate(tasks):
        if at not in but:
            assert_array_equal((await task)["y"], factor * filled(at))


def has_run(repository, label):
    return (repository.path.parent / f"ran {label}").exists()


def outlines(dry, log):
    return {
        event.context["request_id"]: [(each.model, each.outcome) for each in event.stages]
        for event in logged(dry, log, PipelineEnded)
    }


@pytest.mark.parametrize("width", [0, 3, 40_000])
@pytest.mark.parametrize("kind", ["TYPE_FP32", "TYPE_BF16", "TYPE_BOOL", "TYPE_STRING"])
async def test_each_request_gets_its_own_answer(serving, repository, singly, kind, width):
    def input_of(seed):
        values = np.random.default_rng(seed).integers(0, 3, (2, width))
        if dtype != BYTES:
            return values.astype(dtype)
        return Strings.of([bytes([seed]) * size for size in values.flat], values.shape)

    dtype = {name: dtype for dtype, name in CONFIG_TYPES.items()}[kind]
    tensors = [f'{{ name: "{name}" data_type: {kind} dims: -1 }}' for name in "xy"]
    repository.add("m", ECHO, TWO, "input {} output {}".format(*tensors))
    async with serving() as ends:
        inputs = [input_of(seed) for seed in range(7)]
        for x, answer in zip(inputs, await gather(*[ask(ends, x) for x in inputs]), strict=True):
            y = answer["y"]
            assert (y.dtype, y.shape) == (x.dtype, x.shape)
            assert (y.data if dtype == BYTES else y).tobytes() == (
                x.data if dtype == BYTES else x
            ).tobytes()
        del answer, y
    assert singly == []


async def test_a_chain_counts_and_records_each_request(serving, repository, dry, log, singly):
    add_chain(repository)
    async with serving() as ends:
        await check(send(ends, *range(11)), -4)
        for counts in await ends.served.statistics():
            assert counts["inference_stats"]["success"]["count"] == counts["inference_count"] == 11
            assert statistics(ends.served, counts["name"]).requests == 11
        assert statistics(ends.served, "first").executions == 3
        assert ends.served.report().requests.total == 11
    assert singly == []
    events = logged(dry, log, PipelineEnded)
    assert len({event.request for event in events}) == 11
    stages = [(name, "answered") for name in ("m", "first", "engine", "last")]
    assert outlines(dry, log) == {str(number): stages for number in range(11)}
    ran = [context for event in logged(dry, log, Inferred) for context in event.context]
    assert {each["request_id"]: each[STAGE_KEY] for each in ran} == {
        event.context["request_id"]: event.stages[2].id for event in events
    }
    assert len({each[STAGE_KEY] for each in ran}) == 11
    assert max(len(event.requests) for event in logged(dry, log, Inferred)) == 4
    for whole, first, engine, last in (event.stages for event in events):
        assert first.wait_us <= first.total_us <= engine.start_us <= last.start_us
        assert last.start_us + last.total_us <= whole.total_us


async def test_responses_that_differ_each_reach_their_own_request(serving, repository, singly):
    methods = """
    def execute(self, requests):
        return [self.answer(request, request.request_id(), x_of(request)) for request in requests]
    def answer(self, request, kind, x):
        if kind == "sent":
            return request.get_response_sender().send(answer(x), FINAL)
        if kind == "bad":
            return pb.InferenceResponse(error=pb.TritonError("no", pb.TritonError.INVALID_ARG))
        if kind == "long":
            return answer(np.tile(x, 5000))
        return answer(x, parameters={"of": int(x.min())} if kind == "noted" else None)
    """
    repository.add("m", methods, "max_batch_size: 16 dynamic_batching {}")
    kinds = ["", "", "sent", "", "bad", "long", "long", "noted", "noted", ""]
    async with serving() as ends:
        asked = [Inference("m", 0, {"x": filled(at)}, id=kind) for at, kind in enumerate(kinds)]
        for at, found in enumerate(await gather(*map(ends.proxy.infer, asked))):
            if kinds[at] == "bad":
                assert (type(found), str(found)) == (InvalidInput, "model 'm': no")
                continue
            x = np.tile(filled(at), 5000 if kinds[at] == "long" else 1)
            assert_array_equal(found.outputs["y"], x)
            assert found.parameters == ({"of": 1000 * at} if kinds[at] == "noted" else None)
        counts = statistics(ends.served)
        assert (counts.executions, counts.requests, counts.failed) == (1, 10, 1)
    assert singly == []


async def test_only_requests_on_the_same_terms_share_a_bundle(serving, repository):
    methods = """
    def execute(self, requests):
        return [answer([[len(each.parameters()), each.timeout()]]) for each in requests]
    """
    repository.add("m", methods, BATCHED)
    terms = [{"parameters": {"a": 1}}, {"parameters": {"a": True}}, {"timeout_us": 2**30}, {}]
    async with serving() as ends:
        found = await gather(*[ask(ends, filled(0), **each) for each in terms])
    assert [each["y"].tolist() for each in found] == [[[7, 0]], [[10, 0]], [[2, 2**30]], [[2, 0]]]


async def in_turn(ends, model, *asked):
    """Each request has reached the model's queue before the next is sent."""
    tasks = []
    for label, x, fields in asked:
        tasks.append(asyncio.create_task(ask(ends, x, id=label, **fields)))
        await until(lambda: statistics(ends.served, model).queued == len(tasks))
    return tasks


def queued_jobs(ends, model):
    return [
        job.labels for job in ends.served.version(model, 0).engines[0]._dispatchers[0].queue.jobs
    ]


async def test_parts_that_wait_for_one_model_join_and_keep_their_own_records(
    serving, repository, dry, log
):
    other = '3 * pb.get_input_tensor_by_name(request, "other").as_numpy()'
    adding = HOLDING.replace("2 * x_of(request)", f"x_of(request) + {other}")
    add_chain(repository)
    repository.add("last", adding, BATCHED, XY + tensor("input", "other", 4))
    steps = [step("first", "x", "a"), step("engine", "a", "b"), step("last", "b other=a", "y")]
    add_ensemble(repository, steps)
    async with serving() as ends:
        held = send(ends, "hold")
        await repository.wait("ran hold")
        tasks = await in_turn(ends, "last", *[(str(at), filled(at), {}) for at in range(6)])
        assert queued_jobs(ends, "last") == [[*"0123"], [*"45"]]
        tasks[1].cancel()
        await until(lambda: taken(ends) == 6)
        repository.tell("go")
        await check(held, 4)
        await check(tasks, 4, but=[1])
        assert not has_run(repository, 1)
        counted = ends.served.version("last", 0).tally.seconds
    events = {e.context["request_id"]: e.stages for e in logged(dry, log, PipelineEnded)}
    ran = [context for event in logged(dry, log, Inferred) for context in event.context]
    assert {each["request_id"]: each[STAGE_KEY] for each in ran} == {
        label: stages[2].id for label, stages in events.items()
    }
    assert events.pop("1")[3].outcome == "cancelled"
    assert events["0"][3].wait_us > events["2"][3].wait_us > events["3"][3].wait_us
    total = sum(stages[3].total_us for stages in events.values())
    assert counted * 1e6 == pytest.approx(total, abs=len(events))


async def test_only_like_requests_join_and_none_overtakes_another(serving, repository):
    repository.add("m", HOLDING, "max_batch_size: 16 " + BATCHED.removeprefix(ROWS))
    asked = [
        *[(label, filled(1), {"parameters": {"p": 1}}) for label in "ab"],
        ("c", filled(2), {"parameters": {"p": True}}),
        ("d", filled(3), {}),
        ("e", filled(4, 2), {}),
        ("f", filled(5), {}),
        *[(label, filled(6), {"timeout_us": 2**30}) for label in "gh"],
        ("i", filled(7), {}),
        ("j", filled(8), {}),
    ]
    async with serving() as ends:
        held = send(ends, "hold")
        await repository.wait("ran hold")
        tasks = await in_turn(ends, "m", *asked)
        assert [*map("".join, queued_jobs(ends, "m"))] == ["ab", *"cdefgh", "ij"]
        repository.tell("go")
        await check(held, 2)
        for task, (_, x, _) in zip(tasks, asked, strict=True):
            assert_array_equal((await task)["y"], 2 * x)


async def test_no_request_waits_for_another_of_its_bundle(serving, repository):
    add_chain(repository, HOLDING, config=TWO)
    async with serving() as ends:
        tasks = send(ends, "hold", 1, 2, 3)
        await check(tasks, -4, but=(0, 1))
        assert not tasks[0].done()
        repository.tell("go")
        await check(tasks, -4)


@pytest.mark.parametrize(("seconds", "executions"), [(1e-6, 1), (1, 2)])
async def test_idle_instances_share_only_what_is_worth_it(serving, repository, seconds, executions):
    repository.add("m", DOUBLE, TWO)
    async with serving() as ends:
        ends.served.version("m", 0).engines[0]._dispatchers[0]._row_seconds = seconds
        await check(send(ends, *range(4)), 2)
        assert statistics(ends.served).executions == executions


async def test_one_may_be_cancelled_while_it_waits_or_runs(serving, repository, dry, log):
    add_chain(repository, HOLDING)
    async with serving() as ends:
        tasks = send(ends, "hold", *range(1, 8))
        await repository.wait("ran hold")
        for at in (2, 5):
            tasks[at].cancel()
        await until(lambda: taken(ends) == 6)
        assert statistics(ends.served, "first").cancelled == 2
        repository.tell("go")
        await check(tasks, -4, but=(2, 5))
        assert not has_run(repository, 5)
        assert statistics(ends.served, "first").requests == 6
    found = outlines(dry, log)
    assert found["2"] == found["5"] == [("m", "cancelled"), ("first", "cancelled")]
    assert len(found["3"]) == len(found["6"]) == 4


async def test_a_model_sees_which_of_a_bundle_is_cancelled(serving, repository):
    methods = """
    def execute(self, requests):
        tell("held")
        while not requests[1].is_cancelled():
            time.sleep(0.001)
        return [answer([[each.is_cancelled() for each in requests]])] * 3
    """
    repository.add("m", methods, BATCHED)
    async with serving() as ends:
        tasks = send(ends, *range(3))
        await repository.wait("held")
        tasks[1].cancel()
        assert (await tasks[2])["y"].tolist() == [[0, 1, 0]]


async def test_one_may_be_cancelled_or_expire_at_an_engine(serving, repository, dry, log, paused):  # noqa: F811
    add_engine(repository)
    repository.add("last", DOUBLE, BATCHED, XY)
    add_ensemble(repository, chain("engine", "last"))
    async with serving() as ends:
        with paused():
            running = send(ends, "a", "b", "c")
            await until(lambda: statistics(ends.served, "engine").running)
            waiting = send(ends, *range(4))
            await until(lambda: statistics(ends.served, "engine").queued == 4)
            running[1].cancel()
            waiting[2].cancel()
            await until(lambda: taken(ends) == 5)
            late = await gather(*send(ends, "x", "y", timeout_us=1000))
            assert [type(each) for each in late] == [Expired] * 2
        await check(running, -2, but=[1])
        await check(waiting, -2, but=[2])
        assert statistics(ends.served, "last").requests == 5
    dropped = [(each.context["request_id"], each.reason) for each in logged(dry, log, Dropped)]
    assert dropped == [("2", "cancelled"), ("x", "expired"), ("y", "expired")]
    assert outlines(dry, log)["x"] == [("m", "expired"), ("engine", "expired")]


async def test_priorities_timeouts_and_the_queues_limit_hold(serving, repository, dry, log):
    policy = "default_queue_policy { allow_timeout_override: true max_queue_size: 3 }"
    levels = "priority_levels: 2 default_priority_level: 2"
    repository.add("m", HOLDING, f"{ROWS} dynamic_batching {{ {levels} {policy} }}")
    async with serving() as ends:
        held = send(ends, "hold")
        await repository.wait("ran hold")
        late = await gather(*send(ends, "x", "y", timeout_us=1000))
        assert [type(each) for each in late] == [Expired] * 2
        usual = send(ends, "a", "b")
        await until(lambda: statistics(ends.served).queued == 2)
        more = send(ends, "c", "d")
        with pytest.raises(Overloaded, match="max_queue_size"):
            await more[1]
        urgent = send(ends, "e", "f", "g", priority=1)
        await until(lambda: statistics(ends.served).queued == 6)
        repository.tell("go")
        for tasks in (held, usual, more[:1], urgent):
            await check(tasks, 2)
    assert not has_run(repository, "x")
    assert [*outlines(dry, log)][:7] == ["x", "y", "hold", "e", "f", "g", "a"]


async def test_a_full_queue_refuses_only_those_that_do_not_fit(serving, repository, monkeypatch):
    monkeypatch.setattr("trt_async.serving.python.model.MAX_QUEUE", 3)
    repository.add("m", DOUBLE, BATCHED)
    async with serving() as ends:
        found = await gather(*send(ends, *range(5)))
    assert [type(each) for each in found] == [dict] * 3 + [Overloaded] * 2


async def test_each_goes_on_alone_if_a_later_step_may_refuse_some(
    serving, repository, dry, log, singly
):
    policy = "dynamic_batching { default_queue_policy { max_queue_size: 3 } }"
    add_chain(repository)
    repository.add("last", DOUBLE, ROWS + policy, XY)
    async with serving() as ends:
        tasks = send(ends, *range(4))
        await check(tasks, -4, but=[3])
        with pytest.raises(Overloaded, match=r"model 'm': step\[2\]: model 'last': 3 requests"):
            await tasks[3]
    assert singly == ["last"] * 4
    found = outlines(dry, log)
    assert found["0"] == [(name, "answered") for name in ("m", "first", "engine", "last")]
    assert found["3"] == [("m", "overloaded"), *found["0"][1:3], ("last", "overloaded")]


async def test_one_that_has_gone_on_alone_keeps_its_input_and_can_be_cancelled(serving, repository):
    repository.add("first", DOUBLE, BATCHED, XY)
    delayed = "default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 1 }"
    tensors = XY + tensor("input", "other", 4)
    repository.add("last", HOLDING, f"{ROWS} dynamic_batching {{ {delayed} }}", tensors)
    add_ensemble(repository, [step("first", "x", "t"), step("last", "x other=t", "y")])
    async with serving() as ends:
        held = send(ends, "hold")
        await repository.wait("ran hold")
        tasks = send(ends, *range(3))
        await until(lambda: statistics(ends.served, "last").expired >= 3)
        tasks[1].cancel()
        await until(lambda: taken(ends) == 3)
        repository.tell("go")
        await check(held, 2)
        await check(tasks, 2, but=[1])
    assert not has_run(repository, 1)


async def test_a_request_that_an_engine_fails_on_fails_alone(serving, repository):
    ids = 'input { name: "x" data_type: TYPE_INT64 dims: 1 }' + tensor("output", "y", 1)
    graph = "m (int64[n, 1] x) => (float[n, 1] y) { y = Gather(table, x) }"
    add_engine(repository, BATCHED, graph, table=np.arange(10, 20, dtype="f"))
    add_ensemble(repository, chain("engine"), ROWS + ids)
    async with serving() as ends:
        found = await gather(*[ask(ends, np.int64([[x]])) for x in (1, 99, 3, 4)])
    assert isinstance(found.pop(1), InferenceError)
    assert [each["y"].item() for each in found] == [11, 13, 14]


async def test_a_crash_fails_only_the_part_that_had_begun(serving, repository):
    methods = """
    def execute(self, requests):
        if requests[0].request_id() == "crash":
            os._exit(3)
        return [answer(2 * x_of(request)) for request in requests]
    """
    repository.add("m", methods, BATCHED)
    async with serving() as ends:
        await check(send(ends, 0), 2)  # It is now known to be quick, so batches are sent ahead.
        tasks = send(ends, "crash", *range(1, 12))
        await check(tasks, 2, but=range(4))
        assert all("exited with status 3" in str(each) for each in await gather(*tasks[:4]))


@pytest.mark.parametrize("calls", [1, MAX_STAGES])
async def test_a_call_is_on_record_only_for_the_requests_of_its_batch(
    serving, repository, dry, log, calls
):
    methods = f"""
    def execute(self, requests):
        for _ in range({calls} * (requests[0].request_id() == "calls")):
            call("last", x_of(requests[0])).exec()
        tell(requests[0].request_id()); wait("calls")
        return [answer(2 * x_of(request)) for request in requests]
    """
    add_chain(repository, methods, config=TWO)
    async with serving() as ends:
        await check(send(ends, "calls", "too", "not", "nor"), -4)
    events = {e.context["request_id"]: e.stages for e in logged(dry, log, PipelineEnded)}
    found = {label: [(s.model, s.parent) for s in stages] for label, stages in events.items()}
    plain = [("m", 0), ("first", 0), ("engine", 0), ("last", 0)]
    assert found["not"] == found["nor"] == plain
    called = [*plain[:2], *[("last", 1)] * calls, *plain[2:]]
    assert found["calls"] == found["too"] == called[:MAX_STAGES]
    assert [each.omitted for each in events["too"][:2]] == [0 if calls == 1 else 2] * 2


async def test_a_bundle_ends_on_the_members_that_it_began_with(serving, repository):
    add_chain(repository, HOLDING)
    async with serving(mode="explicit", load_models=["m"]) as ends:
        tasks = send(ends, "hold", 1)
        await repository.wait("ran hold")
        repository.add("last", DOUBLE.replace("2 *", "30 *"), BATCHED, XY)
        old = ends.served.version("last", 0)
        await ends.served.load("last")
        assert old.is_retired
        assert old.in_use
        repository.tell("go")
        await check(tasks, -4)
        await check(send(ends, 0, 1), -60)
        await until(lambda: old.engines[0].closed)


async def test_an_ensemble_admits_no_more_in_bundles_than_it_does_singly(serving, repository):
    add_chain(repository, HOLDING)
    async with serving() as ends:
        first = send(ends, "hold", *range(1, 60))
        await repository.wait("ran hold")
        second = send(ends, *range(10))
        await until(lambda: statistics(ends.served).queued == 6)
        repository.tell("go")
        await check(first, -4)
        await check(second, -4)


@pytest.mark.parametrize(("width", "expected"), [(4, []), (20_000, ["m", "engine"])])
async def test_a_large_input_is_not_copied_for_an_engine(
    serving, repository, singly, width, expected
):
    add_engine(repository, graph=NEGATE.replace("4", str(width)))
    tensors = tensor("input", "x", width) + tensor("output", "y", width)
    add_ensemble(repository, chain("engine"), ROWS + tensors)
    async with serving() as ends:
        assert_array_equal((await ask(ends, filled(1, 1, width)))["y"], -filled(1, 1, width))
    assert singly == expected


@pytest.mark.parametrize("width", [3, 30_000])
async def test_an_engine_cuts_a_bundle_to_fill_its_batch(serving, repository, singly, width):
    """The wider rows lie in an instance's block, which is pinned once it has been used twice."""
    tensors = tensor("input", "x", width) + tensor("output", "y", width)
    repository.add("first", DOUBLE, BATCHED, tensors)
    add_engine(repository, graph=NEGATE.replace("4", str(width)))
    add_ensemble(repository, chain("first", "engine"), ROWS + tensors)
    async with serving() as ends:
        for _ in range(6):
            inputs = [filled(at, 1 + at // 9, width) for at in range(12)]
            found = await gather(*[ask(ends, x) for x in inputs])
            for x, answer in zip(inputs, found, strict=True):
                assert_array_equal(answer["y"], -2 * x)
        del found, answer
    assert singly == []


async def test_an_engine_pads_a_bundle_and_cuts_its_outputs_back(serving, repository, singly):
    lengths = '{"axis": 1, "sizes": [8], "fill": {"x": 0}}'
    config = BATCHED + parameters({"lengths": lengths, "axes": "length:1,4,8"})
    add_engine(repository, config, NEGATE.replace("4", "length"))
    add_ensemble(repository, chain("engine"), ROWS + TENSORS)
    async with serving() as ends:
        inputs = [filled(at, 1, width) for at, width in enumerate([3, 5, 3, 8, 5, 5, 3])]
        for _ in range(3):
            found = await gather(*[ask(ends, x) for x in inputs])
            assert [each["y"].tolist() for each in found] == [(-x).tolist() for x in inputs]
    assert singly == []


async def test_an_input_that_is_also_an_output_is_not_overwritten(serving, repository):
    repository.add("first", DOUBLE, BATCHED, XY)
    add_ensemble(repository, chain("first"), PLAIN + tensor("output", "x", 4))
    async with serving() as ends:
        found = await ask(ends, filled(1))
    assert_array_equal([found["y"], found["x"]], [2 * filled(1), filled(1)])


async def test_a_member_that_starts_a_sequence_does_so_for_the_next_step(serving, repository):
    starts = 'answer(x_of(r[0]), parameters={"sequence_id": 7, "sequence_start": True})'
    repository.add("first", f"def execute(self, r): return [{starts}]", ROWS, XY)
    tells = "answer([[r[0].correlation_id()] * 4])"
    repository.add("last", f"def execute(self, r): return [{tells}]", ROWS, XY)
    add_ensemble(repository, chain("first", "last"))
    async with serving() as ends:
        assert (await ask(ends, filled(1)))["y"].tolist() == [[7] * 4]


async def test_a_step_keeps_to_max_inflight_requests(serving, repository):
    repository.add("first", DOUBLE, BATCHED, XY)
    add_ensemble(repository, [*chain("first"), "max_inflight_requests: 1"])
    async with serving() as ends:
        await check(send(ends, *range(4)), 2)
        assert statistics(ends.served, "first").executions == 4


async def test_an_engines_full_queue_refuses_only_those_that_do_not_fit(
    serving,
    repository,
    paused,  # noqa: F811
):
    add_engine(repository, BATCHED + 'parameters { key: "max_queue" value { string_value: "2" } }')
    add_ensemble(repository, chain("engine"))
    async with serving() as ends:
        with paused():
            running = send(ends, "a")
            await until(lambda: statistics(ends.served, "engine").running)
            tasks = send(ends, *range(3))
            with pytest.raises(Overloaded):
                await tasks[2]
        await check(running, -1)
        await check(tasks, -1, but=[2])


async def test_a_members_output_of_the_wrong_type_fails_at_the_next_step(serving, repository):
    wrong = 'pb.InferenceResponse([pb.Tensor("y", np.int32(x_of(r[0])))])'
    repository.add("first", f"def execute(self, r): return [{wrong}]", ROWS, XY)
    repository.add("last", DOUBLE, ROWS, XY)
    add_ensemble(repository, chain("first", "last"))
    async with serving() as ends:
        (error,) = await gather(ask(ends, filled(1)))
    assert "has the datatype 'INT32', expected 'FP32'" in str(error)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("sequence_batching { oldest {} }", "sequence|correlation"),
        ("model_transaction_policy { decoupled: true }", "must be called on a stream"),
    ],
)
async def test_a_plain_request_to_a_model_that_needs_more_is_refused(
    serving, repository, config, message
):
    repository.add("m", DOUBLE, ROWS + config)
    async with serving() as ends:
        with pytest.raises(InvalidInput, match=message):
            await ask(ends, filled(0))


async def test_a_full_bundle_is_followed_by_another(serving, repository, monkeypatch):
    sizes, start = [], pipelines.start

    def noting(version, request, inputs, tickets):
        sizes.append(len(tickets))
        return start(version, request, inputs, tickets)

    monkeypatch.setattr(pipelines, "start", noting)
    monkeypatch.setattr("trt_async.serving.models.groups._MOST", 3)
    repository.add("m", DOUBLE, BATCHED)
    async with serving() as ends, contextlib.AsyncExitStack() as stack:
        front_ends = [
            await stack.enter_async_context(linked(ends.served, intake=ends.link._intake))
            for _ in range(5)
        ]
        for tasks in [send(each, 0, 1) for each in front_ends]:
            await check(tasks, 2)
    assert sizes == [4, 4, 2]


async def test_unlike_inputs_that_arrive_together_keep_their_names_and_shapes(serving, repository):
    methods = """
    def execute(self, requests):
        given = [request.inputs()[0] for request in requests]
        return [answer(x.as_numpy() * len(x.name())) for x in given]
    """
    optional = 'input { name: "%s" data_type: TYPE_FP32 dims: -1 optional: true } '
    repository.add(
        "m", methods, BATCHED, optional % "x" + optional % "xx" + tensor("output", "y", -1)
    )
    inputs = [("x", filled(0)), ("x", filled(1, 2, 2)), ("xx", filled(2)), ("x", filled(3))]
    async with serving() as ends:
        answers = await gather(*[ask(ends, {name: x}) for name, x in inputs])
    for (name, x), answer in zip(inputs, answers, strict=True):
        assert_array_equal(answer["y"], x * len(name), strict=True)


async def test_a_front_end_that_dies_cancels_its_own_requests_alone(serving, repository):
    add_chain(repository, HOLDING)
    async with serving() as ends:
        async with linked(ends.served) as other:
            other.link._intake = ends.link._intake
            tasks, lost = send(ends, "hold", 1), send(other, *"abcdef")
            await until(lambda: statistics(ends.served).running == 8)
        await until(lambda: statistics(ends.served).cancelled == 6)
        repository.tell("go")
        await check(tasks, -4)
        assert {type(each) for each in await gather(*lost)} == {Closed}
        assert statistics(ends.served, "last").requests == 2


async def test_branches_still_overlap(serving, repository):
    meeting = 'def execute(self, r): tell("{}"); wait("{}"); return [answer(x_of(r[0]))]'
    for name, other in ("ab", "ba"):
        repository.add(name, meeting.format(name, other), ROWS, XY)
    steps = [step("a", "x", "y"), step("b", "x", "z")]
    add_ensemble(repository, steps, PLAIN + tensor("output", "z", 4))
    async with serving() as ends:
        tasks = send(ends, 0)
        await until(tasks[0].done)
        await check(tasks, 1)


async def test_requests_that_need_spans_have_them(serving, repository, telemetry):  # noqa: F811
    add_chain(repository)
    async with serving() as ends:
        await check(send(ends, 0, 1), -4)
    names = [span.name for span in telemetry.finished()]
    assert [names.count(name) for name in ("pipeline m", "stage first", "stage last")] == [2] * 3


async def test_nobody_gets_anothers_bytes_and_nothing_is_kept_however_requests_end(
    serving, repository, dry, log
):
    methods = """
    def execute(self, requests):
        get = lambda request, name: pb.get_input_tensor_by_name(request, name).as_numpy()
        bad = pb.InferenceResponse(error=pb.TritonError("no"))
        total = lambda each: answer(get(each, "x") + get(each, "other"))
        return [bad if each.request_id().endswith("7") else total(each) for each in requests]
    """
    add_chain(repository, config=TWO)
    repository.add("last", methods, TWO, XY + tensor("input", "other", 4))
    steps = [step("first", "x", "a"), step("engine", "a", "b"), step("last", "b other=x", "y")]
    add_ensemble(repository, steps)
    chance, answered = random.Random(0), []

    async def client(ends, first):
        for value in range(first, first + 30):
            x, timeout_us = filled(value, chance.choice([1, 1, 2])), chance.choice([0, 0, 0, 2000])
            task = asyncio.create_task(ask(ends, x, id=str(value), timeout_us=timeout_us))
            await asyncio.wait([task], timeout=chance.choice([None, chance.random() / 100]))
            if not task.cancel() and not task.exception():
                assert_array_equal(task.result()["y"], -x)
                answered.append(value)

    def kept():
        return [
            each for each in gc.get_objects() if type(each) in (pipelines._Leg, Job, Submission)
        ]

    gc.collect()
    of_other_tests = kept()
    gc.disable()
    try:
        async with serving() as ends, linked(ends.served) as other:
            other.link._intake = ends.link._intake
            clients = [client([ends, other][n % 2], 100 * n) for n in range(32)]
            assert await gather(*clients) == [None] * 32
            await until(lambda: not taken(other))
        left = kept()
    finally:
        gc.enable()
    assert answered
    assert len(left) == len(of_other_tests)
    events = logged(dry, log, PipelineEnded)
    assert len({event.context["request_id"] for event in events}) == len(events)
