"""Events in, verdicts out. Nothing here does I/O, reads a clock or touches TensorRT."""

from trt_async.gates.algorithms import algorithm_gate, algorithm_surface, missing_parts
from trt_async.gates.allocator import AllocatorState, allocator_state
from trt_async.gates.debug import Prerequisite, debug_gate, prerequisites
from trt_async.gates.judges import judge
from trt_async.gates.listener import DebugSnapshot, debug_snapshot
from trt_async.gates.report import Report, RunReport, Usage
from trt_async.gates.requests import Requests
from trt_async.gates.results import Finding, Result, Verdict

__all__ = [
    "AllocatorState",
    "DebugSnapshot",
    "Finding",
    "Prerequisite",
    "Report",
    "Requests",
    "Result",
    "RunReport",
    "Usage",
    "Verdict",
    "algorithm_gate",
    "algorithm_surface",
    "allocator_state",
    "debug_gate",
    "debug_snapshot",
    "judge",
    "missing_parts",
    "prerequisites",
]
