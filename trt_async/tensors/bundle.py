"""Like requests that are scheduled as one call, with no object for each.

Each lies at an offset of its own in one block of pinned memory, where its inputs are read and its
outputs are written. Only that offset, its id and its label set it apart from the others.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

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


def _cut(items: Sequence[Any], start: int, stop: int) -> tuple[list[Any], list[Any]]:
    return [*items[start:stop]], [*items[:start], *items[stop:]]
