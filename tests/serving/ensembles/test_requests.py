"""A request's way through the steps."""

import weakref

import anyio
import numpy as np
import pytest

from tests.serving.ensembles.support import ADD, DECOUPLED, PLAIN, ROWS, X, chain, echo, step
from tests.serving.models.support import ask
from tests.serving.repository.support import tensor
from tests.support import gather, until
from trt_async import InferenceError, InvalidInput, InvalidType, Overloaded
from trt_async.serving.interface import Answer, Inference
from trt_async.serving.strings import Strings

pytestmark = pytest.mark.both_loops

TWO_OUTPUTS = PLAIN + tensor("output", "z", 4)
FORK = (step("left", "x", "y"), step("right", "x", "t"), step("after", "t", "z"))


class Gate:
    """A member that notes each request, and answers it only while it is open."""

    def __init__(self, *, is_open=False):
        self.requests, self.tasks, self.cancelled = [], [], 0
        self.open = anyio.Event()
        if is_open:
            self.open.set()

    async def __call__(self, inputs, request):
        self.requests.append(request)
        self.tasks.append(anyio.get_current_task())
        try:
            await self.open.wait()
        except anyio.get_cancelled_exc_class():
            self.cancelled += 1
            raise
        return {"y": inputs["x"]}


def fork(repository, **members):
    for name in "left", "right", "after":
        repository.function(name, members.get(name, echo))
    repository.ensemble(*FORK, config=TWO_OUTPUTS)


async def test_a_chain_runs_in_the_callers_task_and_its_steps_inherit_its_fields(dry, repository):
    repository.function("f", member := Gate(is_open=True))
    repository.ensemble(*reversed(chain("f", "f", "f")))
    fields = {"id": "a", "priority": 2, "timeout_us": 5, "parameters": {"k": 1}}
    fields["trace"] = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    fields |= {"sequence_id": "s", "sequence_start": True, "sequence_end": True}
    async with repository.serving(dry) as served:
        await served.infer(request := Inference("m", 0, {"x": X}, **fields))
    assert member.tasks == [anyio.get_current_task()] * 3
    for seen in member.requests:
        assert {name: getattr(seen, name) for name in fields} == fields
        assert [id(caller) for caller in seen.callers] == [id(request)]


async def test_branches_overlap_and_join(dry, repository):
    repository.function("f", member := Gate())
    repository.engine("add", ADD)
    repository.ensemble(step("f", "x", "l"), step("f", "x", "r"), step("add", "a=l b=r", "y"))

    async def release():
        await until(lambda: len(member.requests) == 2)
        member.open.set()

    async with repository.serving(dry) as served:
        y, _ = await gather(ask(served, X), release())
    np.testing.assert_array_equal(y, 2 * X)


async def test_a_member_is_batched_across_callers(dry, repository):
    repository.engine("negate", config=ROWS + "dynamic_batching {}")
    repository.ensemble(*chain("negate", "negate"))
    async with repository.serving(dry) as served:
        answers = await gather(*[ask(served, X * i) for i in range(64)])
        own, member = [(await served.statistics(name))[0] for name in ("m", "negate")]
    np.testing.assert_array_equal(answers, [X * i for i in range(64)])
    assert (own["inference_count"], own["execution_count"]) == (64, 64)
    assert member["execution_count"] < member["inference_count"] == 128


async def test_steps_for_other_outputs_are_skipped(dry, repository):
    fork(repository, right=(right := Gate(is_open=True)))
    async with repository.serving(dry) as served:
        answer = await served.infer(Inference("m", 0, {"x": X}, ("y",)))
        assert (list(answer.outputs), right.requests) == (["y"], [])
        assert list((await served.infer(Inference("m", 0, {"x": X}))).outputs) == ["y", "z"]


async def test_an_error_starts_no_step_and_waits_for_those_that_run(dry, repository):
    async def fail(inputs, request):
        await until(lambda: right.requests)
        right.open.set()
        raise Overloaded("it is full")

    right, after = Gate(), Gate(is_open=True)
    fork(repository, left=fail, right=right, after=after)
    async with repository.serving(dry) as served:
        with pytest.raises(Overloaded, match=r"^model 'm': step\[0\]: model 'left': it is full$"):
            await ask(served, X)
    assert (right.cancelled, after.requests) == (0, [])


