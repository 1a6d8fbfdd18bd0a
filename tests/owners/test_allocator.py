import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import trt_async
from tests import models
from tests.gates.stories import explode
from trt_async.events import Refused, Synchronized
from trt_async.owners import AllocatorOwner
from trt_async.owners.scope import Scope
from trt_async.testing import Scenario


def test_size_zero_gives_null_and_null_may_be_released():
    s = Scenario()
    before = s.events
    assert (s.allocator.allocate(0, 256), s.allocator.deallocate(0)) == (0, True)
    assert s.events == before


@pytest.mark.parametrize(("size", "alignment"), [(-1, 256), (8, 3)])
def test_a_senseless_request_is_refused_with_null(size, alignment):
    s = Scenario()
    assert s.allocator.allocate(size, alignment) == 0
    assert s.events[-1].status == "invalid-argument"


def test_a_handler_is_told_who_asks_and_cannot_veto_a_release():
    asked = []
    with Scenario(on_allocate=lambda request: asked.append(request) or len(asked) == 1) as s:
        with s.engine("e"), s.request():
            block = s.allocate(8, origin="weights")
            assert s.allocate(8) is None
            s.free(block)
        assert (asked[0].engine, asked[0].request, asked[0].reason) == (1, 1, "weights")
    assert (s.verdict, len(asked)) == ("passed", 2)


@pytest.mark.parametrize("error", [trt_async.OutOfMemory("full"), RuntimeError("boom")])
def test_a_memory_source_that_fails_costs_nothing_against_the_limit(error, monkeypatch):
    def fail(*arguments):
        raise error

    with Scenario(memory_limit=100) as s:
        with monkeypatch.context() as patch:
            patch.setattr(s.memory, "allocate", fail)
            assert s.allocate(100) is None
        s.free(s.allocate(100))
    [state] = s.report.gates["ledger"].states
    assert (s.verdict, state.failures, state.allocations) == ("passed", 1, 1)


def test_settling_waits_for_any_stream_but_the_callers_own(monkeypatch):
    s = Scenario()
    owner = s.attach(AllocatorOwner(s.journal, s.memory, settle=True))
    with Scope(stream=5):
        owner.allocate(8, 0, 5)
        owner.allocate(8, 0, 6)
    assert [event.stream for event in s.events if isinstance(event, Synchronized)] == [6]
    monkeypatch.setattr(s.memory, "synchronize", explode)
    assert (owner.allocate(8, 0, 7), owner.live_bytes) == (0, 16)


def test_no_address_is_in_an_event_a_result_or_a_repr():
    with Scenario() as s:
        block = s.allocate(8, misaligned=True)
        s.free(block)
        s.free(block)
    text = repr([block, s.allocator, s.events, s.report]) + s.report.to_json()
    assert str(block.address) not in text
    assert f"{block.address:x}" not in text


@pytest.fixture
def hostile_interpreter():
    """Collections at every chance, and threads that switch as often."""
    threshold, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.collect()
    gc.freeze()  # It stays so, since to undo it would also undo what conftest.py froze.
    gc.set_threshold(1)
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
    gc.set_threshold(*threshold)


@pytest.mark.parametrize("threads", [1, 8])
def test_destructors_and_threads_may_call_in_at_any_moment(threads, hostile_interpreter):
    class Context:
        """Only the collector can destroy it, and then it calls the allocator."""

        def __init__(self):
            self.address, self.cycle = owner.allocate(64, 256, 0), self

        def __del__(self):
            interrupted.append(owner.in_flight)
            owner.deallocate(self.address, 0)

    def churn(_):
        for _ in range(2400 // threads):
            Context()
            owner.deallocate(owner.allocate(100, 256, 0), 0)

    with Scenario(memory_limit=1000) as s:
        owner, interrupted = s.allocator, []
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(churn, range(threads)))
        gc.collect()
        owner.raise_pending()
    gc.set_threshold(700)
    [state] = s.report.gates["ledger"].states
    assert any(interrupted)
    assert [event.seq for event in s.events] == list(range(1, len(s.events) + 1))
    assert (s.verdict, owner.live_bytes, state.releases) == ("passed", 0, state.allocations)
    assert state.allocations + sum(isinstance(event, Refused) for event in s.events) == 4800
    assert state.peak_bytes <= 1000


def test_of_many_threads_that_release_one_block_only_one_frees_it(hostile_interpreter):
    s, freed = Scenario(), []
    s.memory.free = lambda address, stream: freed.append(address)
    addresses = [s.allocate(8).address for _ in range(100)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(s.allocator.deallocate, sorted(addresses * 4)))
    assert (sorted(freed), sum(answers)) == (addresses, 100)


async def test_an_owner_that_withholds_a_release_fails_the_gate(backend, double, log, monkeypatch):
    monkeypatch.setattr(AllocatorOwner, "give_back", lambda self, block, stream: None)
    async with trt_async.open_harness(log, backend=backend) as harness:
        engine = await harness.load(double, models.ROWS)
        await engine.infer({"x": models.rows(2)})
    report = trt_async.check(log)
    assert (report.verdict, {finding.check for finding in report.findings}) == ("failed", {"leak"})
    assert "double.onnx" in report.findings[0].message
