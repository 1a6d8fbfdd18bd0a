"""The bytes of requests and answers that a server may hold at once, in all its processes."""

from collections import defaultdict
from collections.abc import MutableSequence

from trt_async.errors import Overloaded
from trt_async.serving.interface import TooLarge

DEFAULT_BUDGET = 1 << 30


class Budget:
    """Each process counts in its own element of ``held``, which may be in shared memory.

    So a process that dies leaves no lock held, and its count can be reset to 0. Two processes that
    ask at the same instant can both get the last bytes, which exceeds the limit by that much.

    Three quarters of it go to whoever asks. Past that, a model may hold in one process only half of
    what is still free. So an overloaded model stops short of the end, and leaves room for the rest.
    """

    def __init__(
        self,
        limit: int = DEFAULT_BUDGET,
        held: MutableSequence[int] | None = None,
        own: int = 0,
        reserved: MutableSequence[int] | None = None,
    ) -> None:
        self.limit = limit
        self._held = [0] if held is None else held
        self._reserved = [0] * len(self._held) if reserved is None else reserved  # Of ``held``.
        self._own = own
        # Its keys are only the names of served models, and "".
        self._by_model = defaultdict[str, int](int)
        #: For each model, the requests in this process that hold much and wait for more.
        self.waiting = defaultdict[str, int](int)

    @property
    def used(self) -> int:
        return sum(self._held)

    @property
    def used_here(self) -> int:
        return self._held[self._own]

    @property
    def filled(self) -> int:
        """The same as ``used``, without what is only reserved."""
        return self.used - sum(self._reserved)

    def is_past(self, share: float, adding: int = 0) -> bool:
        """Whether the whole server would have more than this share of its budget in use."""
        return self.used + adding > share * self.limit

    def take(self, size: int, model: str = "", held: int = 0) -> None:
        if not self.try_to_take(size, model, held):
            raise self.refusal(held + size)

    def try_to_take(self, size: int, model: str = "", held: int = 0) -> bool:
        """Count bytes that are not allocated yet, if there is room for them.

        ``held`` is what the request has already. If that is all that is in use, it may have it all.
        """
        limit, used = self.limit, sum(self._held)
        if held + size > limit or (
            4 * (used + size) > 3 * limit
            and 2 * (self._by_model[model] + size) > limit - used
            and used != held
        ):
            return False
        self.charge(size, model)
        return True

    def refusal(self, size: int) -> TooLarge | Overloaded:
        """The error for a request that needs ``size`` bytes in all, and has found no room."""
        if size > self.limit:
            return TooLarge(f"it needs {size:,} bytes, and the server's budget is {self.limit:,}")
        return Overloaded(
            f"the server's budget of {self.limit:,} bytes for requests and answers is in use. "
            "Try again later."
        )

    def charge(self, size: int, model: str = "") -> None:
        """Count bytes that exist already, such as an answer, even past the limit."""
        self._held[self._own] += size
        self._by_model[model] += size

    def reserve(self, size: int) -> None:
        """Charge room for bytes of which most are unlikely to come, or give that back."""
        self._reserved[self._own] += size
        self.charge(size)

    def give_back(self, size: int, model: str = "") -> None:
        self.charge(-size, model)
