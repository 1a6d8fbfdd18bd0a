"""Run by test_escapes.py, once for each build of TensorRT: raises from every shim's methods."""

import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

from tests.gates.stories import explode
from trt_async import owners
from trt_async.backends.nvidia.library import library_of
from trt_async.backends.nvidia.shims import _new_capsule
from trt_async.backends.plug import Plug, attached, overrides
from trt_async.events import CallbackFailed, Interface, Line, RunEnded
from trt_async.gates import judge
from trt_async.owners.memory import SyntheticMemory
from trt_async.owners.transcript import Transcript
from trt_async.watching.allocators import AttributingAllocator, TheirMemory

trt = importlib.import_module(sys.argv[1])
library = library_of(trt)
shims, memory = library.shims, SyntheticMemory()
if not hasattr(trt, "IAlgorithmSelector"):  # Only the full package of line 10 has one.
    trt.IAlgorithmSelector = type("IAlgorithmSelector", (), {})
ADDRESS = _new_capsule(512, None, None)
TENSOR = (trt.TensorLocation.HOST, trt.DataType.FLOAT, trt.Dims([0]), "x", 0)
ERROR = trt.ILogger.Severity.ERROR

OWNERS = {
    "IGpuAsyncAllocator": lambda journal: owners.AllocatorOwner(journal, memory),
    "IGpuAllocator": lambda journal: owners.AllocatorOwner(journal, memory),
    "IOutputAllocator": lambda journal: owners.OutputOwner(SimpleNamespace(journal=journal), {}),
    "IDebugListener": lambda journal: owners.DebugOwner(journal, memory),
    "IProfiler": owners.ProfilerOwner,
    "IProgressMonitor": owners.ProgressOwner,
    "IAlgorithmSelector": owners.SelectorOwner,
    "IErrorRecorder": owners.ErrorOwner,
    "ILogger": owners.LoggerOwner,
}

# For each override: what it uses of its owner, and the arguments of the base class's method.
CALLS = {
    "allocate": ("allocate", 8, 8, 0),
    "allocate_async": ("allocate", 8, 8, 0, 0),
    "deallocate": ("deallocate", ADDRESS),
    "deallocate_async": ("deallocate", ADDRESS, 0),
    "reallocate_output": ("reallocate_output", "y", 0, 8, 8),
    "reallocate_output_async": ("reallocate_output", "y", 0, 8, 8, 0),
    "notify_shape": ("notify_shape", "y", (1,)),
    "process_debug_tensor": ("process_debug_tensor", 512, *TENSOR),
    "report_layer_time": ("report_layer_time", "conv", 1.0),
    "phase_start": ("phase_start", "build", "", 1),
    "step_complete": ("step_complete", "build", 0),
    "phase_finish": ("phase_finish", "build"),
    "select_algorithms": ("select_algorithms", None, []),
    "report_algorithms": ("report_algorithms", [], []),
    "report_error": ("report_error", trt.ErrorCodeTRT.INVALID_STATE, "bad"),
    "get_num_errors": ("errors",),
    "get_error_code": ("errors", 0),
    "get_error_desc": ("errors", 0),
    "has_overflowed": ("errors",),
    "clear": ("errors",),
    "log": ("log", ERROR, "bad"),
}


# The bindings have no way into C++ for these: the base class's method is missing, or does nothing.
NO_WAY_IN = ("IOutputAllocator", "IDebugListener", "IAlgorithmSelector")


def call(shim, interface, name, *arguments):
    """Through C++ where that can be done, and otherwise as the bindings would call the override."""
    if interface not in NO_WAY_IN:
        if interface == "IGpuAllocator" and not name.endswith("_async"):
            # RTX has only this way in, which C++ passes on to the synchronous method.
            name, arguments = f"{name}_async", (*arguments, 0)
        return getattr(getattr(trt, interface), name.replace("get_num", "num"))(shim, *arguments)
    try:
        return getattr(shim, name)(*arguments)
    except Exception:
        return None


def outcome(journal):
    journal.emit(RunEnded())
    escapes = [e for e in journal.events if isinstance(e, CallbackFailed) and e.escaped]
    findings = judge(journal.events).findings
    return {
        "escaped": [f"{e.callback}: {e.diagnostic.split(':')[0]}" for e in escapes],
        "failed": sorted({f"{f.gate}/{f.check}" for f in findings if f.verdict == "failed"}),
    }


def from_owner(interface, name, shim=None):
    journal = Transcript(Line.V10)
    owner = OWNERS[interface](journal)
    owner.attach(shim and library.logger_socket(owner))
    shim = shim or shims.of(owner, Interface(interface))
    used, *arguments = CALLS[name]
    with mock.patch.object(type(owner), used, property(explode) if used == "errors" else explode):
        call(shim, interface, name, *arguments)
    owner.close()
    return outcome(journal)


def from_conversion(interface, name):
    """No binding would pass such arguments, so these calls skip C++."""
    journal = Transcript(Line.V10)
    owner = OWNERS[interface](journal)
    owner.attach()
    try:
        getattr(shims.of(owner, Interface(interface)), name)(*[None] * (len(CALLS[name]) - 1))
    except AttributeError:
        owner.close()
    return outcome(journal)


def from_the_programs_allocator(interface, name):
    suffix = "_async" if interface == "IGpuAsyncAllocator" else ""
    methods = {f"allocate{suffix}": lambda *_: 512, f"deallocate{suffix}": lambda *_: True}
    theirs = type("Theirs", (getattr(trt, interface),), methods | {name: explode})()
    journal = Transcript(Line.V10)
    owner = AttributingAllocator(journal, TheirMemory(theirs, shims), settle=False)
    owner.attach()
    shim = shims.of(owner, Interface(interface))
    shims.deallocate(shim, shims.allocate(shim, 8, 8, 0), 0)
    owner.raise_pending()  # Nothing of the program's is kept.
    owner.close()
    return outcome(journal)


def listener_in_place(**methods):
    """TensorRT is given a sound shim, and then says that this object is in place."""
    journal = Transcript(Line.V10)
    owner = owners.DebugOwner(journal, memory)
    found = type("Listener", (trt.IDebugListener,), {"owner": owner, **methods})()
    with attached(owner, Plug(shims.of(owner), lambda shim: None, lambda: found)):
        pass
    return outcome(journal)


facts = {
    f"{interface}.{name}": from_owner(interface, name)
    for interface, make in OWNERS.items()
    for name in overrides(shims.of(make(Transcript(Line.V10)), Interface(interface)))
    if name != "reallocate"  # A constant, with nothing to raise.
}
facts["shared logger"] = from_owner("ILogger", "log", library.logger)
for interface, name in [
    ("IDebugListener", "process_debug_tensor"),
    ("IErrorRecorder", "report_error"),
    ("ILogger", "log"),
]:
    facts[f"converting {name}"] = from_conversion(interface, name)
for interface, suffix in [("IGpuAllocator", ""), ("IGpuAsyncAllocator", "_async")]:
    for name in (f"allocate{suffix}", f"deallocate{suffix}"):
        facts[f"their {interface}.{name}"] = from_the_programs_allocator(interface, name)
facts["inherited"] = listener_in_place()
facts["overridden"] = listener_in_place(process_debug_tensor=lambda *_: True)
print(json.dumps(facts))
