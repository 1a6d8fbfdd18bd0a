"""Runs each case, on each event loop, in a process of its own.

The processes prepare side by side, since compiling kernels takes most of the time. They are then
measured one at a time, in rounds. One that dies or hangs is reported, and the others go on.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import defaultdict
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from numbers import Real

import anyio

import trt_async
from benchmarks.targets import number

LOOPS = ("asyncio", "trio")
TO_PREPARE = 240  # Seconds, for all the cases together.
TO_MEASURE = 30  # Seconds, for one round of one case.


class Lost(Exception):
    """A child has died, or has been killed for taking too long."""


class Child:
    """Calls ``function(pipe, *arguments)`` in a new interpreter."""

    def __init__(self, function, *arguments):
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_run, args=(function, theirs, *arguments), daemon=True)
        self._process.start()
        theirs.close()

    def receive(self, seconds):
        if not self.pipe.poll(seconds):
            os.kill(self._process.pid, signal.SIGUSR1)  # It prints the stack of each thread.
            self._process.join(0.2)
            self.kill()
            raise Lost("took too long")
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.kill()
            raise Lost("died") from None

    def ask(self, seconds):
        try:
            self.pipe.send(None)
        except OSError:
            raise Lost("died") from None
        return self.receive(seconds)

    def kill(self):
        """The peers were never written to be torn down, so this is how every child ends."""
        self._process.kill()


def _run(function, *arguments):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    function(*arguments)


@dataclass
class Results:
    #: For each loop, each figure's value in every round.
    figures: dict = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    problems: list = field(default_factory=list)

    def add(self, title, loop, figures):
        """They are printed at once, so that a run which is cut short still tells something."""
        for key, value in figures.items():
            self.figures[loop][key].append(value)
        shown = (f"{k} = {number(v)}" for k, v in figures.items() if isinstance(v, Real))
        print(f"{title}: {'; '.join(shown)}", flush=True)

    def exit(self):
        sys.exit("\n".join(f"FAILED: {problem}" for problem in self.problems) or None)

    def complain(self, problem):
        self.problems.append(problem)
        print(f"FAILED: {problem}", flush=True)


def measure(
    cases,
    rounds,
    folder,
    *,
    to_prepare=TO_PREPARE,
    to_measure=TO_MEASURE,
    after_each=lambda results: None,
    **options,
):
    """``cases`` has pairs of a case and a loop, and ``options`` are for ``open_harness``."""
    results, children = Results(), {}
    for case, loop in cases:
        log = f"{folder}/{case.__name__}-{loop}.jsonl"
        children[f"{case.__name__} on {loop}", loop] = Child(_serve, case, loop, log, options)
    ready = _wait_until_ready(children, to_prepare, results)
    for turn in range(1, rounds + 1):
        for (name, loop), child in list(ready.items()):
            started = time.monotonic()
            try:
                figures, failure = child.ask(to_measure)
            except Lost as lost:
                results.complain(f"{name} {lost} in round {turn}")
                del ready[name, loop]
                continue
            results.add(f"{name}, round {turn} ({time.monotonic() - started:.1f} s)", loop, figures)
            if failure:
                results.complain(f"{name} did not pass the gates in round {turn}: {failure}")
            after_each(results)
    for child in ready.values():
        child.kill()
    return results


def _wait_until_ready(children, seconds, results):
    started, waiting, ready = time.monotonic(), {c.pipe: key for key, c in children.items()}, {}
    while waiting:
        left = max(started + seconds - time.monotonic(), 0)
        for pipe in wait(waiting, left) or list(waiting):
            name, _ = key = waiting.pop(pipe)
            try:
                ready[key] = children[key].receive(0)
                print(f"{name} is ready after {time.monotonic() - started:.0f} s", flush=True)
            except Lost as lost:
                results.complain(f"{name} {lost} while it prepared")
    for gpu, tensorrt in set(ready.values()):
        print(f"\n{gpu}, TensorRT {tensorrt}\n" if gpu else "\nNo GPU\n", flush=True)
    return {key: child for key, child in children.items() if key in ready}


def _serve(pipe, case, loop, log, options):
    async def serve():
        async with (
            trt_async.open_harness(log, **options) as harness,
            trt_async.open_harness(**options) as unlogged,
        ):
            try:
                await _take_turns(pipe, case(harness, unlogged), harness)
            except Exception:  # Closing the harnesses might hang, and would hide this.
                traceback.print_exc()
                os._exit(1)

    anyio.run(serve, backend=loop)


async def _take_turns(pipe, rounds, harness):
    await anext(rounds)
    _wait_until_quiet()
    header = harness.report().runs[0].header
    pipe.send((header.gpu, header.tensorrt))
    while True:
        pipe.recv()
        gc.collect()  # Or what preparing has left would bring on a full collection in some round.
        figures, report = await anext(rounds), harness.report()
        pipe.send((figures, str(report) if report.verdict == "failed" else None))


def _wait_until_quiet(patience=60):
    """TensorRT-RTX goes on tuning Polygraphy's kernels in the background."""
    for _ in range(patience * 4):
        before = time.process_time()
        time.sleep(0.25)
        if time.process_time() - before < 0.02:
            return
