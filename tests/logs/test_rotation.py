import gzip
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import trt_async
from tests import models
from tests.logs.samples import allocated, made, record, save
from trt_async import Rotating
from trt_async import events as ev
from trt_async.analysis.profile import profile_logs
from trt_async.analysis.verdicts import check_as_it_grows
from trt_async.events import writer
from trt_async.events.reader import rotated
from trt_async.events.writer import LogWriter

SIZE = 12_000


def files(log):
    return [*rotated(log).values(), log]


@pytest.fixture(scope="module")
def rotation(tmp_path_factory):
    log = tmp_path_factory.mktemp("rotation") / "run.jsonl"
    live = record(log.parent, Rotating(log, SIZE), requests=200)
    assert len(files(log)) > 10
    return files(log), live


def test_each_file_can_be_judged_alone(rotation):
    paths, _ = rotation
    reports = [trt_async.check(path) for path in paths]
    assert {report.verdict for report in reports[:-1]} == {"passed"}
    assert not reports[-1].findings  # It may have nothing to judge but the end of the run.
    counts = [report.runs[0].inferences for report in reports]
    assert (counts == sorted(counts), counts[0] < counts[5], counts[-1]) == (True, True, 200)
    assert all(isinstance(next(trt_async.read(path)), ev.Checkpoint) for path in paths[1:])
    first, second = reports[1].runs[0].notes
    assert "from the checkpoint" in first
    assert "the run goes on" in second


def test_the_files_together_in_any_order_agree_with_the_live_gates(rotation):
    paths, live = rotation
    for seed in range(3):
        assert trt_async.check(*random.Random(seed).sample(paths, len(paths))) == live
    assert live.verdict == "passed"


def test_files_joined_in_the_wrong_order_never_pass(rotation, log):
    paths, _ = rotation
    log.write_bytes(b"".join(path.read_bytes() for path in [paths[-1], *paths[:-1]]))
    assert trt_async.check(log).verdict == "inconclusive"


def test_a_missing_file_is_a_gap(rotation):
    paths, _ = rotation
    assert trt_async.check(*paths[:3], *paths[4:-1]).verdict == "inconclusive"


def test_a_profile_of_one_file_starts_from_the_memory_that_was_carried_over(rotation):
    paths, live = rotation
    events = list(trt_async.read(paths[5]))
    [profile] = profile_logs([paths[5]])[1].values()
    carried = trt_async.check(*paths[:5]).runs[0].live_bytes
    assert 0 < carried <= live.runs[0].peak_bytes
    assert [(p.time, p.total) for p in profile.memory.points()] == [(0, carried)]
    assert profile.seconds == pytest.approx(events[-1].timestamp - events[0].timestamp, abs=0.05)


def test_the_oldest_files_go_to_keep_the_total_under_its_cap(log):
    record(log.parent, Rotating(log, SIZE, total_bytes=3 * SIZE), requests=200)
    assert SIZE < sum(path.stat().st_size for path in files(log)) <= 3 * SIZE
    assert min(rotated(log)) > 1
    assert trt_async.check(*files(log)).verdict == "passed"


def test_the_cap_holds_after_every_write_even_when_files_run_over(log):
    out = LogWriter(Rotating(log, 1000, total_bytes=4000), pytest.fail)
    for size in random.Random(0).choices(range(1500), k=200):
        if out.full:
            out.rotate()
        out.write([ev.Logged(1, "x" * size)])
        out.flush()
        assert sum(path.stat().st_size for path in files(log)) <= 4000
    out.close()


def test_a_later_run_goes_on_counting_past_files_that_were_gzipped(log):
    record(log.parent, Rotating(log, SIZE), requests=40)
    for path in rotated(log).values():
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    record(log.parent, Rotating(log, SIZE), requests=40)
    report = trt_async.check(*log.parent.glob("run.jsonl*"))
    assert [(run.verdict, run.inferences) for run in report.runs] == [("passed", 40)] * 2


async def test_a_leak_is_found_in_the_last_file_though_it_began_in_the_first(log, double):
    async with trt_async.open_harness(Rotating(log, SIZE), backend="dry-run") as harness:
        engine = await harness.load(double, shapes=models.ROWS)
        harness._recording.journal.emit(allocated(9999, 777, origin="forgotten"))
        for _ in range(60):
            await engine.infer({"x": models.rows(2)})
            harness.report()
    [finding] = harness.report().findings
    assert (finding.check, finding.verdict) == ("leak", "failed")
    assert trt_async.check(*files(log)).findings == (finding,)
    # The log may rotate once more between the engine's closing and the run's end.
    after = [path for path in files(log) if list(trt_async.read(path))[-1].seq >= finding.events[1]]
    assert [path for path in files(log) if trt_async.check(path).findings == (finding,)] == after
    assert after in (files(log)[-1:], files(log)[-2:])
    assert len(files(log)) > 3


def test_a_follower_sees_the_whole_of_a_run_that_rotates(log):
    reports = check_as_it_grows(save(log, made(ended=False)), last=True)
    next(reports)
    with ThreadPoolExecutor() as pool:
        followed = pool.submit(list, reports)
        live = record(log.parent, Rotating(log, SIZE), requests=200)
        assert followed.result(60)[-1] == live


def test_a_checkpoint_larger_than_a_file_does_not_cause_a_rotation_for_each_event(log):
    live = record(log.parent, Rotating(log, 1), requests=100)
    assert 2 < len(files(log)) < 40
    assert trt_async.check(*files(log)) == live


def test_a_checkpoint_too_long_to_read_costs_only_the_verdict_of_its_file_alone(log, monkeypatch):
    monkeypatch.setattr(writer, "MAX_LINE", 1000)
    live = record(log.parent, Rotating(log, SIZE), requests=60)
    assert trt_async.check(files(log)[1]).verdict == "inconclusive"
    assert trt_async.check(log) == live


def test_rotation_goes_on_after_somebody_deletes_the_file(log):
    out = LogWriter(Rotating(log, 1000), pytest.fail)
    log.unlink()
    out.rotate()
    out.write(made())
    out.close()
    assert trt_async.check(log).verdict == "passed"


def test_a_rotating_log_has_one_writer_and_pid_makes_a_name_its_own(log):
    first = LogWriter(Rotating(log, SIZE), pytest.fail)
    with pytest.raises(trt_async.InvalidLog, match="belongs to one process"):
        LogWriter(Rotating(log, SIZE), pytest.fail)
    first.close()
    LogWriter(Rotating(log, SIZE), pytest.fail).close()
    LogWriter(Rotating(log.with_name("{pid}.jsonl"), SIZE), pytest.fail).close()
    assert log.with_name(f"{os.getpid()}.jsonl").exists()


@pytest.mark.parametrize("sizes", [(0,), (-1,), (100, 199), ("1MB",), (100, "1GB")])
def test_sizes_that_make_no_sense_are_refused(log, sizes):
    with pytest.raises(trt_async.Error, match="max_bytes"):
        Rotating(log, *sizes)
