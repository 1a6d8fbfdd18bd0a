"""A ``Socket`` made of a setter and, where TensorRT has one, a getter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trt_async.owners import Owner
from trt_async.owners.base import Socket


class Plug:
    """``put`` is called with the shim to install it, and with None to remove it."""

    def __init__(
        self, shim: Any, put: Callable[[Any], object], get: Callable[[], Any] | None = None
    ) -> None:
        self._shim = shim
        self._put = put
        self._get = get
        self.methods: tuple[str, ...] = tuple(getattr(shim, "methods", ()))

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
        owner = getattr(found, "owner", None)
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
