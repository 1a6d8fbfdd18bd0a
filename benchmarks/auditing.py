"""Looks for the audit's false alarms, and measures its cost: python -m benchmarks.auditing.

Each architecture is served in fp16 by a process of its own, side by side. Every joined or padded
batch is audited for as long as time allows, and the rest of the requests then run at the default
rate. Every model is sound, so any mismatch is a false alarm. Last, with the GPU to itself, one
process compares an engine at the default rate with one that has no audit.

Exports are kept in ``--models``. To save the GPU's time, make them anywhere with ``--export``.
"""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from time import monotonic

import anyio
import numpy as np

import trt_async
from benchmarks.exporting import TEXT
from benchmarks.models import FOLDER
from benchmarks.small_architectures import ARCHITECTURES, LONGEST
from trt_async.events import Audited, Gap, Inferred, Mismatched
from trt_async.scheduling import audits

EVERY_BATCH = {"FIRST": 10**12, "FIRST_SECONDS": 0, "RUNS": 3}
SERVING, ENDED = 0.80, 0.98  # By these shares of the time, the first part and the second are over.
UNAUDITED_RATE = 70_000  # Requests a second that all the processes together are sure to reach.
ROUNDS = 6


@dataclass
class Plan:
    backend: str
    models: Path
    requests: int
    max_batch: int
    began: float
    seconds: float
    most_each: int

    def at(self, share):
        return self.began + share * self.seconds

    def say(self, words):
        print(f"{monotonic() - self.began:5.1f} s  {words}\n", end="", flush=True)


@dataclass
class Counts:
    """Of one engine, from its events."""

    sums: Counter = field(default_factory=Counter)
    share: float = 0.0
    alarms: list = field(default_factory=list)


async def follow(harness, counts, task_status):
    async with harness.events(capacity=1_000_000) as events:
        task_status.started()
        async for event in events:
            if type(event) is Gap:
                print(f"{event.lost:,} events were missed, so some counts are too low", flush=True)
            elif (own := counts.get(getattr(event, "engine", 0))) is None:
                continue
            elif type(event) is Inferred:
                own.sums.update(requests=len(event.requests), batch_gpu_us=event.parts_us.gpu)
            elif type(event) is Audited:
                own.share = max(own.share, event.share)
                own.sums.update(audits=1, compared=event.requests, comparisons=event.comparisons)
                own.sums.update(excused=event.excused, audit_gpu_us=event.gpu_us)
            elif type(event) is Mismatched:
                own.alarms.append(repr(event))


