"""When a batch of steps starts.

The callers of a batch of steps come straight back with their next ones. Without pacing, sequences
that once ran in separate batches would stay separate, and each batch would cost a whole execution.
So steps wait for the batch that is running, and for its callers, and then all go together.

If Python takes about as long to submit them as the GPU takes to run them, each would then idle
while the other works. In that case they go in two halves, which take turns.
"""

from trt_async.scheduling.work import Group

_WORTH_OVERLAPPING = 0.5  # The host's time for all the steps, over the GPU's.
_LONGEST_GAP = 1e-3  # Seconds. A longer one is the loop's other work, and says nothing of steps.


class Pacing:
    def __init__(self) -> None:
        # Callers that have just been answered, and have not yet had a chance to send a next step.
        self.returning = 0
        self._seconds = 0.0  # The mean time that the host takes to submit one step.
        self._last = 0.0

    def answered(self, count: int) -> None:
        self.returning += count
        self._last = 0.0

    def arrived(self, now: float) -> None:
        self.returning -= 1
        if now - self._last < _LONGEST_GAP and self._last:
            self._seconds += (now - self._last - self._seconds) / 16
        self._last = now

    def is_due(self, group: Group, waiting: int, running: int) -> bool:
        """Whether a batch that is not full should start, given its group's counts of steps."""
        everyone = waiting + running + self.returning
        on_gpu = group.buckets[-1].seconds
        return everyone == waiting or (
            2 * waiting >= everyone and everyone * self._seconds > _WORTH_OVERLAPPING * on_gpu
        )
