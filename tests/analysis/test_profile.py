import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.logs.samples import EPOCH, allocated, inferred, made, released, save, split
from trt_async import events as ev
from trt_async.analysis.findings import grouped
from trt_async.analysis.measures import OTHERS, Histogram, Point, Timeline, clip
from trt_async.analysis.profile import MAX_ORIGINS, MAX_SERIES, Lane, Origin, profile_logs
from trt_async.gates import Requests


@pytest.fixture
def profile_of(log):
    return lambda *body, **how: profile_logs([save(log, made(*body, **how))])[1]["a"]


def failures(profile):
    return {str(incident): incident.count for incident in profile.incidents.failures}


def labelled(report):
    [group] = grouped(report.findings)
    return group.sentence, group.facts


@given(st.lists(st.integers(0, 10**12), min_size=1), st.sampled_from([50, 90, 99, 100]))
def test_a_percentile_is_within_its_stated_error(values, percent):
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    exact = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
    assert histogram.percentile(percent) == pytest.approx(exact, rel=0.004)


@given(st.lists(st.integers(0, 2**52)))
def test_a_histogram_counts_many_values_at_once_as_it_does_one_by_one(values):
    one_by_one, at_once = Histogram(), Histogram()
    for value in values:
        one_by_one.add(value)
    at_once.extend(np.array(values, float))
    assert vars(at_once) == vars(one_by_one)


def test_a_timeline_stays_small_and_keeps_every_spike_and_the_end():
    timeline, noise = Timeline(), random.Random(0)
    spikes = {3: 900, 20_000: 700, 49_000: 800}
    for time in range(50_000):
        timeline.add(Point(time, spikes.get(time, noise.randrange(100)), {}))
    points = timeline.points()
    assert len(points) <= 800
    assert {point.time: point.total for point in points if point.total >= 100} == spikes
    assert points[-1].time == 49_999
    assert [point.time for point in points] == sorted(point.time for point in points)


def test_long_names_that_differ_at_the_end_stay_apart():
    first, second = clip("x" * 999 + "a"), clip("x" * 999 + "b")
    assert first != second
    assert len(first) == 200


def test_memory_is_split_by_engine_and_phase(profile_of):
    profile = profile_of(
        *(ev.EngineOpened(2, "net"), allocated(2, 300, engine=2), allocated(3, 50)),
        *(released(2), released(3)),
    )
    points = profile.memory.points()
    assert [point.total for point in points] == [1024, 1324, 1374, 1074, 1024, 0]
    assert points[2].parts == {"net · load": 1024, "net#2 · infer": 300, "net · infer": 50}


def test_leaks_are_told_from_memory_that_is_held_or_was_released_in_time(profile_of):
    profile = profile_of(
        *(allocated(2, 10, origin="lost"), allocated(3, 20, origin="lost")),
        *(allocated(4, 500, origin="kept"), ev.Held(1, 4)),
        *(allocated(5, 7, origin="late", engine=2), ev.EngineClosed(2), released(5)),
    )
    assert [(name.split(",")[0], origin) for name, origin in profile.origins()] == [
        ("lost", Origin(2, peak=30, leaked=30)),
        ("late", Origin(1, peak=7, leaked=7)),
        ("kept", Origin(1, peak=500, live=500)),
        ("net", Origin(1, peak=1024)),
    ]


def test_latency_is_counted_for_each_request_that_succeeded(profile_of):
    failed = inferred(9999, 9999, status=ev.Status.RUNTIME_ERROR, diagnostic="no")
    dropped = ev.Dropped(1, 9, "cancelled")
    profile = profile_of(inferred(100, 10, 20, 30), inferred(200, 5, lane=2), failed, dropped)
    engine = profile.engines["net"]
    assert engine.requests == Requests(answered=4, failed=1, cancelled=1)
    assert engine.latencies.running.counts == {100: 3, 200: 1}
    assert engine.latencies.total.counts == {110: 1, 120: 1, 130: 1, 205: 1}
    assert engine.batches.counts == {3: 1, 1: 1}
    assert engine.lanes == {"1": Lane(1, 1, 100), "2": Lane(1, 1, 200)}
    assert engine.busy(engine.lanes["2"]) == pytest.approx(200 / 1100, rel=0.01)
    assert failures(profile) == {"An inference of net failed: no": 1}


def test_latency_has_the_time_before_an_execution_and_after_it_by_part_and_priority(profile_of):
    before = [ev.Parts(queue=5, compile=40), ev.Parts()]
    batch = split(1, 2, before=before, gpu=100, late=20, priorities=(10, -1))
    lone = split(3, queued=7, gpu=50, priorities=(9,))
    latencies = profile_of(*batch, *lone).engines["net"].latencies
    assert {part: times.counts for part, times in latencies.parts().items()} == {
        "queue": {5: 1, 0: 1, 7: 1},
        "compile": {40: 1, 0: 2},
        "gpu": {100: 2, 50: 1},
        "loop": {20: 2, 0: 1},
        "total": {165: 1, 120: 1, 57: 1},
    }
    by_priority = [(name, times.largest) for name, times in latencies.priorities().items()]
    assert by_priority == [("-1", 120), ("9", 57), ("10", 165)]


