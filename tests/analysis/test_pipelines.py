"""What the counts, ``explain``, the report and ``diff`` make of pipelines."""

import json
from random import Random

import pytest
from msgspec.structs import replace

import trt_async
from tests.logs.samples import made, pipeline, save, split, stage
from trt_async import events as ev
from trt_async.analysis.comparison import Limits, compare
from trt_async.analysis.critical_path import critical_path
from trt_async.gates.judges import RunJudge

MS = 1000
ADVICE = "instance_group { count }"
CRASH = ev.InstanceChanged("pre", 1, 0, "crashed", "it was killed", level="warning")


def ensemble(total, **more):
    return stage("whole", 0, total, kind="ensemble", **more)


def engine(start, total, number=1, **more):
    return stage("net", start, total, kind="engine", id=number, **more)


def step(number=1, **parts):
    """The engine's own events for a stage."""
    return split(100 + number, context=({ev.STAGE_KEY: number},), **parts)


def path_of(*stages):
    shares = critical_path(stages, [each.wait_us or 0 for each in stages])
    return [(share.waited, share.ran) for share in shares]


def test_a_branch_that_ends_early_is_off_the_critical_path():
    stages = [stage("a", 0, 10), stage("b", 0, 70, wait=50), stage("c", 70, 25)]
    assert path_of(ensemble(100), *stages) == [(0, 5), (0, 0), (50, 20), (0, 25)]


def test_a_model_is_not_blamed_for_its_calls_nor_for_one_that_outlives_it():
    calls = [engine(30, 50), engine(85, 15, outcome=None)]
    assert path_of(stage("m", 0, 100, wait=20), *calls) == [(20, 30), (0, 50), (0, 0)]
    cancelled = stage("m", 0, 100, wait=20, outcome="cancelled")
    assert path_of(cancelled, *calls) == [(20, 15), (0, 50), (0, 15)]


def test_a_decoupled_step_has_the_time_between_its_responses():
    stages = [stage("source", 0, 96), stage("sink", 45, 5), stage("sink", 95, 5)]
    assert path_of(ensemble(100), *stages) == [(0, 0), (0, 90), (0, 5), (0, 5)]


def test_any_stages_share_out_exactly_the_whole_time():
    random = Random(0)
    for _ in range(500):
        stages = [
            stage(
                "m",
                *(random.randrange(50) for _ in range(3)),
                parent=random.randrange(8),
                outcome=random.choice(["answered", "answered", "failed", None]),
                omitted=random.randrange(2),
            )
            for _ in range(random.randrange(1, 12))
        ]
        shares = critical_path(stages, [each.wait_us for each in stages])
        times = [us for share in shares for us in (share.waited, share.ran, share.unlisted)]
        assert min(times) >= 0
        assert sum(times) == stages[0].total_us


