"""Measures what a job's time was spent on. Whatever is not measured was a wait for Python.

The host's clock cannot tell a slow GPU from a thread that was slow to see its end. So a graph has
the GPU write its own time before and after the model, straight into pinned memory. CUDA's events
would do the same, but each call for them costs a worker the GIL.
"""

from math import inf
from time import perf_counter

from msgspec.structs import astuple

from trt_async.backends.base import HostMemory, Stream
from trt_async.events import Parts
from trt_async.events.latency import fitted
from trt_async.execution.job import Job, Spent
from trt_async.owners.allocator import Waiting

#: The two readings cost a replay about 15 microseconds, so a quicker model is timed from the host.
WORTH_TIMING = 0.5e-3
#: One with fewer bytes of weights, scratch memory and tensors is not even tried.
WORTH_TRYING = 4 << 20


class GraphTimer:
    """Splits the time of one graph's replays. It borrows its lane's memory for the two readings."""

    SIZE = 16

    def __init__(self, host: HostMemory) -> None:
        self._host = host
        self._readings = host.array[: self.SIZE].data.cast("Q")
        #: The least that a replay has taken beside the model. Its copies take no longer.
        self._copies = inf
        #: The least by which the host's clock has been ahead, on seeing the end. The rest of any
        #: greater lead is the time that the host took to notice.
        self._lead = inf

    def start(self, raw: Stream) -> None:
        raw.write_time(self._host, 0)

    def stop(self, raw: Stream) -> None:
        raw.write_time(self._host, 8)

    @property
    def seconds(self) -> float:
        """Between the latest two readings."""
        start, end = self._readings
        return max(end - start, 0) / 1e9

    def read(self, submitted: float, seen: float) -> tuple[float, float, float, float]:
        """Seconds for the model, for the copies, of waiting to start, and of going unnoticed."""
        model = min(self.seconds, seen - submitted)
        beside, lead = seen - submitted - model, seen - self._readings[1] / 1e9
        self._copies = min(self._copies, beside)
        # The clocks drift apart, but the model cannot have started before it was submitted.
        self._lead = max(min(self._lead, lead), lead - beside)
        unnoticed = min(lead - self._lead, beside - self._copies)
        return model, self._copies, beside - self._copies - unnoticed, unnoticed

    def charge(self, job: Job) -> None:
        """Call this as soon as the job's end has been seen, before the lane runs another."""
        submitted = job.uploading or job.launching
        spent = job.spent = job.spent or Spent()
        spent.gpu, spent.copy, waited, _ = self.read(submitted, job.seen)
        waited = max(waited - (job.launching - submitted), 0)  # The host was slow to launch.
        if job.batch is not None and job.batch.heavy:  # It took its turn behind the engine's own.
            spent.queue = waited
        else:
            spent.gpu += waited


class Laps:
    """Times the steps of a job on one thread, and sets apart what they spend on allocating."""

    def __init__(self, spent: Spent, allocating: Waiting) -> None:
        self.spent = spent
        self._allocating = allocating
        self._last = perf_counter(), allocating.seconds

    def lap(self) -> float:
        then, before = self._last
        self._last = now, after = perf_counter(), self._allocating.seconds
        self.spent.memory += after - before
        return now - then - (after - before)


def split_job(job: Job, now: float, total: int) -> Parts:
    """Split the ``total`` microseconds from a job's start until now."""
    spent, seen = job.spent, job.seen
    if not seen:  # It was a plain enqueue, or it failed.
        return split_run(total, *astuple(spent or Spent()))
    submitted = job.uploading or job.launching
    copy = submitted - job.began + now - seen
    # With no timer, it ended between two looks, and is taken to have been as quick as usual.
    end = job.launched + job.layout.seconds
    if end > seen:
        end = seen
    elif end < job.pending:
        end = job.pending
    if spent is None:  # The smallest requests come this way, so it is spelt out for speed.
        copy_us, gpu_us = int(copy * 1e6), int((end - submitted) * 1e6)
        if copy_us + gpu_us <= total:
            return Parts(0, 0, 0, copy_us, gpu_us, total - copy_us - gpu_us)
        spent = Spent()
    gpu = spent.gpu or end - submitted
    return split_run(total, spent.queue, 0, spent.memory, copy + spent.copy, gpu)


def split_run(
    total: int, queue: float, compiling: float, memory: float, copy: float, gpu: float
) -> Parts:
    """An execution's microseconds, from the seconds that were measured. The rest is the loop's."""
    measured = [int(max(seconds, 0) * 1e6) for seconds in (queue, compiling, memory, copy, gpu)]
    # Memory for the outputs is taken while the GPU works, so they can add up to more.
    parts = astuple(fitted(Parts(*measured), total))[:-1]
    return Parts(*parts, total - sum(parts))  # type: ignore[call-arg]
