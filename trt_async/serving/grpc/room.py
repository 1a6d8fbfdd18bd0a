"""What each request holds of the budget."""

from trt_async.serving.budget import Budget


class Account:
    """The budget, and how much of it stands for memory on this process's own heap."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.on_heap = 0

    def charge(self, size: int, model: str = "") -> None:
        self.budget.charge(size, model)
        self.on_heap += size

    def is_past(self, share: float, adding: int = 0) -> bool:
        """Whether the whole server would have more than this share of its budget in use."""
        return self.budget.used + adding > share * self.budget.limit


class Room:
    """One request's bytes, from the arrival of its message until its answer has been sent."""

    __slots__ = ("_account", "_model", "_response", "_tensors")

    def __init__(self, account: Account) -> None:
        self._account = account
        self._model = ""
        self._tensors = 0  # A front end keeps these in shared memory, and not on its heap.
        self._response = 0

    @property
    def size(self) -> int:
        return self._tensors + self._response

    def take(self, size: int, model: str) -> None:
        """Raise if the model has no room for so many more bytes."""
        self._account.budget.take(size, model, self._tensors)
        self._model = model
        self._tensors += size

    def hold_response(self, response: bytes) -> None:
        """The response replaces all else. gRPC keeps both it and a copy until it has been sent."""
        self.give_back()
        self._response = 2 * len(response)
        self._account.charge(self._response, self._model)

    def give_back(self) -> None:
        if self._tensors:
            self._account.budget.give_back(self._tensors, self._model)
        if self._response:
            self._account.charge(-self._response, self._model)
        self._tensors = self._response = 0
