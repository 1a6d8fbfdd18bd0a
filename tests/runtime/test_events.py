import dataclasses
import re
import threading
import time

import anyio
import msgspec
import pytest
import structlog
from structlog.testing import CapturingLogger, capture_logs

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather, logged, python
from trt_async.events import Gap, Inferred, Logged
from trt_async.owners import AllocatorOwner, Journal
from trt_async.recording import bridge

pytestmark = pytest.mark.both_loops


async def test_a_subscriber_gets_the_events_of_the_log_and_ends_with_the_run(double, log):
    async def listen(harness, task_status):
        async with harness.events() as events:
            task_status.started()
            heard.extend([event async for event in events])

    heard = []
    async with (
        anyio.create_task_group() as tasks,
        trt_async.open_harness(log, backend="dry-run") as harness,
    ):
        await tasks.start(listen, harness)
        await (await harness.load(double, ROWS)).infer({"x": rows(1)})
    stored = list(trt_async.read(log))
    assert heard == stored[heard[0].seq - 1 :]
    assert heard[0].event == "trt.engine.opened"


async def test_a_slow_reader_is_told_what_it_missed_and_the_log_misses_nothing(dry, double):
    async with dry.events(capacity=5) as events:
        engine = await dry.load(double, ROWS)
        await engine.infer({"x": rows(1)})
        total = dry.report().runs[0].events
        first = [await anext(events) for _ in range(6)]
        assert isinstance(first[5], Gap)
        assert first[4].seq + first[5].lost == total
        await engine.infer({"x": rows(1)})
        assert (await anext(events)).seq == total + 1
    assert dry.report().verdict == "passed"


async def test_bound_context_reaches_the_events_of_its_request_even_in_a_batch(dry, double, log):
    engine = await dry.load(double, ROWS, max_batch=8)

    async def ask(user):
        with structlog.contextvars.bound_contextvars(user=user, thing=object(), odd="\ud800"):
            await engine.infer({"x": rows(1)})

    await gather(*map(ask, range(6)))
    batches = logged(dry, log, Inferred)
    assert max(len(batch.requests) for batch in batches) > 1
    bound = [context for batch in batches for context in batch.context]
    assert sorted(context["user"] for context in bound) == list(range(6))
    assert (bound[0]["thing"], bound[0]["odd"]) == ("<object object at <address>>", "?")


async def test_a_logger_that_is_passed_in_gets_every_event_at_its_level(double, log):
    logger = CapturingLogger()
    async with trt_async.open_harness(log, logger, "dry-run") as harness:
        await harness.load(double, ROWS)
    told = [(call.method_name, call.args[0]) for call in logger.calls]
    assert told == [(event.level, event.event) for event in trt_async.read(log)]


async def test_by_default_structlog_gets_only_findings_and_errors(double, monkeypatch):
    monkeypatch.setattr(AllocatorOwner, "deallocate", lambda *arguments: True)
    with capture_logs() as told:
        async with trt_async.open_harness(backend="dry-run") as harness:
            await harness.load(double, ROWS)
    assert [(t["event"], t["log_level"], t["check"]) for t in told] == [
        ("trt.finding", "error", "leak")
    ]


async def test_the_log_is_written_while_the_loop_is_blocked(dry, double, log):
    await (await dry.load(double, ROWS)).infer({"x": rows(1)})
    deadline = time.monotonic() + 30
    while b"trt.inference.finished" not in log.read_bytes():
        assert time.monotonic() < deadline
        time.sleep(0.01)


async def test_events_from_many_threads_keep_their_order(dry, log):
    def send(thread):
        for count in range(2000):
            dry._device.journal.emit(Logged(dry._device.logger.id, f"{thread} {count}"))

    threads = [threading.Thread(target=send, args=[name]) for name in "abcd"]
    for thread in threads:
        thread.start()
    await anyio.to_thread.run_sync(lambda: [thread.join() for thread in threads])
    said = [event.message.split() for event in logged(dry, log, Logged)]
    for name in "abcd":
        assert [int(count) for thread, count in said if thread == name] == list(range(2000))


async def test_what_the_bridge_must_drop_is_a_gap_and_the_run_is_inconclusive(
    double, log, monkeypatch
):
    monkeypatch.setattr(bridge, "CAPACITY", 100)
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        engine = await harness.load(double, ROWS)
        harness.report()
        with harness._recording._bridge.delivering:
            for _ in range(150):
                harness._device.logger.log("info", "chatter")
        assert [gap.lost for gap in logged(harness, log, Gap)] == [50]
        await engine.infer({"x": rows(1)})
    assert harness.report().verdict == trt_async.check(log).verdict == "inconclusive"


def _leaves(value):
    if isinstance(value, BaseException):
        yield from _leaves([str(value), value.args, value.__cause__])
    elif isinstance(value, msgspec.Struct):
        yield from _leaves([str(value), msgspec.structs.astuple(value)])
    elif dataclasses.is_dataclass(value):
        yield from _leaves(vars(value))
    elif isinstance(value, dict):
        yield from _leaves(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield repr(value)


async def test_no_result_event_or_error_holds_an_address_or_a_handle(
    backend, tmp_path, log, monkeypatch
):
    secrets = set()
    free, stream_id = AllocatorOwner._free, Journal.stream_id
    monkeypatch.setattr(AllocatorOwner, "_free", lambda s, a, *r: secrets.add(a) or free(s, a, *r))
    monkeypatch.setattr(Journal, "stream_id", lambda s, h: secrets.add(h) or stream_id(s, h))
    text = "both (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w) y = Sqrt(h) }"
    model = save(tmp_path, text, w=rows(4))

    async with trt_async.open_harness(log, backend=backend) as harness:
        engine = await harness.load(model, ROWS, max_batch=4, algorithms=True)
        traced = await harness.load(model, ROWS, debug=True, profile=True)
        await engine.warmup({"x": (1, 4)})
        public = await gather(
            engine.infer({"x": rows(1)}),
            engine.infer({"x": rows(1)}, device_outputs=True),
            engine.infer({"x": rows(99)}),
            engine.infer({"x": object()}),
            traced.trace({"x": rows(1)}),
            harness.load(log),
        )
        public += [harness, engine, engine.inputs, harness.statistics(), harness.report()]
        harness._device.allocator.handler = lambda request: [].index(
            harness._device.allocator.memory
        )
        (error,) = await gather(harness.load(model, ROWS))
        public += [str(error), harness._device.allocator]
    public += [harness.report(), harness.report().to_json(), list(trt_async.read(log))]

    everything = "\n".join([*_leaves(public), log.read_text()])
    hidden = secrets.copy() - set(range(3))  # Earlier tests' arrays may be collected meanwhile.
    assert len(hidden) > 10
    assert not [s for s in hidden if str(s) in everything or f"{s:x}" in everything.lower()]
    assert not re.findall(r"\bat 0x\w+", everything)
    assert not re.findall(r"\b0x0*7[0-9a-f]{11}\b", everything)


def test_importing_the_package_loads_no_gpu_library():
    code = "import sys, trt_async, trt_async.cli; print(*sys.modules)"
    loaded = {name.split(".")[0] for name in python("-c", code).stdout.split()}
    assert "trt_async" in loaded
    assert not loaded & {"cuda", "onnx", "onnxruntime", "pynvml", "tensorrt", "tensorrt_rtx"}
