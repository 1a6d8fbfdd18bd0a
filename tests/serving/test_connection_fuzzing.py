"""Whatever bytes come, and however they are split, a connection answers them in the same way."""

import asyncio
import gzip
import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.support import JSON_SIZE, Answer, Echo, as_json, in_binary
from tests.serving.wire import INFER, LIVE, chunked, head, parse_head
from trt_async.serving.budget import Budget
from trt_async.serving.frontends.connections import Connection
from trt_async.serving.http.routes import Service


class Wire(asyncio.Transport):
    """A client and its socket. It sends its stream in pieces of these sizes, and half-closes."""

    def __init__(self, service, stream, sizes):
        super().__init__({"socket": self})
        self._stream, self._sizes = memoryview(stream), itertools.cycle(sizes)
        self._reading, self._closing, self.lost, self.written = True, False, False, bytearray()
        self._connection = Connection(service, lambda _: setattr(self, "lost", True))
        self._connection.connection_made(self)

    def deliver(self):
        if self._closing or not self._reading:
            return
        if not self._stream:
            self._reading = False
            self._connection.eof_received()
            return
        buffer = self._connection.get_buffer(-1)
        size = min(len(buffer), len(self._stream), next(self._sizes))
        buffer[:size], self._stream = self._stream[:size], self._stream[size:]
        self._connection.buffer_updated(size)

    def answers(self):
        found, rest = [], bytes(self.written)
        while rest:
            text, rest = rest.split(b"\r\n\r\n", 1)
            status, headers = parse_head(text)
            if status != 100:
                size = int(headers["content-length"])
                assert len(rest) >= size
                found.append(Answer(status, headers, rest[:size]))
                rest = rest[size:]
        return found

    def write(self, data):
        self.written += data

    def pause_reading(self):
        self._reading = False

    def resume_reading(self):
        self._reading = True

    def is_closing(self):
        return self._closing

    def close(self):
        self._closing = True
        asyncio.get_running_loop().call_soon(self._connection.connection_lost, None)

    def can_write_eof(self):
        return False

    def set_write_buffer_limits(self, high, low):
        pass

    def getsockopt(self, level, option):
        return 0


class Slow(Echo):
    """Other connections read in the meantime, so an input that shared their buffer would change."""

    async def infer(self, request):
        for _ in range(3):
            await asyncio.sleep(0)
        return await super().infer(request)


def converse(*clients):
    """Each client is its stream and its sizes. Return the answers to each, and the models."""

    async def run():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: bugs.append(context))
        service = Service(models, budget)
        wires = [Wire(service, *client) for client in clients]
        while not all(wire.lost for wire in wires):
            for wire in wires:
                wire.deliver()
            await asyncio.sleep(0)
        return [wire.answers() for wire in wires]

    models, budget, bugs = Slow(), Budget(), []
    answers = asyncio.run(run())
    assert (bugs, budget.used) == ([], 0)
    return answers, models


