"""Measures what a job's time was spent on. Whatever is not measured was a wait for Python.

The host's clock cannot tell a slow GPU from a thread that was slow to see its end. So the kernels
that gather and scatter a batch also write the GPU's own time, straight into pinned memory. CUDA's
events would do the same, but each call for them costs a thread the GIL.
"""

from math import inf
from time import perf_counter

from msgspec.structs import astuple

from trt_async.events import Parts
from trt_async.events.latency import fitted
from trt_async.execution.job import Job, Spent
from trt_async.owners.allocator import Waiting


class ReplayTimer:
    """Splits the time of replays, by the GPU's clock."""

    def __init__(self) -> None:
        #: The least by which the host's clock has been ahead, on seeing the end. The rest of any
        #: greater lead is the time that the host took to notice.
        self._lead = inf

    def charge(self, job: Job, readings: tuple[int, ...]) -> None:
        began, gathered, computed, ended = readings
        seen, launching, spent = job.seen, job.launching, job.spent
        job.seconds = on_gpu = (ended - began) / 1e9 or seen - job.launched
        beside, lead = seen - launching - on_gpu, seen - ended / 1e9
        if (unnoticed := lead - self._lead) < 0 or beside <= 0:
            self._lead, unnoticed = lead, 0
        elif unnoticed > beside:  # The clocks have drifted: no work starts before it is submitted.
            self._lead, unnoticed = lead - beside, beside
        spent.gpu = model = (computed - gathered) / 1e9
        spent.copy += launching - job.began + on_gpu - model
        before = beside - unnoticed  # From the launch until the gather.
        if job.heavy:  # Its inputs are copied meanwhile, and a turn is as long as a model's run.
            job.waited = min(before, model) if job.copies_in else before
        copying = before - job.waited if job.copies_in else 0
        spent.copy += copying
        spent.gpu += before - copying


def charge_failure(job: Job) -> None:
    """A replay that fails leaves no readings, so all the time since its launch is the GPU's."""
    if job.launched and not job.spent.gpu:
        job.spent.copy += job.launching - job.began
        job.spent.gpu, job.seen = perf_counter() - job.launching - job.spent.memory, 0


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
    """Split the ``total`` microseconds from a job's start until now. The rest is the loop's."""
    spent = job.spent
    compiling, memory = int(spent.compile * 1e6), int(spent.memory * 1e6)
    copy, gpu = int((spent.copy + (job.seen and now - job.seen)) * 1e6), int(spent.gpu * 1e6)
    rest = total - compiling - memory - copy - gpu
    if rest >= 0 and copy >= 0 and gpu >= 0:
        return Parts(0, compiling, memory, copy, gpu, rest)
    # Two clocks have measured them, so they can add up to more.
    parts = astuple(fitted(Parts(0, compiling, memory, max(copy, 0), max(gpu, 0)), total))[:-2]
    return Parts(*parts, total - sum(parts))  # type: ignore[call-arg]
