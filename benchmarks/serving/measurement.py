"""The runs of one server on one row."""

import time
from statistics import median

from benchmarks.serving.answers import Checker, rule_for
from benchmarks.serving.generators import GENERATORS, LoadFailed, Run

FULL = 0.9  # A generator whose threads are busy for this share of the time may be the limit.


class Measurement:
    """After a fault it runs no more, and has no figures. ``cpu_seconds`` is as in a ``Server``."""

    def __init__(self, endpoint, in_flight, expected, threads, folder, cpu_seconds=dict):
        self._generator = GENERATORS[endpoint.protocol](endpoint, in_flight, threads, folder)
        self._checker, self._cpu_seconds = Checker(expected, rule_for(endpoint.model)), cpu_seconds
        self._runs, self._failures = [], []

    @property
    def faults(self):
        return self._failures + self._checker.faults

    def run(self, seconds, *, timed=True):
        if self.faults:
            return
        started, before = time.monotonic(), self._cpu_seconds()
        try:
            run = self._generator.run(seconds, self._checker)
        except LoadFailed as error:
            self._failures.append(str(error))
            return
        spent = [total - before.get(pid, 0) for pid, total in self._cpu_seconds().items()]
        cores = [each / (time.monotonic() - started) for each in spent]
        if timed and not run.requests_per_s:
            self._failures.append("nothing was answered")
        elif timed:
            used = {"server_cores": sum(cores), "busiest_process": max(cores, default=0)}
            self._runs.append(run._asdict() | used)

    def result(self):
        """Each figure is the median of the runs."""
        result = {"checked": self._checker.checked, "faults": self.faults}
        if self.faults:
            return result
        for key in (*Run._fields, "server_cores", "busiest_process"):
            result[key] = median(run[key] for run in self._runs)
        threads = result["generator_threads"] = self._generator.threads
        result["generator_full"] = result["generator_cores"] >= FULL * threads
        return result | {"runs": self._runs}
