"""What ``explain`` says: the main cause, its evidence, and what cannot be told."""

import gzip
import io
import json
import re
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import trt_async
from tests.logs.samples import EPOCH, inferred, made, save, split
from trt_async import events as ev
from trt_async.analysis.profile import profile_logs
from trt_async.events.latency import CAUSES
from trt_async.events.writer import encode

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.jsonl"
X = {"x": (8, 4)}
OUT_OF_MEMORY = ev.Status.OUT_OF_MEMORY


def usual(requests=range(100, 130), **more):
    return [e for n in requests for e in split(n, gpu=200, copy=20, shapes=X, **more)]


# The events of a made-up run are a millisecond apart.
PLANTED = {
    "queue": (
        [*usual(range(2, 6), rows=(8,)), *split(1, queued=4000, gpu=200, priorities=(5,))],
        [
            "It waited behind 4 requests (32 rows) in 4 executions.",
            "Its priority was 5. Of those ahead of it, 4 had priority 0.",
        ],
    ),
    "compile": (
        split(1, compile=9000, gpu=200, shapes={"x": (3, 4)}),
        ["Its own execution spent 9.00 ms compiling for x [3, 4] (event 36)."],
    ),
    "memory": (
        [
            ev.Refused(1, 1 << 20, 256, None, OUT_OF_MEMORY, "past the limit", origin="scratch"),
            *split(others=(1,), memory=100, status=OUT_OF_MEMORY),
            ev.Delayed(1, "memory", 3000),
            *split(1, before=[ev.Parts(memory=4000)], gpu=200),
        ],
        [
            "Its engine waited 3.00 ms for memory (event 38).",
            "The log has 1 refused allocation in that time. The first was of 1.0 MiB for scratch "
            "(event 36): past the limit.",
            "1 execution of its engine ran out of memory.",
        ],
    ),
    "copy": (
        split(1, copy=900, shapes=X),
        [
            "Its execution, of x [8, 4], spent 900 µs copying.",
            "The usual for those shapes is 20 µs, which is the median of 30 other executions.",
        ],
    ),
    "gpu": (
        [*split(2, gpu=50, engine=2, lane=2), *split(1, gpu=1100, shapes=X)],
        [
            "Its execution, of x [8, 4], spent 1.10 ms on the GPU.",
            "The usual for those shapes is 200 µs, which is the median of 30 other executions.",
            "It ran at the same time as 1 execution of engine 2.",
        ],
    ),
    "loop": (
        [*split(1, gpu=200, late=400_000), ev.LoopStalled(390_000)],
        [
            "The event loop stalled for at least 390.00 ms, until 22:13:20.037 UTC (event 38).",
            "Its caller resumed 400.00 ms after the execution had ended.",
        ],
    ),
    "paging": (
        [
            *split(2, gpu=50, engine=2),
            ev.Delayed(1, "paging", 3000),
            *split(1, before=[ev.Parts(paging=4000)], gpu=200),
        ],
        [
            "Its engine waited 3.00 ms to be paged in (event 37).",
            "Meanwhile the GPU ran 1 execution of engine 2.",
        ],
    ),
}


@pytest.fixture
def explain(cli, log):
    def run(*runs, options=()):
        result = cli("explain", save(log, *runs), *options)
        assert result.code == 0, result.err
        result.json = json.loads(cli("explain", log, *options, "--json").out)
        return result

    return run


@pytest.mark.parametrize("options", [(), ("--request", 1)])
@pytest.mark.parametrize("cause", CAUSES)
def test_a_planted_cause_is_named_first_with_its_evidence_and_remedy(explain, cause, options):
    body, evidence = PLANTED[cause]
    result = explain(made(*usual(), *body, name="gpu-memory"), options=options)
    assert re.search("|".join(CAUSES), result.out.lower())[0] == cause
    said, [slowest] = result.json, result.json["slowest"]
    assert (said["cause"], next(iter(said["causes"])), slowest["id"]) == (cause, cause, 1)
    assert set(said["causes"]) == set(CAUSES)
    assert sum(said["causes"].values()) == pytest.approx(slowest["seconds"])
    assert (said["evidence"], said["unknown"]) == (evidence, [])
    for sentence in [*evidence, said["remedy"]]:
        assert sentence in result.words


@pytest.mark.parametrize(("lag", "named"), [(400_000, True), (1500, False)])
def test_the_backlog_after_a_stall_is_put_down_to_the_stall(explain, lag, named):
    backlog = [*usual(range(2, 6)), *split(1, queued=4000, gpu=200)]
    said = explain(made(*usual(), ev.LoopStalled(lag), *backlog)).json
    assert said["cause"] == "queue"
    for each in (said, said["example"]):
        assert ("backlog from a stall" in each["summary"]) == named
        assert ("stalled for at least 400.00 ms" in each["evidence"][0]) == named
        assert ("priority" in " ".join([*each["evidence"], each["remedy"]])) != named


