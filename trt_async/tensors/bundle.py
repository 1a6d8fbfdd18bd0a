"""Like requests that are scheduled as one call, with no object for each.

Each lies at an offset of its own in one block of pinned memory, where its inputs are read and its
outputs are written. Only that offset, its id and its label set it apart from the others.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trt_async.tensors.call import Call


class Bundle(Call, kw_only=True):
    """Its ``tensors`` and ``targets`` are those of a request at the offset 0.

    It has at most one batch of rows, and cannot be cancelled once it has started. So when it ends,
    however it does, the GPU is done with its memory.
    """

    members: list[int]  # The requests' ids.
    labels: list[str] | None = None  # The ids that their clients gave them, if any did.
    on_end: Callable[["Bundle"], None]

    @property
    def ids(self) -> Sequence[int]:
        return self.members

    @property
    def contexts(self) -> Sequence[dict[str, Any]]:
        labels = self.labels or [""] * self.count
        return [{"request_id": label} if label else {} for label in labels]

    def split(self, start: int, stop: int) -> Self:
        part = super().split(start, stop)
        part.members, self.members = _cut(self.members, start, stop)
        part.offsets, self.offsets = _cut(self.offsets, start, stop)
        if self.labels:
            part.labels, self.labels = _cut(self.labels, start, stop)
        part.id, self.id = part.members[0], self.members[0]
        part.outputs, part.wakeup = {}, part
        return part

    # It is its own wakeup, since nobody waits for it.

    def set(self) -> None:
        if self.wakeup is not None:
            self.wakeup = None
            self.on_end(self)


class CannotSplit(MemoryError):
    """There is no memory to close the gap that a part would leave. Nothing has been changed."""


class StackedBundle(Bundle, kw_only=True):
    """Its requests follow each other in its ``tensors`` and ``outputs``, as any call's rows do.

    So it has no offsets or targets, and its tensors may be pageable.
    """

    positions: Sequence[int]  # Of its requests, among all that were submitted together.
    own_contexts: list[dict[str, Any]]  # By position.
    in_place: Callable[[NDArray[Any]], Any]  # It finds an array in pinned memory.
    arrays: Sequence[NDArray[Any]] = ()  # Its inputs.

    @property
    def contexts(self) -> Sequence[dict[str, Any]]:
        return [self.own_contexts[position] for position in self.positions]

    def hold(self, arrays: list[NDArray[Any]]) -> None:
        self.arrays, self.tensors = arrays, [self.in_place(array) for array in arrays]
        self.pageable = all(type(tensor) is np.ndarray for tensor in self.tensors)

    def split(self, start: int, stop: int) -> Self:
        arrays, positions, each = self.arrays, self.positions, self.rows // self.count
        rows = slice(start * each, stop * each)
        rest = [_without(array, rows) for array in arrays]
        part = super().split(start, stop)
        part.offsets = self.offsets = (0,)
        part.hold([array[rows] for array in arrays])
        self.hold(rest)
        part.positions = positions[start:stop]
        self.positions = _cut(positions, start, stop)[1] if start else positions[stop:]
        return part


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
