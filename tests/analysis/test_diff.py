import json

import pytest

from tests.logs.samples import allocated, inferred, made, released, save, split
from trt_async import events as ev


def run(memory=976, median=100, slowest=200, tactics=None, **how):
    layers = {"conv": "fast", "pool": "plain"} if tactics is None else tactics
    return made(
        *(ev.AlgorithmSeen(0, 1, layer, tactic=tactic) for layer, tactic in layers.items()),
        *(allocated(2, memory), released(2)),
        *(inferred(us - 10, 10) for us in (median, median, slowest)),
        **how,
    )


@pytest.fixture
def diff(cli, tmp_path):
    def compare(a, b, *options):
        logs = save(tmp_path / "a", a), save(tmp_path / "b", b)
        result, as_json = cli("diff", *logs, *options), cli("diff", *logs, *options, "--json")
        result.json = json.loads(as_json.out)
        assert result.code == as_json.code
        assert result.words.endswith(f"Comparison: {result.json['verdict']}")
        return result

    return compare


def test_with_no_limits_changes_are_shown_and_fail_nothing(diff):
    result = diff(run(), run(1976, 150, 100, {"conv": "[slow]", "relu": "new"}))
    assert result.code == 0
    assert [(f["measure"], f["a"], f["b"], f["change"]) for f in result.json["figures"]] == [
        ("peak_bytes", 2000, 3000, 50),
        ("median_us", 100, 150, 50),
        ("p99_us", 200, 150, -25),
    ]
    assert [(t["layer"], t["a"], t["b"]) for t in result.json["tactics"]] == [
        ("conv", "fast", "[slow]"),
        ("pool", "plain", None),
        ("relu", None, "new"),
    ]
    assert "median latency of net 100 µs 150 µs +50.0%" in result.words
    assert "net conv fast [slow]" in result.words


@pytest.mark.parametrize(
    ("change", "option", "enough", "words"),
    [
        ({"memory": 1176}, "--max-memory", 10, "peak memory rose by 10.0%, past 9%"),
        ({"median": 110}, "--max-latency", 10, "median latency of net rose by 10.0%, past 9%"),
        ({"slowest": 220}, "--max-p99", 10, "p99 latency of net rose by 10.0%, past 9%"),
        ({"tactics": {"conv": "x"}}, "--max-tactics", 2, "tactics changed in 2 layers, past 1"),
    ],
)
def test_a_limit_fails_only_once_it_is_passed(diff, change, option, enough, words):
    assert diff(run(), run(**change), option, enough).code == 0
    result = diff(run(), run(**change), option, enough - 1)
    assert (result.code, result.json["regressions"]) == (1, [words])


def test_a_gate_that_begins_to_fail_is_a_regression(diff):
    leaky = made(allocated(2, 64))
    result = diff(made(), leaky)
    assert (result.code, result.json["verdicts"]["ledger"]) == (1, ["passed", "failed"])
    assert (diff(leaky, made()).code, diff(leaky, leaky).code) == (0, 0)


@pytest.mark.parametrize(
    ("a", "b", "option", "words"),
    [
        (run(), run(ended=False), "--max-memory", "B is inconclusive"),
        (run(ended=False), run(), "--max-memory", "A is incomplete"),
        (run(backend="tensorrt"), run(), "--max-latency", "A ran on tensorrt, and B on dry-run"),
        (run(), made(), "--max-latency", "B has no median latency of net"),
        (made(), run(), "--max-p99", "A has no p99 latency"),
        (run(), run(tactics={"conv": None}), "--max-tactics", "no engine has tactics in both logs"),
    ],
)
def test_a_limit_that_cannot_be_applied_is_not_kept(diff, a, b, option, words):
    result = diff(a, b, option, 5)
    assert result.code == 3
    assert words in result.words


def test_a_late_caller_counts_only_if_both_logs_could_show_one(diff):
    prompt, late = (made(*split(1, queued=10, gpu=90, late=us)) for us in (0, 100))
    assert diff(prompt, late, "--max-latency", 99).code == 1
    result = diff(made(inferred(90, 10), format=1), late, "--max-latency", 0)
    assert (result.code, result.json["figures"][1]["b"]) == (0, 100)
    assert "both latencies are only the time in the queue and on a lane" in result.words


def test_lone_engines_are_paired_whatever_their_names(diff):
    assert diff(run(name="v1.plan"), run(median=150, name="v2.plan"), "--max-latency", 5).code == 1


def test_the_latest_run_of_each_log_is_the_one_compared(diff):
    result = diff(run(), run(memory=99999, run="old") + run(run="new"), "--max-memory", 0)
    assert (result.code, result.json["runs"]) == (0, ["a", "new"])


@pytest.mark.parametrize("limit", ["nan", "-1"])
def test_a_limit_that_makes_no_sense_is_refused(cli, log, limit):
    result = cli("diff", save(log, run()), log, "--max-memory", limit)
    assert (result.code, "a limit is a number from 0 up" in result.err) == (2, True)


def served(answered, *reasons, more=()):
    dropped = (ev.Dropped(1, request, reason) for request, reason in enumerate(reasons, 1000))
    return made(*[inferred(10, 1)] * answered, *dropped, *more)


@pytest.mark.parametrize(
    ("reason", "what"),
    [
        ("failed", "failed"),
        ("expired", "failed, expired or were refused"),
        ("overloaded", "failed, expired or were refused"),
    ],
)
def test_a_higher_share_of_requests_with_no_answer_is_a_regression(diff, reason, what):
    a, b = served(9, reason), served(3, reason)
    result = diff(a, b)
    assert result.code == 1
    assert result.json["regressions"] == [f"the share of requests that {what} rose from 10% to 25%"]
    assert "answered requests 9 3" in result.words
    assert [diff(a, b, "--max-failures", points).code for points in (14, 15)] == [1, 0]
    assert (diff(b, a).code, diff(b, served(6, reason, reason)).code) == (0, 0)


def test_refusing_what_used_to_fail_is_no_regression_but_the_reverse_is(diff):
    failing, refusing = served(3, "failed"), served(3, "invalid")
    assert (diff(failing, refusing).code, diff(refusing, failing).code) == (0, 1)


def test_a_further_failed_load_is_a_regression(diff):
    result = diff(served(1), served(1, more=[ev.LoadFailed("other", "no")]))
    assert (result.code, result.json["failed_loads"]) == (1, [0, 1])


def test_a_run_with_no_answer_never_passes_beside_one_with_answers(diff):
    assert diff(served(1), served(0, "failed")).code == 1
    assert diff(served(0, "failed"), served(0, "failed")).code == 3
    assert diff(served(1), served(0, "cancelled")).json["doubts"] == ["B answered no request"]


def test_cancelled_requests_put_only_a_latency_limit_in_doubt(diff):
    a, b = served(4), served(3, "cancelled")
    assert (diff(a, b).code, diff(a, b, "--max-p99", 5).code) == (0, 3)
    assert diff(a, served(99, "cancelled"), "--max-p99", 5).code == 0


def test_what_the_server_refused_is_a_regression(diff):
    result = diff(made(inferred(90, 10)), made(inferred(90, 10), ev.ServerRefused({"invalid": 3})))
    assert (result.code, result.json["refusals"]) == (1, [{}, {"invalid": 3}])
    assert "refused requests 0 3 invalid 0 3" in result.words