async def test_cancellation_reaches_every_branch_and_lets_go_of_the_members(dry, repository):
    fork(repository, left=(member := Gate()), right=member)
    async with repository.serving(dry) as served:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, served, X)
            await until(lambda: len(member.requests) == 2)
            assert served.version("after", 0).in_use
            tasks.cancel_scope.cancel()
        assert (member.cancelled, served.version("after", 0).in_use) == (2, False)


async def test_an_intermediate_goes_after_its_last_reader(dry, repository):
    made, alive = [], []

    async def copy(inputs, request):
        alive.append([each() is not None for each in made])
        made.append(weakref.ref(y := inputs["x"].copy()))
        return {"y": y}

    repository.function("f", copy)
    repository.ensemble(*chain("f", "f", "f"))
    async with repository.serving(dry) as served:
        await ask(served, X)
    assert alive == [[], [True], [False, True]]


async def test_a_batch_axis_is_added_and_dropped_as_in_triton(dry, repository):
    shapes = []

    async def note(inputs, request):
        shapes.append(inputs["x"].shape)
        return {"y": inputs["x"]}

    repository.function("rows", note)
    repository.function("row", note, tensor("input", "x", 4) + tensor("output", "y", 4))
    repository.function("any", note, tensor("input", "x", -1, 4) + tensor("output", "y", -1, 4))
    repository.ensemble(*chain("row", "rows", "any", "rows", "row"))
    async with repository.serving(dry) as served:
        assert (await ask(served, X)).shape == (1, 4)
        assert shapes == [(4,), (1, 4), (1, 4), (1, 4), (4,)]
        with pytest.raises(InvalidInput, match=r"model 'row': input 'x' has the shape \[2, 4\]"):
            await ask(served, np.zeros((2, 4), "f"))


async def test_text_is_reshaped_too_and_an_input_may_be_an_output(dry, repository):
    text = (tensor("input", "x", 2) + tensor("output", "y", 2)).replace("FP32", "STRING")
    repository.function("f", config=text)
    passed = 'output { name: "x" data_type: TYPE_STRING dims: 2 }'
    repository.ensemble(*chain("f"), config=ROWS + text + passed)
    async with repository.serving(dry) as served:
        answer = await served.infer(Inference("m", 0, {"x": Strings.of([b"a", b""], (1, 2))}))
    found = {name: (each.shape, [*each.elements()]) for name, each in answer.outputs.items()}
    assert found == dict.fromkeys("xy", ((1, 2), [b"a", b""]))


async def test_what_is_left_out_is_not_passed_on(dry, repository):
    async def if_given(inputs, request):
        return {"y": inputs["x"]} if inputs else {}

    optional = PLAIN.replace("dims", "optional: true dims", 1)
    repository.function("lax", if_given, optional)
    repository.function("strict")
    repository.ensemble(*chain("lax", "lax"), config=optional)
    repository.ensemble(*chain("lax", "strict"), config=optional, name="needy")
    async with repository.serving(dry) as served:
        np.testing.assert_array_equal(await ask(served, X), X)
        assert (await served.infer(Inference("m", 0, {}))).outputs == {}
        with pytest.raises(InvalidInput, match=r"'strict': the inputs are \[\], expected \['x'\]"):
            await served.infer(Inference("needy", 0, {}))


@pytest.mark.parametrize(
    ("y", "error", "cause"),
    [
        (X.astype("d"), InvalidType, "has the datatype 'FP64'"),
        (Strings.of([b""] * 4, (1, 4)), InvalidType, "has the datatype 'BYTES'"),
        (X[:, :3], InvalidInput, r"has the shape \[1, 3\]"),
    ],
)
async def test_an_output_that_is_not_as_declared_fails_its_reader(dry, repository, y, error, cause):
    async def careless(inputs, request):
        return {"y": y}

    repository.function("f", careless)
    repository.engine("negate", config=PLAIN)
    repository.ensemble(*chain("f", "negate"))
    async with repository.serving(dry) as served:
        with pytest.raises(error, match=rf"step\[1\]: model 'negate': input 'x' {cause}"):
            await ask(served, X)


