"""The two ends of a front end's channel, in one process and over models that a test plays."""

import asyncio
import mmap
import os
import socket
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.serving.support import TYPES
from trt_async import Closed, Error, Expired, InvalidInput, Overloaded, TensorSpec
from trt_async.serving.frontends import arena, messages
from trt_async.serving.frontends.channel import Channel
from trt_async.serving.frontends.link import Link
from trt_async.serving.frontends.proxy import Proxy
from trt_async.serving.interface import Answer, Inference, ModelInfo, NotFound, TooLarge


@pytest.fixture
def descriptor():
    yield (descriptor := arena.new_file(1 << 20))
    os.close(descriptor)


@pytest.fixture
async def ends(descriptor):
    """``ends.infer`` stands for the models. At first it answers with the inputs."""

    async def echo(request):
        return Answer(request.version, request.inputs)

    ends = SimpleNamespace(infer=echo, refusals=[])
    ends.refused = ends.refusals.append
    ends.proxy = Proxy(arena.Arena(descriptor), lambda at_once: None)
    ends.link = Link(ends, mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), None)
    for end, channel in zip((ends.proxy, ends.link), socket.socketpair(), strict=True):
        await end.loop.create_unix_connection(lambda end=end: end, sock=channel)
    yield ends
    ends.proxy.close()
    await ends.link.closed.wait()


def filled(value):
    return Inference("m", 1, {"x": np.full(10_000, value)})


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (5000, 3), (1 << 20, 3)])
async def test_tensors_cross_bit_for_bit_inline_shared_or_too_large_to_share(ends, shape):
    inputs = {name: np.resize(array, shape).T for name, (_, array) in TYPES.items()}
    outputs = (await ends.proxy.infer(Inference("m", 1, dict(inputs)))).outputs
    for name, x in inputs.items():
        y = outputs[name]
        assert (y.dtype, y.shape, y.tobytes() == x.tobytes()) == (x.dtype, x.shape, True)


async def test_requests_arrive_whole_and_in_order(ends):
    async def infer(request):
        seen.append(request)
        await asyncio.sleep(0)
        return Answer(1, {})

    ends.infer = infer
    for number in (3, 9):  # The second time, some tasks are used again and some are new.
        seen = []
        sent = [
            Inference("m", 2, {}, ("y",), "é", n, 5, 2**64 - 1 if n else "a", True, bool(n))
            for n in range(number)
        ]
        sent[1].trace = {"traceparent": "é", "tracestate": "a=1"}
        await asyncio.gather(*map(ends.proxy.infer, sent))
        assert seen == sent


@pytest.mark.parametrize("kind", [InvalidInput, Overloaded, Expired, NotFound, TooLarge, KeyError])
async def test_an_error_keeps_its_type(ends, kind):
    async def fail(request):
        raise kind("no \udc80")

    ends.infer = fail
    with pytest.raises(Error, match=r"no \\udc80") as caught:
        await ends.proxy.infer(filled(1))
    assert caught.type is (Error if kind is KeyError else kind)


@pytest.mark.parametrize("field", [{"id": "\udc80"}, {"priority": 2**64}])
async def test_a_request_that_cannot_be_sent_fails_alone(ends, field):
    requests = [filled(1), filled(2), Inference("m", 1, {}, **field), filled(3)]
    answers = await asyncio.gather(*map(ends.proxy.infer, requests), return_exceptions=True)
    assert list(map(type, answers)) == [Answer, Answer, InvalidInput, Answer]
    assert ends.refusals == ["invalid"]


async def test_a_cancelled_requests_inputs_stay_intact_for_as_long_as_they_are_read(ends):
    batch, begun, cancelled, echo = [], asyncio.Event(), asyncio.Event(), ends.infer

    async def wait(request):
        batch.append(request.inputs["x"][5:])
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    ends.infer = wait
    caller = asyncio.create_task(ends.proxy.infer(filled(1)))
    await begun.wait()
    caller.cancel()
    await cancelled.wait()
    ends.infer = echo
    await ends.proxy.infer(filled(2))  # Any reply to the cancelled request comes before this one's.
    # Together these take every block that has been given back, whichever is handed out first.
    await asyncio.gather(*(ends.proxy.infer(filled(value)) for value in range(3, 7)))
    assert (batch.pop() == 1).all()
    while ends.proxy._blocks:
        await asyncio.sleep(0.001)


async def test_the_end_of_the_channel_ends_the_requests_on_both_sides(ends):
    cancelled = asyncio.Event()

    async def die(request):
        ends.link.close()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    ends.infer = die
    for _ in range(2):
        with pytest.raises(Closed, match="engine's process has ended"):
            await ends.proxy.infer(filled(1))
    await cancelled.wait()


async def test_a_dead_front_ends_arena_is_unmapped_though_its_link_is_not_yet_collected(ends):
    await ends.proxy.infer(filled(1))
    mapping = weakref.ref(ends.link._arena)
    ends.proxy.close()
    await ends.link.closed.wait()
    await asyncio.sleep(0)
    assert mapping() is None


async def test_the_table_is_pushed(ends):
    tensors = {name: TensorSpec(name, array.dtype, (-1, 3)) for name, (_, array) in TYPES.items()}
    old, new = (
        ModelInfo("m", n, "", 0, tensors, {}, 9, {"y": ("a",)}, {"b": [1]}) for n in (2, 10)
    )
    ends.link.send(messages.Table([old, new]))
    await ends.link.ping().wait()
    assert (ends.proxy.find("m"), ends.proxy.find("m", 2)) == (new, old)
    assert (ends.proxy.versions("m"), ends.proxy.versions("other")) == ([2, 10], [])
    for name, version in (("m", 1), ("other", 0)):
        with pytest.raises(NotFound, match=repr(name)):
            ends.proxy.find(name, version)


@pytest.mark.parametrize("piece", [1, 7, 13, 1000])
async def test_frames_may_arrive_in_any_pieces(piece):
    class Recorder(Channel):
        def received(self, incoming):
            seen.extend(incoming)

    seen, stream, sent = [], bytearray(), [messages.Cancel(9**n) for n in range(20)]
    channel = Recorder(messages.Cancel)
    channel.connection_made(SimpleNamespace(write=stream.extend, is_closing=lambda: False))
    for index, message in enumerate(sent):
        channel.send(message, at_once=index % 3 == 1)
    for start in range(0, len(stream), piece):
        channel.data_received(bytes(stream[start : start + piece]))
    assert seen == sent


@given(st.lists(st.one_of(st.integers(1, 1 << 19), st.sampled_from(["give back", "trim"]))))
def test_blocks_keep_their_bytes_and_in_the_end_their_pages_are_returned(steps):
    descriptor = arena.new_file(1 << 20)
    shared, taken = arena.Arena(descriptor), []
    for mark, step in enumerate([*steps, *["give back"] * len(steps), "trim", "trim"]):
        if step == "trim":
            shared.trim()
        elif step != "give back":
            if block := shared.take(step):
                (view := np.ndarray(step, np.uint8, shared.memory, block[0])).fill(mark + 1)
                taken.append((block, view, mark + 1))
        elif taken:
            block, view, expected = taken.pop(mark % len(taken))
            assert (view == expected).all()
            shared.give_back(block)
    assert os.fstat(descriptor).st_blocks == 0
    assert shared.take(2 << 20)
    os.close(descriptor)