def test_requests_that_end_elsewhere_fill_a_batch_and_a_lane_but_are_not_timed(profile_of):
    engine = profile_of(inferred(100, 10, others=(7,)), inferred(5, others=(8,))).engines["net"]
    assert (engine.requests, engine.latencies.total.counts) == (Requests(answered=1), {110: 1})
    assert (engine.batches.counts, engine.lanes) == ({2: 1, 1: 1}, {"1": Lane(2, 2, 105)})


def test_a_refusal_by_a_closed_engine_is_filed_under_its_name(profile_of):
    profile = profile_of(ev.EngineOpened(2, "old"), ev.EngineClosed(2), ev.Dropped(2, 1, "closed"))
    assert {name: it.requests.refused for name, it in profile.engines.items()} == {"old": 1}


def test_a_failed_load_is_an_incident(profile_of):
    assert failures(profile_of(ev.LoadFailed("a.plan", "no"))) == {"a.plan failed to load: no": 1}


def test_a_watched_program_has_origins_and_counts_but_no_latency(profile_of):
    profile = profile_of(allocated(2, 64, "", 0, origin="app.py:12"), inferred(40), mode="watch")
    assert "app.py:12" in dict(profile.origins())
    assert profile.engines["net"].requests == Requests(answered=1)
    assert profile.engines["net"].latencies.parts() == {}


def test_names_past_the_limits_are_counted_together(profile_of):
    count = MAX_ORIGINS + 50
    profile = profile_of(*(allocated(n + 2, 1, phase=f"p{n}") for n in range(count)))
    origins, last = dict(profile.origins()), profile.memory.points()[-1]
    assert (len(origins), origins[OTHERS].leaked) == (MAX_ORIGINS + 1, 51)
    assert (len(last.parts), sum(last.parts.values())) == (MAX_SERIES + 1, count)


def test_every_run_is_judged_and_the_latest_are_profiled(log):
    runs = [made(inferred(9, 1), run=str(n), start=EPOCH + n) for n in range(20)]
    report, profiles = profile_logs([save(log, *runs)])
    assert len(report.runs) == 20
    assert list(profiles) == [str(n) for n in range(8, 20)]


def test_earlier_runs_that_did_not_pass_keep_their_profiles_and_the_failed_come_first(log):
    failed = made(allocated(2, 9), run="failed")
    killed = [made(run=str(n), ended=False) for n in range(20)]
    passed = [made(inferred(9, 1), run=str(n)) for n in range(20, 40)]
    profiles = profile_logs([save(log, failed, *killed, *passed)])[1]
    assert list(profiles) == ["failed", *map(str, [*range(9, 20), *range(28, 40)])]


def test_a_finding_is_labelled_even_if_its_memory_was_released_later(log):
    late = allocated(2, 2048, origin="a, b (c)", engine=2)
    run = made(ev.EngineOpened(2, "x), y"), late, ev.EngineClosed(2), released(2))
    assert labelled(profile_logs([save(log, run)])[0]) == (
        "allocation 2 was live when its engine closed",
        {"Size": "2.0 KiB", "Engine": "x), y", "Phase": "infer", "Origin": "a, b (c)"},
    )


def test_growth_is_labelled_with_its_origin(log):
    steps = [(allocated(n + 2, 1024, origin="app.py:7"), inferred(9)) for n in range(60)]
    run = made(*(event for step in steps for event in step), ended=False)
    assert labelled(profile_logs([save(log, run)])[0]) == (
        "memory from app.py:7, net, phase infer grows by 1.0 KiB for each inference, "
        "and has reached 60.0 KiB",
        {"Size": "60.0 KiB", "Engine": "net", "Phase": "infer", "Origin": "app.py:7"},
    )


def test_shared_memory_is_not_charged_to_the_engine_that_first_needed_it(profile_of):
    lane = allocated(2, 500, "lane", engine=2, origin="scratch", shared=True)
    profile = profile_of(ev.EngineOpened(2, "gone"), lane, ev.EngineClosed(2), ended=False)
    assert profile.memory.points()[-1].parts == {"net · load": 1024, "shared lanes · lane": 500}
    assert dict(profile.origins())["scratch, shared lanes, phase lane"] == Origin(1, 500, 500, 0)


def test_only_a_rollout_that_failed_is_an_incident(profile_of):
    rollouts = ev.Rollout("m", (1,), "loaded"), ev.Rollout("m", (2,), "failed", "no")
    assert failures(profile_of(*rollouts)) == {"A rollout of m failed: no": 1}


def test_weights_that_are_paged_out_are_not_on_the_chart_of_device_memory(profile_of):
    out, back = ev.PagedOut(1, 2, 4096, 1), ev.PagedIn(1, 2, 4096, 1)
    profile = profile_of(allocated(2, 4096, "load"), out, back, out, released(2))
    before, *totals, _ = (point.total for point in profile.memory.points())
    assert [total - before for total in totals] == [4096, 0, 4096, 0, 0]
