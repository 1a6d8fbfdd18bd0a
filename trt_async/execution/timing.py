"""Measures what a job's time was spent on. Whatever is not measured was a wait for Python.

The host's clock cannot tell a slow GPU from a thread that was slow to see its end. So a graph has
the GPU write its own time before and after the model, straight into pinned memory. CUDA's events
would do the same, but each call for them costs a worker the GIL.
"""

from math import inf
from time import perf_counter

from trt_async.backends.base import HostMemory, Stream
from trt_async.execution.job import Job
from trt_async.owners.allocator import Waiting

#: A model with fewer bytes of weights, scratch memory and tensors is over in some tens of
#: microseconds. Two more kernels would slow it by a tenth, so it is timed from the host.
WORTH_TIMING = 4 << 20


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

    def read(self, submitted: float, seen: float) -> tuple[float, float, float, float]:
        """Seconds for the model, for the copies, of waiting to start, and of going unnoticed."""
        start, end = self._readings
        model = min(max(end - start, 0) / 1e9, seen - submitted)
        beside, lead = seen - submitted - model, seen - end / 1e9
        self._copies = min(self._copies, beside)
        # The clocks drift apart, but the model cannot have started before it was submitted.
        self._lead = max(min(self._lead, lead), lead - beside)
        unnoticed = min(lead - self._lead, beside - self._copies)
        return model, self._copies, beside - self._copies - unnoticed, unnoticed

    def charge(self, job: Job, seen: float) -> None:
        submitted = job.uploading or job.launching
        job.gpu, job.copy_on_gpu, waited, _ = self.read(submitted, seen)
        waited = max(waited - (job.launching - submitted), 0)  # The host was slow to launch.
        if job.batch is not None and job.batch.heavy:  # It took its turn behind the engine's own.
            job.queue = waited
        else:
            job.gpu += waited


class Laps:
    """Times the steps of a job on one thread, and sets apart what they spend on allocating."""

    def __init__(self, job: Job, allocating: Waiting) -> None:
        self._job = job
        self._allocating = allocating
        self._last = perf_counter(), allocating.seconds

    def lap(self) -> float:
        then, before = self._last
        self._last = now, after = perf_counter(), self._allocating.seconds
        self._job.memory += after - before
        return now - then - (after - before)
