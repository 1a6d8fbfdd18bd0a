"""``Engine.map``: any number of requests, in order, with a bounded window."""

import contextlib
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.models import ROWS, rows, save
from tests.support import until
from trt_async import Closed, Expired, InvalidInput, InvalidType
from trt_async.runtime import map as mapping

MANY = 20_000
SHAPES = {"x": ((1, 4), (256, 4), (256, 4))}


class Source:
    """Requests whose values are their own numbers. It counts those that have been read."""

    def __init__(self, count=None, make=None):
        self.numbers = itertools.count() if count is None else iter(range(count))
        self.make, self.read = make or numbered, 0

    def __iter__(self):
        return self

    def __next__(self):
        request = self.make(next(self.numbers))
        self.read += 1
        return request


class Asynchronous:
    def __init__(self, source):
        self.source = iter(source)

    def __aiter__(self):
        return self

    async def __anext__(self):
        try:
            return next(self.source)
        except StopIteration:
            raise StopAsyncIteration from None


either_kind = pytest.mark.parametrize("kind", [iter, Asynchronous])


def numbered(number):
    return {"x": np.full((1, 4), number, np.float32)}


def number_of(outputs):
    return int(outputs["y"][0, 0]) // 2


async def outcomes(results):
    """The number of each result, or the type of its error."""
    seen = []
    while True:
        try:
            seen.append(number_of(await anext(results)))
        except StopAsyncIteration:
            return seen
        except Exception as error:
            seen.append(type(error))


# Order


@pytest.mark.both_loops
async def test_far_more_requests_than_the_queue_holds_come_back_in_order(harness, double):
    engine = await harness.load(double, SHAPES, 256, lanes=2, max_queue=8)
    async with engine.map(Source(MANY)) as results:
        assert await outcomes(results) == list(range(MANY))
    assert engine.statistics().executions < MANY / 4


def test_threads_map_at_once(backend, double):
    def run(first):
        with engine.map(map(numbered, range(first, MANY, 4))) as results:
            return [number_of(outputs) for outputs in results]

    with trt_async.open_blocking(backend=backend) as harness, ThreadPoolExecutor(4) as threads:
        engine = harness.load(double, SHAPES, 256, lanes=2, max_queue=8)
        assert list(threads.map(run, range(4))) == [list(range(n, MANY, 4)) for n in range(4)]
    assert harness.report().verdict == "passed"


async def test_requests_of_any_size_take_the_options_of_infer(harness, double):
    engine = await harness.load(double, ROWS, 4, lanes=1)
    inputs = [rows(1 + seed % 6, seed) for seed in range(40)]
    requests = Asynchronous({"x": x} for x in inputs)
    async with engine.map(requests, outputs=["y"], device_outputs=True, priority=2) as results:
        answers = [outputs["y"].numpy() async for outputs in results]
    for x, y in zip(inputs, answers, strict=True):
        assert_array_equal(y, x + x, strict=True)


@pytest.mark.both_loops
async def test_a_source_may_wait_for_the_last_result(dry, double):
    engine = await dry.load(double, ROWS, 4, lanes=1)
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        async with engine.map(receive) as results:
            for number in range(5):
                await send.send(numbered(number))
                assert number_of(await anext(results)) == number
            send.close()
            assert await outcomes(results) == []


async def test_results_that_are_ready_do_not_wait_for_a_slow_source(dry, double, paused):
    engine = await dry.load(double, ROWS, 8, lanes=1)
    with contextlib.ExitStack() as stalled:

        def camera(number):
            time.sleep(2 * mapping._TURN)
            if number == 9:
                stalled.close()
            return numbered(number)

        stalled.enter_context(paused())
        async with engine.map(source := Source(make=camera)) as results:
            await anext(results)
            read = source.read
            await until(lambda: engine.statistics().requests == read)
            for number in range(1, read):
                await anyio.sleep(mapping._TURN)
                assert (number_of(await anext(results)), source.read) == (number, read)


