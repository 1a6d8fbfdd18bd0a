"""Every command reads the whole of a rotated run, or knows what it lacks."""

import gzip
import json

import pytest
from msgspec.structs import replace

import trt_async
from tests.logs.samples import EPOCH, inferred, made, released, save
from trt_async import events as ev
from trt_async.gates import Requests
from trt_async.gates.checkpoints import CheckpointBuilder
from trt_async.gates.judges import RunJudge

ANSWERS = [inferred(100, 10)] * 10
FAILURES = [inferred(100, 10, status=ev.Status.RUNTIME_ERROR)] * 20
CONVERTED = ev.Converted(1, "fp16", "y", 1.0, 0.04, level="warning")


def cut(events, every=8):
    """A run's events, as the files that rotation would make of them."""
    builder, judge, files = CheckpointBuilder(), RunJudge(), [[]]

    def write(event):
        event = replace(event, run=like.run, timestamp=like.timestamp, seq=judge.seq + 1)
        judge.feed([event])
        builder.feed([event])
        files[-1].append(event)

    for number, like in enumerate(events):
        if number and not number % every:
            write(ev.Rotated())
            files.append([])
            write(builder.checkpoint(judge.earlier()))
        write(like)
    return files


def rotate(log, files):
    paths = [*(log.with_name(f"{log.name}.{n}") for n in range(1, len(files))), log]
    return [save(path, events) for path, events in zip(paths, files, strict=True)]


@pytest.fixture
def baseline(tmp_path):
    return save(tmp_path / "baseline.jsonl", made(*ANSWERS, run="baseline"))


def test_every_command_reads_the_earlier_files(cli, log, baseline):
    rotate(log, cut(made(*FAILURES, *ANSWERS)))
    [run] = trt_async.check(log).runs
    assert (run.requests, run.events, run.notes) == (Requests(10, 20), 48, ())
    assert json.loads(cli("check", log, "--follow", "--json").out)["runs"][0]["events"] == 48
    assert "net 10 20 0 0 0" in cli("report", log).words
    assert trt_async.explain(log).timed == 10
    result = cli("diff", baseline, log)
    assert (result.code, "rose from 0% to 66.67%" in result.words) == (1, True)


def test_they_are_found_when_gzipped_and_behind_a_link(log, tmp_path):
    for path in rotate(log, cut(made(*ANSWERS))):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    (link := tmp_path / "link").symlink_to(f"{log}.gz")
    assert [trt_async.check(path).runs[0].events for path in (f"{log}.gz", link)] == [24, 24]


def test_a_run_that_began_in_the_last_file_of_another_is_read_without_it(log):
    *old, shared = cut(made(released(1), *ANSWERS, run="old"))
    start, *new = cut(made(*ANSWERS, run="new", start=EPOCH + 1))
    paths = rotate(log, [*old, shared + start, *new])
    [run] = trt_async.check(log).runs
    assert (run.run, run.verdict, run.events) == ("new", "passed", 24)
    assert [run.verdict for run in trt_async.check(*paths).runs] == ["failed", "passed"]


def test_a_numbered_file_that_is_no_log_is_left_alone(log):
    rotate(log, cut(made(*ANSWERS)))
    log.with_name(f"{log.name}.9").write_text("notes")
    report = trt_async.check(log)
    assert (report.verdict, report.damage, report.runs[0].events) == ("passed", (), 24)


def test_the_files_that_logrotate_numbers_downwards_are_read_too(log):
    events = made(*ANSWERS)
    rotate(log, [events[7:14], events[:7], events[14:]])
    assert trt_async.check(log).verdict == "passed"


@pytest.mark.parametrize("deleted", [slice(0, 1), slice(0, -1), slice(1, 2)])
@pytest.mark.parametrize(("start", "verdict"), [([], "passed"), ([released(7)], "failed")])
def test_deleting_files_changes_neither_the_verdict_nor_the_counts(log, deleted, start, verdict):
    paths = rotate(log, cut(made(*start, CONVERTED, *FAILURES, *ANSWERS)))
    whole = trt_async.check(log)
    for path in paths[deleted]:
        path.unlink()
    report = trt_async.check(log)
    assert (report.verdict, report.requests) == (verdict, Requests(10, 20))
    assert (report.findings, len(report.findings)) == (whole.findings, 1 + len(start))
    assert (whole.runs[0].earlier, report.runs[0].earlier) == (None, "summary")


def test_diff_does_not_pass_a_part_of_a_run(cli, log, baseline):
    first, *_ = rotate(log, cut(made(*[inferred(9000, 10)] * 10)))
    result = cli("diff", baseline, first)
    assert (result.code, "B is partial: its run goes on" in result.words) == (3, True)
    assert cli("diff", baseline, log, "--max-latency", 5).code == 1
    first.unlink()
    for logs, side in ((baseline, log), "B"), ((log, baseline), "A"):
        result = cli("diff", *logs, "--max-latency", 5)
        assert (result.code, f"{side} is partial" in result.words) == (3, True)
    assert any("the log is partial" in doubt for doubt in trt_async.explain(log).unknown)


def test_diff_sees_the_failures_in_files_that_have_been_deleted(cli, log, baseline):
    for path in rotate(log, cut(made(*FAILURES, *ANSWERS)))[:-1]:
        path.unlink()
    assert cli("diff", baseline, log).code == 1
