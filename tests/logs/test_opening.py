"""Which files a log may be written to, and what happens if its first line cannot be."""

import codecs
import gzip
import io
import os
import resource
import tarfile
import threading
from functools import partial

import pytest
import structlog

import trt_async
from tests.logs.samples import made, record, save
from tests.support import command, python
from trt_async import InvalidLog, Rotating
from trt_async.events.writer import encode
from trt_async.testing import Scenario

OLD = encode(made())


def tarred(data):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo("run.jsonl")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def rendered(renderer):
    fields = {"timestamp": "2026-01-02 03:04:05", "level": "info", "event": "starting"}
    return renderer(None, "info", fields).encode() + b"\n"


OTHER_FILES = {
    "onnx": b"\x08\x09\x12\x07pytorch",
    "plan": b"ftrt\0\0\0\0",
    "weights": bytes(4096),
    "gzipped log": gzip.compress(OLD, 0),
    "archive of logs": tarred(OLD),
    "report": b'<!doctype html>\n<p>{"event":"trt.run.gap"}</p>\n',
    "trace": b'{"traceEvents":[\n{"name":"trt.run.gap","ph":"i"}\n]}\n',
    "script": b"import trt_async\n",
    "data set": b'{"prompt": "hello"}\n',
}

LOGS = {
    "empty": b"",
    "blank": b"\n\r\n",
    "earlier": OLD,
    "marked": codecs.BOM_UTF8 + OLD,
    "torn in its first line": OLD[:5],
    "zeroed by a power cut": bytes(100) + b"\n" + OLD,
    "behind another program's lines": b"caf\xe9 is starting\n" * 10_000 + OLD,
    "reordered": b'hello\n{"seq": 1, "event": "trt.run.ended", "run": "a"}\n',
    "json": rendered(structlog.processors.JSONRenderer()),
    "console": rendered(structlog.dev.ConsoleRenderer(colors=False)),
    "colours": rendered(structlog.dev.ConsoleRenderer(colors=True)),
    "key-value": rendered(structlog.processors.KeyValueRenderer()),
    "logfmt": rendered(structlog.processors.LogfmtRenderer()),
}


async def open_and_close(log):
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        pass
    return harness.report().runs[0]


@pytest.mark.parametrize("kind", OTHER_FILES)
async def test_a_log_is_never_appended_to_another_kind_of_file(log, kind):
    log.write_bytes(OTHER_FILES[kind])
    for target in (log, Rotating(log, 1)):
        with pytest.raises(InvalidLog, match="is not an uncompressed log"):
            await open_and_close(target)
        with pytest.raises(InvalidLog, match="is not an uncompressed log"):
            Scenario().save(target)
        with pytest.raises(InvalidLog, match="is not an uncompressed log"), trt_async.watch(target):
            pass
    assert (log.read_bytes(), list(log.parent.iterdir())) == (OTHER_FILES[kind], [log])


@pytest.mark.parametrize("kind", LOGS)
async def test_a_log_is_appended_to_an_earlier_one_or_to_the_applications(log, kind):
    log.write_bytes(LOGS[kind])
    live = await open_and_close(log)
    assert log.read_bytes().startswith(LOGS[kind])
    assert live in trt_async.check(log).runs


def test_a_file_that_the_application_is_writing_is_shared_in_any_format(log):
    with log.open("a") as handler:
        print("INFO:root:starting", file=handler, flush=True)
        live = record(log.parent, log, requests=1)
    assert trt_async.check(log) == live


def test_a_device_takes_a_log_and_is_never_rotated(log):
    log.symlink_to(os.devnull)
    assert record(log.parent, log, requests=1).verdict == "passed"
    fifo = log.with_name("fifo")
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        live = record(log.parent, Rotating(fifo, 1), requests=1)
        (copy := log.with_name("copy")).write_bytes(pipe.read())
    assert trt_async.check(copy) == live
    assert list(log.parent.glob("*fifo*")) == [fifo]


REDIRECTED = """
import os, sys, trt_async
from pathlib import Path
from tests.logs.samples import record
os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
print("hello", flush=True)
record(Path(sys.argv[1]).parent, trt_async.Rotating("/dev/fd/1", 1), requests=5)
"""


def test_standard_output_takes_a_log_and_is_never_rotated(log):
    assert python("-c", REDIRECTED, log).stderr == ""
    assert trt_async.check(log).runs[0].inferences == 5
    assert list(log.parent.glob("*run*")) == [log]


@pytest.mark.parametrize("target", [str, partial(Rotating, max_bytes=1 << 20)])
async def test_opening_fails_with_the_first_write_and_holds_nothing(log, monkeypatch, target):
    def held():
        ours = {thread for thread in threading.enumerate() if thread.name.startswith("trt-async")}
        return ours, set(os.listdir("/dev/fd"))

    def full(descriptor, data, write=os.write):
        if os.path.samestat(os.fstat(descriptor), log.stat()):
            raise OSError(28, "No space left on device")
        return write(descriptor, data)

    await open_and_close(target(log))
    (threads, descriptors), old = held(), log.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        with pytest.raises(InvalidLog, match="No space left") as kept:
            await open_and_close(target(log))
        with pytest.raises(InvalidLog, match="No space left"), trt_async.watch(target(log)):
            pass
    assert held()[0] <= threads
    assert held()[1] <= descriptors
    assert (kept.value.__cause__.errno, log.read_bytes()) == (28, old)
    assert await open_and_close(target(log)) == trt_async.check(log).runs[1]


def test_a_command_does_not_run_behind_an_older_pass(double, log):
    size = save(log, made()).stat().st_size
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
    run = ["run", "--log", log, double, "--backend=dry-run", "--shapes=x:2x4"]
    for arguments in (run, ["watch", "--log", log, "--", "-c", "print('ran')"]):
        result = command(*arguments, preexec_fn=limit)
        assert (result.returncode, result.stdout) == (2, "")
        assert "File too large" in result.stderr
