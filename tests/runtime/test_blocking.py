"""``open_blocking``: the same runtime, for threads."""

import inspect
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows
from tests.support import python


@pytest.fixture
def blocking(backend, log):
    with trt_async.open_blocking(log, backend=backend) as harness:
        yield harness
    assert trt_async.check(log) == harness.report()
    assert harness.report().verdict == "passed"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_it_has_the_methods_of_the_async_harness_with_no_await(blocking, double):
    with blocking.events() as events, blocking.load(double, ROWS, name="twice") as engine:
        engine.warmup({"x": (2, 4)})
        y = engine.infer({"x": rows(2)}, outputs=["y"], priority=3, timeout=60)["y"]
        np.testing.assert_array_equal(y, 2 * rows(2))
        assert blocking.statistics().engines["twice"].replays == 1
        assert next(events).event == "trt.engine.opened"
    blocking.trim()
    assert (engine.ready, blocking.healthy, blocking.statistics().live_bytes) == (False, True, 0)
    traced = blocking.load(double, ROWS, debug=True).trace({"x": rows(1)})
    np.testing.assert_array_equal(traced.outputs["y"], 2 * rows(1))


def test_nothing_public_is_missing_from_it():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")} - {"aclose", "close"}

    assert public(trt_async.BlockingEngine) == public(trt_async.Engine)
    assert public(trt_async.BlockingHarness) == public(trt_async.Harness)
    opening = (inspect.signature(f) for f in (trt_async.open_blocking, trt_async.open_harness))
    assert next(opening).parameters == next(opening).parameters
    assert not inspect.iscoroutinefunction(trt_async.BlockingEngine.infer)


@pytest.mark.parametrize("max_batch", [None, 8])
def test_many_threads_each_get_their_own_answer(blocking, double, max_batch):
    engine = blocking.load(double, ROWS, max_batch, lanes=2)
    engine.warmup({"x": (1, 4)})

    def ask(seed):
        x = rows(1 + seed % 2 * (seed % 11), seed)
        y = engine.infer({"x": x}, device_outputs=seed % 5 == 0, priority=seed % 3)["y"]
        return np.array_equal(y, x + x)

    with ThreadPoolExecutor(24) as pool:
        assert all(pool.map(ask, range(600)))
    assert engine.statistics().requests == 600


def test_threads_share_batches_and_expire(double):
    with trt_async.open_blocking(backend="dry-run") as harness, ThreadPoolExecutor(9) as pool:
        engine = harness.load(double, max_batch=8, lanes=1)
        running = harness._inner._device.backend.memory.running
        running.clear()
        answers = [pool.submit(engine.infer, {"x": rows(1, seed)}) for seed in range(9)]
        wait_until(lambda: engine.statistics().queued == 8)
        with pytest.raises(trt_async.Expired):
            engine.infer({"x": rows(1)}, timeout=0.01)
        running.set()
        for seed, answer in enumerate(answers):
            np.testing.assert_array_equal(answer.result()["y"], 2 * rows(1, seed))
        assert engine.statistics().executions == 2


def test_a_small_request_is_launched_by_its_own_thread_unless_the_driver_is_busy(double):
    with trt_async.open_blocking(backend="dry-run") as harness:
        engine = harness.load(double, ROWS, lanes=1)
        engine.warmup({"x": (1, 4)})
        stream, threads = engine._inner._served.replica.instances[0].lane.stream.raw, []
        launch = stream.launch
        stream.launch = lambda graph: (threads.append(threading.current_thread()), launch(graph))
        engine.infer({"x": rows(1)})
        with harness._inner._device.occupying_driver():
            engine.infer({"x": rows(1)})
    assert threads[0] is threading.current_thread()
    assert "lane" in threads[1].name


@pytest.mark.both_loops
async def test_it_works_inside_a_running_loop(double):
    harness = trt_async.open_blocking(backend="dry-run")
    np.testing.assert_array_equal(
        harness.load(double, ROWS).infer({"x": rows(1)})["y"], 2 * rows(1)
    )
    harness.close()
    harness.close()
    assert (harness.healthy, harness.report().verdict) == (False, "passed")
    with pytest.raises(trt_async.Closed):
        harness.load(double, ROWS)


