"""An output that stays on the GPU."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.owners.allocator import Block
from trt_async.tensors import dlpack

_DEFAULT_STREAMS = (0, 1)  # As DLPack spells CUDA's legacy default stream.


class Keeper(Protocol):
    """Where a ``DeviceArray``'s memory comes from, and goes back to."""

    dlpack_device: tuple[int, int]

    def read(self, block: Block, size: int) -> NDArray[np.uint8]: ...

    def shared(self, block: Block, stream: int) -> None: ...

    def dropped(self, block: Block, purpose: Any, consumers: tuple[int, ...]) -> None:
        """Called by a finalizer, so it may only put the block in a queue."""


class DeviceArray:
    """An output on the GPU. It is complete when it is returned, and outlives the harness.

    ``torch.from_dlpack`` and ``cupy.from_dlpack`` share its memory, and ``infer`` copies it on the
    device. The memory is freed once the last of those references is gone, and the work on the
    streams that imported it has finished.
    """

    __slots__ = (
        "__weakref__",
        "_base",
        "_block",
        "_consumers",
        "_keeper",
        "_purpose",
        "dtype",
        "shape",
    )

    def __init__(
        self,
        keeper: Keeper,
        block: Block,
        purpose: object,
        dtype: np.dtype[Any],
        shape: Shape,
        base: "DeviceArray | None" = None,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self._base = base  # The array that this is a view of, and that gives the memory back.
        self._keeper = keeper
        self._block = block
        self._purpose = purpose
        self._consumers: set[int] = set()  # The streams on which other libraries have imported it.

    def __del__(self) -> None:
        if self._base is None:
            self._keeper.dropped(self._block, self._purpose, tuple(self._consumers))

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)}, allocation {self._block.id}>"

    def __copy__(self) -> "DeviceArray":
        return self  # A second object would give the same memory back twice.

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be pickled or deep-copied; use its numpy() instead")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshape(self, shape: Shape) -> "DeviceArray":
        """The same memory with another shape, in which no axis may be -1."""
        if min(shape, default=0) < 0 or math.prod(shape) != math.prod(self.shape):
            raise InvalidInput(f"cannot reshape {list(self.shape)} to {list(shape)}")
        view = DeviceArray(self._keeper, self._block, self._purpose, self.dtype, tuple(shape), self)
        view._consumers = self._consumers
        return view

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. This blocks."""
        data = self._keeper.read(self._block, self._borrow().nbytes)
        return data.view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray is on the GPU, so NumPy can only have a copy of it")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._keeper.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self._keeper.dlpack_device
        if copy or dl_device not in (None, device):
            raise BufferError("a DeviceArray is only shared in place; for a copy, use numpy()")
        consumer = 0 if stream is None or stream in _DEFAULT_STREAMS else stream
        self._consumers.add(consumer)
        self._keeper.shared(self._block, consumer)
        return dlpack.lend(self._borrow(), device)

    def _borrow(self) -> dlpack.Borrowed:
        block = self._block
        return dlpack.Borrowed(
            self.dtype, self.shape, None, block.address, self, block.id, tuple(self._consumers)
        )
