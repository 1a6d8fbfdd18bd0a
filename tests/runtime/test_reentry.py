"""Signal handlers and finalizers, which run between any two lines of the harness's own work."""

import asyncio
import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import trt_async
from tests.models import ROWS, rows
from tests.support import until
from trt_async.runtime import interrupts

X = {"x": rows(1)}


@pytest.fixture
def blocking(log):
    with trt_async.open_blocking(log, backend="dry-run") as harness:
        yield harness
    assert trt_async.check(log).verdict != "failed"


@pytest.fixture
def engine(blocking, double):
    engine = blocking.load(double, ROWS, lanes=1)
    engine.warmup(X)
    return engine


@pytest.fixture
def interrupt():
    """Call something once, as a function of this name next begins or returns on this thread."""

    def arm(name, action, event="call", value=None):
        def profile(frame, happened, result):
            if (happened, frame.f_code.co_name, result) == (event, name, value):
                sys.setprofile(None)
                action()

        sys.setprofile(profile)

    yield arm
    sys.setprofile(None)


def infer_until_it_raises(engine):
    for _ in range(100_000):
        engine.infer(X)


@pytest.mark.parametrize("place", ["occupy", "launch", "checkpoint"])
@pytest.mark.parametrize("what", ["engine", "harness"])
def test_a_close_that_interrupts_a_request_lets_it_finish(blocking, engine, interrupt, place, what):
    interrupt(place, engine.close if what == "engine" else blocking.close)
    with pytest.raises(trt_async.Closed):
        infer_until_it_raises(engine)
    blocking.close()
    assert (blocking.report().verdict, blocking.report().requests.failed) == ("passed", 0)


def test_any_other_call_that_interrupts_a_request_is_refused(engine, interrupt):
    def look():
        with pytest.raises(trt_async.InvalidInput, match="signal handler or a finalizer"):
            engine.statistics()
        looked.append(True)

    looked = []
    interrupt("occupy", look)
    assert (engine.infer(X)["y"] == 2 * X["x"]).all()
    assert looked


def test_a_finalizer_may_close_on_one_of_the_harnesss_own_threads(blocking, engine):
    returned = threading.Event()
    engine._inner._served.replica.instances[0].lane.worker.submit(
        lambda: (blocking.close(), returned.set())
    )
    assert returned.wait(60)
    blocking.close()
    assert blocking.report().runs[0].live_bytes == 0


def test_an_exception_just_after_a_batch_has_ended_does_not_lose_its_lane(engine, interrupt):
    def alarm():
        raise TimeoutError

    interrupt("is_over", alarm, "return", True)
    with pytest.raises(TimeoutError):
        infer_until_it_raises(engine)
    assert (engine.infer(X, timeout=30)["y"] == 2 * X["x"]).all()


def test_ctrl_c_as_its_handler_is_put_back_does_not_end_its_deferral(monkeypatch):
    before, install = signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal

    def install_and_interrupt(number, handler):
        install(number, handler)
        raise KeyboardInterrupt

    try:
        assert interrupts.hold()
        with monkeypatch.context() as patch:
            patch.setattr(
                interrupts, "_signal", type("Fake", (), {"signal": install_and_interrupt})
            )
            with pytest.raises(KeyboardInterrupt):
                interrupts.release()
        assert interrupts.hold()
        interrupts.release()
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_deferred_ctrl_c_is_raised_on_the_main_thread_alone():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert interrupts.hold()
        signal.raise_signal(signal.SIGINT)
        with ThreadPoolExecutor() as other:
            raised_there = other.submit(interrupts.checkpoint).exception()
        with pytest.raises(KeyboardInterrupt):
            interrupts.release()
        assert raised_there is None
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # Trio abandons no task.
async def test_an_abandoned_task_that_is_collected_under_the_lock_closes_its_engine(
    dry, double, interrupt
):
    busy, abandoned = [await dry.load(double, ROWS) for _ in range(2)]

    async def session():
        async with abandoned:
            await asyncio.Event().wait()

    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    gc.disable()
    try:
        asyncio.create_task(session())  # noqa: RUF006
        await asyncio.sleep(0)
        interrupt("occupy", partial(gc.collect))
        await busy.infer(X)
    finally:
        gc.enable()
    await until(lambda: not abandoned.ready)