def test_evidence_has_no_overlap_on_one_lane_and_no_rows_that_the_log_lacks(explain):
    parts = [*split(others=(1,), gpu=50), *split(2, gpu=50), *split(1, gpu=2100)]
    evidence = " ".join(explain(made(*parts), options=("--request", 1)).json["evidence"])
    assert "The work took 2 executions." in evidence
    assert "at the same time" not in evidence


@pytest.mark.parametrize("version", [2, 3])
def test_a_wait_behind_another_engine_is_told_where_engines_share_lanes(explain, log, version):
    bulk = [ev.EngineOpened(2, "bulk"), *usual(range(2, 5), engine=2)]
    run = made(*bulk, *split(1, queued=5000, gpu=200, priorities=(5,)), format=version)
    shared = [
        "Engines share their lanes, which ran 3 executions of bulk while it waited.",
        "Its priority was 5. Of those ahead of it, 3 had priority 0.",
    ]
    evidence = ["The log shows no other execution of its engine while it waited."]
    evidence += shared * (version == 3)
    assert explain(run).json["evidence"] == evidence
    assert profile_logs([log])[1]["a"].slow()["net"].evidence == evidence


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (split(1, memory=900), "the time went on allocating or pinning"),
        (split(1, loop=900), "No stall of the event loop was logged"),
        (split(1, queued=900), "no other execution of its engine"),
        (split(1, before=[ev.Parts(compile=900)]), "does not say which shapes compiled"),
        ([ev.LoopStalled(10_000, every_thread=True), *split(1, loop=11_000)], "held the GIL"),
        (
            [ev.Delayed(1, "compile", 5000, X), *split(1, before=[ev.Parts(compile=5000)])],
            "Its engine spent 5.00 ms compiling for x [8, 4]",
        ),
        (
            [*split(others=(9,), gpu=900) * 3, *split(1, queued=4000)],
            "Request 9, which was split, retried or cancelled, took part in 3 of those executions",
        ),
        (
            [*split(others=(1,), gpu=900) * 3, *split(1, before=[ev.Parts(gpu=4000)], rows=(99,))],
            "The work of its 99 rows took 4 executions",
        ),
    ],
)
def test_the_evidence_says_what_the_log_shows_and_no_more(explain, body, words):
    assert words in explain(made(*body)).words


def test_what_happened_at_another_time_or_to_another_engine_is_no_evidence(explain):
    earlier = [ev.LoopStalled(10_000), ev.Delayed(1, "compile", 10, X), *usual()]
    slow = split(1, before=[ev.Parts(compile=3000)], loop=2000)
    evidence = explain(made(*earlier, ev.Delayed(2, "compile", 10, X), *slow)).json["evidence"]
    assert [sentence[:20] for sentence in evidence] == [
        "The log does not say",
        "No stall of the even",
    ]


def test_the_evidence_is_of_the_main_cause_even_if_the_very_slowest_have_another(explain):
    compiled = [e for n in range(1, 7) for e in split(n, compile=9000)]
    queued = split(*range(10, 3000), queued=8000)
    said = explain(made(*compiled, *queued)).json
    assert (said["cause"], said["count"], said["example"]["id"]) == ("queue", 30, 10)
    assert [request["cause"] for request in said["slowest"]] == ["compile"] * 5


def test_a_slow_engine_does_not_hide_the_outliers_of_a_fast_one(explain):
    slow = [ev.EngineOpened(2, "large"), *split(2, gpu=900_000, engine=2)]
    result = explain(made(*slow, *usual(), *split(1, gpu=200, late=9000)))
    causes = {name: group["cause"] for name, group in result.json["engines"].items()}
    assert (result.json["cause"], causes) == ("gpu", {"large": "gpu", "net": "loop"})
    assert "net: The slowest of 31 answered requests took 9.20 ms" in result.words


@pytest.mark.parametrize(
    ("ending", "summary"),
    [
        (
            ev.Dropped(1, 7, "expired", rows=1, parts_us=ev.Parts(queue=10, compile=90)),
            "Request 7 expired after 100 µs. The main cause is compile",
        ),
        (
            ev.Dropped(1, 7, "cancelled", rows=1, parts_us=ev.Parts(gpu=90)),
            "Request 7 was cancelled after 90 µs. The main cause is gpu",
        ),
        (
            split(7, copy=90, status=ev.Status.RUNTIME_ERROR, diagnostic="no")[0],
            "Request 7 failed after 90 µs. The main cause is copy",
        ),
        (ev.Dropped(1, 7, "overloaded"), "Request 7 was refused as overloaded."),
    ],
)
def test_a_request_with_no_answer_is_pointed_out_and_explained_by_its_id(explain, ending, summary):
    everything = explain(made(ending))
    assert "No answered request was timed" in everything.words
    assert "try --request with 7" in everything.words
    assert set(everything.json["causes"].values()) == {None}
    result = explain(made(*usual(), ending), options=["--request", 7])
    assert result.words.startswith(summary)
    assert result.json["remedy"]


