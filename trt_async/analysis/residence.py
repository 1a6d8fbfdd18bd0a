"""For how long each engine's weights were on the GPU."""

from dataclasses import dataclass, field


@dataclass
class Residence:
    """Times are seconds from the start of the log. An engine's blocks all move together."""

    loaded: float
    sizes: dict[int, int] = field(default_factory=dict)  # By allocation.
    page_ins: int = 0
    closed: float | None = None
    left: float | None = None  # When it was paged out, if it still is.
    away: float = 0.0  # Its time on the host before that.

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def paged_out(self, allocation: int, size: int, now: float) -> None:
        self.sizes[allocation] = size
        if self.left is None:
            self.left = now

    def paged_in(self, now: float) -> None:
        if self.left is not None:
            self.page_ins += 1
            self.away, self.left = self.away + now - self.left, None

    def restart(self) -> None:
        """The log begins at a checkpoint, which has carried this."""
        self.loaded = 0.0
        self.left = None if self.left is None else 0.0

    def share(self, end: float) -> float:
        """The part of its life, up to the ``end`` of the log, for which it was resident."""
        end = end if self.closed is None else self.closed
        away = self.away + (0 if self.left is None else end - self.left)
        return min(max(1 - away / max(end - self.loaded, 1e-6), 0), 1)
