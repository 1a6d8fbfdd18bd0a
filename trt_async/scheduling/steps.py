"""When a batch of steps starts, and how many steps it takes.

The callers of a batch of steps come straight back with their next ones. Without pacing, sequences
that once ran in separate batches would stay separate, and each batch would cost a whole execution.
So steps wait for the batch that is running, and for its callers, and then all go together.

If Python takes about as long to submit them as the GPU takes to run them, each would then idle
while the other works. In that case they go in two halves, which take turns.

Sequences that generate need no caller between steps, so a batch of only those takes several. It
takes them in bursts, and asks before each whether it may go on.
"""

from trt_async.scheduling.actions import Run
from trt_async.scheduling.work import Bucket, Group

#: Seconds of the GPU's time in a burst, and more for each sequence, whose reader each burst wakes.
#: Two are queued, and whatever needs their lane waits for them.
BURST, BURST_FOR_EACH = 2.5e-3, 7e-5
#: Seconds for which a batch keeps its lane from sequences that generate too, but cannot join it.
TURN = 24e-3
#: Seconds for which it goes on if nothing waits. Only then do its requests end, and get on record.
LONGEST = 0.25
#: Twice these bound the outputs that wait for a slow reader: the steps, and the bytes of all but
#: two.
MOST_STEPS, LATER_BYTES = 32, 8 << 20

_WORTH_OVERLAPPING = 0.5  # The host's time for all the steps, over the GPU's.
_LONGEST_GAP = 1e-3  # Seconds. A longer one is the loop's other work, and says nothing of steps.


class Pacing:
    def __init__(self) -> None:
        # Callers that have just been answered, and have not yet had a chance to send a next step.
        self.returning = 0
        #: Steps that were found not to be due cannot be until so many wait, or something ends.
        self.enough = 0.0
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

    def is_due(self, group: Group, waiting: int, running: int, steps: int = 1) -> bool:
        """Whether a batch that is not full should start, given its group's counts of requests and
        the steps that the first would take."""
        everyone = waiting + running + self.returning
        seconds = group.buckets[-1].seconds
        on_gpu = seconds * min(steps, _affordable(LONGEST, seconds))
        in_halves = everyone * self._seconds > _WORTH_OVERLAPPING * on_gpu
        self.enough = max(everyone / 2, running) if in_halves else everyone
        return waiting >= self.enough


def steps_to_take(batch: Run) -> int:
    """The most, for a batch that has a graph. A sequence that wants fewer leaves its row early, but
    a caller that waits for one step is not kept waiting for the others' later ones."""
    bucket, requests = batch.bucket, [request for request, _, _ in batch.parts]
    if any(request.steps == 1 for request in requests):
        return 1
    steps = min(max([request.steps for request in requests]), _affordable(LONGEST, bucket.seconds))
    for request in requests:
        if (room := bucket.steps_from(request.length)) < min(request.steps, steps):
            steps = int(room)
    return steps


def may_join(batch: Run) -> bool:
    """Whether like steps should wait for it. A full one that generates would never have room."""
    return batch.steps == 1 or len(batch.parts) < batch.parts[0][0].group.capacity


def burst_of(bucket: Bucket, sequences: int) -> int:
    return _affordable(BURST + sequences * BURST_FOR_EACH, bucket.seconds)


def _affordable(allowed: float, seconds: float) -> int:
    return max(round(allowed / seconds), 1) if seconds else 1
