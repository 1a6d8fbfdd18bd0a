"""The words that events are written in, and the two tables that give them meaning."""

from enum import StrEnum

MAX_RANK = 8  # The most axes that a tensor of TensorRT can have.


class Line(StrEnum):
    """A family of TensorRT releases that share an API."""

    V8 = "8"
    V10 = "10"
    V11 = "11"
    RTX = "rtx"
    UNKNOWN = "unknown"


class Interface(StrEnum):
    """A callback interface of TensorRT."""

    GPU_ALLOCATOR = "IGpuAllocator"
    GPU_ASYNC_ALLOCATOR = "IGpuAsyncAllocator"
    OUTPUT_ALLOCATOR = "IOutputAllocator"
    DEBUG_LISTENER = "IDebugListener"
    ALGORITHM_SELECTOR = "IAlgorithmSelector"
    LOGGER = "ILogger"
    PROFILER = "IProfiler"
    PROGRESS_MONITOR = "IProgressMonitor"
    ERROR_RECORDER = "IErrorRecorder"


class Status(StrEnum):
    """How an operation ended."""

    OK = "ok"
    INVALID_ARGUMENT = "invalid-argument"
    NOT_FOUND = "not-found"
    NOT_SUPPORTED = "not-supported"
    DEPENDENCY_MISSING = "dependency-missing"
    NOT_READY = "not-ready"
    RUNTIME_ERROR = "runtime-error"
    INVALID_STATE = "invalid-state"
    OUT_OF_MEMORY = "out-of-memory"


class State(StrEnum):
    """Where an owner is in its life."""

    CREATED = "created"
    ATTACHED = "attached"
    DETACHED = "detached"
    RELEASED = "released"


class Step(StrEnum):
    """What moves an owner from one state to the next."""

    ATTACH = "attach"
    DETACH = "detach"
    RELEASE = "release"


_SINCE_10 = frozenset({Line.V10, Line.V11, Line.RTX})
_ALL = _SINCE_10 | {Line.V8}

#: The lines that have each interface. Nothing is assumed of an unknown line.
CAPABILITIES: dict[Interface, frozenset[Line]] = {
    Interface.GPU_ALLOCATOR: _ALL,
    Interface.GPU_ASYNC_ALLOCATOR: _SINCE_10,
    Interface.OUTPUT_ALLOCATOR: _ALL,
    Interface.DEBUG_LISTENER: _SINCE_10,
    Interface.ALGORITHM_SELECTOR: frozenset({Line.V8, Line.V10}),
    Interface.LOGGER: _ALL,
    Interface.PROFILER: _ALL,
    Interface.PROGRESS_MONITOR: _SINCE_10,
    Interface.ERROR_RECORDER: _ALL,
}

#: The life of every owner. A step that has no entry is a fault.
LIFECYCLE: dict[tuple[State, Step], State] = {
    (State.CREATED, Step.ATTACH): State.ATTACHED,
    (State.CREATED, Step.RELEASE): State.RELEASED,
    (State.ATTACHED, Step.DETACH): State.DETACHED,
    (State.DETACHED, Step.ATTACH): State.ATTACHED,
    (State.DETACHED, Step.RELEASE): State.RELEASED,
}


def supports(line: Line, interface: Interface) -> bool:
    return line in CAPABILITIES[interface]