# Errors


class Unreadable(dict):
    def __getitem__(self, name):
        raise OSError("the file is damaged")


@either_kind
async def test_each_error_is_raised_in_its_place(dry, double, kind):
    def requests():
        yield from (numbered(0), {"z": 1}, numbered(2), Unreadable(x=0), {"x": "text"}, numbered(5))
        raise ZeroDivisionError

    engine = await dry.load(double, ROWS, 4, lanes=1)
    async with engine.map(kind(requests())) as results:
        seen = await outcomes(results)
    assert seen == [0, InvalidInput, 2, OSError, InvalidType, 5, ZeroDivisionError]


@pytest.mark.both_loops
async def test_a_request_that_cannot_start_in_time_expires_in_its_place(dry, double, paused):
    engine = await dry.load(double, ROWS, lanes=1)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(engine.infer, numbered(0))
            await until(lambda: engine.statistics().running)
            async with engine.map(Source(5), timeout=0.01) as results:
                assert await outcomes(results) == [Expired] * 5


@either_kind
async def test_what_was_read_is_answered_when_the_engine_closes_and_the_rest_refused(
    dry, double, kind
):
    engine = await dry.load(double, ROWS, 4, lanes=1)
    async with engine.map(kind(Source(count := mapping.WINDOW + 50))) as results:
        await anext(results)
        await engine.aclose()
        answered = engine.statistics().requests
        assert await outcomes(results) == [*range(1, answered), *[Closed] * (count - answered)]
    assert answered < count


async def test_misuse_is_named(dry, double):
    engine = await dry.load(double, ROWS, lanes=1)
    with pytest.raises(InvalidType, match="an iterable of inputs, got dict"):
        engine.map(numbered(0))
    with pytest.raises(InvalidInput, match="in a `with` block"):
        await anext(results := engine.map([]))
    async with results:
        assert await outcomes(results) == []
    with pytest.raises(InvalidInput, match="only once"):
        await results.__aenter__()


# Leaving early


@either_kind
@pytest.mark.both_loops
async def test_cancellation_drops_the_rest_and_a_cancelled_wait_loses_nothing(
    dry, double, paused, kind
):
    async def cancel_a_wait():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(results.__anext__)
            await until(lambda: engine.statistics().queued)
            tasks.cancel_scope.cancel()

    engine = await dry.load(double, ROWS, lanes=1)
    with paused():
        async with engine.map(kind(source := Source())) as results:
            await cancel_a_wait()
        assert (engine.statistics().cancelled, engine.statistics().queued) == (source.read, 0)
    with contextlib.ExitStack() as stalled:
        stalled.enter_context(paused())
        async with engine.map(kind(Source(5))) as results:
            await cancel_a_wait()
            stalled.close()
            assert await outcomes(results) == list(range(5))


@either_kind
@pytest.mark.both_loops
async def test_the_blocks_own_exception_comes_out_as_it_is(dry, double, kind):
    engine = await dry.load(double, ROWS, 4, lanes=1)
    with pytest.raises(ZeroDivisionError):
        async with engine.map(kind(Source())) as results:
            _ = 1 / number_of(await anext(results))


@either_kind
@pytest.mark.both_loops
@pytest.mark.parametrize("turns", [1, 2, 50])
async def test_a_task_that_waits_for_a_result_ends_with_the_block(dry, double, paused, kind, turns):
    engine = await dry.load(double, ROWS, lanes=1)
    with paused(), anyio.fail_after(10):
        async with anyio.create_task_group() as tasks, engine.map(kind(Source())) as results:
            tasks.start_soon(outcomes, results)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
    assert engine.statistics().queued == 0


