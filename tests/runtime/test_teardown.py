import threading

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather, logged, python, until
from trt_async import Closed, DeviceFault
from trt_async.events import EngineClosed

pytestmark = pytest.mark.both_loops

PROGRAM = """
import os, signal, sys, anyio, numpy as np, trt_async
log, backend, model, loop, ending = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".

async def use(harness):
    global engine, kept
    engine = await harness.load(model, {"x": ((1, 4), (2, 4), (16, 4))})
    for _ in range(6):
        await engine.infer({"x": np.ones((2, 4), "f")})
    kept = await engine.infer({"x": np.ones((2, 4), "f")}, device_outputs=True)
    if ending == "exception":
        raise KeyError("mine")
    if ending == "exit":
        sys.exit(7)
    if ending == "interrupt":
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            await engine.infer({"x": np.ones((2, 4), "f")})

async def main():
    opening = trt_async.open_harness(log, backend=backend)
    if ending == "never closed":
        return await use(await opening.__aenter__())
    async with opening as harness:
        await use(harness)

anyio.run(main, backend=loop)
"""


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
@pytest.mark.parametrize(
    ("ending", "status", "last_words"),
    [
        ("normal", 0, []),
        ("exception", 1, ["KeyError: 'mine'"]),
        ("exit", 7, []),
        ("interrupt", -2, ["KeyboardInterrupt"]),
        ("never closed", 0, []),
    ],
)
def test_every_way_out_is_clean(log, backend, double, loop, ending, status, last_words):
    result = python("-c", PROGRAM, log, backend, double, loop, ending)
    assert (result.returncode, result.stderr.splitlines()[-1:]) == (status, last_words)
    assert trt_async.check(log).verdict == "passed"


async def test_an_exception_from_the_body_comes_out_as_itself(backend, double):
    mine = KeyError("mine")

    async def body():
        async with trt_async.open_harness(backend=backend) as harness:
            await harness.load(double, ROWS)
            raise mine

    assert await gather(body()) == [mine]


async def test_closing_answers_accepted_requests_and_refuses_new_ones(dry, double, paused):
    engine = await dry.load(double, ROWS, lanes=1)
    answers = []

    async def ask(seed):
        answers.append(
            np.array_equal((await engine.infer({"x": rows(1, seed)}))["y"], 2 * rows(1, seed))
        )

    async with anyio.create_task_group() as tasks:
        with paused():
            for seed in range(4):
                tasks.start_soon(ask, seed)
            await until(lambda: engine.statistics().queued == 3)
            tasks.start_soon(engine.aclose)
            tasks.start_soon(engine.aclose)
            await until(lambda: not engine.ready)
            with pytest.raises(Closed, match="is closed"):
                await engine.infer({"x": rows(1)})
    assert answers == [True] * 4
    assert dry.statistics().live_bytes == 0


async def test_a_closed_harness_refuses_to_load(double):
    async with trt_async.open_harness(backend="dry-run") as harness:
        assert harness.healthy
    assert not harness.healthy
    with pytest.raises(Closed):
        await harness.load(double, ROWS)


async def test_a_traceback_does_not_keep_an_engines_memory(harness, double):
    engine = await harness.load(double, ROWS)
    harness._device.allocator.handler = lambda request: 1 / 0
    (error,) = await gather(engine.infer({"x": rows(1)}))
    await engine.aclose()
    assert error.__cause__.__traceback__ is not None
    assert harness.statistics().live_bytes == 0


async def test_after_a_fault_every_waiter_has_the_first_cause_and_health_is_bad(double):
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine, other = [await harness.load(double, ROWS, lanes=1) for _ in range(2)]
        engine._served.replica.instances[0]._plain.kept[
            0, ()
        ].context._scratch = 8  # A wild pointer.
        errors = await gather(*(engine.infer({"x": rows(1)}) for _ in range(5)))
        errors += await gather(other.infer({"x": rows(1)}), harness.load(double, ROWS))
        assert {(type(e), str(e)) for e in errors} == {
            (DeviceFault, "the dry-run device failed with an illegal address")
        }
        assert (harness.healthy, engine.ready, other.ready) == (False, False, False)
    assert [finding.check for finding in harness.report().findings] == ["device"]


INTERRUPTED = """
import signal, sys, anyio, numpy as np, trt_async
from trt_async.runtime import jobs
from trt_async.scheduling.batches import Batcher
model, loop, by = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
turns, inputs = iter(range(4)), {"x": np.ones((1, 4), "f")}
jobs.POLL = 10  # The dry-run device is too slow to be polled otherwise.

def interrupted(self, head, now, alone, take=Batcher.take):
    Batcher.take = take
    batch = take(self, head, now, alone=alone)
    signal.raise_signal(signal.SIGINT)
    return batch

async def main():
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(model, max_batch=3, lanes=2)
        await engine.warmup({"x": (1, 4)})
        Batcher.take = interrupted
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(call, engine)

async def call(engine):
    await (engine.aclose() if next(turns) == 3 and by == "aclose" else engine.infer(inputs))

try:
    anyio.run(main, backend=loop)
except* KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("by", ["infer", "aclose"])
def test_ctrl_c_while_one_caller_starts_the_batch_of_others_harms_none(double, anyio_backend, by):
    result = python("-c", INTERRUPTED, double, anyio_backend, by)
    assert (result.returncode, result.stdout, result.stderr) == (0, "interrupted\n", "")


INTERRUPTED_IN = """
import signal, sys, anyio, numpy as np, trt_async
from trt_async.recording import bridge, recording
from trt_async.runtime import dispatcher
model, log, loop, place = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
bridge.GATHER = 60  # So that the events wait for the report.

def interrupt_next(owner, name):
    def interrupted(*arguments, original=getattr(owner, name)):
        setattr(owner, name, original)
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)
    setattr(owner, name, interrupted)

async def main():
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        async with await harness.load(model) as loaded:
            await loaded.infer({"x": np.ones((1, 4), "f")})
            if place == "report":
                interrupt_next(recording.Recording, "_publish")
                harness.report()
            else:
                interrupt_next(dispatcher, "Closed")
            await loaded.aclose()

try:
    anyio.run(main, backend=loop)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("place", ["report", "aclose"])
def test_ctrl_c_tears_neither_the_record_nor_a_close(tmp_path, log, anyio_backend, place):
    model = save(tmp_path, "double (float[1, 4] x) => (float[1, 4] y) { y = Add(x, x) }")
    result = python("-c", INTERRUPTED_IN, model, log, anyio_backend, place)
    assert (result.returncode, result.stdout, result.stderr) == (0, "interrupted\n", "")
    assert trt_async.check(log).verdict == "passed"


async def test_two_threads_that_close_a_replica_tear_it_down_once(dry, double, log, monkeypatch):
    engine = await dry.load(double, ROWS)
    replica, held = engine._served.replica, threading.Event()
    stop = replica.worker.stop

    def stop_after_another_has_asked():
        monkeypatch.setattr(replica.worker, "stop", stop)
        replica.close_soon()

    replica.worker.submit(held.wait)
    monkeypatch.setattr(replica.worker, "stop", stop_after_another_has_asked)
    dry._dispatcher.close(engine._served, drain=False)
    held.set()
    replica.worker.join()
    assert len(logged(dry, log, EngineClosed)) == 1
