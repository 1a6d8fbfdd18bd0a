"""Logs for the tests of everything that reads them, and the fixtures that both folders use."""

import sys
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace

import trt_async
from tests import models
from tests.support import settled
from trt_async import events as ev
from trt_async.cli import main
from trt_async.events.latency import CAUSES
from trt_async.events.writer import encode

EPOCH = 1_700_000_000.0


def record(folder, log, requests=30, **options):
    """A real dry-run, one request at a time. Returns the live gates' report."""
    model = models.save(folder, models.DOUBLE, "double.onnx")

    async def run():
        async with trt_async.open_harness(log, backend="dry-run") as harness:
            engine = await harness.load(model, shapes=models.ROWS, **options)
            for seed in range(requests):
                x = models.rows(2, seed)
                assert ((await engine.infer({"x": x}))["y"] == 2 * x).all()
                await settled(engine)
                harness.report()  # Hands the events over, so that a log rotates when it is due.
        return harness.report()

    return anyio.run(run)


def made(*body, run="a", name="net", start=EPOCH, ended=True, **header):
    """A made-up run with one allocator and one engine, an event each millisecond."""
    allocator = ev.Interface.GPU_ASYNC_ALLOCATOR
    opening = [
        ev.RunStarted(**{"backend": "dry-run", "line": ev.Line.V10, **header}),
        ev.OwnerCreated(1, allocator, ev.Line.V10),
        ev.OwnerStepped(1, ev.Step.ATTACH),
        ev.EngineOpened(1, name),
        allocated(1, 1024, phase="load"),
    ]
    closing = [
        released(1),
        ev.EngineClosed(1),
        ev.OwnerStepped(1, ev.Step.DETACH),
        ev.OwnerStepped(1, ev.Step.RELEASE),
        ev.RunEnded(),
    ]
    events = enumerate([*opening, *body, *(closing if ended else ())])
    return [replace(e, run=run, seq=n + 1, timestamp=start + n / 1000) for n, e in events]


def allocated(number, size, phase="infer", engine=1, **more):
    return ev.Allocated(1, number, size, 256, None, engine=engine, phase=phase, **more)


def released(number):
    return ev.Released(1, number, None)


def inferred(run_us, *queued, lane=1, engine=1, **more):
    requests = tuple(range(1, len(queued) + 1))
    return ev.Inferred(engine, lane, "replay", requests, queued, run_us, **more)


def split(*requests, late=None, before=(), engine=1, lane=1, queued=0, shapes=None, **more):
    """The events of an execution whose time is split. Its parts are keywords, in microseconds."""
    parts, size = {cause: more.pop(cause, 0) for cause in CAUSES}, len(requests)
    more = {"rows": (1,) * size, "priorities": (0,) * size, "shapes": shapes or {}, **more}
    more |= {"parts_us": ev.Parts(**parts), "before_us": tuple(before)}
    run_us = sum(parts.values())
    execution = ev.Inferred(engine, lane, "replay", requests, (queued,) * size, run_us, **more)
    return [execution, *([] if late is None else [ev.Resumed(engine, requests, (late,) * size)])]


def stage(model, start, total, wait=0, kind="python", outcome="answered", **more):
    more |= {"wait_us": wait, "instances": 1} if kind == "python" else {}
    return ev.Stage(model, 1, kind, outcome, start_us=start, total_us=total, **more)


def pipeline(*stages, request=1, **more):
    return ev.PipelineEnded(request, stages, **more)


def save(path, *runs):
    path.write_bytes(b"".join(map(encode, runs)))
    return path


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """The bytes of a passed log of 30 requests, with layer times and tactics."""
    folder = tmp_path_factory.mktemp("real")
    record(folder, folder / "run.jsonl", profile=True, algorithms=True)
    return (folder / "run.jsonl").read_bytes()


@pytest.fixture
def cli(monkeypatch, capsys):
    """``trt-async``, in this process for speed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trt-async", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        words = " ".join(out.split())
        return SimpleNamespace(code=exited.value.code or 0, out=out, words=words, err=err)

    return run
