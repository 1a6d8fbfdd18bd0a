"""Measures trt_async beside Polygraphy and a bare blocking loop: python -m benchmarks.inference.

Every case, on each event loop, has a process of its own. They prepare side by side, since
compiling kernels takes most of the time, and are then measured one at a time, in several rounds.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict

import anyio

import trt_async
from benchmarks import cases

LOOPS = ("asyncio", "trio")
CASES = (
    *("small", "blocking", "device", "resnet", "timing", "batched", "arrivals"),
    *("bert", "reshaping", "bert_polygraphy", "waiting", "stalls"),
)
LOOPLESS = ("blocking", "bert_polygraphy")  # These run once, and count for both loops.

#: What is shown, how it follows from the figures, and its target.
ROWS = [
    ("Small: latency / bare loop", lambda f: f["small"] / f["small bare"], "<=", 1),
    ("Small: Polygraphy / latency", lambda f: f["small polygraphy"] / f["small"], ">=", 6),
    ("Blocking: latency / bare loop", lambda f: f["blocking"] / f["blocking bare"], "<=", 1),
    ("Device path / host path", lambda f: f["device path"] / f["host path"], "<=", 1.5),
    ("Chain: on device / on host", lambda f: f["chain on device"] / f["chain on host"], "<=", 1),
    ("5,000 a second: p50, ms", lambda f: f["5000 p50"], "<=", 2.5),
    ("5,000 a second: p99, ms", lambda f: f["5000 p99"], "<=", 5),
    ("9,000 a second: p50, ms", lambda f: f["9000 p50"], "<=", 4),
    ("9,000 a second: p99, ms", lambda f: f["9000 p99"], "<=", 7),
    ("Urgent behind 4,000: p50, ms", lambda f: f["urgent p50"], "<=", 6),
    ("The others / ceiling", lambda f: f["behind urgent"] / f["arrivals ceiling"], ">=", 0.9),
    ("Ledger for batched ResNet-50, MiB", lambda f: f["ledger MiB"], "<=", 700),
    ("ResNet-50: latency / bare loop", lambda f: f["resnet"] / f["resnet bare"], "<=", 0.92),
    (
        "64 callers / bare loop",
        lambda f: f["resnet 64 callers"] * f["resnet bare"] / 1e6,
        ">=",
        3.5,
    ),
    ("Batched / ceiling", lambda f: f["batched"] / f["ceiling"], ">=", 0.92),
    ("Batched / Polygraphy", lambda f: f["batched"] * f["resnet polygraphy"] / 1e6, ">=", 15),
    ("Batched: loop lag p99, ms", lambda f: f["batched lag p99"], "<=", 3),
    ("One caller: batching on / off", lambda f: f["lone logged"] / f["lone unbatched"], "<=", 1.05),
    ("BERT / Polygraphy", lambda f: f["bert"] / f["bert polygraphy"], ">=", 8),
    ("BERT: graphs captured under load", lambda f: f["bert captures"], "<=", 0),
    ("Batched: log on / off", lambda f: f["batched"] / f["batched unlogged"], ">=", 0.97),
    ("CPU for the log, us a request", lambda f: f["log cpu"], "<=", 3),
    ("GPU's part: error for 1 image", lambda f: _error(f, 1), "<=", 0.1),
    ("GPU's part: error for 32", lambda f: _error(f, 32), "<=", 0.1),
    ("CPU while waiting, % of a core", lambda f: f["cpu waiting"], "<=", 15),
    ("CPU when idle, % of a core", lambda f: f["cpu idle"], "<=", 0.5),
    ("Longest loop stall, ms", lambda f: max(f[k] for k in _STALLS), "<=", 10),
    ("Stall to replace a context, ms", lambda f: f["reshaping stall"], "<=", 10),
]
_STALLS = ("stall building", "stall loading", "stall new shapes")


def _error(figures, rows):
    return abs(figures[f"logged gpu {rows}"] / figures[f"events {rows}"] - 1)


async def _serve_turns(case, pipe, log):
    async with trt_async.open_harness(log) as harness, trt_async.open_harness() as unlogged:
        rounds = case(harness, unlogged)
        await anext(rounds)
        _wait_until_quiet()
        pipe.send(harness.report().runs[0].header)
        while pipe.recv():
            figures = await anext(rounds)
            assert harness.report().verdict != "failed", harness.report()
            pipe.send(figures)
        os._exit(0)  # The peers were never written to be torn down.


def _wait_until_quiet(patience=60):
    """TensorRT-RTX goes on tuning Polygraphy's kernels in the background."""
    for _ in range(patience * 4):
        before = time.process_time()
        time.sleep(0.25)
        if time.process_time() - before < 0.02:
            return


def _child(case, loop, pipe, log):
    anyio.run(_serve_turns, case, pipe, log, backend=loop)


def measure(functions, rounds, folder, loops=LOOPS):
    spawn, pipes, started = multiprocessing.get_context("spawn"), {}, time.monotonic()
    for name, case in functions.items():
        for loop in loops[:1] if name in LOOPLESS else loops:
            pipes[name, loop], theirs = spawn.Pipe()
            log = f"{folder}/{name}-{loop}.jsonl"
            spawn.Process(target=_child, args=(case, loop, theirs, log), daemon=True).start()
            theirs.close()
    seen = {loop: defaultdict(list) for loop in loops}
    for turn in range(rounds + 1):
        for (name, loop), pipe in list(pipes.items()):
            try:
                if turn == 0:
                    header = pipe.recv()
                    print(f"{name} on {loop} is ready by {time.monotonic() - started:.0f} s")
                    continue
                pipe.send(True)
                for key, value in pipe.recv().items():
                    for each in loops if name in LOOPLESS else [loop]:
                        seen[each][key].append(value)
            except EOFError:
                print(f"{name} on {loop} died")
                del pipes[name, loop]
    for pipe in pipes.values():
        pipe.send(False)
    print(f"\n{header.gpu}, TensorRT {header.tensorrt}, medians of {rounds} rounds")
    return seen


def show(seen, rows=ROWS):
    figures = [{k: statistics.median(v) for k, v in seen[loop].items()} for loop in seen]
    print(f"{'':36}" + "".join(f"{loop:>10}" for loop in seen))
    for key in figures[0]:
        print(f"{key:36}" + "".join(f"{f.get(key, float('nan')):10.1f}" for f in figures))
    print()
    for label, derive, relation, target in rows:
        try:
            values = [derive(f) for f in figures]
        except KeyError:  # That case was not run.
            continue
        met = all(v <= target if relation == "<=" else v >= target for v in values)
        shown = "".join(f"{value:10.3f}" for value in values)
        print(f"{label:36}{shown}   {relation} {target:<5} {'met' if met else 'MISSED'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", help="write every round's figures here")
    arguments = parser.parse_args()
    chosen = {name: getattr(cases, name) for name in arguments.cases}
    with tempfile.TemporaryDirectory() as folder:
        results = measure(chosen, arguments.rounds, folder)
    show(results)
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump(results, file)
