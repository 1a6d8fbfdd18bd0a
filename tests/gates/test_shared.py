"""The memory of lanes, which the engines of a harness share."""

from tests.gates.cuts import cuts
from tests.logs.samples import allocated, inferred, made, released
from trt_async import events as ev
from trt_async.gates import judge
from trt_async.owners.scope import Scope
from trt_async.testing import Scenario


def lane_of_the_first_of_two_engines(s, shared=True):
    """The first engine has closed, and the second is open."""
    s.emit(ev.EngineOpened(1, "first"))
    with Scope(engine=1, phase="lane"):
        scratch = s.allocator.take(1024, 0, "scratch", shared=shared)
    s.emit(ev.EngineOpened(2, "second"))
    s.emit(ev.EngineClosed(1))
    return scratch


def found_wherever_the_cut(s):
    for at, _, following in cuts(s.events):
        assert len(judge(following).findings) == len(s.report.findings), at
    return [finding.message for finding in s.report.findings]


def test_only_shared_memory_may_outlive_the_engine_that_first_needed_it():
    for shared, failed in [(True, set()), (False, {"ledger/leak"})]:
        with Scenario() as s:
            s.free(lane_of_the_first_of_two_engines(s, shared))
            s.emit(ev.EngineClosed(2))
        assert s.failed == failed
        assert len(found_wherever_the_cut(s)) == len(failed)


def test_it_has_leaked_once_no_engine_is_open():
    with Scenario() as s:
        scratch = lane_of_the_first_of_two_engines(s)
        s.emit(ev.EngineClosed(2))
        s.free(scratch)
    assert found_wherever_the_cut(s) == [
        "allocation 1 (1,024 bytes, shared lanes, phase lane, scratch) was live when the last "
        "engine closed"
    ]


def test_it_has_leaked_at_the_end_even_if_an_engine_never_closed():
    s = Scenario()
    lane_of_the_first_of_two_engines(s)
    [finding] = s.end(close=False).findings
    assert finding.message.endswith("was live when the run ended")


def test_a_lost_opening_of_an_engine_does_not_make_it_a_certain_leak():
    with Scenario() as s:
        with s.gap():
            s.emit(ev.EngineOpened(3, "third"))
        scratch = lane_of_the_first_of_two_engines(s)
        s.emit(ev.EngineClosed(2))
        s.free(scratch)
    assert [(f.check, f.verdict) for f in s.report.findings] == [("leak", "inconclusive")]


def test_lanes_that_fill_up_are_not_the_growth_of_an_engine():
    def growth(shared):
        numbers = range(2, 60)
        body = [e for n in numbers for e in (allocated(n, 1024, shared=shared), inferred(9, 1))]
        return judge(made(*body, *map(released, numbers))).runs[0].gates["growth"].verdict

    assert (growth(shared=True), growth(shared=False)) == ("passed", "failed")
