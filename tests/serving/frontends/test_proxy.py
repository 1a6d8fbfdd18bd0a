"""The two ends of a front end's channel, in one process and over models that a test plays."""

import asyncio
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from tests.serving.frontends.support import linked, taken
from tests.serving.support import TYPES
from tests.support import until
from trt_async import Closed, Error, Expired, InvalidInput, Overloaded, TensorSpec
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.channel import Channel
from trt_async.serving.interface import (
    RESPONSE_OVERHEAD,
    RESPONSE_WINDOW,
    Answer,
    Estimate,
    Expected,
    Inference,
    ModelInfo,
    NotFound,
    TooLarge,
)
from trt_async.serving.strings import Strings


@pytest.fixture
async def ends():
    """``ends.models.infer`` stands for the models. At first it answers with the inputs."""

    async def echo(request):
        return Answer(request.version, request.inputs)

    def version(name, number):
        raise NotFound("it takes no bundles")

    models = SimpleNamespace(infer=echo, refusals=[], on_change=[], table=list, version=version)
    models.refused = models.refusals.append
    async with linked(models) as ends:
        ends.models = models
        yield ends


def expecting(inputs, room=None, **fields):
    """A request that is expected to be answered with ``room``, or else with its own inputs."""
    room = inputs if room is None else room
    expected = Expected(
        {name: x.shape for name, x in room.items()},
        sum(x.nbytes for x in room.values()),
        {name: x.dtype for name, x in room.items()},
    )
    return Inference("m", 1, dict(inputs), expected=expected, **fields)


def filled(value, **fields):
    return expecting({"x": np.full(10_000, value)}, **fields)


def text(value, size=10_000, room=0, **fields):
    """A request for a model that is no engine."""
    x = Strings.of([bytes([value]) * size], (1,))
    return Inference("m", 1, {"x": x}, expected=Estimate({}, room), **fields)


@pytest.mark.parametrize("room", [0, 1 << 20])
@pytest.mark.parametrize("size", [0, 9, 200_000])
async def test_strings_cross_whatever_room_was_left_for_them(ends, size, room):
    answer = await ends.proxy.infer(text(7, size, room))
    await ends.proxy.infer(text(8, size, room))
    assert list(answer.outputs["x"].elements()) == [b"\7" * size]
    del answer
    await until(lambda: not taken(ends) and not ends.budget.used)


async def test_short_texts_share_a_message_unless_their_parameters_differ(ends):
    async def infer(request):
        return Answer(1, request.inputs, None, request.parameters)

    ends.models.infer = infer
    sent = [text(n, n, 500, parameters={"a": [1, True][n % 2]}) for n in range(40)]
    answers = await asyncio.gather(*map(ends.proxy.infer, sent))
    assert (next(ends.proxy.numbers), len(ends.link._intake._formats)) == (2, 1)
    for n, answer in enumerate(answers):
        assert list(answer.outputs["x"].elements()) == [bytes([n]) * n]
        assert repr(answer.parameters["a"]) == ["1", "True"][n % 2]


@pytest.mark.parametrize("size", [0, 2 * RESPONSE_WINDOW])
async def test_a_model_runs_a_window_ahead_of_its_reader_and_no_further(ends, size):
    async def flood(request):
        for number in range(count):
            sent.append(number)
            await request.respond(Answer(1, {"y": np.zeros(size, np.uint8)}, None, {"n": number}))
        return Answer(1, {})

    async def respond(response):
        await reading.wait()
        seen.append(response.parameters["n"])

    sent, seen, reading, ends.models.infer = [], [], asyncio.Event(), flood
    ahead = RESPONSE_WINDOW // (RESPONSE_OVERHEAD + size) + 1
    count = 4 * ahead
    caller = asyncio.create_task(ends.proxy.infer(text(1, respond=respond)))
    await until(lambda: sent)
    await ends.link.ping().wait()
    assert ahead - 1 <= len(sent) <= ahead
    assert ends.budget.used >= size - RESPONSE_WINDOW
    reading.set()
    await caller
    assert (seen, ends.budget.used) == (list(range(count)), 0)


async def test_a_log_that_nobody_reads_holds_up_no_request(ends, monkeypatch):
    async def fail(request):
        raise KeyError

    def write(event, **fields):
        threads.append(threading.current_thread())
        read.wait(60)

    read, threads, ends.models.infer = threading.Event(), [], fail
    monkeypatch.setattr("structlog.get_logger", lambda name: SimpleNamespace(error=write))
    try:
        with pytest.raises(Error, match="the server failed"):
            await ends.proxy.infer(filled(1))
        await until(lambda: threads)
        assert threading.current_thread() not in threads
    finally:
        read.set()


@pytest.mark.parametrize("room", [None, (1,), (6000, 3)], ids=["exact", "small", "large"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (5000, 3), (1 << 18, 3)])
async def test_tensors_cross_bit_for_bit_whatever_room_was_left_for_them(ends, shape, room):
    inputs = {name: np.resize(array, shape).T for name, (_, array) in TYPES.items()}
    room = room and {name: np.empty(room, x.dtype) for name, x in inputs.items()}
    outputs = (await ends.proxy.infer(expecting(inputs, room))).outputs
    for name, x in inputs.items():
        y = outputs[name]
        assert (y.dtype, y.shape, y.tobytes() == x.tobytes()) == (x.dtype, x.shape, True)


