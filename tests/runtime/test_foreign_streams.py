"""Device tensors that another library writes and reads, on a stream that is held up."""

import ctypes

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows
from trt_async.backends.nvidia.shims import _new_capsule
from trt_async.execution.streams import RecordedStream
from trt_async.tensors import dlpack
from trt_async.testing import ForeignStream

pytestmark = pytest.mark.usefixtures("patient")

#: Seconds in which a harness that fails to wait would get ahead of the paused stream. One that
#: does wait passes however long this is.
HEAD_START = 0.2


async def infer_behind(stream, engine, make_input):
    """Send an input whose values are written only after the request has had time to run."""
    answers = []

    async def ask(x):
        answers.append((await engine.infer({"x": x}))["y"])

    async with anyio.create_task_group() as tasks:
        with stream.paused():
            tasks.start_soon(ask, make_input())
            await anyio.sleep(HEAD_START)
    return answers[0]


@pytest.mark.parametrize("earlier", [0, 5], ids=["enqueue", "replay"])
@pytest.mark.parametrize("max_batch", [None, 4])
@pytest.mark.both_loops
async def test_an_input_is_read_only_after_its_producer_has_written_it(
    dry, double, earlier, max_batch
):
    engine = await dry.load(double, ROWS, max_batch)
    with ForeignStream(dry) as stream:
        for seed in range(earlier):
            await engine.infer({"x": stream.produce(rows(3, seed))})
        y = await infer_behind(stream, engine, lambda: stream.produce(rows(3, 9)))
    np.testing.assert_array_equal(y, 2 * rows(3, 9))
    assert dry.report().runs[0].gates["ledger"].checks["race"] == "passed"


async def test_an_output_that_its_consumer_changes_is_read_only_after_that(dry, double):
    engine = await dry.load(double, ROWS)
    ours = (await engine.infer({"x": rows(3)}, device_outputs=True))["y"]

    def changed():
        stream.consume(ours).write(rows(3, 9))
        return ours

    with ForeignStream(dry) as stream:
        y = await infer_behind(stream, engine, changed)
    np.testing.assert_array_equal(y, 2 * rows(3, 9))


async def test_an_output_is_freed_only_after_its_consumer_has_read_it(dry, double):
    engine = await dry.load(double, ROWS)
    with ForeignStream(dry) as stream:
        with stream.paused():
            outputs = await engine.infer({"x": rows(3)}, device_outputs=True)
            copied = stream.consume(outputs.pop("y")).read()
            await anyio.sleep(HEAD_START)
        await dry.trim()
        stream.synchronize()
    np.testing.assert_array_equal(copied, 2 * rows(3))


async def test_without_the_wait_for_a_producer_the_answer_is_wrong_and_the_gate_fails(
    double, monkeypatch
):
    monkeypatch.setattr(RecordedStream, "follow", lambda self, other: None)
    async with trt_async.open_harness(logger=False, backend="dry-run") as harness:
        engine = await harness.load(double, ROWS)
        with ForeignStream(harness) as stream, stream.paused():
            outputs = await engine.infer({"x": stream.produce(rows(3))})
    assert not outputs["y"].any()
    (finding,) = harness.report().findings
    assert (finding.check, finding.verdict) == ("race", "failed")
    assert "reads a device input of request 1, but does not wait for the producer" in str(finding)


@pytest.mark.both_loops
async def test_one_shared_output_can_feed_many_requests_at_once(dry, double):
    engine = await dry.load(double, ROWS)
    ours = (await engine.infer({"x": rows(3)}, device_outputs=True))["y"]

    async def ask():
        for _ in range(10):
            stream.consume(ours).read()
            np.testing.assert_array_equal((await engine.infer({"x": ours}))["y"], 4 * rows(3))

    with ForeignStream(dry) as stream:
        async with anyio.create_task_group() as tasks:
            for _ in range(6):
                tasks.start_soon(ask)
    assert dry.report().verdict == "passed"


def with_exchange_api(stream):
    """A kind of tensor that, like PyTorch's, is read through DLPack's table of C functions."""
    fields = dict(dlpack._ExchangeTable._fields_)

    def describe(given, out):
        given.capsule = dlpack.lend(given.tensor._borrowed, given.tensor.__dlpack_device__())
        out[0] = dlpack._open(given.capsule)
        return 0

    def current_stream(kind, ordinal, out):
        out[0] = stream._stream.handle
        return 0

    class Tensor:
        table = dlpack._ExchangeTable(
            major=1,
            describe=fields["describe"](describe),
            current_stream=fields["current_stream"](current_stream),
        )
        name = b"dlpack_exchange_api"
        __dlpack_c_exchange_api__ = _new_capsule(ctypes.addressof(table), name, None)
        __dlpack__ = None  # It must not be needed.

        def __init__(self, tensor):
            self.tensor = tensor

    return Tensor


async def test_the_current_stream_of_a_library_with_an_exchange_api_is_waited_for(dry, double):
    engine = await dry.load(double, ROWS)
    with ForeignStream(dry) as stream:
        tensor = with_exchange_api(stream)
        y = await infer_behind(stream, engine, lambda: tensor(stream.produce(rows(3, 9))))
    np.testing.assert_array_equal(y, 2 * rows(3, 9))


@pytest.mark.both_loops
async def test_a_slow_producer_holds_up_no_input_but_its_own(dry, double):
    first, second = [await dry.load(double, ROWS) for _ in range(2)]
    with ForeignStream(dry) as slow, ForeignStream(dry) as quick:
        async with anyio.create_task_group() as tasks:
            with slow.paused(), anyio.fail_after(30):
                tasks.start_soon(first.infer, {"x": slow.produce(rows(1))})
                await anyio.wait_all_tasks_blocked()
                answer = await second.infer({"x": quick.produce(rows(2))})
    assert (answer["y"] == 2 * rows(2)).all()
