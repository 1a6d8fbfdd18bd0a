"""A ``Socket`` made of a setter and, where TensorRT has one, a getter."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trt_async.owners import Owner
from trt_async.owners.base import Socket

# The names that the bindings look up, over all interfaces and lines.
_CALLBACKS = (
    *("allocate", "allocate_async", "deallocate", "deallocate_async", "reallocate"),
    *("notify_shape", "reallocate_output", "reallocate_output_async"),
    *("phase_finish", "phase_start", "step_complete"),
    *("report_algorithms", "select_algorithms"),
    *("clear", "get_error_code", "get_error_desc", "get_num_errors", "has_overflowed"),
    *("log", "process_debug_tensor", "report_error", "report_layer_time"),
)


def overrides(target: object) -> tuple[str, ...]:
    """The callbacks that an object implements, by the bindings' own test.

    A method that is only inherited from one of TensorRT's base classes is a built-in function.
    """
    members = {name: getattr(target, name, None) for name in _CALLBACKS}
    return tuple(
        name
        for name, member in members.items()
        if callable(member) and not inspect.isbuiltin(getattr(member, "__func__", member))
    )


class Plug:
    """``put`` is called with the shim to install it, and with None to remove it."""

    def __init__(
        self, shim: Any, put: Callable[[Any], object], get: Callable[[], Any] | None = None
    ) -> None:
        self._shim = shim
        self._put = put
        self._get = get

    @property
    def methods(self) -> tuple[str, ...]:
        return overrides(self._shim if self._get is None else self._get())

    def install(self) -> None:
        if self._put(self._shim) is False:
            raise RuntimeError("TensorRT refused it")

    def remove(self) -> None:
        self._put(None)

    def occupant(self) -> int | None:
        if self._get is None:
            return None
        found = self._get()
        if found is None:
            return 0
        owner = getattr(found, "owner", found)  # With no TensorRT, an owner needs no shim.
        return owner.id if isinstance(owner, Owner) else -1


def for_life(shim: Any, put: Callable[[Any], object]) -> Plug:
    """For a setter that refuses None: the shim stays until its holder is destroyed."""
    return Plug(shim, lambda present: present is None or put(present))


@contextmanager
def attached(owner: Owner, socket: Socket | None = None) -> Iterator[None]:
    """An owner's whole life. It raises for callbacks made on TensorRT's own threads too."""
    try:
        owner.require_attach(socket)
        yield
    finally:
        owner.close()
        owner.raise_pending()
