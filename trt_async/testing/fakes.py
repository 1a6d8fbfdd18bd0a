"""What stands in for TensorRT and the GPU in a scenario."""

from types import SimpleNamespace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.plug import Plug
from trt_async.errors import InvalidInput
from trt_async.owners import Owner
from trt_async.owners.memory import SyntheticMemory

#: How an attach can go wrong: TensorRT says no; it says yes and does nothing; it fails half-way
#: and will not let go; or the object that it is given overrides no callback.
AttachFault = Literal["refused", "ignored", "stuck", "no-methods"]


class FakeMemory(SyntheticMemory):
    """Synthetic addresses, which can be off by ``skew``, and arrays that are "on the device"."""

    def __init__(self) -> None:
        super().__init__()
        self.skew = 0
        self.arrays: dict[int, NDArray[Any]] = {}

    def allocate(self, size: int, alignment: int, stream: int | None) -> int:
        return super().allocate(size, alignment, stream) + self.skew

    def read(self, address: int, size: int, stream: int) -> NDArray[np.uint8]:
        return self.arrays[address].reshape(-1).view(np.uint8)[:size].copy()


class FakeContext:
    """Has room for one owner of each interface, as an execution context does."""

    def __init__(self, number: int) -> None:
        self.id = number
        self._shims: dict[str, object] = {}

    def socket(self, owner: Owner, fault: AttachFault | None) -> Plug:
        if fault not in (None, *get_args(AttachFault)):
            raise InvalidInput(f"fault is one of {', '.join(get_args(AttachFault))}, got {fault!r}")

        def put(shim: object) -> bool:
            if fault == "stuck":
                self._shims.setdefault(owner.interface, shim)
            elif fault not in ("refused", "ignored"):
                self._shims[owner.interface] = shim
            return fault not in ("refused", "stuck")

        shim = SimpleNamespace(owner=owner) if fault == "no-methods" else owner
        return Plug(shim, put, lambda: self._shims.get(owner.interface))


def algorithm_context(layer: str) -> Any:
    """An ``IAlgorithmContext`` of a layer with one input and one output, each of shape (1, 8)."""
    return SimpleNamespace(
        name=layer, num_inputs=1, num_outputs=1, get_shape=lambda index: [(1, 8)] * 3
    )


def algorithm(tactic: int, ms: float, without: str | None) -> Any:
    """An ``IAlgorithm`` for that layer, which may be ``without`` one of its parts."""
    if without not in (None, "timing", "io", "variant"):
        raise InvalidInput(f"without is one of timing, io, variant, got {without!r}")
    dtype = SimpleNamespace(name="FLOAT")
    io = SimpleNamespace(dtype=dtype, strides=(8, 1), vectorized_dim=-1, components_per_element=1)
    variant = SimpleNamespace(implementation=1, tactic=tactic)
    return SimpleNamespace(
        timing_msec=None if without == "timing" else ms,
        workspace_size=0,
        algorithm_variant=None if without == "variant" else variant,
        get_algorithm_io_info=lambda index: None if without == "io" else io,
    )
