"""Requests to Python models and ensembles that repeat an earlier one."""

import asyncio
import contextlib
import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.serving.ensembles.support import ROWS, XY
from tests.serving.frontends.support import filled, taken
from tests.serving.frontends.test_repeats import repeats  # noqa: F401
from tests.serving.python.support import DOUBLE, TENSORS, statistics
from tests.serving.python.test_bundles import BATCHED, add_chain, serving  # noqa: F401
from tests.serving.repository.support import tensor
from tests.serving.support import JSON_SIZE, in_binary
from tests.serving.wire import Client, binary, own_server, post
from tests.support import until

# ruff: noqa: F811

#: The first value of an input chooses what it does.
MOODY = """
def execute(self, requests):
    (x,) = map(x_of, requests)
    mood = x.flat[0]
    if mood == 5000:
        wait("go")
    if mood == 4000:
        return [pb.InferenceResponse([], pb.TritonError("no"))]
    width = {1000: 8, 2000: 50_000}.get(mood, 4)
    return [answer(np.full((1, width), mood), parameters={"a": 1} if mood == 3000 else None)]
"""


@pytest.fixture
def routine(serving, repeats):
    """A server and a client, for whom a request like ``request`` is now a repeat if any can be."""

    @contextlib.asynccontextmanager
    async def routine(request=None):
        async with serving() as ends, own_server(ends.proxy) as ends.server:
            ends.client = await ends.server.connect()
            for _ in range(2):
                ends.first = await ends.client.ask(request or binary(filled(0)))
            assert (ends.first.status, repeats) == (200, [])
            yield ends

    return routine


@pytest.mark.parametrize("kind", ["model", "chain"])
async def test_many_clients_each_get_their_own_answers(routine, repeats, repository, kind):
    async def talk(client, first):
        for x in map(filled, range(first, first + 5)):
            assert_array_equal((await client.ask(binary(x))).y, factor * x)

    if kind == "chain":
        add_chain(repository)
    else:
        repository.add("m", DOUBLE, BATCHED, XY)
    factor = -4 if kind == "chain" else 2
    async with routine() as ends:
        assert (await ends.client.ask(binary(filled(0)))).body == ends.first.body
        clients = [await ends.server.connect() for _ in range(6)]
        await asyncio.gather(*map(talk, clients, range(0, 30, 5)))
    assert [each.reply for each in repeats] == [None] * 31


async def test_several_tensors_keep_the_orders_that_the_request_gave(routine, repeats, repository):
    methods = """
    def execute(self, requests):
        x, w = x_of(requests[0]), pb.get_input_tensor_by_name(requests[0], "w").as_numpy()
        return [pb.InferenceResponse([pb.Tensor("y", x - w), pb.Tensor("z", -w)])]
    """
    repository.add("m", methods, ROWS, XY + tensor("input", "w", 4) + tensor("output", "z", 4))
    given = '{"name":"%s","shape":[1,4],"datatype":"FP32","parameters":{"binary_data_size":16}}'
    outputs = '"outputs":[{"name":"z"},{"name":"y"}],"parameters":{"binary_data_output":true}'
    text = f'{{"inputs":[{given % "w"},{given % "x"}],{outputs}}}'.encode()
    request = lambda w, x: post(text + w.tobytes() + x.tobytes(), {JSON_SIZE: len(text)})  # noqa: E731
    async with routine(request(filled(0), filled(0))) as ends:
        answer = await ends.client.ask(request(w := filled(1), x := filled(5)))
    assert answer.body[-32:] == (-w).tobytes() + (x - w).tobytes()
    assert [each.reply for each in repeats] == [None]


async def test_a_repeat_keeps_its_parameters(routine, repeats, repository):
    methods = """
    def execute(self, requests):
        return [answer([[json.loads(each.parameters())["a"]] * 4]) for each in requests]
    """
    repository.add("m", methods, ROWS, XY)
    async with routine(request := binary(filled(0), a=7)) as ends:
        assert ((await ends.client.ask(request)).y.tolist(), len(repeats)) == ([[7] * 4], 1)


async def test_an_output_that_may_have_any_size_makes_no_routine(routine, repeats, repository):
    repository.add("m", DOUBLE, ROWS, TENSORS)
    async with routine() as ends:
        assert ((await ends.client.ask(binary(filled(1)))).status, repeats) == (200, [])


@pytest.mark.parametrize(("mood", "width"), [(1, 8), (2, 50_000)])
async def test_an_output_unlike_its_declaration_ends_the_routine(
    routine, repeats, repository, mood, width
):
    repository.add("m", MOODY, ROWS, XY)
    async with routine() as ends:
        for _ in range(4):
            answer = await ends.client.ask(binary(filled(mood)))
            assert_array_equal(answer.y, np.full((1, width), 1000 * mood))
        (repeat,) = repeats
        sizes = repeat.routine.precedent.request.expected.recent["y"]
        assert sizes.count(4 * width) == 4  # So later requests take more room.


async def test_an_answers_parameters_and_an_error_reach_the_client(routine, repeats, repository):
    repository.add("m", MOODY, ROWS, XY)
    async with routine() as ends:
        assert b'"parameters":{"a":1}' in (await ends.client.ask(binary(filled(3)))).body
        assert (await ends.client.ask(binary(filled(4)))).status == 500
        assert (await ends.client.ask(binary(filled(0)))).body == ends.first.body
    assert len(repeats) == 3


