"""One plain Python class for each of TensorRT's callback interfaces.

An owner answers at once, on the thread that called, and emits an event. It never waits for the
event loop and never raises into TensorRT.
"""

from trt_async.owners.algorithms import SelectorOwner
from trt_async.owners.allocator import AllocationRequest, AllocatorOwner
from trt_async.owners.base import Owner
from trt_async.owners.debug import DebugOwner, Trace
from trt_async.owners.journal import Journal
from trt_async.owners.ledger import ledger_dry_run, ledger_snapshot
from trt_async.owners.memory import Memory
from trt_async.owners.messages import ErrorOwner, LoggerOwner
from trt_async.owners.output import OutputOwner, OutputRequest
from trt_async.owners.timing import ProfilerOwner, ProgressOwner

__all__ = [
    "AllocationRequest",
    "AllocatorOwner",
    "DebugOwner",
    "ErrorOwner",
    "Journal",
    "LoggerOwner",
    "Memory",
    "OutputOwner",
    "OutputRequest",
    "Owner",
    "ProfilerOwner",
    "ProgressOwner",
    "SelectorOwner",
    "Trace",
    "ledger_dry_run",
    "ledger_snapshot",
]
