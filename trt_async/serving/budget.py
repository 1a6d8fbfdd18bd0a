"""The bytes of requests and answers that a server may hold at once, in all its processes."""

from collections.abc import MutableSequence

from trt_async.errors import Overloaded
from trt_async.serving.interface import TooLarge

DEFAULT_BUDGET = 1 << 30


class Budget:
    """Each process counts in its own element of ``held``, which may be in shared memory.

    So a process that dies leaves no lock held, and its count can be reset to 0. Two processes that
    ask at the same instant can both get the last bytes, which exceeds the limit by that much.
    """

    def __init__(
        self, limit: int = DEFAULT_BUDGET, held: MutableSequence[int] | None = None, own: int = 0
    ) -> None:
        self.limit = limit
        self._held = [0] if held is None else held
        self._own = own

    @property
    def used(self) -> int:
        return sum(self._held)

    def take(self, size: int) -> None:
        """Count bytes that are not allocated yet, or raise if there is no room for them."""
        if size > self.limit:
            raise TooLarge(f"it needs {size:,} bytes, and the server's budget is {self.limit:,}")
        if sum(self._held) + size > self.limit:
            raise Overloaded(
                f"the server holds its budget of {self.limit:,} bytes of requests and answers. "
                "Try again later."
            )
        self._held[self._own] += size

    def charge(self, size: int) -> None:
        """Count bytes that exist already, such as an answer, even past the limit."""
        self._held[self._own] += size

    def give_back(self, size: int) -> None:
        self._held[self._own] -= size
