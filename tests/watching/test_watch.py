import os
import resource
import shutil
from functools import partial
from pathlib import Path

import pytest

import trt_async
from tests.models import rows
from tests.support import command, python
from trt_async.events import Allocated

PROGRAM = """\
import itertools, os, sys
import tensorrt as trt
from inner import load

class Mine(trt.IGpuAsyncAllocator):
    addresses = itertools.count(512, 1 << 20)
    def allocate_async(self, size, alignment, stream, flags):
        return next(self.addresses)
    def deallocate_async(self, address, stream):
        return True

engine, kept = load(Mine()), []
for request in range(60):
    context = engine.create_execution_context()
    context.execute_async_v3(0)
    kept += [context] * ("hoard" in sys.argv)
print(sys.argv[1:], __name__, os.environ["PYTHONPATH"], sys.path[0])
1 / ("raise" not in sys.argv)
sys.exit(4)
"""

INNER = """\
from tensorrt import Runtime
def load(allocator):
    runtime = Runtime()
    runtime.gpu_allocator = allocator
    return runtime.deserialize_cuda_engine(b"plan")
"""


@pytest.fixture
def where(tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    shutil.copy(Path(__file__).with_name("fake_tensorrt.py"), packages / "tensorrt.py")
    (packages / "inner.py").write_text(INNER)
    (tmp_path / "program.py").write_text(PROGRAM)
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}}


@pytest.mark.parametrize(
    "program", [["program.py", "-x", "--log", "a b"], ["-m", "program"], ["program.py", "raise"]]
)
def test_a_program_has_its_own_arguments_output_and_exit_status(where, log, program):
    alone = python(*program, **where)
    watched = command("watch", "--log", log, "--", *program, **where)
    assert alone.returncode in (1, 4)
    for part in ("returncode", "stdout", "stderr"):
        assert getattr(watched, part) == getattr(alone, part)
    (run,) = trt_async.check(log).runs
    assert (run.verdict, run.inferences, run.header.line) == ("passed", 60, "10")


def test_allocations_are_blamed_on_the_users_line_and_not_a_librarys(where, log, tmp_path):
    command("watch", "--log", log, "program.py", **where)
    blocks = [event for event in trt_async.read(log) if isinstance(event, Allocated)]
    script = tmp_path / "program.py"
    assert {(b.phase, b.origin, b.engine) for b in blocks} == {
        ("load", f"{script}:12", 1),
        ("context", f"{script}:14", 1),
    }
    ledger = trt_async.check(log).runs[0].gates["ledger"]
    assert ledger.checks["use-order"] == ledger.checks["leak"] == "not-applicable"
    assert "held by the program" in ledger.notes[0]


def test_hoarded_contexts_are_growth_on_their_line(where, log):
    command("watch", "--log", log, "program.py", "hoard", **where)
    (finding,) = trt_async.check(log).findings
    assert finding.check == "ledger-growth"
    assert "program.py:14" in finding.message


def test_line_8_is_refused(where, log, tmp_path):
    (tmp_path / "site-packages" / "tensorrt.py").write_text("__version__ = '8.6.1'")
    result = command("watch", "--log", log, "program.py", **where)
    assert result.returncode == 2
    assert (
        result.stderr
        == "trt-async watch: TensorRT 8.6.1 is too old: trt_async needs 10.1 or later\n"
    )


def test_a_missing_script_or_folder_is_an_error_before_anything_runs(where, log):
    assert "no script nope.py" in command("watch", "--log", log, "nope.py", **where).stderr
    result = command("watch", "--log", "no/such.jsonl", "program.py", **where)
    assert (result.returncode, result.stdout) == (2, "")


def test_a_program_stops_if_its_runs_first_line_cannot_be_written(where, log):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
    result = command("watch", "--log", log, "program.py", preexec_fn=limit, **where)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == f"trt-async watch: cannot write the log {log}: File too large\n"


def test_a_program_that_never_uses_tensorrt_is_said_to(log):
    result = command("watch", "--log", log, "--", "-c", "print('hello')")
    assert (result.stdout, "never used TensorRT" in result.stderr) == ("hello\n", True)


def test_the_real_classes_are_watched_inside_the_block_only(log):
    trt = pytest.importorskip("tensorrt_rtx")
    original = vars(trt.Runtime)["deserialize_cuda_engine"]
    runtime = trt.Runtime(trt.Logger(trt.Logger.INTERNAL_ERROR))
    with trt_async.watch(log):
        assert runtime.deserialize_cuda_engine(b"no plan" * 20) is None
        with pytest.raises(trt_async.InvalidInput, match="already"), trt_async.watch():
            pass
    assert vars(trt.Runtime)["deserialize_cuda_engine"] is original
    names = [event.event for event in trt_async.read(log)]
    assert (names.count("trt.engine.opened"), names[-1]) == (1, "trt.run.ended")


@pytest.mark.gpu
async def test_a_harness_in_a_watched_program_keeps_its_own_record(double):
    with trt_async.watch() as watcher:
        async with trt_async.open_harness(memory_limit=1 << 20) as harness:
            engine = await harness.load(double, {"x": ((1, 4), (1, 4), (40_000, 4))})
            with pytest.raises(trt_async.OutOfMemory):
                await engine.infer({"x": rows(40_000)})
            await engine.infer({"x": rows(1)})
    assert (watcher.used, harness.report().verdict) == (False, "passed")
