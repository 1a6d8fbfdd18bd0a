"""``trt-async serve`` beside Triton, with the same plans and the same load generator.

    python -m benchmarks.serving --json serving.json
    python -m benchmarks.serving --cases 'grpc-*' --serve='' --serve='--device 0,0'

``tritonserver`` must be on PATH, with its Python backend in ``TRITON_BACKENDS``. With ``--dry-run``
both servers run stand-ins on the CPU, which shows the cost of serving and nothing about a GPU.
It exits 1 if a request failed, an answer was wrong or our log did not pass, but not for a miss.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import models
from benchmarks import serving_load as load
from benchmarks.serving_models import MODELS, SAMPLES, samples, save_stand_in, stand_in
from benchmarks.serving_servers import INSTANCES, NOTHING, Ours, Triton


class Case(NamedTuple):
    transport: str
    model: str
    callers: int
    target: float  # Times Triton's requests a second.
    p99_too: bool = False  # Whether ours must also be no worse than Triton's.

    @property
    def name(self):
        return f"{self.transport}-{self.model}-{self.callers}"


CASES = [
    Case("http", "resnet50", 128, 1.5, p99_too=True),
    Case("http", "small", 128, 1),
    Case("http", "resnet50", 1, 1.3),
    Case("http", "small", 1, 1.3),
    Case("grpc", "resnet50", 128, 1),
]
BURST = 0.3  # Seconds.
HEADINGS = f"{'requests/s':>37}{'p50 ms':>9}{'p99 ms':>9}{'wrong':>7}"
HEADINGS += "   cores: server (its busiest process), clients"

say = partial(print, flush=True)


class Comparison:
    def __init__(self, options, clients):
        self.options, self.clients = options, clients
        self.rows, self.faults = [], []

    def fault(self, text):
        self.faults.append(text)
        say(f"FAILED: {text}")

    def start(self, flags, files):
        """Return the servers that got ready. They prepare side by side."""
        deadline = time.monotonic() + self.options.startup

        def start(server):
            try:
                server.launch(files, flags[server])
                server.wait_until_ready(files, deadline)
            except OSError as error:
                self.fault(f"{server.name} did not start: {error}\n{server.last_words(30)}")
                return None
            waited = time.monotonic() - deadline + self.options.startup
            say(f"{server.name} is ready after {waited:.0f} s")
            return server

        with ThreadPoolExecutor(len(flags)) as threads:
            return list(filter(None, threads.map(start, flags)))

    def expected(self, model, servers):
        """NumPy's answers if it has the model, and otherwise Triton's to each sample alone."""
        if self.options.dry_run or model == "small":
            return [stand_in(model, x) for x in samples(model)]
        for server in sorted(servers, key=lambda server: isinstance(server, Ours)):
            try:
                answers = load.answers(load.Target("http", server.ports["http"], model, model), 5)
            except (OSError, ValueError) as error:
                self.fault(f"{server.name} did not answer {model}: {error!r}")
                continue
            say(f"Answers of {model} are checked against those of {server.name}.")
            pairs = itertools.permutations(answers, 2)
            if not all(load.error(*pair) > load.TOLERANCE for pair in pairs):
                self.fault(f"two answers of {model} are alike or NaN, so a mix-up could pass")
            return answers
        return None

    def run(self, case, servers, expected):
        say(f"\n{case.name}")
        rows = {}
        for server in servers:
            rows[server] = self.measure(case, server, server.name, case.model, expected)
            if isinstance(server, Triton):
                ones = [np.ones(MODELS[case.model].y)] * SAMPLES
                self.measure(case, server, "Triton, doing nothing", case.model + NOTHING, ones)
        peer = next((row for server, row in rows.items() if isinstance(server, Triton)), None)
        for row in rows.values():
            if peer and row and row is not peer:
                row["ratio"] = ratio = row["requests_per_s"] / peer["requests_per_s"]
                row["met"] = ratio >= case.target and (
                    not case.p99_too or row["p99_ms"] <= peer["p99_ms"]
                )
                aim = f"{case.target}x" + (" with a p99 no worse" if case.p99_too else "")
                verdict = "met" if row["met"] else "MISSED"
                say(f"  {row['server']}: {ratio:.2f}x Triton, for a target of {aim}: {verdict}")

    def drive(self, case, server, name, start, stop, expected):
        target = load.Target(case.transport, server.ports[case.transport], name, case.model)
        shares = np.array_split(range(case.callers), min(case.callers, self.options.clients))
        work = [(target, len(share), start, stop, expected) for share in shares]
        return self.clients.starmap_async(load.drive, work, chunksize=1)

    def measure(self, case, server, label, name, expected):
        seconds = self.options.seconds
        if case.callers > 1:  # A first burst may stall either server, while its memory grows.
            now = time.monotonic()
            self.drive(case, server, name, now, now + BURST, None).wait(BURST + load.PATIENCE)
        start = time.monotonic() + self.options.settle
        running = self.drive(case, server, name, start, start + seconds, expected)
        spent = []
        for moment in (start, start + seconds):
            time.sleep(max(moment - time.monotonic(), 0))
            spent.append(server.cpu_seconds())
        try:
            results = running.get(load.PATIENCE + 3)
        except Exception as error:  # Whatever it was, the other measurements go on.
            return self.fault(f"{case.name}, {label}: the load generator failed: {error!r}")
        if errors := [error for result in results for error in result.errors]:
            self.fault(f"{case.name}, {label}: {len(errors)} callers failed: {errors[0][:500]}")
        if wrong := sum(result.wrong for result in results):
            self.fault(f"{case.name}, {label}: {wrong} answers were wrong")
        latencies = np.concatenate([result.latencies for result in results])
        if not len(latencies):
            return self.fault(f"{case.name}, {label}: nothing was answered")
        cores = [(total - spent[0].get(pid, 0)) / seconds for pid, total in spent[1].items()]
        row = {
            "case": case.name,
            "server": label,
            "requests_per_s": len(latencies) / seconds,
            "p50_ms": float(np.median(latencies) * 1e3),
            "p99_ms": float(np.percentile(latencies, 99) * 1e3),
            "wrong": wrong if expected else "-",
            "failed": len(errors),
            "cores": sum(cores),
            "busiest": max(cores, default=0),
            "client_cores": sum(result.cpu_seconds for result in results) / seconds,
        }
        figures = "  {server:24}{requests_per_s:11,.0f}{p50_ms:9.2f}{p99_ms:9.2f}{wrong:>7}"
        figures += "   {cores:4.1f} ({busiest:.1f}), {client_cores:.1f}"
        say(figures.format(**row), f"in {len(results)}")
        self.rows.append(row)
        return row

    def finish(self, server):
        code = server.stop(15)
        if isinstance(server, Ours):
            if code != 0:
                self.fault(f"{server.name} exited with {code}\n{server.last_words(30)}")
            try:
                check = server.check_log(60)
            except subprocess.TimeoutExpired:
                self.fault(f"the log of {server.name} was not checked in time")
                return
            if check.returncode:
                self.fault(f"the log of {server.name} did not pass\n{check.stdout}{check.stderr}")
            else:
                say(f"The log of {server.name} passes.")

    def save(self):
        if self.options.json:
            setup = {key: vars(self.options)[key] for key in ("dry_run", "seconds", "clients")}
            results = {**setup, "rows": self.rows, "faults": self.faults}
            self.options.json.write_text(json.dumps(results, indent=2))


def model_files(names, dry_run, folder):
    if dry_run:
        return {name: save_stand_in(name, folder / f"{name}.onnx") for name in names}
    with ThreadPoolExecutor() as threads:
        plans = threads.map(models.plan, [MODELS[name].plan for name in names])
        return dict(zip(names, plans, strict=True))


def compare(options, cases, clients, folder):
    comparison, flags = Comparison(options, clients), {}
    files = model_files(sorted({case.model for case in cases}), options.dry_run, folder)
    for number, extra in enumerate(options.serve or [""]):
        server = Ours(f"trt-async {extra}".strip(), folder / f"ours-{number}")
        flags[server] = ["--backend", "dry-run"] * options.dry_run + shlex.split(extra)
    if not options.no_triton:
        flags[Triton("Triton", folder / "triton")] = shlex.split(options.triton)
        work = "NumPy" if options.dry_run else "CUDA graphs of the same plans"
        say(f"Triton runs its Python backend: {INSTANCES} instances, dynamic batching, {work}.")
    try:
        servers = comparison.start(flags, files)
        expected = {model: comparison.expected(model, servers) for model in files}
        say(f"\n{HEADINGS}")
        for case in cases:
            comparison.run(case, servers, expected[case.model])
            comparison.save()
        say()
        with ThreadPoolExecutor(len(flags)) as threads:
            list(threads.map(comparison.finish, servers))
    finally:
        for server in flags:
            server.stop(2)
        comparison.save()
    return comparison.faults


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, names = parser.add_argument, ", ".join(case.name for case in CASES)
    add("--cases", nargs="+", default=["*"], metavar="GLOB", help=f"of {names}")
    add("--serve", action="append", metavar="FLAGS", help="more flags; each use starts a server")
    add("--triton", default="", metavar="FLAGS", help="more flags for tritonserver")
    add("--no-triton", action="store_true")
    add("--dry-run", action="store_true")
    add("--seconds", type=float, default=2, help="of each measurement")
    add("--settle", type=float, default=0.5, help="seconds of load before each")
    add("--startup", type=float, default=60, help="seconds for the servers to get ready")
    add(
        "--clients",
        type=int,
        default=max(len(os.sched_getaffinity(0)) * 3 // 8, 1),
        help="processes",
    )
    add("--json", type=Path)
    add("--keep", type=Path, metavar="FOLDER", help="a new one, for the servers' output and logs")
    options = parser.parse_args()
    cases = [case for case in CASES if any(fnmatch(case.name, glob) for glob in options.cases)]
    if not cases:
        parser.error(f"no case matches: they are {names}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(options.clients, load.prepare) as clients, tempfile.TemporaryDirectory() as tmp:
        if options.keep:
            options.keep.mkdir(parents=True)
        faults = compare(options, cases, clients, Path(options.keep or tmp).resolve())
    sys.exit(f"{len(faults)} things failed." if faults else 0)


if __name__ == "__main__":
    main()
