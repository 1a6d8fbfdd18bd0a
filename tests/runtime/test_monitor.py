"""The monitor and its timer, on a made-up clock."""

import errno
import threading
from math import inf

import pytest

from tests.models import ROWS, rows
from tests.support import until
from trt_async.events import HostSampled
from trt_async.recording import monitor
from trt_async.recording.bridge import Bridge
from trt_async.recording.monitor import Monitor
from trt_async.runtime.waiters import ThreadWaiters


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(monitor, "perf_counter", lambda: now[0])
    return now


def test_a_freeze_is_noticed_although_the_timer_had_yet_to_wake(clock, monkeypatch):
    listening, heard = threading.Event(), threading.Event()

    class Bell:
        def put(self, nothing):
            pass

        def empty(self):
            return True

        def get(self):
            listening.set()
            heard.wait()

    monkeypatch.setattr("trt_async.recording.bridge.SimpleQueue", Bell)
    bridge = Bridge(ThreadWaiters(), lambda events: None, lambda: None)
    try:
        listening.wait()
        bridge.emit(HostSampled(1, timestamp=0))
        clock[0] += 1
        bridge.monitor.check()
        assert bridge.monitor.freezes == (pytest.approx((100.05, 101)),)
    finally:
        heard.set()
        bridge.close()


def test_a_loop_that_does_not_come_is_called_on_only_once(monkeypatch):
    monkeypatch.setattr("trt_async.recording.bridge.GATHER", 0.001)
    loop, calls, rounds = ThreadWaiters(), [], threading.Semaphore(0)
    loop.soon = calls.append
    bridge = Bridge(loop, lambda events: None, rounds.release)
    try:
        bridge.watch_while(lambda: True)
        assert all(rounds.acquire(timeout=30) for _ in range(3))
        assert len(calls) == 1
    finally:
        bridge.close()


def test_a_freeze_is_overdue_until_it_can_be_read(clock):
    """Others call ``check``, and so wait for its result, only while the timer is overdue."""
    seen = []
    watcher = Monitor(lambda event: seen.append(clock[0] > watcher.overdue), list)
    watcher.timer_due(0.05)
    watcher.check()
    clock[0] += 1
    watcher.check()
    assert (seen, len(watcher.freezes), watcher.overdue) == ([True], 1, inf)
    watcher.close()


@pytest.mark.parametrize("answer", [OSError(errno.ENOMEM, "no memory"), b""])
async def test_the_record_goes_on_if_the_hosts_memory_cannot_be_read(
    dry, double, monkeypatch, answer
):
    reads = []

    def pread(*arguments):
        reads.append(None)
        if isinstance(answer, OSError):
            raise answer
        return answer

    engine, timer = await dry.load(double, ROWS), dry._recording._bridge._timer
    monkeypatch.setattr("os.pread", pread)
    while len(reads) < 2 and timer.is_alive():
        before = len(reads)
        await engine.infer({"x": rows(1)})
        await until(lambda: len(reads) > before or not timer.is_alive())  # noqa: B023
    assert timer.is_alive()
