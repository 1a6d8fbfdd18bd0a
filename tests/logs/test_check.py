import gzip
import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import trt_async
from tests import models
from tests.logs.samples import EPOCH, allocated, inferred, made, save
from tests.support import command
from trt_async import events as ev
from trt_async.analysis.verdicts import check_as_it_grows
from trt_async.events.writer import encode

RUNS = {
    "passed": made(run="good"),
    "failed": made(allocated(2, 4096), run="leaky"),
    "inconclusive": made(run="killed", ended=False),
}


@pytest.mark.parametrize(("verdict", "code"), [("passed", 0), ("failed", 1), ("inconclusive", 3)])
def test_the_exit_code_the_text_and_the_json_agree(cli, log, verdict, code):
    save(log, RUNS[verdict])
    text, as_json = cli("check", log), cli("check", log, "--json")
    assert (text.code, as_json.code) == (code, code)
    assert text.words.endswith(f"Verdict: {verdict}, with no runtime proof")
    report = json.loads(as_json.out)
    assert (report["verdict"], report["runtime_proof"]) == (verdict, False)
    assert [f["check"] for f in report["findings"]] == ["leak"] * (verdict == "failed")


def test_an_unusable_call_or_file_exits_2_with_a_message(cli, log):
    log.touch()
    for arguments, message in [
        ([log], "is empty"),
        ([log, log, "--follow"], "--follow takes one log"),
        (["-", "--follow"], "not standard input"),
        ([log.with_name("missing"), "--follow"], "No such file"),
        ([], "Missing argument"),
    ]:
        result = cli("check", *arguments)
        assert (result.code, result.out) == (2, "")
        assert message in result.err


def test_a_name_cannot_style_the_terminal_or_move_its_cursor(cli, log):
    save(log, made(allocated(2, 64), name="[/bold]\x1b[2J", run="[red]\r"))
    out = cli("check", log).out
    assert "[/bold]\\x1b[2J" in out
    assert "Run [red]\\r" in out


def test_among_many_runs_each_gets_a_line_and_a_failed_one_is_shown_in_full(cli, log):
    killed = [made(run=f"killed-{n}", ended=False) for n in range(30)]
    out = cli("check", save(log, made(allocated(2, 64, origin="x" * 10**6)), *killed)).out
    assert (out.count("Run killed-"), out.count("peak memory")) == (30, 10)
    assert "ledger/leak" in out
    assert len(out) < 100_000


def test_interleaved_runs_are_judged_apart(log):
    save(log, [e for step in itertools.zip_longest(*RUNS.values()) for e in step if e])
    report = trt_async.check(log)
    assert [run.verdict for run in report.runs] == list(RUNS)
    assert report.verdict == "failed"


def test_last_judges_only_the_latest_run(cli, log):
    save(log, RUNS["failed"], RUNS["inconclusive"], RUNS["passed"])
    assert (cli("check", log).code, cli("check", log, "--last").code) == (1, 0)


def test_files_in_any_order_give_one_report(tmp_path):
    paths = [
        save(tmp_path / "x", made(run="first"), made(run="third", start=EPOCH + 20)),
        save(tmp_path / "y", made(allocated(2, 64), run="second", start=EPOCH + 10)),
    ]
    for order in (paths, paths[::-1]):
        assert [run.run for run in trt_async.check(*order).runs] == ["first", "second", "third"]
        assert [run.run for run in trt_async.check(*order, last=True).runs] == ["third"]


def test_a_clock_that_is_set_back_does_not_reorder_the_files_of_a_run(tmp_path):
    early, late = made()[:6], made(start=EPOCH - 3600)[6:]
    report = trt_async.check(save(tmp_path / "late", late), save(tmp_path / "early", early))
    assert report.verdict == "passed"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input_is_read_plain_or_gzipped(real, log, pack):
    log.write_bytes(pack(real))
    with log.open("rb") as file:
        result = command("check", "-", "--json", stdin=file)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["runs"][0]["inferences"] == 30


def test_json_is_utf_8_whatever_the_locale(log):
    save(log, made(run="Zoë"))
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = command("check", log, "--json", env=ascii_only, encoding="utf-8")
    assert json.loads(result.stdout)["runs"][0]["run"] == "Zoë"


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_following_prints_each_change_and_exits_when_the_run_ends(log):
    run = made(ev.DeviceFailed("illegal address"))
    save(log, run[:5])
    arguments = [sys.executable, "-m", "trt_async", "check", log, "--follow", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as follower:
        try:
            for verdict, more in [("passed", run[5:6]), ("failed", run[6:])]:
                assert json.loads(follower.stdout.readline())["verdict"] == verdict
                append(log, encode(more))
            assert json.loads(follower.stdout.readline())["runs"][0]["ended"]
            assert follower.wait(60) == 1
        finally:
            follower.kill()


IDLE = """
import sys, trt_async
with trt_async.open_blocking(sys.argv[1], backend="dry-run", logger=False) as harness:
    harness.load(sys.argv[2])
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_following_waits_for_an_idle_run_and_not_for_a_killed_one(log, killed, monkeypatch):
    pipes, looks = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, itertools.count()
    model = models.save(log.parent, "m (float[4] x) => (float[4] y) { y = Neg(x) }")
    with subprocess.Popen([sys.executable, "-c", IDLE, log, model], **pipes) as program:

        def sleep(seconds):
            if (look := next(looks)) == 5:
                program.kill() if killed else program.stdin.close()
                program.wait()
            assert look < 10

        program.stdout.readline()
        monkeypatch.setattr("trt_async.analysis.follower.time", SimpleNamespace(sleep=sleep))
        report = list(check_as_it_grows(log))[-1]
        assert program.poll() is not None
    assert report == trt_async.check(log)
    assert report.verdict == ("inconclusive" if killed else "passed")
    assert len(list(log.parent.glob(".*.running"))) == killed


def test_following_waits_for_the_rest_of_a_line(log):
    data = encode(made())
    log.write_bytes(data[:-20])
    reports = check_as_it_grows(log)
    assert not next(reports).runs[0].ended
    append(log, data[-20:])
    assert list(reports) == [trt_async.check(log)]


def test_following_reads_the_files_that_came_and_went_between_two_looks(log):
    run = made(*[inferred(5, 1)] * 6)
    save(log.with_suffix(".jsonl.1"), RUNS["failed"])  # From before it began to follow.
    reports = check_as_it_grows(save(log, run[:5]))
    next(reports)
    append(log, encode(run[5:7]))
    for number, part in [(2, run[7:9]), (3, run[9:11]), (4, run[11:])]:
        log.rename(f"{log}.{number}")
        save(log, part)
    [report] = reports
    assert [(r.run, r.verdict, r.inferences) for r in report.runs] == [("a", "passed", 6)]


def test_following_starts_again_on_a_file_that_was_emptied(log):
    run = made()
    reports = check_as_it_grows(save(log, run[:8]))
    next(reports)
    save(log, run[8:])
    assert [report.runs[0].ended for report in reports] == [True]


def test_following_refuses_a_gzipped_file(real, log):
    log.write_bytes(gzip.compress(real))
    with pytest.raises(trt_async.InvalidLog, match="cannot be followed"):
        next(check_as_it_grows(log))
