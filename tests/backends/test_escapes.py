"""An exception that gets past an owner fails its gate, on each backend and in each binding."""

import functools
import json
import os
from pathlib import Path

import pytest

import trt_async
from tests.backends.test_bindings import BINDINGS
from tests.gates.stories import explode
from tests.models import ROWS, rows
from tests.support import python
from trt_async import owners
from trt_async.events import CallbackFailed


def failed(log):
    return {f"{f.gate}/{f.check}" for f in trt_async.check(log).findings if f.verdict == "failed"}


@pytest.mark.both_loops
async def test_an_exception_from_notify_shape_fails_the_request_and_the_gate(
    backend, double, log, monkeypatch
):
    async with trt_async.open_harness(log, backend=backend) as harness:
        engine = await harness.load(double, ROWS, graphs=0)
        with monkeypatch.context() as patch:
            patch.setattr(owners.OutputOwner, "notify_shape", explode)
            with pytest.raises(trt_async.CallbackError, match="RuntimeError: boom"):
                await engine.infer({"x": rows(3)})
        assert ((await engine.infer({"x": rows(3)}))["y"] == 2 * rows(3)).all()
    assert failed(log) == {"output/no-throw", "output/shape-notified"}


@pytest.mark.parametrize(
    ("kind", "method", "checks"),
    [
        (owners.AllocatorOwner, "allocate", {"ledger/no-throw"}),
        (owners.AllocatorOwner, "deallocate", {"ledger/no-throw", "ledger/leak"}),
        (owners.OutputOwner, "reallocate_output", {"output/no-throw"}),
        (owners.OutputOwner, "notify_shape", {"output/no-throw", "output/shape-notified"}),
        (owners.DebugOwner, "process_debug_tensor", {"debug/no-throw-callbacks"}),
        (owners.ProfilerOwner, "report_layer_time", {"lifecycle/no-throw"}),
        (owners.ProgressOwner, "phase_start", {"lifecycle/no-throw"}),
        (owners.ProgressOwner, "step_complete", {"lifecycle/no-throw"}),
        (owners.ProgressOwner, "phase_finish", {"lifecycle/no-throw"}),
    ],
)
async def test_the_dry_run_reports_an_exception_from_each_callback(
    kind, method, checks, double, log, monkeypatch
):
    async def use():
        async with trt_async.open_harness(log, backend="dry-run") as harness:
            engine = await harness.load(double, ROWS, debug=True, profile=True)
            await engine.infer({"x": rows(3)})

    monkeypatch.setattr(kind, method, explode)
    with pytest.raises(trt_async.CallbackError, match="RuntimeError: boom"):
        await use()
    assert failed(log) == checks
    failures = [event for event in trt_async.read(log) if isinstance(event, CallbackFailed)]
    assert {(event.callback, event.escaped) for event in failures} == {(method, True)}


async def test_a_listener_that_lacks_its_method_fails_the_callback_table(double, log, monkeypatch):
    async def use():
        async with trt_async.open_harness(log, backend="dry-run") as harness:
            await (await harness.load(double, ROWS, debug=True)).infer({"x": rows(3)})

    monkeypatch.delattr(owners.DebugOwner, "process_debug_tensor")
    with pytest.raises(trt_async.CallbackError, match="process_debug_tensor"):
        await use()
    assert failed(log) == {"debug/callback-table", "debug/no-throw-callbacks"}


@functools.cache
def run_through(build):
    package = "tensorrt_rtx" if build.startswith("rtx") else "tensorrt_lean"
    environment = os.environ | {"PYTHONPATH": str(Path(BINDINGS, build))}
    result = python("-m", "tests.backends.escapes", package, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(params=["10", "11", "rtx-1.5", "rtx-1.6"])
def facts(request):
    if not BINDINGS:
        pytest.skip("needs the builds of TensorRT that nox installs")
    return run_through(request.param)


METHODS = {
    "IGpuAsyncAllocator": ("ledger/no-throw", "allocate_async deallocate_async"),
    "IGpuAllocator": ("ledger/no-throw", "allocate allocate_async deallocate deallocate_async"),
    "IOutputAllocator": (
        "output/no-throw",
        "reallocate_output reallocate_output_async notify_shape",
    ),
    "IDebugListener": ("debug/no-throw-callbacks", "process_debug_tensor"),
    "IProfiler": ("lifecycle/no-throw", "report_layer_time"),
    "IProgressMonitor": ("lifecycle/no-throw", "phase_start step_complete phase_finish"),
    "IAlgorithmSelector": ("algorithms/result-lifetime", "select_algorithms report_algorithms"),
    "IErrorRecorder": (
        "lifecycle/no-throw",
        "report_error get_num_errors get_error_code get_error_desc has_overflowed clear",
    ),
    "ILogger": ("lifecycle/no-throw", "log"),
}


@pytest.mark.parametrize("interface", METHODS)
def test_each_method_of_each_shim_fails_its_gate_with_no_other_callback(facts, interface):
    check, names = METHODS[interface]
    expected = {}
    for name in names.split():
        # C++ passes an IGpuAllocator's asynchronous calls on to its synchronous methods.
        reached = name.removesuffix("_async") if interface == "IGpuAllocator" else name
        escaped = [f"{reached}: RuntimeError"]
        expected[f"{interface}.{name}"] = {"escaped": escaped, "failed": [check]}
    assert {case: facts[case] for case in facts if case.startswith(f"{interface}.")} == expected


@pytest.mark.parametrize(
    ("case", "escaped", "check"),
    [
        ("shared logger", "log: RuntimeError", "lifecycle/no-throw"),
        ("converting log", "log: AttributeError", "lifecycle/no-throw"),
        ("converting report_error", "report_error: AttributeError", "lifecycle/no-throw"),
        (
            "converting process_debug_tensor",
            "process_debug_tensor: AttributeError",
            "debug/no-throw-callbacks",
        ),
        *[
            (f"their {interface}.{name}", f"{name}: RuntimeError", "ledger/no-throw")
            for interface, suffix in [("IGpuAllocator", ""), ("IGpuAsyncAllocator", "_async")]
            for name in (f"allocate{suffix}", f"deallocate{suffix}")
        ],
    ],
)
def test_an_exception_from_outside_an_owner_fails_its_gate(facts, case, escaped, check):
    assert facts[case] == {"escaped": [escaped], "failed": [check]}


def test_a_method_inherited_from_tensorrt_fails_the_callback_table(facts):
    assert facts["inherited"]["failed"] == ["debug/callback-table"]
    assert facts["overridden"]["failed"] == []