#: The events, and then the slowest stage, the model to add instances to, and some of the words.
CASES = {
    "busy instances": (
        [pipeline(ensemble(100), stage("pre", 0, 90, wait=70), stage("post", 90, 10))],
        ("pre", "pre", "70% waiting for an instance and 20% running"),
    ),
    "slow with no wait": (
        [pipeline(ensemble(100), stage("pre", 0, 90, wait=1))],
        ("pre", None, "Profile the execute of pre"),
    ),
    "a wait beside a slower branch": (
        [*step(gpu=95), pipeline(ensemble(100), stage("pre", 0, 90, wait=85), engine(0, 100))],
        ("net", None, 'precision="fp16"'),
    ),
    "blocked on an engine": (
        [*step(queued=18, gpu=1), pipeline(stage("pre", 0, 100, wait=80), engine(81, 19))],
        ("pre", None, "mostly waiting for net, so start there. Give bulk work"),
    ),
    "blocked on a Python model": (
        [pipeline(stage("pre", 0, 100, wait=80), stage("inner", 81, 19))],
        ("pre", "inner", "mostly waiting for inner"),
    ),
    "a busy server": (
        [pipeline(stage("pre", 0, 100, wait=80, late_us=18))],
        ("pre", None, "The limit is the server's event loop"),
    ),
    "a sequence": (
        [pipeline(stage("pre", 0, 100, wait=80, turn_us=79))],
        ("pre", None, "earlier steps of the same sequence"),
    ),
    "a crash": (
        [CRASH, *step(), *step(), pipeline(stage("pre", 0, 3 * MS, wait=2900))],
        ("pre", None, "an instance that had crashed"),
    ),
    "a crash that is over": (
        [CRASH, replace(CRASH, outcome="ready"), pipeline(stage("pre", 0, 900, wait=800))],
        ("pre", "pre", "instance 0 of pre, version 1, crashed: it was killed"),
    ),
    "a stall that is logged later": (
        [pipeline(stage("pre", 0, 50 * MS, wait=49 * MS)), ev.LoopStalled(60 * MS)],
        ("pre", None, "event loop was stalled"),
    ),
    "calls that are not listed": (
        [*step(gpu=9), pipeline(stage("pre", 0, 900, omitted=80), engine(1, 9))],
        ("net", None, "90% of its listed time"),
    ),
    "an engine with no event": (
        [pipeline(ensemble(100), engine(0, 100))],
        ("net", None, "the log does not split that"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_instances_are_advised_only_where_they_would_help(case, log, cli):
    body, (slowest, short, words) = CASES[case]
    save(log, made(*body))
    [group] = trt_async.explain(log).pipelines.values()
    [match] = trt_async.explain(log, request=1).matches
    assert (group.stage, group.add_instances) == (match.stage, match.add_instances)
    assert (group.stage, group.add_instances) == (slowest, short)
    for command in (["explain"], ["explain", "--request", 1], ["report"]):
        said = cli(*command, log).words
        assert words in said
        assert (ADVICE in said) == bool(short)


def test_a_slow_engine_stage_has_its_own_evidence_however_long_the_log(log, cli):
    body = []
    for n in range(1, 4000):
        slow = 9 * MS * (n == 7)
        body += step(n, compile=slow, gpu=200, shapes={"x": (3, 4)})
        body.append(pipeline(ensemble(300 + slow), engine(50, 220 + slow, n), request=9000 + n))
    save(log, made(*body))
    [match] = trt_async.explain(log, request=9007).matches
    assert match == trt_async.explain(log).pipelines["whole"].slowest[0]
    assert [each.request for each in match.stages] == [None, 107]
    assert "spent 9.00 ms compiling for x [3, 4]" in " ".join(match.evidence)
    assert json.loads(cli("explain", log, "--request", 9007, "--json").out)["remedy"].startswith(
        "Call engine.warmup()"
    )


def test_a_failure_names_its_stage_and_gets_no_advice_on_speed(log, cli):
    stages = [ensemble(100, outcome="failed"), stage("pre", 0, 99, wait=90, outcome="failed")]
    save(log, made(pipeline(*stages, request=4, diagnostic="[red]\x1b at line 3")))
    assert "try --request with 4 (failed)" in cli("explain", log).words
    said = cli("explain", log, "--request", 4).words
    assert r"The stage pre failed. [red]\x1b at line 3" in said
    assert "Remedy" not in said


def test_a_pipeline_counts_once_and_its_engines_stages_not_at_all(log):
    mixed = split(1, 2, gpu=5, context=({"user": "ann"}, {ev.STAGE_KEY: 1}))
    refused = ev.Dropped(1, 3, "overloaded", {ev.STAGE_KEY: 2})
    ends = ["answered", "failed", "cancelled", "expired", "overloaded"]
    body = [*mixed, refused, *(pipeline(ensemble(9, outcome=end)) for end in ends)]
    report = trt_async.check(save(log, made(*body)))
    assert str(report.requests) == "2 answered, 1 failed, 1 cancelled, 1 expired, 1 refused"


def test_steps_that_were_answered_do_not_pass_a_run_whose_pipelines_all_failed(log):
    body = [*step(gpu=5), pipeline(ensemble(9, outcome="failed"), engine(0, 5))]
    assert trt_async.check(save(log, made(*body))).verdict == "inconclusive"


def test_a_checkpoint_keeps_the_counts_and_the_crashes(log):
    before = made(*step(gpu=5), pipeline(ensemble(9), engine(0, 5)), CRASH, ended=False)
    judge = RunJudge()
    judge.feed(before)
    checkpoint = ev.Checkpoint(tuple(before[:5]), earlier=judge.earlier(), run="a", seq=99)
    [run] = trt_async.check(save(log, [checkpoint])).runs
    assert (run.requests.total, run.crashes) == (1, {"pre": 1})
    assert [(it.check, it.verdict) for it in run.findings] == [("crash", "passed")]


def test_diff_limits_the_latency_of_a_pipeline(log):
    slower = save(log.with_name("b.jsonl"), made(pipeline(ensemble(200))))
    comparison = compare(save(log, made(pipeline(ensemble(100)))), slower, Limits(median_us=10))
    assert comparison.regressions == ["median latency of whole rose by 100.0%, past 10%"]


def test_the_trace_has_a_slice_for_each_stage(log, cli):
    save(log, made(pipeline(ensemble(100), stage("pre", 10, 80))))
    cli("report", log, "--trace", trace := log.with_name("trace.json"))
    slices = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] in "be"]
    assert [(e["name"], e["ts"] - slices[0]["ts"]) for e in slices] == [
        *(("pipeline whole", 0), ("pipeline whole", 100), ("stage pre", 10), ("stage pre", 90))
    ]
