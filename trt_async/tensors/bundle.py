"""Like requests that are scheduled as one call, with no object for each."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from trt_async.tensors.call import Call


class Bundle(Call, kw_only=True):
    """It has at most one batch of rows, and cannot be cancelled once it has started. So when it
    ends, however it does, the GPU is done with its memory."""

    members: list[int]  # The requests' ids.
    positions: Sequence[int]  # Of its requests, among all that were submitted together.
    labels: list[dict[str, Any]] | None  # What the log is to say of each, by position.
    on_end: Callable[["Bundle"], None]

    @property
    def ids(self) -> Sequence[int]:
        return self.members

    @property
    def contexts(self) -> Sequence[dict[str, Any]]:
        labels = self.labels
        return [labels[position] if labels else {} for position in self.positions]

    def split(self, start: int, stop: int) -> Self:
        part, positions = super().split(start, stop), self.positions
        part.members, self.members = _cut(self.members, start, stop)
        part.positions = positions[start:stop]
        self.positions = _cut(positions, start, stop)[1] if start else positions[stop:]
        part.id, self.id = part.members[0], self.members[0]
        part.outputs, part.wakeup = {}, part
        return part

    def drop_inputs(self) -> None:
        """It has ended, but is kept until those that were submitted with it have too."""

    # It is its own wakeup, since nobody waits for it.

    def set(self) -> None:
        if self.wakeup is not None:
            self.wakeup = None
            self.on_end(self)


class Pinned(Protocol):
    """A lease of the pinned pool."""

    id: int


class PlacedBundle(Bundle, kw_only=True):
    """Each request has a place of its own in pinned memory, for its inputs and its outputs.

    Its ``tensors`` and ``targets`` are those of a request at the start of one lease, and its
    ``offsets`` count from there, even into other leases.
    """

    leases: Sequence[Pinned]  # That of each request.

    @property
    def blocks(self) -> Collection[int]:
        return {lease.id for lease in self.leases}

    def split(self, start: int, stop: int) -> Self:
        part = super().split(start, stop)
        part.offsets, self.offsets = _cut(self.offsets, start, stop)
        part.leases, self.leases = _cut(self.leases, start, stop)
        return part


class CannotSplit(MemoryError):
    """There is no memory to close the gap that a part would leave. Nothing has been changed."""


class StackedBundle(Bundle, kw_only=True):
    """Its requests follow each other in its ``tensors`` and ``outputs``, as any call's rows do.

    So it has no offsets or targets, and its tensors may be pageable.
    """

    find: Callable[[NDArray[Any]], Any]  # It gives an array's address, if that is pinned.
    arrays: Sequence[NDArray[Any]]  # Its inputs.

    def __post_init__(self) -> None:
        if not self.tensors:  # A part is first made as a copy of the whole.
            self._hold(self.arrays)

    def split(self, start: int, stop: int) -> Self:
        arrays, each = self.arrays, self.rows // self.count
        rows = slice(start * each, stop * each)
        rest = [_without(array, rows) for array in arrays]
        part = super().split(start, stop)
        part._hold([array[rows] for array in arrays])
        self._hold(rest)
        return part

    def drop_inputs(self) -> None:
        self.arrays = ()

    def _hold(self, arrays: Sequence[NDArray[Any]]) -> None:
        self.arrays, self.tensors = arrays, [self.find(array) for array in arrays]
        self.pageable = all(type(tensor) is np.ndarray for tensor in self.tensors)


def _without(array: NDArray[Any], rows: slice) -> NDArray[Any]:
    """Only rows in the middle need a copy, and only a cancellation takes those."""
    if not rows.start:
        return array[rows.stop :]
    if rows.stop == len(array):
        return array[: rows.start]
    try:
        return np.delete(array, rows, 0)
    except MemoryError as error:
        raise CannotSplit from error


def _cut(items: Sequence[Any], start: int, stop: int) -> tuple[list[Any], list[Any]]:
    return [*items[start:stop]], [*items[:start], *items[stop:]]