async def test_requests_arrive_whole_and_in_order(ends):
    async def infer(request):
        seen.append(request)
        await asyncio.sleep(0)
        return Answer(1, {})

    ends.models.infer = infer
    seen = []
    sent = [
        Inference("m", 2, {}, ("y",), "é", n, 5, 2**64 - 1 if n else "a", True, bool(n))
        for n in range(9)
    ]
    sent[1].trace = {"traceparent": "é", "tracestate": "a=1"}
    nothing = Expected({}, 0)
    await asyncio.gather(*(ends.proxy.infer(replace(each, expected=nothing)) for each in sent))
    assert seen == sent


async def test_a_large_answer_keeps_its_block_until_no_view_of_it_is_left(ends):
    view = (await ends.proxy.infer(filled(1))).outputs["x"][5:].data
    others = await asyncio.gather(*(ends.proxy.infer(filled(value)) for value in range(2, 9)))
    assert [each.outputs["x"][0] for each in others] == list(range(2, 9))
    assert (np.asarray(view) == 1).all()
    assert ends.budget.used >= 8 * 80_000  # The inputs' parts of the blocks.
    del view, others
    await until(lambda: not taken(ends))
    assert ends.budget.used == 0


@pytest.mark.parametrize("kind", [InvalidInput, Overloaded, Expired, NotFound, TooLarge, KeyError])
async def test_an_error_keeps_its_type(ends, kind):
    async def fail(request):
        raise kind("no \udc80")

    ends.models.infer = fail
    with pytest.raises(Error, match=r"no \\udc80") as caught:
        await ends.proxy.infer(filled(1))
    assert caught.type is (Error if kind is KeyError else kind)


@pytest.mark.parametrize("field", [{"id": "\udc80"}, {"priority": 2**64}])
async def test_a_request_that_cannot_be_sent_fails_alone(ends, field):
    requests = [filled(1), filled(2), filled(0, **field), filled(3)]
    answers = await asyncio.gather(*map(ends.proxy.infer, requests), return_exceptions=True)
    assert list(map(type, answers)) == [Answer, Answer, InvalidInput, Answer]
    assert ends.models.refusals == ["invalid"]


@pytest.mark.parametrize("make", [filled, text])
async def test_a_cancelled_requests_inputs_stay_intact_for_as_long_as_they_are_read(ends, make):
    batch, begun, cancelled, echo = [], asyncio.Event(), asyncio.Event(), ends.models.infer

    async def wait(request):
        x = request.inputs["x"]
        batch.append((x.data if make is text else x)[5:])
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    ends.models.infer = wait
    caller = asyncio.create_task(ends.proxy.infer(make(1)))
    await begun.wait()
    caller.cancel()
    await cancelled.wait()
    ends.models.infer = echo
    await ends.proxy.infer(make(2))  # Any reply to the cancelled request comes before this one's.
    # Together these take every block that has been given back, whichever is handed out first.
    await asyncio.gather(*(ends.proxy.infer(make(value)) for value in range(3, 7)))
    assert (batch.pop() == 1).all()
    await until(lambda: not taken(ends))


async def test_an_answer_that_is_over_the_budget_fails_alone(ends):
    async def vast(request):
        return Answer(1, {"x": np.zeros((1 << 30) + 1, np.uint8)})  # Its pages are never touched.

    echo, ends.models.infer = ends.models.infer, vast
    with pytest.raises(TooLarge, match="output 'x' has 1,073,741,825 bytes"):
        await ends.proxy.infer(filled(1))
    ends.models.infer = echo
    assert (await ends.proxy.infer(filled(2))).outputs["x"][0] == 2


async def test_a_segment_whose_file_is_lost_fails_only_the_requests_in_it(ends, monkeypatch):
    def with_no_descriptor_left(files, size, count):
        return files.recv(size), [], 0, None

    with monkeypatch.context() as patch:
        patch.setattr("socket.recv_fds", with_no_descriptor_left)
        with pytest.raises(Overloaded, match="file descriptors"):
            await ends.proxy.infer(filled(1))
    assert (await ends.proxy.infer(filled(2))).outputs["x"][0] == 2
    assert ends.models.refusals == ["overloaded"]


async def test_the_end_of_the_channel_ends_the_requests_on_both_sides(ends):
    cancelled = asyncio.Event()

    async def die(request):
        ends.link.close()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    ends.models.infer = die
    for _ in range(2):
        with pytest.raises(Closed, match="engine's process has ended"):
            await ends.proxy.infer(filled(1))
    await cancelled.wait()


async def test_a_dead_front_ends_arena_is_unmapped_though_its_link_is_not_yet_collected(ends):
    await ends.proxy.infer(filled(1))
    mapping = weakref.ref(ends.link._segments[0].memory)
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