@either_kind
@pytest.mark.both_loops
async def test_a_generator_may_yield_from_inside_the_block(dry, double, kind):
    async def numbers():
        async with engine.map(kind(source)) as results:
            async for outputs in results:
                yield number_of(outputs)

    engine, source = await dry.load(double, ROWS, 4, lanes=1), Source()
    with anyio.fail_after(10):  # A scope that the map left open would keep this from closing.
        async with contextlib.aclosing(numbers()) as generator:
            assert [await anext(generator), await anext(generator)] == [0, 1]
    read = source.read
    await engine.infer(numbered(0))
    assert source.read == read


@pytest.mark.both_loops
async def test_leaving_waits_for_a_source_to_clean_up(dry, double):
    async def requests():
        try:
            yield numbered(0)
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.001)
            cleaned.append(True)

    engine, cleaned = await dry.load(double, ROWS, lanes=1), []
    with anyio.CancelScope() as scope:
        async with engine.map(requests()) as results:
            await anext(results)
            scope.cancel()
            await anext(results)
    assert (scope.cancelled_caught, cleaned) == (True, [True])


def test_ctrl_c_interrupts_a_source_and_does_not_end_the_map(double, request):
    # A background job inherits "ignore".
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    class Interrupted(Source):
        def __next__(self):
            if self.read == 3 and not interrupts:
                interrupts.append(True)
                signal.raise_signal(signal.SIGINT)
            return super().__next__()

    interrupts, seen = [], []
    with trt_async.open_blocking(backend="dry-run") as harness:
        with harness.load(double, ROWS, 4, lanes=1).map(Interrupted(9)) as results:
            with pytest.raises(KeyboardInterrupt):
                seen.extend(map(number_of, results))
            seen.extend(map(number_of, results))
        assert seen == list(range(9))
    assert harness.report().verdict == "passed"


# The window


async def most_ahead(engine, kind, source, count):
    """The most requests that had been read and not taken, for a consumer slower than the GPU."""
    most = 0
    async with engine.map(kind(source)) as results:
        for taken in range(1, count + 1):
            await anext(results)
            await anyio.sleep(mapping._TURN)
            most = max(most, source.read - taken)
    return most


@either_kind
async def test_an_endless_source_is_read_only_a_window_ahead(dry, double, monkeypatch, kind):
    monkeypatch.setattr(mapping, "WINDOW", 20)
    engine = await dry.load(double, ROWS, 2, lanes=1)
    assert 4 < await most_ahead(engine, kind, Source(), 100) <= 20


OUTER = """outer (float[n, s] x) => (float[n, s, s] y) {
    one = Constant<value = int64[1] {1}>()  two = Constant<value = int64[1] {2}>()
    a = Unsqueeze(x, one)  b = Unsqueeze(x, two)  y = Mul(a, b) }"""


@either_kind
@pytest.mark.parametrize("small", [0, 5])
async def test_large_outputs_narrow_the_window_even_after_small_ones(
    dry, tmp_path, monkeypatch, kind, small
):
    def request(number):
        return {"x": np.ones((1, 1 if number < small else 128), np.float32)}

    monkeypatch.setattr(mapping, "WINDOW_BYTES", 8 * 4 * 128 * 128)
    engine = await dry.load(save(tmp_path, OUTER), {"x": ((1, 1), (1, 8), (1, 128))}, lanes=1)
    assert (
        await most_ahead(engine, kind, Source(make=request), 40) <= 8 + 2 + small
    )  # 2 unmeasured.


async def test_outputs_that_grow_with_the_data_narrow_the_window(dry, tmp_path, monkeypatch):
    def request(number):
        return {"x": np.full((1, 1024), number > 3, np.float32)}

    monkeypatch.setattr(mapping, "WINDOW_BYTES", 20 * 4096)
    model = save(tmp_path, "found (float[1, 1024] x) => (int64[2, k] y) { y = NonZero(x) }")
    engine, source = await dry.load(model, lanes=1), Source(make=request)
    async with engine.map(source) as results:
        for _ in range(60):
            await anext(results)
            await anyio.sleep(mapping._TURN)
        assert source.read - 60 <= 4
