"""Destroying a context or a plan can take a tenth of a second, and the bindings keep the GIL."""

import ctypes
import platform
import weakref
from typing import Any

from trt_async.backends.nvidia.library import Library
from trt_async.events import Line

#: The builds on which all of this has been tested, on a GPU. Another may be laid out differently.
TESTED = {(Line.RTX, "1.5.0.114"), (Line.RTX, "1.6.1.120")}

_Destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # A call of this type lets go of the GIL.
_DELETING = 1  # The place of the destructor that also frees, in the Itanium C++ ABI's vtable.

_watched: set[weakref.ref[Any]] = set()  # Not finalizers, which cease to run once exit has begun.


def can_take_over(library: Library) -> bool:
    built_as_tested = (platform.machine(), platform.python_implementation()) == (
        "x86_64",
        "CPython",
    )
    return built_as_tested and (library.line, library.version) in TESTED


def destroy_without_gil(wrapper: Any) -> None:
    """Take over from pybind11 the C++ object, whose first virtual method must be its destructor.

    It still dies with its wrapper. pybind11 clears weak references after it has forgotten the
    object's address, and before it lets go of what the object needs, such as its engine.
    """
    # After Python's header come the pointer and the unique_ptr that owns it.
    words = (ctypes.c_void_p * 2).from_address(id(wrapper) + object.__basicsize__)
    address, owner = words
    if not address or owner != address:  # A binding that is laid out otherwise keeps its object.
        return
    destructor = _Destructor(ctypes.POINTER(ctypes.c_void_p).from_address(address)[_DELETING])

    def destroy(reference: weakref.ref[Any]) -> None:
        _watched.remove(reference)
        destructor(address)

    _watched.add(weakref.ref(wrapper, destroy))
    words[1] = None
