"""Pages out other engines' weights for a load, whose worker waits meanwhile."""

import threading
from collections.abc import Callable
from typing import TypeVar

from trt_async._outcome import Outcome
from trt_async.errors import Closed, Error, NoContext, OutOfMemory
from trt_async.owners.scope import current_scope
from trt_async.scheduling.scheduler import Scheduler

T = TypeVar("T")

_PATIENCE = 0.05  # Seconds between looks at whether the load has been cancelled.


class Room:
    """For one load. ``step`` is the dispatcher's."""

    def __init__(
        self, step: Callable[..., None], scheduler: Scheduler, engine: int, cancel: threading.Event
    ) -> None:
        self.was_crowded = False  # It went without memory while another load had some.
        self._step = step
        self._scheduler = scheduler
        self._engine = engine
        self._cancel = cancel
        self._has_begun = False

    def __call__(self, attempt: Callable[[], T]) -> T:
        """Repeat a step of the load for as long as it lacks memory that paging can give it.

        The room is kept from other engines until the step is over, so that should not be a build.
        """
        if not self._has_begun:
            self._has_begun = True
            self._step(self._scheduler.load_began, self._engine)
        memory, has_claim = self._scheduler.memory, False
        try:
            while True:
                crowded, begun = len(memory.loads) > 1, memory.loads_begun
                try:
                    return attempt()
                except (OutOfMemory, NoContext) as error:  # A context takes memory from the driver.
                    refusal = error if isinstance(error, OutOfMemory) else OutOfMemory(*error.args)
                    has_claim = True
                    if (answer := self._ask(refusal)) is refusal:
                        self.was_crowded |= crowded or memory.loads_begun > begun
                        raise
                if answer is not None:
                    raise answer
                current_scope().forget_refusal()
        finally:
            if has_claim:
                self._step(self._scheduler.release, self)

    def _ask(self, refusal: OutOfMemory) -> Error | None:
        answer, answered = Outcome(), threading.Event()
        answer.add_callback(answered.set)
        self._step(self._scheduler.page_for_load, self, answer, refusal)
        while not answered.wait(_PATIENCE):
            if self._cancel.is_set():
                return Closed("the load was cancelled")
        return answer.error
