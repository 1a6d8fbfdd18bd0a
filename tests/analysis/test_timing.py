"""The one pass of ``explain`` agrees with adding everything up, and its work is bounded."""

import math
import tracemalloc
from random import Random

import pytest
from msgspec.structs import astuple

import trt_async
from tests.logs.samples import made, save, split
from trt_async import events as ev
from trt_async.analysis import timing
from trt_async.events.latency import CAUSES, parts_of


@pytest.mark.parametrize("executions", [1, 40, 3000])
def test_the_causes_are_those_of_the_slowest_hundredth(log, executions):
    random, body, delayed, requests = Random(executions), [], [], []

    def some_parts():
        return {cause: int(random.lognormvariate(5, 2)) for cause in CAUSES}

    for first in range(1, 4 * executions, 4):
        ids = range(first, first + random.randint(1, 4))
        before = [ev.Parts(**some_parts()) for _ in ids] if random.random() < 0.5 else ()
        late = random.choice([None, random.randrange(9000)])
        execution, *resumed = split(*ids, queued=77, before=before, late=late, **some_parts())
        requests += [astuple(parts_of(execution, n, late or 0)) for n in range(len(ids))]
        body.append(execution)
        delayed += resumed
        if random.random() < 0.01:
            body += delayed[::-1]
            delayed.clear()
    said = trt_async.explain(save(log, made(*body, *delayed)))

    slowest = sorted(requests, key=sum, reverse=True)[: math.ceil(len(requests) / 100)]
    assert (said.count, said.timed) == (len(slowest), len(requests))
    assert said.threshold == pytest.approx(sum(slowest[-1]) / 1e6, rel=0.008)
    assert [it.seconds for it in said.slowest] == [sum(it) / 1e6 for it in slowest[:5]]
    exact = {cause: sum(it[n] for it in slowest) / 1e6 for n, cause in enumerate(CAUSES)}
    assert said.causes == pytest.approx(exact, abs=0.01 * sum(exact.values()))
    assert list(said.causes.values()) == sorted(said.causes.values(), reverse=True)


def test_callers_that_resume_after_a_full_queue_has_emptied_are_still_late(log):
    pairs = [split(n, gpu=10, late=5000 - n) for n in range(1, 4200)]
    said = trt_async.explain(
        save(log, made(*(e for half in zip(*pairs, strict=True) for e in half)))
    )
    assert (said.cause, said.slowest[0].id) == ("loop", 1)


@pytest.mark.parametrize("request_id", [None, 4001])
def test_the_evidence_of_a_deep_queue_outlasts_a_long_run(log, request_id):
    body = [e for n in range(1, 30_000) for e in split(n, gpu=900, queued=(n == 4001) * 4_000_000)]
    said = trt_async.explain(save(log, made(*body)), request=request_id)
    assert said.slowest[0].evidence[0] == ("It waited behind 4,000 requests in 4,000 executions.")


def test_latencies_that_keep_rising_are_not_each_searched_for_evidence(log, monkeypatch):
    searched = []
    monkeypatch.setattr(timing, "evidence_for", lambda it, history: searched.append(it.id) or [])
    body = [e for n in range(1, 15_000) for e in split(n, queued=1000 * n, late=1)]
    trt_async.explain(save(log, made(*body)))
    assert searched == [14_999, 14_998, 14_997, 14_996, 14_995]


def test_memory_does_not_grow_with_the_log(log, monkeypatch):
    monkeypatch.setattr(timing, "_PAGE", 500)
    peaks = []
    for count in (2000, 10_000):
        save(log, made(*(e for n in range(1, count) for e in split(n, gpu=n % 200))))
        tracemalloc.start()
        trt_async.explain(log)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