@st.composite
def requests(draw):
    """A valid request, and the tensor that answers it or else its status."""
    kind = draw(st.sampled_from(["json", "binary", "binary", "live", "unknown"]))
    if kind == "live":
        return LIVE, 200
    rows = draw(st.sampled_from([1, 2, 250] if kind == "json" else [1, 250, 5000]))
    x = np.random.default_rng(draw(st.integers(0, 1 << 30))).random((rows, 4), np.float32)
    if kind == "json":
        body, headers = as_json(x), {}
    else:
        body, size = in_binary(x.tobytes(), x.shape, parameters={"binary_data_output": True})
        headers = {JSON_SIZE: size}
    if rows < 3 and draw(st.booleans()):
        body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
    if draw(st.booleans()):
        headers |= {"Connection": "Upgrade", "Upgrade": "h2c"}
    if kind != "unknown" and draw(st.booleans()):
        headers["Expect"] = "100-continue"
    if draw(st.booleans()):
        size = draw(st.integers(1 + len(body) // 200, len(body)))
        trailers = draw(st.sampled_from([b"", b"A: b\r\n"]))
        body, headers["Transfer-Encoding"] = chunked(body, size, trailers), "chunked"
    else:
        headers["Content-Length"] = len(body)
    if kind == "unknown":
        return head("/v2/models/other/infer", headers) + body, 404
    return head(INFER, headers) + body, x


pipelines = st.lists(requests(), min_size=1, max_size=4)
splits = st.lists(st.integers(1, 9) | st.integers(1, 5000), max_size=20).map(lambda s: [*s, 3000])
WHOLE = [1 << 30]


def stream_of(pipeline):
    return b"".join(request for request, _ in pipeline)


def check(answers, pipeline):
    for answer, (_, wanted) in zip(answers, pipeline, strict=True):
        if isinstance(wanted, int):
            assert answer.status == wanted
        else:
            np.testing.assert_array_equal(answer.y, wanted)


@settings(max_examples=100)
@given(st.lists(st.tuples(pipelines, splits), min_size=1, max_size=3))
def test_each_client_gets_its_own_answers_however_its_stream_is_split(clients):
    answers, _ = converse(*[(stream_of(pipeline), sizes) for pipeline, sizes in clients])
    for own, (pipeline, _) in zip(answers, clients, strict=True):
        check(own, pipeline)


@settings(max_examples=100)
@given(pipelines, st.binary(min_size=1, max_size=50), splits)
def test_garbage_gets_400_or_a_close_and_spoils_no_earlier_answer(pipeline, garbage, sizes):
    (answers,), _ = converse((stream_of(pipeline) + garbage, sizes))
    check(answers[: len(pipeline)], pipeline)
    assert [answer.status for answer in answers[len(pipeline) :]] in ([], [400])


tokens = st.sampled_from([*(b"%c" % c for c in b"\r\n\0\t :;-0f%\xff"), b"", b"\r\n", b"9" * 20])


@settings(max_examples=200)
@given(pipelines, pipelines, splits, st.data())
def test_a_damaged_stream_has_one_reading_and_harms_no_other_client(pipeline, other, sizes, data):
    stream = bytearray(stream_of(pipeline))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, 200) | st.integers(0, len(stream)))
        stream[at : at + data.draw(st.integers(0, 2))] = data.draw(tokens)
    (whole, split, others), _ = converse(
        (stream, WHOLE), (stream, sizes), (stream_of(other), sizes)
    )
    check(others, other)
    assert [(each.status, each.body) for each in whole] == [(e.status, e.body) for e in split]
    assert {answer.status for answer in whole} <= {200, 400, 404, 405, 413, 415}


HIDDEN = head("/v2/repository/models/m/unload")
CODINGS = [
    *(b"Transfer-Encoding:" + value for value in (b" chunked", b"\tChunked ", b"", b" identity")),
    *(b"Transfer-Encoding: " + v for v in (b"chunked, identity", b"xchunked", b"\r\n chunked")),
    *(b"Transfer-Encoding : chunked", b" Transfer-Encoding: chunked"),
    *(b"A: b\nTransfer-Encoding: chunked", b"A: b\rTransfer-Encoding: chunked"),
    b"Content-Length: 0",
]
OFFERS = [b"", b"Connection: keep-alive\r\n", b"Connection: upgrade\r\nUpgrade: h2c\r\n"]


@settings(max_examples=300)
@given(
    *map(st.sampled_from, (CODINGS, OFFERS, [b"1.0", b"1.1"], [0, 5, 5 + len(HIDDEN)])), st.data()
)
def test_a_request_with_two_lengths_is_refused_and_hides_no_other(
    coding, offer, version, length, data
):
    lines = data.draw(st.permutations([coding, b"Content-Length: %d" % length]))
    start = b"POST /v2/repository/index HTTP/%b\r\n%b%b\r\n%b\r\n\r\n" % (version, offer, *lines)
    (answers,), models = converse((start + b"0\r\n\r\n" + HIDDEN, data.draw(splits)))
    assert ([answer.status for answer in answers], models.calls) == ([400], [])


@given(st.sampled_from(OFFERS), st.sampled_from([b"GET /v2", b"POST /nowhere"]), splits)
def test_a_body_that_is_not_wanted_is_not_taken_for_a_request(offer, start, sizes):
    request = b"%b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n" % (start, offer, len(HIDDEN))
    (answers,), models = converse((request + HIDDEN + LIVE, sizes))
    assert (len(answers), answers[-1].json, models.calls) == (2, {"live": True}, [])
