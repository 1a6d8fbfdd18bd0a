"""Starts the servers, measures them row by row, and checks their logs."""

import json
import os
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.serving import answers, clients, generators, models, pipelines, table
from benchmarks.serving.measurement import Measurement
from benchmarks.serving.models import MODELS, SAMPLES
from benchmarks.serving.servers import INSTANCES, NOTHING, App, BareApp, Logged, Ours, Triton

TRITON, IDLE = "Triton", "Triton, doing nothing"
APP, BARE = "InferenceApp", "uvicorn, doing nothing"
DRAIN, LOG_CHECK = 40, 180  # These are the seconds that a server gets to stop, and its log's check.
INCONCLUSIVE = 3  # The exit code of ``trt-async check`` for that verdict.

say = partial(print, flush=True)


class Comparison:
    def __init__(self, options, rows, folder):
        self._options, self._rows, self._folder = options, rows, folder
        self._dry_run, self._began = options.backend == "dry-run", time.monotonic()
        self._results, self._logs, self._references, self.faults = {}, {}, {}, []
        programs = sorted({generators.GENERATORS[row.protocol].PROGRAM for row in rows})
        self._generators = [generators.version(program) for program in programs]

    def run(self):
        names = sorted({row.model for row in self._rows})
        files = models.files(pipelines.engines(names), self._dry_run, self._folder)
        servers = list(self._servers(files, [n for n in names if n in pipelines.PIPELINES]))
        if self._dry_run:
            say("This is a dry run, with stand-ins on the CPU. It shows nothing about a GPU.")
        if files and any(isinstance(server, Triton) for server in servers):
            work = "NumPy" if self._dry_run else "CUDA graphs of the same plans"
            say(f"Triton runs its Python backend: {INSTANCES} instances, dynamic batching, {work}.")
        say(f"The load comes from {' and '.join(self._generators)}.")
        threads = ThreadPoolExecutor(len(servers))
        try:
            ready = list(filter(None, threads.map(self._start, servers)))
            expected = {name: self._expected(name, ready) for name in names}
            say(f"\n{table.HEADINGS}")
            for row in self._rows:
                if expected[row.model]:
                    self._measure(row, ready, expected[row.model])
                    self._save()
            say()
            list(threads.map(self._finish, ready))
        finally:
            for server in servers:
                server.stop(2)
            threads.shutdown()
            self._save()
        say(f"It took {self._elapsed():.0f} s.")

    def _servers(self, files, piped):
        options = self._options
        for number, flags in enumerate(options.serve or [""]):
            name = f"trt-async {flags}".strip()
            yield Ours(name, self._folder / f"ours-{number}", files, shlex.split(flags), piped)
        for_app = {row.model: files[row.model] for row in self._rows if row.app}
        if "app" in options.peers and for_app:
            yield App(APP, self._folder / "app", for_app)
        if "bare" in options.peers and for_app:
            yield BareApp(BARE, self._folder / "bare", for_app)
        if {"triton", "nothing"} & {*options.peers}:
            yield Triton(TRITON, self._folder / "triton", files, shlex.split(options.triton), piped)

    def _start(self, server):
        """Return it if it got ready."""
        try:
            server.launch(self._options.backend)
            server.wait_until_ready(time.monotonic() + self._options.startup)
        except OSError as error:
            self._fault(f"{server.name} did not start: {error}\n{server.last_words(30)}")
            server.stop(2)  # Otherwise it could go on loading during the measurements.
            return None
        say(f"{server.name} is ready at {self._elapsed():.0f} s.")
        return server

    def _expected(self, model, servers):
        """NumPy's answers if it has the model, and otherwise Triton's to each sample alone."""
        if self._dry_run or model in ("small", pipelines.ECHO):
            source, outputs = "NumPy", pipelines.stand_in_answers(model)
        else:
            working = [server for server in servers if not isinstance(server, BareApp)]
            for server in sorted(working, key=lambda server: isinstance(server, Logged)):
                try:
                    with clients.connect(server.endpoint("http", model)) as ask:
                        source, outputs = server.name, [ask(index) for index in range(SAMPLES)]
                    break
                except clients.BadAnswer as error:
                    self._fault(f"{server.name} failed on {model}: {error}")
            else:
                return None
        say(f"Answers of {model} are checked against those of {source}.")
        self._references[model] = source
        if not answers.are_distinct(outputs, answers.rule_for(model)):
            self._fault(f"answers of {model} are alike or not finite, so a mix-up could pass")
        return outputs

    def _contenders(self, row, servers, expected):
        """For each one, this gives a label, a server, a suffix for the model, and its answers."""
        peers, y = self._options.peers, MODELS[row.model].y
        ones = [np.ones((1, *y.shape), y.dtype)] * SAMPLES
        for server in servers:
            if not isinstance(server, Triton):
                if row.app or isinstance(server, Ours):
                    yield server.name, server, "", ones if isinstance(server, BareApp) else expected
                continue
            if "triton" in peers:
                yield TRITON, server, "", expected
            if "nothing" in peers and row.model not in pipelines.PIPELINES:
                yield IDLE, server, NOTHING, ones

    def _measure(self, row, servers, expected):
        say(f"\n{row.name}, at {self._elapsed():.0f} s")
        options, measurements, last_words = self._options, {}, {}
        for label, server, suffix, outputs in self._contenders(row, servers, expected):
            endpoint = server.endpoint(row.protocol, row.model, suffix)
            folder = server.folder / f"{row.name}{suffix}"
            last_words[label] = server.last_words
            measurements[label] = Measurement(
                endpoint, row.in_flight, outputs, options.threads, folder, server.cpu_seconds
            )
        if options.warmup and row.in_flight > 1:  # A first burst stalls while memory grows.
            for measurement in measurements.values():
                measurement.run(options.warmup, timed=False)
        for _ in range(options.runs):  # They take turns, so that a slow spell is shared.
            for measurement in measurements.values():
                measurement.run(options.seconds)

        results = {label: each.result() for label, each in measurements.items()}
        self._results[row.name] = {"target": row.target, "servers": results}
        for label, result in results.items():
            say(table.figures(label, result))
            if faults := "; ".join(result["faults"]):
                self._fault(f"{row.name}, {label}: {faults}\n{last_words[label](5)}".strip())
        self._rate(row, {label: each for label, each in results.items() if not each["faults"]})

    def _rate(self, row, results):
        """Add the ratios to Triton's figures, and say whether the target is met."""
        triton = results.get(TRITON)
        for label, result in results.items():
            if triton and label not in (TRITON, IDLE, BARE):
                result["ratio"] = result["requests_per_s"] / triton["requests_per_s"]
                result["p99_ratio"] = result["p99_ms"] / triton["p99_ms"]
                if row.target and label != APP:
                    result["met"] = row.is_met(result, triton)
                say(table.ratio(row, label, result))

    def _finish(self, server):
        code = server.stop(DRAIN)
        if not isinstance(server, Logged):
            return
        if code not in server.CLEAN_EXITS:
            self._fault(f"{server.name} exited with {code}\n{server.last_words(30)}")
        try:
            check = server.check_log(LOG_CHECK)
        except subprocess.TimeoutExpired:
            self._fault(f"the log of {server.name} was not checked in time")
            return
        # With no engine no gate applies, so the log need only show no failure.
        passed = check.returncode in ((0,) if server.files else (0, INCONCLUSIVE))
        self._logs[server.name] = {"passed": passed, "report": check.stdout}
        if not passed:
            self._fault(f"the log of {server.name} did not pass\n{check.stdout}{check.stderr}")
        else:
            say(f"The log of {server.name} passes.", "; ".join(check.stdout.splitlines()[-2:]))

    def _elapsed(self):
        return time.monotonic() - self._began

    def _fault(self, text):
        self.faults.append(text)
        say(f"FAILED: {text}")

    def _save(self):
        if self._options.json:
            results = {key: vars(self._options)[key] for key in ("backend", "seconds", "runs")}
            results |= {"cores": len(os.sched_getaffinity(0)), "generators": self._generators}
            results |= {"references": self._references}
            results |= {"rows": self._results, "logs": self._logs, "faults": self.faults}
            self._options.json.write_text(json.dumps(results, indent=2))
