"""What each request holds of the budget."""

from trt_async.serving.budget import Budget
from trt_async.serving.interface import Estimate, Expected


class Room:
    """One request's bytes, from the arrival of its message until its answer has been sent."""

    __slots__ = ("_budget", "_model", "size")

    def __init__(self, budget: Budget, model: str = "") -> None:
        self._budget = budget
        self._model = model
        self.size = 0

    def take(self, size: int, model: str) -> None:
        """Raise if the model has no room for so many more bytes."""
        self._budget.take(size, model, self.size)
        self._model = model
        self.size += size

    def take_for_answer(self, expected: Expected) -> None:
        """An answer is there three times: as tensors, as our message, and as gRPC's copy of that.

        By then the request's own message has gone, so its room serves for one of them. A vast
        answer counts only twice, since there is no room for many like it anyway. An estimate
        never makes a request too large to run, because only another answer could correct it.
        """
        size = expected.nbytes
        if type(expected) is Estimate:
            size = min(size, (self._budget.limit - self.size) // 4)
        thrice = min(3 * size, self._budget.limit // 2)
        self.take(max(2 * size, thrice - self.size), self._model)

    def hold_response(self, response: bytes) -> None:
        """The response and gRPC's copy replace all else, but for the tensors' memory. That is kept
        for the next request, and so does not go back to the system when they are let go."""
        size = max(2 * len(response), min(3 * len(response), self.size))
        self._budget.charge(size - self.size, self._model)
        self.size = size

    def give_back(self) -> None:
        self._budget.give_back(self.size, self._model)
        self.size = 0
