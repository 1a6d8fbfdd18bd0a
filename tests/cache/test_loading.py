"""Loads that use the cache: when they hit, and that they are never stale."""

import os
import subprocess
import sys
import threading

import anyio
import numpy as np
import onnx
import pytest

import trt_async
from tests.models import DOUBLE, ROWS, rows, save
from tests.support import logged, until
from trt_async.cache.store import Store
from trt_async.checks import trials
from trt_async.events import BuildProgressed, CacheUsed, Converted

SCALE = "scale (float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }"


def outcomes(harness, log, what="checks"):
    return [event.outcome for event in logged(harness, log, CacheUsed) if event.what == what]


@pytest.fixture
def external(tmp_path):
    path = save(tmp_path, SCALE, w=np.eye(4, dtype="f"))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    return path


def change_one_byte(path):
    """The first weight becomes 4, and the file keeps its size and date."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(3)
        file.write(b"\x40")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


async def test_one_changed_byte_of_the_external_weights_misses(harness, external, log, backend):
    async def first_output():
        async with await harness.load(external, max_batch=2) as engine:
            return (await engine.infer({"x": np.ones((1, 4), "f")}))["y"][0, 0]

    answers = [await first_output(), await first_output()]
    change_one_byte(external.with_name("w"))
    assert [*answers, await first_output()] == [1, 1, 4]
    assert outcomes(harness, log) == ["miss", "hit", "miss"]
    if backend == "tensorrt":
        assert outcomes(harness, log, "plan") == ["miss", "hit", "miss"]
        assert "hit" in outcomes(harness, log, "kernels")
        assert {e.engine for e in logged(harness, log, BuildProgressed)} == {1, 3}


async def test_a_copy_under_another_name_hits_and_skips_the_checks(
    dry, double, tmp_path, log, monkeypatch
):
    lengths = trt_async.LengthBuckets(1, [8], {"x": -np.inf})
    options = {"max_batch": 4, "lengths": lengths, "axes": {"t": (1, 4, 8)}}
    text = "m (float[n, t] x) => (float[n, t] y) { y = Relu(x) }"
    await dry.load(save(tmp_path, text), **options)
    monkeypatch.delattr(trials, "_check")
    engine = await dry.load(save(tmp_path, text, "copy.onnx"), **options)
    assert (await engine.infer({"x": np.ones((1, 3), "f")}))["y"].tolist() == [[1, 1, 1]]
    assert outcomes(dry, log) == ["miss", "hit"]


async def test_every_option_that_could_change_the_result_is_in_the_key(dry, double, log):
    variants = [
        {},
        {"max_batch": 8},
        {"shapes": ROWS},
        {"axes": {"n": (1, 2, 16)}},
        {"example": {"x": rows(2, 0)}},
        {"example": {"x": rows(2, 1)}},
        {"debug": True},
        {"precision": "fp16"},
        {"precision": "bf16"},
    ]
    for options in variants * 2:
        await (await dry.load(double, **{"max_batch": 4} | options)).aclose()
    assert outcomes(dry, log) == ["miss"] * len(variants) + ["hit"] * len(variants)
    errors = [event.relative_error for event in logged(dry, log, Converted)]
    assert errors[:2] == errors[2:]
    dry._device.backend.machine = ("another GPU",)
    await dry.load(double, max_batch=4)
    assert outcomes(dry, log)[-1] == "miss"


async def test_a_refusal_is_not_kept(dry, tmp_path, cache):
    text = "m (float[n, 4] x) => (float[n, 4] y) { y = CumSum(x, axis) }"
    for _ in range(2):
        with pytest.raises(trt_async.InvalidModel):
            await dry.load(save(tmp_path, text, axis=np.array(0)), max_batch=4)
    assert Store(cache).entries() == []
    await (await dry.load(save(tmp_path, DOUBLE), ROWS)).infer({"x": rows(1)})


async def test_nothing_is_kept_of_a_file_that_changed_during_its_load(
    dry, external, cache, monkeypatch
):
    check = trials._check
    change = lambda: change_one_byte(external.with_name("w"))  # noqa: E731
    monkeypatch.setattr(trials, "_check", lambda *given: (check(*given), change())[0])
    await dry.load(external, max_batch=4)
    assert Store(cache).entries() == []


async def test_damaged_entries_are_made_again(harness, double, log, cache):
    for turn in range(3):
        async with await harness.load(double, max_batch=2) as engine:
            np.testing.assert_array_equal((await engine.infer({"x": rows(1)}))["y"], 2 * rows(1))
        for path in cache.glob("entries/*") if turn == 0 else ():
            path.write_bytes(path.read_bytes()[:-5])
    assert outcomes(harness, log) == ["miss", "damaged", "hit"]


async def test_a_folder_that_cannot_be_written_costs_only_time(double, log):
    async with trt_async.open_harness(log, backend="dry-run", cache=double / "cache") as harness:
        engine = await harness.load(double, max_batch=4)
        np.testing.assert_array_equal((await engine.infer({"x": rows(1)}))["y"], 2 * rows(1))
        assert outcomes(harness, log) == ["miss", "unwritable"]
    assert harness.report().verdict == "passed"


def test_the_default_is_the_users_folder_and_false_is_none(double, tmp_path, monkeypatch):
    monkeypatch.delenv("TRT_ASYNC_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    for options, kept in (({"cache": False}, 0), ({}, 1)):
        with trt_async.open_blocking(backend="dry-run", **options) as harness:
            harness.load(double, max_batch=4)
        assert len(Store(tmp_path / "home/trt-async").entries()) == kept
    with pytest.raises(trt_async.InvalidType, match="cache is True, False or a folder"):
        trt_async.open_blocking(backend="dry-run", cache=None)


@pytest.mark.both_loops
async def test_a_load_that_waits_for_another_to_build_can_be_cancelled(
    dry, double, log, monkeypatch
):
    check, begun, go_on = trials._check, threading.Event(), threading.Event()
    slowly = lambda *given: (begun.set(), go_on.wait(60), check(*given))[2]  # noqa: E731
    monkeypatch.setattr(trials, "_check", slowly)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(dry.load, double, None, 4)
        await until(begun.is_set)
        with anyio.move_on_after(0.3):
            await dry.load(double, max_batch=4)
        await until(lambda: len(dry._replicas) == 1)
        go_on.set()
    assert outcomes(dry, log) == ["miss"]


TOGETHER = """
import sys, time, numpy as np, trt_async
from trt_async.checks import trials
check = trials._check
trials._check = lambda *given: (time.sleep(0.5), check(*given))[1]  # So that the others arrive.
model, backend, log = sys.argv[1:]
with trt_async.open_blocking(log, backend=backend) as harness:
    print("open", flush=True)
    input()
    print(harness.load(model, max_batch=2).infer({"x": np.ones((1, 4), "f")})["y"].sum())
