"""Which of an engine's batches are audited before they run, and how thoroughly.

Only a batch that is joined or padded is. Each bucket has every such batch audited until ``FIRST``
have passed, so none of them can overtake the audits. After that the gaps between its audits grow,
until the time that they keep a lane is ``SHARE`` of the time that its batches take on the GPU.
Once the engine is warm, every gap is that long at once.
"""

from collections import deque
from collections.abc import Callable
from math import inf

from trt_async.scheduling.actions import Run
from trt_async.scheduling.work import Bucket, Request

FIRST = 3
GROWTH = 4  # Each gap is this many times as many batches as the one before.
SHARE = 0.01
WARM = 1000  # An engine is warm once it has run this many batches.
#: A batch's requests are run apart from each other in up to this many runs. In a bucket's first
#: audits there may be more, for as many as take ``FIRST_SECONDS``.
RUNS, FIRST_SECONDS = 8, 0.1

_ON_HOST = 1e-3  # Seconds that each run is taken to need, beside those on the GPU.
_REMEMBERED = 4096
_MOST_GROWTHS = 16

#: Gives the bucket that holds so many rows of a request, with as little padding as it can.
Unpadded = Callable[[Request, int], Bucket]


class Audits:
    def __init__(self) -> None:
        # A bucket that nothing refers to is made anew for its next batch, and would start again.
        self._kept: deque[Bucket] = deque(maxlen=_REMEMBERED)

    def runs_for(self, batch: Run) -> int:
        """For a batch whose bucket is due an audit. It is 0 if this batch is not to have it."""
        bucket, (request, _, rows) = batch.fitting or batch.bucket, batch.parts[0]
        if rows == batch.bucket.rows and request.count == 1 and not request.is_padded:
            return 0
        if bucket.audits < FIRST:
            seconds = batch.bucket.seconds
            return max(RUNS, int(FIRST_SECONDS / (seconds + _ON_HOST)) if seconds else 0)
        bucket.until_audit = inf  # Until this audit has ended, and its cost is known.
        return RUNS

    def ended(self, batch: Run, seconds: float, executions: int) -> None:
        """Its audit kept the lane for ``seconds``, and its engine has run so many batches."""
        bucket = batch.fitting or batch.bucket
        if not bucket.audits:
            self._kept.append(bucket)
        bucket.audits += 1
        if bucket.audits >= FIRST:
            usual = bucket.seconds or batch.bucket.seconds
            gap = _gap(bucket.audits)
            affordable = seconds / (SHARE * usual) if usual else gap
            bucket.until_audit = affordable if executions >= WARM else min(gap, affordable)

    def interrupted(self, batch: Run) -> None:
        """A batch has failed. If that has cut an audit short, the next batch has it instead."""
        if (bucket := batch.fitting or batch.bucket).until_audit == inf:
            bucket.until_audit = 0


def _gap(audits: int) -> float:
    return float(GROWTH ** min(audits - FIRST + 1, _MOST_GROWTHS))
