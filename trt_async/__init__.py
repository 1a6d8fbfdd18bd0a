"""Await TensorRT from asyncio or trio, with its requests, memory and callbacks on record."""

from trt_async.analysis.explainer import explain
from trt_async.analysis.verdicts import check
from trt_async.errors import (
    CallbackError,
    Closed,
    DeviceFault,
    Error,
    Expired,
    InferenceError,
    InvalidInput,
    InvalidLog,
    InvalidModel,
    InvalidType,
    OutOfMemory,
    Overloaded,
    Unavailable,
)
from trt_async.events.reader import read
from trt_async.events.rotation import Rotating
from trt_async.gates import Report, Verdict
from trt_async.models.signature import TensorSpec
from trt_async.runtime.blocking import (
    BlockingEngine,
    BlockingHarness,
    BlockingSequence,
    open_blocking,
)
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness, open_harness
from trt_async.runtime.sequence import Sequence
from trt_async.tensors.device_array import DeviceArray
from trt_async.tensors.padding import LengthBuckets
from trt_async.watching import watch

__all__ = [
    "BlockingEngine",
    "BlockingHarness",
    "BlockingSequence",
    "CallbackError",
    "Closed",
    "DeviceArray",
    "DeviceFault",
    "Engine",
    "Error",
    "Expired",
    "Harness",
    "InferenceError",
    "InvalidInput",
    "InvalidLog",
    "InvalidModel",
    "InvalidType",
    "LengthBuckets",
    "OutOfMemory",
    "Overloaded",
    "Report",
    "Rotating",
    "Sequence",
    "TensorSpec",
    "Unavailable",
    "Verdict",
    "check",
    "explain",
    "open_blocking",
    "open_harness",
    "read",
    "watch",
]
