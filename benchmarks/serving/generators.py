"""The load generators: wrk for HTTP, and perf_analyzer for gRPC. Both run a closed loop."""

import base64
import csv
import json
import math
import os
import resource
import signal
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving.clients import HOST, PATIENCE, BadAnswer, http_requests, output_of
from benchmarks.serving.models import MODELS, SAMPLES, samples

LARGE = 1 << 16  # To keep answers of more bytes than this would slow wrk down.


class Run(NamedTuple):
    requests_per_s: float
    p50_ms: float
    p99_ms: float
    generator_cores: float


class LoadFailed(Exception):
    pass


class _Generator:
    """``folder`` is a new one. ``in_flight`` is shared evenly among at most ``threads``."""

    def __init__(self, endpoint, in_flight, threads, folder):
        self._endpoint, self._in_flight, self._folder = endpoint, in_flight, folder
        self.threads = max(n for n in range(1, threads + 1) if in_flight % n == 0)
        folder.mkdir(parents=True)
        self._write_inputs()

    def _execute(self, seconds, result, *arguments, **environment):
        """Return the text of the file ``result``, and the number of cores that were used."""
        result.unlink(missing_ok=True)
        started, spent = time.monotonic(), _children_seconds()
        command = [self.PROGRAM, *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=os.environ | environment, **streams) as process:
            try:
                self._end_on_time(process, seconds)
                output, _ = process.communicate(timeout=seconds + PATIENCE)
            except subprocess.TimeoutExpired:
                raise LoadFailed(f"{self.PROGRAM} did not finish") from None
            finally:
                process.kill()
        if process.returncode or not result.exists():
            said = " ".join(output.decode(errors="replace").split())[-500:]
            raise LoadFailed(f"{self.PROGRAM} exited with {process.returncode}: {said}")
        cores = (_children_seconds() - spent) / (time.monotonic() - started)
        return result.read_text(errors="replace"), cores

    def _end_on_time(self, process, seconds):
        """A program that keeps good time by itself needs nothing here."""


class Wrk(_Generator):
    """Every answer is checked, unless they are large. Then a client beside the load takes some."""

    PROGRAM = "wrk"
    _runs = 0

    def _write_inputs(self):
        headers, bodies = http_requests(self._endpoint.protocol, self._endpoint.model)
        self._headers = [f"--header={name}: {value}" for name, value in headers.items()]
        for number, body in enumerate(bodies):
            (self._folder / str(number)).write_bytes(body)

    def run(self, seconds, checker):
        size, alone = MODELS[self._endpoint.model].y.nbytes, self._in_flight == self.threads
        mode = "unread" if size > LARGE else "in-turn" if alone else "fixed"
        self._runs += 1
        with checker.sampling(self._endpoint) if mode == "unread" else nullcontext():
            text, cores = self._execute(
                seconds,
                self._folder / "result",
                *("--threads", self.threads, "--connections", self._in_flight),
                *("--duration", seconds, "--timeout", PATIENCE),
                *("--script", Path(__file__).with_name("wrk.lua"), *self._headers),
                f"http://{HOST}:{self._endpoint.port}{self._endpoint.path}",
                *("--", self._folder, SAMPLES, self._runs * self.threads, mode),
            )
        figures, *lines = text.strip().split("\n")
        answered, duration_us, received, p50_us, p99_us, errors, lost = map(int, figures.split())
        for line in lines:
            self._judge(line, checker)
        if errors:
            raise LoadFailed(f"{errors:,} of {answered:,} answers had a status of 400 or more")
        if lost:
            raise LoadFailed(f"{lost:,} requests timed out or lost their connections")
        if mode == "unread" and received < answered * size:
            raise LoadFailed(f"{answered:,} answers came in only {received:,} bytes")
        return Run(answered / duration_us * 1e6, p50_us / 1e3, p99_us / 1e3, cores)

    def _end_on_time(self, process, seconds):
        """Interrupt wrk between two of its ticks.

        Each of its threads looks for the end every 100 ms. A whole number of seconds ends on a
        tick, so some threads would stop a tick before the others, and the rate would be too low.
        """
        time.sleep(seconds - 0.04)
        process.send_signal(signal.SIGINT)

    def _judge(self, line, checker):
        kind, times, rest = line.split(" ", 2)
        if kind == "refusal":
            raise LoadFailed(f"at least {times} answers had a status other than 200: {rest}")
        index, _, body = rest.partition(" ")
        try:
            checker.check(int(index), output_of(self._endpoint, bytes.fromhex(body)), int(times))
        except BadAnswer as error:
            raise LoadFailed(str(error)) from None


class PerfAnalyzer(_Generator):
    """It stops at any error. It compares outputs only to the bit, so a client beside it checks.

    Use the one in tritonclient 2.41. Those in 2.45 and 2.51 take fresh memory for each request,
    which with images makes them a large part of what is measured.
    """

    PROGRAM = "perf_analyzer"

    def _write_inputs(self):
        encoded = (base64.b64encode(x.tobytes()).decode() for x in samples(self._endpoint.model))
        data = [{"x": {"b64": each}} for each in encoded]
        (self._folder / "inputs.json").write_text(json.dumps({"data": data}))

    def run(self, seconds, checker):
        # It reports on three windows together, and each lasts a fifth longer than it is told to.
        window_ms, result = math.ceil(seconds * 1000 / 3.6), self._folder / "result.csv"
        with checker.sampling(self._endpoint):
            text, cores = self._execute(
                seconds,
                result,
                *("-i", "grpc", "-u", f"{HOST}:{self._endpoint.port}", "-m", self._endpoint.name),
                *("--async", "--concurrency-range", self._in_flight, "--max-threads", self.threads),
                *("--measurement-interval", window_ms, "--stability-percentage", 100_000),
                *("--input-data", self._folder / "inputs.json", "-f", result),
                TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT="1",  # Each thread has a connection.
                no_grpc_proxy=HOST,
            )
        (found,) = csv.DictReader(text.splitlines())
        p50_ms, p99_ms = (float(found[f"p{n} latency"]) / 1e3 for n in (50, 99))
        return Run(float(found["Inferences/Second"]), p50_ms, p99_ms, cores)


def version(program):
    """The first line that a generator prints when it is asked for its version."""
    said = subprocess.run([program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return said.stdout.decode(errors="replace").partition("\n")[0].partition(" Copyright")[0]


GENERATORS = {"http": Wrk, "json": Wrk, "grpc": PerfAnalyzer}


def _children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
