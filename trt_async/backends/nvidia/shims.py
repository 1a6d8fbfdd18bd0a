"""The thin TensorRT subclasses. Each converts its arguments and calls an owner.

Every override runs inside ``Owner.answer``, conversions included, so that no exception reaches
TensorRT without an event.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_void_p, py_object
from typing import Any

from trt_async.backends.plug import overrides
from trt_async.errors import Unavailable
from trt_async.events import Interface, Level
from trt_async.models.signature import DTYPES
from trt_async.owners import (
    AllocatorOwner,
    DebugOwner,
    ErrorOwner,
    LoggerOwner,
    OutputOwner,
    Owner,
    ProfilerOwner,
    ProgressOwner,
    SelectorOwner,
)
from trt_async.owners.memory import open_capsule

# The bindings pass a void* as a capsule with no name.
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)

_LEVELS: dict[str, Level] = {
    "INTERNAL_ERROR": "error",
    "ERROR": "error",
    "WARNING": "warning",
    "INFO": "info",
}


class Shims:
    """The base classes belong to whichever package is installed, so each class is made late."""

    def __init__(self, trt: Any) -> None:
        self._trt = trt

    def _make(
        self, interface: Interface, owner: Owner | None, **methods: Callable[..., Any]
    ) -> Any:
        """An instance of a TensorRT interface, with these functions as its overrides."""
        base = getattr(self._trt, interface, None)
        if base is None:
            raise Unavailable(f"TensorRT {self._trt.__version__} has no {interface}")
        shim = _subclass(base, tuple(methods))()
        if owner is not None:
            methods = {
                name: functools.partial(owner.answer, name, f) for name, f in methods.items()
            }
        shim.owner, shim.methods = owner, methods
        return shim

    def allocate(self, allocator: Any, size: int, alignment: int, stream: int) -> int:
        """Call any allocator as TensorRT does: through C++, and back into its override."""
        answer = self._trt.IGpuAllocator.allocate_async(
            allocator, size=size, alignment=alignment, flags=0, stream=stream
        )
        return 0 if answer is None else int(open_capsule(answer, None))

    def deallocate(self, allocator: Any, address: int, stream: int) -> bool:
        memory = _new_capsule(address, None, None) if address else None
        return bool(self._trt.IGpuAllocator.deallocate_async(allocator, memory, stream))

    def relay(self, allocator: Any, owner: Owner) -> Any:
        """A double of someone else's allocator, whose exceptions are recorded as ``owner``'s.

        It has the same overrides, so the bindings pick the same one and pass the same arguments.
        """
        methods = {name: _method(allocator, name) for name in overrides(allocator)}
        if not methods:  # It is written in C++.
            return allocator
        is_async = isinstance(allocator, self._trt.IGpuAsyncAllocator)
        interface = Interface.GPU_ASYNC_ALLOCATOR if is_async else Interface.GPU_ALLOCATOR
        return self._make(interface, owner, **methods)

    @functools.cached_property
    def stream_comes_first(self) -> bool:
        """Builds differ on whether ``allocate_async`` gets (stream, flags) or (flags, stream).

        Both are integers, so ask the binding: call it by keyword, and see what arrives.
        """
        arrived: list[int] = []

        def allocate_async(size: int, alignment: int, third: int, fourth: int) -> int:
            arrived.extend([third, fourth])
            return 0

        probe = self._make(Interface.GPU_ASYNC_ALLOCATOR, None, allocate_async=allocate_async)
        self.allocate(probe, size=1, alignment=1, stream=7)
        if sorted(arrived) != [0, 7]:
            raise Unavailable(f"TensorRT {self._trt.__version__} has an unknown allocate_async")
        return arrived[0] == 7

    def of(self, owner: Owner, interface: Interface | None = None) -> Any:
        """The object to give TensorRT, for any owner."""
        makers: dict[Interface, Callable[[Any], Any]] = {
            Interface.GPU_ASYNC_ALLOCATOR: self.async_allocator,
            Interface.GPU_ALLOCATOR: self.sync_allocator,
            Interface.OUTPUT_ALLOCATOR: self.output_allocator,
            Interface.DEBUG_LISTENER: self.debug_listener,
            Interface.PROFILER: self.profiler,
            Interface.PROGRESS_MONITOR: self.progress_monitor,
            Interface.ALGORITHM_SELECTOR: self.algorithm_selector,
            Interface.ERROR_RECORDER: self.error_recorder,
            Interface.LOGGER: self.logger,
        }
        return makers[interface or owner.interface](owner)

    def async_allocator(self, owner: AllocatorOwner) -> Any:
        position = 0 if self.stream_comes_first else 1
        return self._make(
            Interface.GPU_ASYNC_ALLOCATOR,
            owner,
            allocate_async=lambda size, align, *rest: owner.allocate(size, align, rest[position]),
            deallocate_async=lambda address, stream: owner.deallocate(address, stream),
            reallocate=lambda address, alignment, size: 0,  # TensorRT then allocates anew.
        )

    def sync_allocator(self, owner: AllocatorOwner) -> Any:
        def allocate(size: int, alignment: int, *flags_and_stream: int) -> int:
            return owner.allocate(size, alignment)

        def deallocate(address: int, *stream: int) -> bool:
            return owner.deallocate(address)

        return self._make(
            Interface.GPU_ALLOCATOR,
            owner,
            allocate=allocate,
            allocate_async=allocate,
            deallocate=deallocate,
            deallocate_async=deallocate,
            reallocate=lambda address, alignment, size: 0,
        )

    def output_allocator(self, owner: OutputOwner) -> Any:
        return self._make(
            Interface.OUTPUT_ALLOCATOR,
            owner,
            reallocate_output=_method(owner, "reallocate_output"),
            reallocate_output_async=_method(owner, "reallocate_output"),
            notify_shape=_method(owner, "notify_shape"),
        )

    def debug_listener(self, owner: DebugOwner) -> Any:
        def process(address: int, place: Any, kind: Any, shape: Any, name: str, stream: int) -> Any:
            dtype = DTYPES.get(kind.name, kind.name.lower())
            location = place.name.lower()
            return owner.process_debug_tensor(address, location, dtype, tuple(shape), name, stream)

        return self._make(Interface.DEBUG_LISTENER, owner, process_debug_tensor=process)

    def profiler(self, owner: ProfilerOwner) -> Any:
        return self._make(
            Interface.PROFILER, owner, report_layer_time=_method(owner, "report_layer_time")
        )

    def progress_monitor(self, owner: ProgressOwner) -> Any:
        return self._make(
            Interface.PROGRESS_MONITOR,
            owner,
            phase_start=_method(owner, "phase_start"),
            step_complete=_method(owner, "step_complete"),
            phase_finish=_method(owner, "phase_finish"),
        )

    def algorithm_selector(self, owner: SelectorOwner) -> Any:
        return self._make(
            Interface.ALGORITHM_SELECTOR,
            owner,
            select_algorithms=_method(owner, "select_algorithms"),
            report_algorithms=_method(owner, "report_algorithms"),
        )

    def error_recorder(self, owner: ErrorOwner) -> Any:
        return self._make(
            Interface.ERROR_RECORDER,
            owner,
            report_error=lambda code, message: owner.report_error(code.name.lower(), message),
            get_num_errors=lambda: len(owner.errors),
            get_error_code=lambda i: getattr(self._trt.ErrorCodeTRT, owner.errors[i].code.upper()),
            get_error_desc=lambda i: owner.errors[i].message,
            has_overflowed=lambda: len(owner.errors) >= owner.CAPACITY,
            clear=lambda: owner.errors.clear(),
        )

    def logger(self, owner: LoggerOwner) -> Any:
        return self._make(Interface.LOGGER, owner, log=functools.partial(_log, owner))

    def shared_logger(self, listener: Callable[[], LoggerOwner | None]) -> Any:
        """A logger that asks, for each message, which owner it is for."""

        def log(*args: Any) -> None:
            if owner := listener():
                owner.answer("log", _log, owner, *args)

        return self._make(Interface.LOGGER, None, log=log)


def _log(owner: LoggerOwner, severity: Any, message: str) -> None:
    if level := _LEVELS.get(severity.name):
        owner.log(level, message)


def _method(target: object, name: str) -> Callable[..., Any]:
    """Looked up at each call, as the bindings look up an override."""
    return lambda *args: getattr(target, name)(*args)


@functools.cache
def _subclass(base: type, names: tuple[str, ...]) -> type:
    def forward(name: str) -> Callable[..., Any]:
        return lambda self, *args: self.methods[name](*args)

    return type(f"{base.__name__[1:]}Shim", (base,), {name: forward(name) for name in names})
