"""A log among other people's files, forked workers and logrotate."""

import gzip
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

import trt_async
from tests import models
from tests.logs.samples import made, record, save
from tests.support import python
from trt_async import Rotating
from trt_async import events as ev
from trt_async.events.reader import rotated
from trt_async.events.writer import LogWriter, encode

SIZE = 12_000
TOTAL = 3 * SIZE


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def test_rotation_neither_deletes_nor_replaces_files_that_it_did_not_write(log):
    record(log.parent, Rotating(log, SIZE), requests=40)
    piece = rotated(log)[2].read_bytes()
    theirs = {
        "1": b"notes, where a piece used to be",
        "2.gz": b"no gzip file",
        "20": encode(made()),
        "21.gz": gzip.compress(piece),
        "007": piece,
        "20261230": piece * 20,
    }
    for suffix, data in theirs.items():
        log.with_name(f"{log.name}.{suffix}").write_bytes(data)
    record(log.parent, Rotating(log, SIZE, TOTAL), requests=100)
    found = {path.name.removeprefix(f"{log.name}."): path for path in log.parent.glob("*.jsonl.*")}
    assert {suffix: found.pop(suffix).read_bytes() for suffix in theirs} == theirs
    del found[f".{log.name}.lock"]
    assert all(21 < int(number) < 40 for number in found)
    assert SIZE < size_of([log, *found.values()]) <= TOTAL


def test_a_file_that_was_there_before_rotation_began_is_kept(log):
    old = save(log, *(made(run=str(n)) for n in range(50))).read_bytes()
    assert len(old) > TOTAL
    live = record(log.parent, Rotating(log, SIZE, TOTAL), requests=100)
    assert rotated(log)[1].read_bytes().startswith(old)
    assert trt_async.check(log).runs[0].run == live.runs[0].run


def test_the_total_holds_across_restarts_and_for_gzipped_files(log):
    for _ in range(4):
        record(log.parent, Rotating(log, SIZE, TOTAL), requests=25)
        assert size_of(log.parent.glob("run.jsonl*")) <= TOTAL
        for path in log.parent.glob("run.jsonl.*[0-9]"):
            path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 0))
            path.unlink()
    assert min(rotated(log)) > 3


def test_a_link_stays_and_the_file_behind_it_rotates(log):
    (link := log.with_name("link")).symlink_to(log)
    live = record(log.parent, Rotating(link, SIZE), requests=40)
    assert (link.readlink(), rotated(link)) == (log, {})
    assert trt_async.check(*rotated(log).values(), link) == live


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_keep_a_closed_log_locked(log):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        for run in "ab":
            out = LogWriter(Rotating(log, SIZE), pytest.fail)
            assert pool.submit(abs, -1).result() == 1
            with pytest.raises(trt_async.InvalidLog, match="belongs to one process"):
                LogWriter(Rotating(log, SIZE), pytest.fail)
            out.write(made(run=run))
            out.close()
    assert [run.run for run in trt_async.check(log).runs] == ["a", "b"]


ORPHAN = """
import fcntl, os, sys, trt_async
from trt_async.events.logfile import LogFile
log = trt_async.Rotating(sys.argv[1], 1000)
file = LogFile(log)
fcntl.flock(file._file, fcntl.LOCK_EX)  # As if in the middle of a write.
parent_died, alive = os.pipe()
if os.fork():
    os._exit(0)
os.close(alive)
os.read(parent_died, 1)
for path in (sys.argv[1], sys.argv[2]):
    fcntl.flock(open(path), fcntl.LOCK_EX)
print("free")
"""


def test_a_forked_worker_does_not_keep_the_locks_of_a_parent_that_died(log):
    assert python("-c", ORPHAN, log, log.with_name(f".{log.name}.lock")).stdout == "free\n"


def rename_and_create(log, aside):
    log.rename(aside)
    log.touch()


def copy_and_truncate(log, aside):
    shutil.copy(log, aside)
    os.truncate(log, 0)


def copy_and_delete(log, aside):
    shutil.copy(log, aside)
    log.unlink()


async def infer(harness, engine, count):
    for _ in range(count):
        await engine.infer({"x": models.rows(2)})
        harness.report()
        harness._recording._writer._wait()


@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize("move", [os.rename, rename_and_create, copy_and_truncate, copy_and_delete])
async def test_a_log_goes_on_at_its_path_and_loses_nothing(log, double, move, rotates):
    target = Rotating(log, 1 << 20) if rotates else log
    async with trt_async.open_harness(target, backend="dry-run") as harness:
        engine = await harness.load(double, shapes=models.ROWS)
        await infer(harness, engine, 5)
        with harness._recording._bridge.delivering:  # A copy would miss a write that overtook it.
            harness._recording._writer._wait()
            move(log, log.with_name("run.jsonl-yesterday"))
        await infer(harness, engine, 5)
    assert trt_async.check(*log.parent.glob("run.jsonl*")) == harness.report()
    assert isinstance(list(trt_async.read(log))[-1], ev.RunEnded)
    assert isinstance(next(trt_async.read(log)), ev.Checkpoint) == rotates
    assert trt_async.check(log).verdict == ("passed" if rotates else "inconclusive")


@pytest.mark.parametrize("rotates", [False, True])
async def test_a_log_does_not_follow_its_name_to_another_kind_of_file(log, double, rotates):
    target, aside = Rotating(log, 1 << 20) if rotates else log, log.with_name("aside")
    async with trt_async.open_harness(target, backend="dry-run") as harness:
        engine = await harness.load(double, shapes=models.ROWS)
        log.rename(aside)
        os.link(double, log)
        model = double.read_bytes()
        await infer(harness, engine, 10)
    assert (log.read_bytes(), trt_async.check(aside)) == (model, harness.report())
    assert sum(isinstance(event, ev.Checkpoint) for event in trt_async.read(aside)) == rotates
