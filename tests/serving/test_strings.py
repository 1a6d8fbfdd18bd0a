"""What text costs a server: its loop, its caches and its budget."""

import json

import anyio
import numpy as np
import pytest
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from tests.serving.support import decode, in_binary, model_info, tensor
from trt_async import InvalidInput
from trt_async.serving.answers import Expectations, learn
from trt_async.serving.http import messages
from trt_async.serving.interface import Inference
from trt_async.serving.protocol import Form, room_for_answer
from trt_async.serving.strings import Strings

MANY = 100_000
TEXT = replace(model_info({"x": (object, (1,))}, {"y": (object, (1,))}), kind="python")


def text(size):
    return Strings.of([b"a" * size], (1,))


def as_json(data):
    return json.dumps({"inputs": [tensor(data, [MANY], "BYTES")]}).encode(), None


BODIES = {
    "binary": lambda: in_binary(bytes(4 * MANY), [MANY], "BYTES"),
    "flat": lambda: as_json([""] * MANY),
    "nested": lambda: as_json([[""]] * MANY),
}


@pytest.mark.parametrize("form", BODIES)
async def test_other_tasks_run_while_many_elements_are_read(form):
    turns = 0

    async def count():
        nonlocal turns
        while True:
            await checkpoint()
            turns += 1

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count)
        x = (await decode(*BODIES[form](), "BYTES")).inputs["x"]
        tasks.cancel_scope.cancel()
    assert x.nbytes == 4 * MANY
    assert turns >= 10


async def test_texts_of_every_length_share_one_envelope():
    envelopes = []
    for size in range(600):
        body = in_binary(text(size).data.tobytes(), [1], "BYTES")
        envelope, inputs = await messages.decode(*body, TEXT, None)
        assert list(inputs["x"].elements()) == [b"a" * size]
        envelopes.append(envelope)
    assert len(set(map(id, envelopes))) == 1


async def test_a_shared_envelope_still_checks_the_size_of_numbers():
    info = replace(model_info({"x": ("f4", (1, 4))}, {}), kind="python")
    await messages.decode(*in_binary(bytes(16)), info, None)
    with pytest.raises(InvalidInput, match="its shape takes 16 bytes"):
        await messages.decode(*in_binary(bytes(20)), info, None)


async def test_a_custom_parameter_may_be_named_like_a_size():
    for size in (4, 5):
        data, parameters = text(size - 4).data.tobytes(), {"binary_data_size": size}
        body = in_binary(data, [1], "BYTES", parameters=parameters)
        assert (await messages.decode(*body, TEXT, None))[0].fields == {"parameters": parameters}


async def test_the_size_of_answers_is_learnt_and_a_rare_vast_one_is_ignored():
    expectations = Expectations(None)  # It must never ask, or steps could change places.

    async def expected(size):
        return await expectations.expect(TEXT, Inference("m", 0, {"x": text(size)}))

    async def after(*sizes):
        for size in sizes:
            learn(await expected(5), {"y": np.zeros(size, np.uint8)})
        return (await expected(700)).nbytes

    assert await after(1 << 20) < 2000
    assert await after(*[100] * 16, 1 << 20, 1 << 20) == 100
    assert await after(*[1 << 20] * 3) == 1 << 20
    assert room_for_answer(await expected(9), {"y": Form(binary=False)}, 1 << 30) == 2 << 20
    assert room_for_answer(await expected(9), {}, 1 << 20) == 1 << 19
    assert 50_000 <= (await expected(50_000)).nbytes < 1 << 20
    assert await after(*[100] * 16) == 100