def test_each_run_that_has_the_id_is_shown_and_one_can_be_chosen(explain):
    runs = [made(*split(1, **{cause: us}), run=cause) for cause, us in [("gpu", 9), ("copy", 5)]]
    both = explain(*runs, options=["--request", 1])
    assert [match["run"] for match in both.json["slowest"]] == ["gpu", "copy"]
    assert "2 runs have a request 1. Choose one with --run." in both.words
    for options in (["--run", "copy"], ["--last"], ["--last", "--request", 1]):
        said = explain(*runs, options=options).json
        assert (said["cause"], said["runs"], said["unknown"]) == ("copy", ["copy"], [])


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        ([], [], "no request ends in this log"),
        (split(1, gpu=9), ["--request", 2], "no request with the id 2 ends in this log"),
        (split(1, gpu=9), ["--run", "b"], "the log has no run b"),
        (split(1, gpu=9), ["--run", "a", "--last"], "not both"),
    ],
)
def test_what_is_not_in_the_log_is_an_error(cli, log, body, options, words):
    result = cli("explain", save(log, made(*body)), *options)
    assert (result.code, result.out, words in result.err) == (2, "", True)


def test_a_log_of_format_1_has_only_the_queue_and_undivided_time(cli):
    said = trt_async.explain(FORMAT_1)
    assert said.causes == {"queue": 0.202488, **dict.fromkeys(CAUSES[1:])}
    assert (said.undivided, said.timed, said.slowest[0].priority) == (0.002819, 15, None)
    result = cli("explain", FORMAT_1, "--request", 10)
    assert "The main cause cannot be told" in result.words
    assert "on a lane, undivided 202.72 ms 100%" in result.words
    assert "The log is in format 1" in result.words


def test_in_format_1_a_request_is_explained_by_its_last_listing():
    ends = {n: trt_async.explain(FORMAT_1, request=n).slowest[0] for n in (7, 8, 11)}
    assert [(end.outcome, end.seconds) for end in ends.values()] == [
        ("answered", 0.009622),
        ("failed", 0.010524),
        ("cancelled", None),
    ]


@pytest.mark.parametrize(
    ("run", "queue", "words"),
    [
        (made(inferred(900, 10)), 1e-5, "does not give the parts of every execution"),
        (made(inferred(900), mode="watch"), None, "only the length of each call"),
    ],
)
def test_time_that_was_not_split_is_given_to_no_cause(explain, run, queue, words):
    result = explain(run)
    assert result.json["causes"] == {"queue": queue, **dict.fromkeys(CAUSES[1:])}
    assert (result.json["cause"], result.json["undivided"]) == (None, 0.0009)
    assert (result.json["evidence"], result.json["remedy"]) == ([], "")
    assert words in result.words


def test_lists_of_unequal_length_are_left_out_and_named(explain):
    [execution] = split(2, 3, gpu=9000)
    body = [*split(4, gpu=50), *split(1, gpu=90), ev.Resumed(1, (1,), (7, 8))]
    body.append(replace(execution, queued_us=(1,)))
    result = explain(made(*body))
    assert result.json["threshold"] == 5e-5
    assert "the times in 2 executions are left out" in result.words


def test_a_clock_that_steps_changes_no_figure(explain):
    run = made(*usual(), *PLANTED["loop"][0])
    stepped = [replace(e, timestamp=EPOCH * (e.seq % 3)) for e in run]
    assert explain(stepped).json["causes"] == explain(run).json["causes"]


def test_the_users_text_stays_text(explain):
    text = "[red]\x1b[2J"
    result = explain(made(*split(1, gpu=9, shapes={text: (1,)}, context=({"k": text},)), name=text))
    assert "\x1b" not in result.out
    assert result.words.count(r"[red]\x1b[2J") == 4
    assert result.json["slowest"][0]["context"] == {"k": text}


def test_it_reads_whatever_check_reads(cli, log, monkeypatch):
    run = made(*usual(), *PLANTED["loop"][0])
    expected = cli("explain", save(log, run), "--json").out
    # The files part between the execution and its caller's resuming.
    log.write_bytes(b"\xef\xbb\xbf" + encode(run[36:]) + b"a stranger\n" + encode(run[36:]))
    (older := log.with_suffix(".1.gz")).write_bytes(gzip.compress(encode(run[:36])))
    assert cli("explain", log, older, "--json").out == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(encode(run)))))
    assert cli("explain", "-", "--json").out == expected


def test_a_torn_file_that_starts_at_a_checkpoint_is_explained_as_far_as_it_goes(log):
    run = made(*usual(), *PLANTED["loop"][0], ended=False)
    checkpoint = ev.Checkpoint(tuple(run[:5]), run="a", seq=20)
    log.write_bytes(encode([checkpoint, *run[20:]])[:-9])
    said = trt_async.explain(log)
    assert (said.cause, said.slowest[0].engine, said.timed) == ("loop", "net", 16)
    for words in ["the run has not ended", "from the checkpoint at event 20", "is damaged"]:
        assert words in " ".join(said.unknown)