def test_closing_under_load_answers_or_refuses_every_thread(backend, double):
    harness = trt_async.open_blocking(backend=backend)
    engine = harness.load(double, max_batch=4, lanes=2)

    def ask(seed):
        answered = 0
        with pytest.raises(trt_async.Closed):  # noqa: PT012
            while True:
                assert np.array_equal(engine.infer({"x": rows(1, seed)})["y"], 2 * rows(1, seed))
                answered += 1
        return answered

    with ThreadPoolExecutor(10) as pool:
        asking = [pool.submit(ask, seed) for seed in range(8)]
        wait_until(lambda: engine.statistics().replays > 20)
        for closing in [pool.submit(harness.close) for _ in range(2)]:
            closing.result()
    report = harness.report()
    assert report.requests.answered == sum(future.result() for future in asking)
    assert (report.verdict, report.requests.failed) == ("passed", 0)


def test_the_handler_of_ctrl_c_is_the_programs_own_between_calls(double):
    before = signal.getsignal(signal.SIGINT)
    with trt_async.open_blocking(backend="dry-run") as harness:
        harness.load(double, ROWS).infer({"x": rows(1)})
        assert signal.getsignal(signal.SIGINT) is before


PRELUDE = """
import os, random, signal, sys, threading, time, numpy as np, trt_async
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
model, log, backend = sys.argv[1:]
harness = trt_async.open_blocking(log, backend=backend)
engine = harness.load(model, max_batch=4, lanes=2)
engine.warmup({"x": (1, 4)})

def ask(value, count=1):
    x = np.full((count, 4), value, "f")
    assert (engine.infer({"x": x})["y"] == 2 * x).all()
"""

INTERRUPTED_AT_RANDOM = """
import faulthandler
stop, failures = False, []

def neighbour(value):
    try:
        while not stop:
            ask(value)
    except BaseException as error:
        failures.append(error)

threads = [threading.Thread(target=neighbour, args=[value]) for value in range(3)]
for thread in threads:
    thread.start()
for turn in range(150):
    faulthandler.dump_traceback_later(20, exit=True)  # A hang then says where it is.
    armed = threading.Event()
    def interrupt():
        armed.wait()
        time.sleep(random.random() / 300)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.Thread(target=interrupt).start()
    try:
        while True:
            ask(9, 1 + 40 * (turn % 2))
            armed.is_set() or armed.set()
    except KeyboardInterrupt:
        pass
stop = True
for thread in threads:
    thread.join()
ask(7)
harness.close()
print(failures, harness.report().verdict, harness.report().requests.failed)
"""


def test_ctrl_c_at_any_moment_harms_no_other_thread(double, log, backend):
    result = python("-c", PRELUDE + INTERRUPTED_AT_RANDOM, double, log, backend)
    assert (result.stdout, result.returncode) == ("[] passed 0\n", 0), result.stderr


INTERRUPTED_WHILE_WAITING = """
running = harness._inner._device.backend.memory.running
running.clear()
threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    ask(1)
finally:
    print(engine.statistics().cancelled)
    running.set()
"""


def test_ctrl_c_ends_a_wait_and_a_harness_that_was_never_closed_ends_cleanly(double, log):
    result = python("-c", PRELUDE + INTERRUPTED_WHILE_WAITING, double, log, "dry-run")
    assert (result.stdout, result.stderr.splitlines()[-1]) == ("1\n", "KeyboardInterrupt")
    assert trt_async.check(log).verdict == "passed"


FORKED = """
import atexit, warnings
warnings.simplefilter("ignore")
if not os.fork():
    for use in (lambda: ask(1), lambda: harness.load(model), engine.warmup, harness.report):
        try:
            use()
        except trt_async.Closed as error:
            print("fork" in str(error), engine.ready, harness.healthy, flush=True)
    harness.close()
    if backend == "dry-run":  # Once it is imported, ONNX Runtime hangs as a forked child exits.
        atexit._run_exitfuncs()
        os._exit(0)
    sys.exit()
print(os.wait()[1])
ask(2)
harness.close()
"""


def test_after_a_fork_it_raises_at_once_and_the_parent_goes_on(double, log, backend):
    result = python("-c", PRELUDE + FORKED, double, log, backend)
    assert result.stdout.splitlines() == ["True False False"] * 4 + ["0"], result.stderr
    assert trt_async.check(log).verdict == "passed"