"""


def test_four_processes_that_start_together_build_and_check_once(double, backend, tmp_path):
    logs = [tmp_path / f"{number}.jsonl" for number in range(4)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    program = [sys.executable, "-c", TOGETHER, double, backend]
    processes = [subprocess.Popen([*program, log], **pipes) for log in logs]
    assert [process.stdout.readline() for process in processes] == ["open\n"] * 4
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate()[0] for process in processes] == ["8.0\n"] * 4
    used = [e for log in logs for e in trt_async.read(log) if isinstance(e, CacheUsed)]
    for what in ["checks"] if backend == "dry-run" else ["checks", "plan"]:
        assert sorted(e.outcome for e in used if e.what == what) == ["hit"] * 3 + ["miss"]


SUSPENDED = """
import os, signal, sys, trt_async
from trt_async.checks import trials
trials._check = lambda *given: os.kill(os.getpid(), signal.SIGSTOP)
with trt_async.open_blocking(backend="dry-run") as harness:
    harness.load(sys.argv[1], max_batch=2)
"""


async def test_a_load_goes_on_without_a_process_that_is_suspended(dry, double, log, monkeypatch):
    monkeypatch.setattr("trt_async.cache.store._PATIENCE", 0)
    with subprocess.Popen([sys.executable, "-c", SUSPENDED, double]) as other:
        try:
            assert os.WIFSTOPPED(os.waitpid(other.pid, os.WUNTRACED)[1])
            assert (await dry.load(double, max_batch=2)).ready
        finally:
            other.kill()
    (warning,) = dry.report().findings
    assert (warning.gate, warning.check, outcomes(dry, log)) == (
        "cache",
        "stalled",
        ["stalled", "miss"],
    )


async def test_a_group_writable_cache_is_not_used_and_the_user_is_told_once(
    dry, double, log, cache
):
    await dry.load(double, max_batch=2)
    for path in (cache, *cache.rglob("*")):  # As Kubernetes does for a pod's fsGroup.
        path.chmod(path.stat().st_mode | 0o060)
    await dry.load(double, max_batch=2)
    assert outcomes(dry, log) == ["miss", "untrusted", "untrusted"]
    (warning,) = dry.report().findings
    assert f"others can write to {cache / 'entries'}" in warning.message
    assert (warning.verdict, "fsGroupChangePolicy" in warning.remedy) == ("passed", True)


def test_a_user_with_no_home_goes_without(double, log, monkeypatch):
    def no_home(*arguments, **options):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("TRT_ASYNC_CACHE")
    monkeypatch.setattr("platformdirs.user_cache_path", no_home)
    with trt_async.open_blocking(log, backend="dry-run") as harness:
        assert harness.load(double, max_batch=4).ready
    assert not any(isinstance(event, CacheUsed) for event in trt_async.read(log))
