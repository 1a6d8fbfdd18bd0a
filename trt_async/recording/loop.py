"""What the record needs of whoever waits for it: an event loop, or plain threads."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from trt_async._outcome import Outcome

F = TypeVar("F", bound=Callable[..., Any])


class Loop(Protocol):
    def soon(self, callback: Callable[[], object]) -> None: ...

    def defer_ctrl_c(self, function: F) -> F: ...

    def checkpoint(self) -> Awaitable[None]: ...

    async def wait(self, outcome: Outcome) -> None: ...