async def test_a_members_sequence_parameters_hold_downstream_and_reach_the_client(dry, repository):
    async def assign(inputs, request):
        request.answer_parameters = {"sequence_id": 7, "sequence_end": True, "other": 1}
        return {"y": inputs["x"]}

    left, after = Gate(is_open=True), Gate(is_open=True)
    fork(repository, left=left, right=assign, after=after)
    async with repository.serving(dry) as served:
        answer = await served.infer(Inference("m", 0, {"x": X}, sequence_id=1))
    assert answer.parameters == {"sequence_id": 7, "sequence_end": True}
    seen = [(each.sequence_id, each.sequence_end) for each in left.requests + after.requests]
    assert seen == [(1, False), (7, True)]


async def test_max_inflight_requests_bounds_a_step_over_all_requests(dry, repository):
    repository.function("f", member := Gate())
    repository.ensemble(*chain("f"), "max_inflight_requests: 2")
    async with repository.serving(dry) as served, anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(ask, served, X)
        await anyio.wait_all_tasks_blocked()
        assert len(member.requests) == 2
        member.open.set()
    assert len(member.requests) == 5


async def test_a_step_that_calls_its_own_ensemble_does_not_wait_for_itself(dry, repository):
    async def once_more(inputs, request):
        return {"y": X if request.id else await ask(served, X, id="inner", callers=(request,))}

    repository.function("f", once_more)
    repository.ensemble(*chain("f"), "max_inflight_requests: 1")
    async with repository.serving(dry) as served:
        with anyio.fail_after(60):
            await ask(served, X)


async def count(inputs, request):
    """It gives x, 2x and 3x. The last of them ends its responses."""
    for factor in 1, 2:
        await request.respond(Answer(0, {"y": factor * inputs["x"]}))
    return {"y": 3 * inputs["x"]}


async def test_each_response_goes_through_the_later_steps_in_order(dry, repository):
    async def respond(answer):
        found.append(answer.outputs["y"][0, 0])

    found = []
    repository.function("count", count, DECOUPLED)
    repository.engine("negate")
    repository.engine("add", ADD)
    steps = [step("negate", "x", "a"), step("count", "a", "b"), step("negate", "b", "c")]
    steps += [step("negate", "b", "d"), step("add", "a=c b=d", "e"), step("count", "e", "y")]
    repository.ensemble(*steps)
    async with repository.serving(dry) as served:
        await respond(await served.infer(Inference("m", 0, {"x": X}, respond=respond)))
        with pytest.raises(InvalidInput, match="decoupled transaction policy"):
            await ask(served, X)
    assert found == [2, 4, 6, 4, 8, 12, 6, 12, 18]


async def test_a_slow_reader_holds_up_a_decoupled_member(dry, repository):
    async def flood(inputs, request):
        for number in range(100):
            sent.append(number)
            await request.respond(Answer(0, {"y": X}))
        return {}

    async def read():
        request = Inference("m", 0, {"x": X}, respond=lambda answer: reading.wait())
        assert (await served.infer(request)).outputs == {}

    sent, reading = [], anyio.Event()
    repository.function("flood", flood, DECOUPLED)
    repository.function("f")
    repository.ensemble(*chain("flood", "f"))
    async with repository.serving(dry) as served, anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        await anyio.wait_all_tasks_blocked()
        assert sent == [0]
        reading.set()


@pytest.mark.parametrize("culprit", ["endless", "f"])
async def test_an_error_stops_a_member_that_would_never_end(dry, repository, culprit):
    async def endless(inputs, request):
        while True:
            fails = culprit == "endless"
            await request.respond(InferenceError("no") if fails else Answer(0, {"y": X}))
            await anyio.lowlevel.checkpoint()

    async def fail(inputs, request):
        raise InferenceError("no")

    repository.function("endless", endless, DECOUPLED)
    repository.function("f", fail)
    repository.ensemble(*chain("endless", "f"))
    async with repository.serving(dry) as served:
        with anyio.fail_after(60), pytest.raises(InferenceError, match=f"'{culprit}': no$"):
            await served.infer(Inference("m", 0, {"x": X}, respond=pytest.fail))
