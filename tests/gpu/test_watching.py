import os
import shutil

import pytest

import trt_async
from benchmarks import models
from tests.support import command
from trt_async.backends.nvidia.library import find_library
from trt_async.events import Allocated

pytestmark = pytest.mark.gpu

SCRIPT = """\
import importlib, sys
import numpy as np
from cuda.bindings import driver as cu
trt = importlib.import_module(sys.argv[1])
runtime = trt.Runtime(trt.Logger())
{setup}
engine = runtime.deserialize_cuda_engine(open(sys.argv[2], "rb").read())
x, y = (int(cu.cuMemAlloc(8 * 256 * 4)[1]) for _ in range(2))
context, kept = engine.create_execution_context(), []
for request in range(60):
    {each}
    assert context.execute_v2([x, y])
print("done")
"""

OWN_ALLOCATOR = """\
class Own(trt.IGpuAllocator):
    def allocate(self, size, alignment, flags):
        print("mine")
        return int(cu.cuMemAlloc(size)[1])
    def deallocate(self, address):
        return True
runtime.gpu_allocator = Own()"""


def watch(tmp_path, log, each="pass", setup=""):
    script = tmp_path / "serve.py"
    script.write_text(SCRIPT.format(each=each, setup=setup))
    package = find_library().trt.__name__
    result = command("watch", "--log", log, "--", script, package, models.plan("small"))
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout, trt_async.check(log)


def test_polygraphys_own_command_line_gives_proof_and_no_finding(log):
    polygraphy = pytest.importorskip("polygraphy")
    script = os.path.join(os.path.dirname(polygraphy.__path__[0]), "bin", "polygraphy")
    if not os.path.exists(script):
        script = shutil.which("polygraphy")
    arguments = ["run", models.plan("small"), "--model-type=engine", "--trt", "--iterations=100"]
    result = command("watch", "--log", log, "--", script, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    report = trt_async.check(log)
    assert (report.verdict, report.runtime_proof, report.findings) == ("passed", True, ())
    assert (report.runs[0].inferences, report.runs[0].gates["growth"].verdict) == (100, "passed")


def test_a_context_for_each_request_is_growth_on_its_line(tmp_path, log):
    _, report = watch(tmp_path, log, "kept.append(context := engine.create_execution_context())")
    (finding,) = (finding for finding in report.findings if finding.check == "ledger-growth")
    assert f"{tmp_path}/serve.py:11" in finding.message


def test_cumemalloc_for_each_request_is_unattributed_growth(tmp_path, log):
    _, report = watch(tmp_path, log, "cu.cuMemAlloc(1 << 20)")
    assert [f.check for f in report.findings if f.verdict == "failed"] == ["unattributed-growth"]


def test_another_process_filling_the_gpu_causes_no_finding(tmp_path, log):
    setup = """import subprocess
other = subprocess.Popen([sys.executable, "-uc", '''
import sys, cupy
for line in sys.stdin: print(len(vars().setdefault("kept", []).__iadd__([cupy.empty(1 << 20)])))
'''], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)"""
    each = "other.stdin.write(b'more\\n'); assert int(other.stdout.readline()) == request + 1"
    _, report = watch(tmp_path, log, each, setup)
    assert report.runs[0].gates["growth"].checks["unattributed-growth"] == "passed"
    assert report.verdict == "passed"


def test_the_programs_own_allocator_is_still_used_and_is_recorded(tmp_path, log):
    output, report = watch(tmp_path, log, setup=OWN_ALLOCATOR)
    blocks = [event for event in trt_async.read(log) if isinstance(event, Allocated)]
    assert output.count("mine") == len(blocks) > 0
    assert report.verdict == "passed"
    assert report.runs[0].interfaces["IGpuAllocator"].shown == "proven"
