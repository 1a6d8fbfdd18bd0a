"""ResNet-50 over HTTP: trt_async against a Starlette handler that calls Polygraphy in a thread.

    python -m benchmarks.serving --plan resnet50.plan --json serving.json

The plan takes ``x``, fp16 [1 to 32, 3, 224, 224], and gives ``y``. With ``--dry-run`` a trivial
model of that size runs on the CPU, which shows the cost of HTTP and nothing about a GPU.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import trt_async
from benchmarks import serving_apps as apps
from benchmarks import serving_load as load

CONNECTIONS = 64
TARGET = 3
SERVERS = {
    "uvicorn, asyncio": apps.uvicorn_asyncio,
    "hypercorn, trio": apps.hypercorn_trio,
    "the same, tuned": apps.hypercorn_large_reads,
}
APPS = {"polygraphy": apps.peer, "trt_async": apps.ours, "empty": apps.empty}
SETTLE = 1.0  # Seconds of load before each measurement.
STARTUP = 90

SPAWN = multiprocessing.get_context("spawn")


class Contender:
    """One app under one server, in a process of its own. It costs nothing while it is idle."""

    def __init__(self, server, app, model, dry_run, folder):
        self.row = {"server": server, "app": app}
        self.log = Path(folder, f"{SERVERS[server].__name__}.{app}.jsonl")
        with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen(2 * CONNECTIONS)
            self.port = listener.getsockname()[1]
            arguments = (SERVERS[server], APPS[app], listener, model, dry_run, self.log)
            self.process = SPAWN.Process(target=apps.serve, args=arguments)
            self.process.start()

    def answers(self, deadline):
        """To each image, alone. The first waits for the app to start."""
        connection = load.Connection(self.port, max(deadline - time.monotonic(), 5))
        answers = [connection.ask(index) for index in range(load.IMAGES)]
        connection.close()
        return answers

    def measure(self, clients, processes, seconds, expected):
        start = time.monotonic() + SETTLE
        share = (self.port, CONNECTIONS // processes, start, start + seconds, expected)
        futures = [clients.submit(load.drive, *share) for _ in range(processes)]
        time.sleep(max(start - time.monotonic(), 0))
        before = self._loop_seconds()
        time.sleep(seconds)
        busy = self._loop_seconds() - before
        latencies, errors = np.array([row for f in futures for row in f.result()]).T
        self.row |= {
            "requests_per_s": len(latencies) / seconds,
            "median_ms": float(np.median(latencies) * 1e3),
            "p99_ms": float(np.percentile(latencies, 99) * 1e3),
            "loop_cpu_us": busy / len(latencies) * 1e6,
        }
        if self.row["app"] != "empty":
            self.row["wrong"] = int((~(errors <= load.TOLERANCE)).sum())  # NaN is wrong too.
            self.row["worst_error"] = float(errors.max())

    def finish(self):
        self.process.join(15)
        self.process.kill()
        if self.log.exists():
            (run,) = trt_async.check(self.log).runs
            self.row |= {"verdict": run.verdict, "runtime_proof": run.runtime_proof}
            self.row |= {"gpu": run.header.gpu, "tensorrt": run.header.tensorrt}

    def _loop_seconds(self):
        """The CPU time of the main thread, which runs the event loop."""
        stat = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/stat").read_text()
        user, system = stat.rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def compare(contenders, seconds):
    processes = 8 if os.cpu_count() >= 12 else 1
    deadline, answers = time.monotonic() + STARTUP, {}
    with ProcessPoolExecutor(processes, SPAWN) as clients:
        list(clients.map(time.sleep, [0.5] * processes))  # Start them all.
        for contender in contenders:
            try:
                answers[contender] = contender.answers(deadline)
            except OSError as error:
                contender.row["error"] = f"did not start: {error!r}"
        for contender in answers:
            reference, expected = next(iter(answers.items()))  # Polygraphy's, if it runs.
            pairs = itertools.permutations(expected, 2)
            contender.row["checked_against"] = reference.row["app"]
            # Unless this is over the tolerance, an answer to the wrong image could pass.
            contender.row["least_gap"] = min(load.error(a, b) for a, b in pairs)
            try:
                contender.measure(clients, processes, seconds, expected)
            except (OSError, ValueError) as error:
                contender.row["error"] = repr(error)


def trivial_model(folder):
    import onnx

    text = """<ir_version: 10, opset_import: ["": 21]>
    trivial (float16[n, 3, 224, 224] x) => (float16[n, 1000] y)
    <int64[1] start = {0}, int64[1] stop = {150000}, int64[1] axis = {1}, int64[1] step = {150}>
    { flat = Flatten(x)  y = Slice(flat, start, stop, axis, step) }"""
    path = os.path.join(folder, "trivial.onnx")
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def show(rows):
    print(f"{'':30}{'requests/s':>11}{'median ms':>11}{'p99 ms':>9}{'loop µs':>9}{'wrong':>7}")
    for row in rows:
        print(f"{row['server']:18}{row['app']:12}", end="")
        if "error" in row:
            print(row["error"])
            continue
        figures = "{requests_per_s:11,.0f}{median_ms:11.1f}{p99_ms:9.1f}{loop_cpu_us:9.0f}"
        print(figures.format(**row), f"{row.get('wrong', '-'):>6} ", row.get("verdict", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--plan")
    which.add_argument("--dry-run", action="store_true")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model = options.plan or trivial_model(folder)
        pairs = itertools.product(SERVERS, APPS)
        contenders = [Contender(*pair, model, options.dry_run, folder) for pair in pairs]
        try:
            compare(contenders, options.seconds)
        finally:
            for contender in contenders:
                contender.process.terminate()
            for contender in contenders:
                contender.finish()

    rows = [contender.row for contender in contenders]
    ratios = {
        ours["server"]: ours["requests_per_s"] / peer["requests_per_s"]
        for peer, ours in zip(rows[::3], rows[1::3], strict=True)
        if "error" not in peer | ours
    }
    show(rows)
    aim = "dry-run, so no evidence about a GPU" if options.dry_run else f"target {TARGET}x"
    for server, ratio in ratios.items():
        print(f"{server}: {ratio:.2f}x Polygraphy ({aim})")
    if any(not row.get("least_gap", 1) > load.TOLERANCE for row in rows):
        print("The model's answers to two images are alike, so a mix-up could have passed.")
    if options.json:
        setup = {"dry_run": options.dry_run, "connections": CONNECTIONS, "seconds": options.seconds}
        options.json.write_text(json.dumps({**setup, "rows": rows, "ratios": ratios}, indent=2))
    bad = (r.get("error") or r.get("wrong") or r.get("verdict", "passed") != "passed" for r in rows)
    sys.exit(int(any(bad)))


if __name__ == "__main__":
    main()