def exported(name, folder, seconds=None):
    if not (path := folder / f"small-{name}.onnx").exists():
        command = [sys.executable, "-m", "benchmarks.small_architectures", name, path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        if done.returncode:
            raise RuntimeError(f"it cannot be exported: {done.stderr.strip()[-300:]}")
    return path


async def load(harness, name, plan, **options):
    if ARCHITECTURES[name].inputs is TEXT:
        lengths = trt_async.LengthBuckets(1, [LONGEST // 2, LONGEST], dict.fromkeys(TEXT, 0))
        options |= {"axes": {"length": (1, LONGEST // 2, LONGEST)}, "lengths": lengths}
    options |= {"max_batch": plan.max_batch, "lanes": 1, "precision": "fp16"}
    engine = await harness.load(exported(name, plan.models), **options)
    await engine.warmup()  # So that there are other kernels to compare with.
    return engine


def fresh(name, random, count):
    """No two are alike. They are cut from one array, since to make each would take too long."""
    whole, requests = ARCHITECTURES[name].request(random, count, LONGEST), []
    for row, length in enumerate(random.integers(3, LONGEST + 1, count).tolist()):
        cut = np.s_[row : row + 1, :length] if "input_ids" in whole else np.s_[row : row + 1]
        requests.append({key: x[cut] for key, x in whole.items()})
    return requests


async def send(engine, requests):
    async with engine.map(requests) as results:
        async for _ in results:
            pass


async def serve(engine, name, plan, sent, counts, pipe):
    """Waves of any size make batches of every size."""
    random, own, next_word = np.random.default_rng(0), 0, 0
    defaults = {key: getattr(audits, key) for key in EVERY_BATCH}
    vars(audits).update(EVERY_BATCH)
    usual, at_least_until = None, monotonic() + plan.seconds / 30
    while own < plan.most_each and not counts.alarms and (now := monotonic()) < plan.at(SERVING):
        if (left := plan.requests - sent.value) <= 0 and now > at_least_until:
            break
        if not usual and now > max(plan.at(SERVING) - left / UNAUDITED_RATE, at_least_until):
            vars(audits).update(defaults)
            usual = fresh(name, random, 16 * plan.max_batch)
        size = int(random.integers(1, plan.max_batch * random.choice([1, 8, 8]) + 1))
        await send(engine, wave := usual or fresh(name, random, size))
        own += len(wave)
        with sent.get_lock():
            sent.value += len(wave)
        if now > next_word:
            pipe.send(("counts", counts))
            next_word = now + 1
    vars(audits).update(defaults)


async def measure_cost(harness, name, plan, counts):
    engines = {audit: await load(harness, name, plan, audit=audit) for audit in (True, False)}
    counts[engines[True].id] = own = Counts()
    wave, rates = fresh(name, np.random.default_rng(1), 32 * plan.max_batch), {True: [], False: []}
    longest = 1 if plan.backend == "dry-run" else 14
    turn = min(max(plan.at(ENDED) - 1.5 - monotonic(), 1), longest) / (2 * ROUNDS + 4)

    async def rate(audit, seconds):
        began, done = monotonic(), 0
        while not done or monotonic() < began + seconds:
            await send(engines[audit], wave)
            done += len(wave)
        return done / (monotonic() - began)

    async def say_share(when):
        await anyio.sleep(0.15)  # Events come in bursts.
        sums, own.sums = own.sums, Counter()
        share = sums["audit_gpu_us"] / max(sums["audit_gpu_us"] + sums["batch_gpu_us"], 1)
        plan.say(
            f"cost, {name}, {when}: {sums['audits']} audits in {sums['requests']:,} requests took "
            f"{share:.2%} of {(sums['audit_gpu_us'] + sums['batch_gpu_us']) / 1e6:.2f} s of the GPU"
        )

    for size in [*range(1, plan.max_batch + 1)] * 2:  # Every bucket has its first audits.
        await send(engines[True], wave[size:][:size])
    await rate(True, 3 * turn)
    await rate(False, turn)
    await say_share("warming up")
    batches = engines[True].statistics().executions
    for number in range(ROUNDS):
        for audit in (True, False) if number % 2 else (False, True):
            rates[audit].append(await rate(audit, turn))
    await say_share(f"{'warm' if batches >= audits.WARM else 'NOT warm'} after {batches:,} batches")
    on, off = (np.mean(rates[audit]) for audit in (True, False))
    plan.say(
        f"cost, {name}: {on:,.0f} requests/s with the audit, and {off:,.0f} without "
        f"({on / off - 1:+.1%}); the rounds without it span {np.ptp(rates[False]) / off:.1%}"
    )


async def work(name, plan, sent, pipe):
    exported(name, plan.models, plan.at(SERVING) - monotonic())
    plan.say(f"{name} is exported")
    counts = {}
    async with trt_async.open_harness(backend=plan.backend) as harness:
        engine = await load(harness, name, plan)
        plan.say(f"{name} is loaded")
        async with anyio.create_task_group() as tasks:
            counts[engine.id] = own = Counts()
            await tasks.start(follow, harness, counts)
            await serve(engine, name, plan, sent, own, pipe)
            await anyio.sleep(0.15)
            pipe.send(("counts", own))
            pipe.send(("done", str(harness.report().runs[0].gates["answers"].verdict)))
            if await anyio.to_thread.run_sync(pipe.recv):
                await measure_cost(harness, name, plan, counts)
            tasks.cancel_scope.cancel()
        pipe.close()  # Nobody need wait for the teardown.


def process(name, plan, sent, pipe):
    try:
        anyio.run(work, name, plan, sent, pipe)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        plan.say(f"{name} FAILED: {type(error).__name__}: {str(error)[:600]}")


def listen(pipes, plan, until, counts, verdicts):
    """Until each of these processes is done or gone, or the time is up."""
    next_word = monotonic() + 10
    while pipes and (left := until - monotonic()) > 0:
        for pipe in wait(pipes, left):
            try:
                kind, news = pipe.recv()
            except (EOFError, OSError):
                del pipes[pipe]
                continue
            if kind == "done":
                verdicts[pipes.pop(pipe)] = news
            else:
                counts[pipes[pipe]] = news
        if counts and monotonic() > next_word:
            sums, next_word = sum((it.sums for it in counts.values()), Counter()), monotonic() + 10
            plan.say(f"{sums['requests']:,} requests so far, {sums['compared']:,} compared")


def show(names, counts, verdicts):
    columns = ("requests", "compared", "comparisons", "excused")
    total = Counts(
        sum((it.sums for it in counts.values()), Counter()),
        max((it.share for it in counts.values()), default=0),
        [alarm for it in counts.values() for alarm in it.alarms],
    )
    print(f"\n{'':12}" + "".join(f"{it:>13}" for it in (*columns, "largest/tol.", "false alarms")))
    for name in [*names, "in all"]:
        it = total if name == "in all" else counts.get(name, Counts())
        figures = "".join(f"{it.sums[column]:>13,}" for column in columns)
        gate = "" if it is total else verdicts.get(name, "did not finish")
        print(f"{name:12}{figures}{it.share:>13.3f}{len(it.alarms):>13}  {gate}")
    print(*total.alarms, sep="\n", flush=True)
    return total


def run(names, plan):
    context = multiprocessing.get_context("spawn")
    sent, pipes, processes = context.Value("q", 0), {}, {}
    for name in names:
        ours, theirs = context.Pipe()
        processes[name] = context.Process(target=process, args=(name, plan, sent, theirs))
        processes[name].start()
        theirs.close()
        pipes[ours] = name
    counts, verdicts = {}, {}
    try:
        listen(dict(pipes), plan, plan.at(SERVING) + 2, counts, verdicts)
        total = show(names, counts, verdicts)
        chosen = next((name for name in names if verdicts.get(name) == "passed"), None)
        for name in set(names) - {chosen}:
            processes[name].kill()
        for pipe in [pipe for pipe, name in pipes.items() if name == chosen]:
            pipe.send(True)
            listen({pipe: chosen}, plan, plan.at(ENDED) + 5, {}, {})
    finally:
        for each in processes.values():
            each.kill()
            each.join()
    served = sum(it.sums["compared"] > 0 for it in counts.values())
    plan.say(f"{served} architectures were audited, with {len(total.alarms)} false alarms")
    return 1 if total.alarms or total.sums["requests"] < plan.requests else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), metavar="ARCHITECTURE")
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--seconds", type=float, default=100)
    parser.add_argument("--requests", type=int, help="a million, or 2,000 in a dry run")
    parser.add_argument("--dry-run", action="store_true", help="with no GPU, and smaller batches")
    parser.add_argument("--export", action="store_true", help="only make the ONNX files")
    given = parser.parse_args()
    given.models.mkdir(parents=True, exist_ok=True)
    if given.export:
        for name in given.names:
            try:
                print(exported(name, given.models), flush=True)
            except RuntimeError as error:
                print(f"{name}: {error}", flush=True)
        return 0
    backend, max_batch = ("dry-run", 8) if given.dry_run else ("tensorrt", 64)
    requests = given.requests or (2000 if given.dry_run else 1_000_000)
    most_each = -(-requests // max(len(given.names) * 2 // 3, 1))  # A third of them may fail.
    plan = Plan(backend, given.models, requests, max_batch, monotonic(), given.seconds, most_each)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    with contextlib.ExitStack() as stack:
        if "TRT_ASYNC_CACHE" not in os.environ:  # The second part loads what the first has built.
            os.environ["TRT_ASYNC_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())
        return run(given.names, plan)


if __name__ == "__main__":
    sys.exit(main())
