"""The owner behind ``IOutputAllocator``."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import force_setattr

from trt_async.errors import InferenceError, InvalidInput, OutOfMemory
from trt_async.events import Collected, Expecting, Interface, OutputRequested, Shape, State, Status
from trt_async.events.vocabulary import MAX_RANK
from trt_async.owners.allocator import AllocatorOwner, Block, is_alignment
from trt_async.owners.base import Owner, callback


class OutputRequest(Struct, frozen=True):
    """Copied metadata for one callback. It carries no buffer and no stream handle."""

    kind: Literal["reallocate", "notify"]
    tensor: str
    size: int = 0
    alignment: int = 0
    shape: Shape = ()
    reason: str = ""
    has_memory: bool = False
    has_stream: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "shape", () if self.shape is None else tuple(map(int, self.shape)))
        if self.kind not in ("reallocate", "notify"):
            raise InvalidInput(f"kind is 'reallocate' or 'notify', got {self.kind!r}")
        if not isinstance(self.tensor, str) or not self.tensor.strip():
            raise InvalidInput("an output request needs a tensor name")
        if self.rank > MAX_RANK:
            raise InvalidInput(f"{self.tensor!r} has rank {self.rank}; the most is {MAX_RANK}")
        if self.size < 0:
            raise InvalidInput(f"{self.tensor!r} asks for a negative size, {self.size}")
        if self.kind == "notify" and (self.size or self.alignment):
            raise InvalidInput(f"a shape notification for {self.tensor!r} has no size or alignment")
        if self.kind == "reallocate" and not is_alignment(self.alignment):
            raise InvalidInput(f"{self.tensor!r}: alignment {self.alignment} is not a power of two")

    @classmethod
    def reallocate(
        cls,
        tensor: str,
        size: int,
        alignment: int,
        shape: Iterable[int] | None = None,
        reason: str = "",
    ) -> Self:
        return cls(
            "reallocate", tensor, size, alignment, () if shape is None else tuple(shape), reason
        )

    @property
    def rank(self) -> int:
        return len(self.shape)


class OutputOwner(Owner):
    """Keeps one buffer for each output of one context, and grows it when TensorRT asks.

    Call ``expect`` before an enqueue, ``result`` for each output after it, and ``collect``
    once the buffers have been read.
    """

    interface = Interface.OUTPUT_ALLOCATOR

    def __init__(self, allocator: AllocatorOwner, itemsizes: Mapping[str, int]) -> None:
        super().__init__(allocator.journal)
        self._allocator = allocator
        self._itemsizes = dict(itemsizes)
        self._buffers: dict[str, Block] = {}
        self._shapes: dict[str, Shape] = {}
        self._request = 0
        self._stream: int | None = None

    @property
    def held(self) -> int:
        """The bytes in its buffers, from any thread."""
        return sum(block.size for block in list(self._buffers.values()))

    def expect(self, request: int) -> None:
        self._request = request
        self._shapes.clear()
        self.journal.emit(Expecting(self.id, request, tuple(self._itemsizes)))

    def collect(self, request: int, status: Status = Status.OK) -> None:
        self.journal.emit(Collected(self.id, request, status))

    def result(self, tensor: str) -> tuple[Block | None, Shape]:
        """Where an output is, and its true shape. An empty one may have no buffer."""
        shape, block = self._shapes.get(tensor), self._buffers.get(tensor)
        if shape is None:
            raise InferenceError(f"TensorRT gave no shape for output {tensor!r}")
        if any(axis < 0 for axis in shape):
            raise InferenceError(f"TensorRT gave output {tensor!r} the negative shape {shape}")
        size, capacity = math.prod(shape) * self._itemsizes[tensor], block.size if block else 0
        if size > capacity:
            raise InferenceError(
                f"output {tensor!r} of shape {shape} needs {size:,} bytes, "
                f"but its buffer has {capacity:,}"
            )
        return block, shape

    @callback(fallback=0)
    def reallocate_output(
        self, tensor: str, current: int, size: int, alignment: int, stream: int | None = None
    ) -> int:
        asked = OutputRequest(
            "reallocate", tensor, size, alignment, (), "", current != 0, stream is not None
        )
        if self.state is not State.ATTACHED:
            self._report(asked, Status.INVALID_STATE)
            return 0
        self._stream = stream
        block = self._buffers.get(tensor)
        if block is None or block.size < size or block.address % alignment:
            if block is not None:
                self._allocator.give_back(self._buffers.pop(tensor), stream)
            try:
                block = self._allocator.take(size, stream, f"output {tensor}", alignment)
            except OutOfMemory:  # The scope has the reason, for when the enqueue returns False.
                self._report(asked, Status.OUT_OF_MEMORY)
                return 0
            self._buffers[tensor] = block
        self._report(asked, Status.OK)
        return block.address

    @callback(fallback=None)
    def notify_shape(self, tensor: str, shape: Shape) -> None:
        told = OutputRequest("notify", tensor, shape=shape)
        self._shapes[tensor] = told.shape
        self._report(told, Status.OK if self.state is State.ATTACHED else Status.INVALID_STATE)

    def release(self) -> Status:
        status = super().release()
        while status is Status.OK and self._buffers:
            self._allocator.give_back(self._buffers.popitem()[1], self._stream)
        return status

    def _report(self, asked: OutputRequest, status: Status) -> None:
        block = self._buffers.get(asked.tensor)
        self.journal.emit(
            OutputRequested(
                self.id,
                self._request,
                asked.kind,
                asked.tensor,
                asked.size,
                asked.alignment,
                asked.shape,
                asked.has_memory,
                asked.has_stream,
                allocation=block.id if block else 0,
                capacity=block.size if block else 0,
                itemsize=self._itemsizes.get(asked.tensor, 1),
                status=status,
            )
        )
