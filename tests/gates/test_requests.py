import contextlib
import tracemalloc

import numpy as np
import pytest

import trt_async
from tests import models
from tests.gates.cuts import cuts
from tests.logs.samples import allocated, made
from trt_async import events as ev
from trt_async.gates import Requests, judge
from trt_async.gates.requests import Tally

LOADED = ev.EngineLoaded(1, 0.1)
NO_FILE = ev.LoadFailed("gone.plan", "there is no such file")


def ran(*requests, others=(), status=ev.Status.OK):
    queued = (1,) * len(requests)
    return ev.Inferred(1, 1, "enqueue", requests, queued, 10, status=status, others=others)


def failed(*requests, others=()):
    return ran(*requests, others=others, status=ev.Status.RUNTIME_ERROR)


def judged(*body, **how):
    return judge(made(*body, **how)).runs[0]


def test_each_request_is_counted_once_by_the_event_that_ends_it():
    reasons = ["cancelled", "cancelled", "expired", "failed", "overloaded", "invalid", "closed"]
    run = judged(
        *(failed(others=(1, 2, 3)), ran(1, 2), failed(3), ran(others=(4,)), ran(11, others=(5,))),
        *(ev.Dropped(1, request, reason) for request, reason in enumerate(reasons, 4)),
        NO_FILE,
    )
    assert (run.requests, run.inferences, run.failed_loads) == (Requests(3, 2, 2, 1, 3), 5, 1)
    assert str(run) == (
        "passed (no runtime proof)\n"
        "  requests: 3 answered, 2 failed, 2 cancelled, 1 expired, 3 refused; 1 load failed\n"
        "  refused: 1 overloaded, 1 invalid, 1 closed"
    )


@pytest.mark.parametrize(
    ("body", "mode", "words"),
    [
        ([failed(1, 2)], "harness", "2 inferences"),
        ([NO_FILE], "harness", "1 load"),
        ([NO_FILE, NO_FILE, ev.Dropped(1, 1, "failed")], "harness", "2 loads and 1 inference"),
        ([failed(1), ran(others=(2,)), ev.Dropped(1, 2, "cancelled")], "harness", "1 inference"),
        ([failed(), failed()], "watch", "2 inferences"),
    ],
)
def test_failures_with_no_answer_are_inconclusive(body, mode, words):
    run = judged(*body, mode=mode)
    assert run.verdict == "inconclusive"
    assert run.blockers == (f"{words} failed, and no inference was answered",)
    assert judged(*body, ran(9), mode=mode).verdict == "passed"


def test_requests_that_were_only_given_up_are_no_failure():
    assert judged(ev.Dropped(1, 1, "cancelled")).verdict == "passed"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ([ev.Dropped(1, 1, "invalid")], "1 request was refused"),
        ([ev.ServerRefused({"not-found": 2, "too-large": 1})], "3 requests were refused"),
        (
            [failed(1), ev.ServerRefused({"invalid": 2})],
            "1 inference failed, 2 requests were refused",
        ),
    ],
)
def test_refusals_with_no_answer_are_inconclusive(body, words):
    run = judged(*body)
    assert run.verdict == "inconclusive"
    assert run.blockers == (f"{words}, and no inference was answered",)
    assert judged(*body, ran(9)).verdict == "passed"


def test_the_refusals_of_engines_and_of_the_server_add_up_by_reason():
    body = [ev.Dropped(1, 1, "invalid"), ev.ServerRefused({"invalid": 4, "not-found": 2})]
    report = judge(made(*body) + made(ev.ServerRefused({"not-found": 1}), run="b"))
    assert (report.requests, report.refusals) == (
        Requests(refused=8),
        {"invalid": 5, "not-found": 3},
    )


def test_a_fault_beats_having_no_answer():
    assert judged(failed(1), allocated(2, 8)).verdict == "failed"


def test_a_rotated_file_has_the_counts_of_the_whole_run_wherever_the_cut():
    drops = [ev.Dropped(1, n, why) for n, why in enumerate(["cancelled", "expired", "closed"], 3)]
    events = made(ran(1), failed(2), NO_FILE, *drops, ev.ServerRefused({"too-large": 7}))
    for at, first, second in cuts(events):
        for report in (judge(second), judge(first + second)):
            assert (report.requests, report.failed_loads) == (Requests(1, 1, 1, 1, 8), 1), at
            assert report.refusals == {"closed": 1, "too-large": 7}, at


def test_a_report_adds_up_its_runs():
    report = judge(made(ran(1), NO_FILE) + made(ran(1), failed(2), NO_FILE, run="b"))
    assert (report.requests, report.failed_loads) == (Requests(answered=2, failed=1), 2)
    assert "2 answered, 1 failed, 0 cancelled, 0 expired, 0 refused; 2 loads failed" in str(report)


@pytest.mark.anyio
async def test_a_live_harness_is_inconclusive_from_its_first_failure_to_its_first_answer(
    dry, tmp_path, log
):
    lookup = "g (int64[1] i) => (float[1] y) { y = Gather(table, i) }"
    engine = await dry.load(models.save(tmp_path, lookup, table=np.ones(10, np.float32)))
    verdicts = []
    for index in (99, 1):
        with contextlib.suppress(trt_async.InferenceError):
            await engine.infer({"i": np.array([index])})
        verdicts.append(dry.report().verdict)
    assert verdicts == ["inconclusive", "passed"]
    assert dry.report().requests == Requests(answered=1, failed=1)


def test_in_format_1_a_request_counts_by_its_last_listing():
    retries = [failed(1, 2, 3), failed(1), ran(1), failed(2), ev.Dropped(1, 3, "cancelled")]
    assert judged(LOADED, *retries, format=1).requests == Requests(1, 1, 1)


def test_format_1_is_counted_in_bounded_memory():
    tally = Tally(relists=True)
    tracemalloc.start()
    for request in range(50_000):
        tally.inferred(failed(request))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert tally.counts().failed == 50_000
    assert size < 2 << 20


@pytest.mark.parametrize(
    ("body", "header", "count"),
    [
        ([], {"format": 1}, 1),
        ([LOADED], {"format": 1}, 0),
        ([ev.Gap(1, "the disk is full")], {"format": 1}, 0),
        ([], {"format": 1, "mode": "watch"}, 0),
        ([], {"format": 1, "mode": "scenario"}, 0),
        ([], {}, 0),
    ],
)
def test_in_format_1_an_engine_that_closes_unloaded_has_failed(body, header, count):
    assert judged(*body, **header).failed_loads == count