async def test_a_client_that_leaves_cancels_its_repeat(routine, repeats, repository):
    repository.add("m", MOODY, ROWS, XY)
    async with routine() as ends:
        ends.client.writer.write(binary(filled(5)))
        await until(lambda: statistics(ends.served).running)
        ends.client.writer.transport.abort()
        await until(lambda: not (taken(ends) or ends.server.budget.used))
        assert (statistics(ends.served).cancelled, len(repeats)) == (1, 1)
        repository.tell("go")


def outputs_of(answer):
    """Each one's description and bytes, in any order."""
    start = int(answer.headers.get(JSON_SIZE.lower(), len(answer.body)))
    text, outputs = json.loads(answer.body[:start]), {}
    for each in text.pop("outputs", ()):
        stop = start + each["parameters"]["binary_data_size"]
        outputs[each["name"]], start = (each, answer.body[start:stop]), stop
    return text, outputs, answer.body[start:]


@pytest.mark.parametrize("fields", [{}, {"outputs": [{"name": "z"}, {"name": "y"}]}])
async def test_outputs_unlike_those_declared_are_answered_as_if_nothing_repeated(
    serving, repeats, repository, fields
):
    methods = """
    def execute(self, requests):
        x = x_of(requests[0])
        texts = np.array([[b"a"] * 4], object)
        outputs = [
            dict(y=x, z=-x), {}, dict(y=x), dict(z=-x, y=x), dict(y=x, z=np.int32(x)),
            dict(y=x, z=texts), dict(y=x, z=x[0]), dict(y=x, z=x[:0]), dict(y=x, z=x, w=x),
        ][int(x.flat[0]) // 1000]
        return [pb.InferenceResponse([pb.Tensor(*each) for each in outputs.items()])]
    """
    repository.add("m", methods, ROWS, XY + tensor("output", "z", 4))
    new_heads = itertools.count()

    async def ask(x, head):
        parameters = {"binary_data_output": True}
        body, size = in_binary(x.tobytes(), x.shape, parameters=parameters, **fields)
        answer = await client.ask(post(body, {JSON_SIZE: size, "head": head}))
        return answer.status, answer.headers | {"date": ""}, outputs_of(answer)

    async with serving() as ends, own_server(ends.proxy) as server:
        client = await server.connect()
        for mood in range(1, 9):
            for x in map(filled, [mood] * 3 + [0] * 3 + [mood, 0]):
                assert await ask(x, f"for {mood}") == await ask(x, next(new_heads))
    assert repeats


async def test_a_model_with_no_outputs_still_has_an_answer(routine, repeats, repository):
    methods = "def execute(self, requests): return [pb.InferenceResponse([])]"
    repository.add("m", methods, ROWS, tensor("input", "x", 4))
    async with routine() as ends:
        answer = await ends.client.ask(binary(filled(1)))
    assert (answer.body, len(repeats)) == (ends.first.body, 1)


async def test_an_answer_with_parameters_sets_no_precedent(routine, repeats, repository):
    repository.add("m", MOODY, ROWS, XY)
    async with routine(binary(filled(3))) as ends:
        assert b'"a":1' not in (await ends.client.ask(binary(filled(0)))).body


async def test_repeats_of_different_shapes_share_no_message(routine, repeats, repository):
    repository.add("m", DOUBLE, BATCHED, XY)
    async with routine() as ends:
        clients = [ends.client, await ends.server.connect()]
        for value in range(5):
            inputs = [filled(value), filled(value, rows=2)]
            answers = await asyncio.gather(*map(Client.ask, clients, map(binary, inputs)))
            for answer, x in zip(answers, inputs, strict=True):
                assert_array_equal(answer.y, 2 * x)
    assert [each.reply for each in repeats] == [None] * 8


async def test_an_expected_output_that_does_not_fit_its_block_is_sent(routine, repeats, repository):
    methods = """
    def execute(self, requests):
        self.calls = getattr(self, "calls", 0) + 1
        return [answer(np.tile(x_of(requests[0]), (1 if self.calls == 1 else 1000, 1)))]
    """
    repository.add("m", methods, ROWS, XY)
    async with routine() as ends:
        assert_array_equal((await ends.client.ask(binary(x := filled(1)))).y, np.tile(x, (1000, 1)))
    assert len(repeats) == 1


@pytest.mark.parametrize("copies", [1, 1000], ids=["in its block", "too large for that"])
async def test_a_repeat_gets_the_outputs_of_a_reload_that_its_front_end_has_not_heard_of(
    serving, repeats, repository, copies
):
    methods = """
    def execute(self, requests):
        x = x_of(requests[0])
        return [pb.InferenceResponse([pb.Tensor(name, np.tile(x, n)) for name, n in %r.items()])]
    """
    repository.add("m", methods % {"y": 1}, ROWS, XY)
    async with (
        serving(mode="explicit", load_models=["m"]) as ends,
        own_server(ends.proxy) as server,
    ):
        client = await server.connect()
        for _ in range(3):
            await client.ask(binary(filled(0)))
        ends.served.on_change.pop()
        tensors = XY + tensor("output", "z", 4 * copies)
        repository.add("m", methods % {"y": 1, "z": copies}, ROWS, tensors)
        await ends.served.load("m")
        _, outputs, rest = outputs_of(await client.ask(binary(x := filled(1))))
    assert ([data for _, data in outputs.values()], rest) == (
        [x.tobytes(), x.tobytes() * copies],
        b"",
    )
    assert len(repeats) == 2
