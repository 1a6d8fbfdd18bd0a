"""``trt-async serve`` beside Triton, with the same plans and the same load generators.

    python -m benchmarks.serving --json serving.json
    python -m benchmarks.serving --rows 'grpc-*' --peers triton --serve='' --serve='--workers 4'
    TRITON_NUMPY=numpy-1 python -m benchmarks.serving --rows '*-py_*'

``wrk``, ``perf_analyzer`` and ``tritonserver`` must be on PATH, as far as the rows and peers need
them, with Triton's Python backend in ``TRITON_BACKENDS``. Take ``perf_analyzer`` from tritonclient
2.41, as later ones are slow with images. With ``--backend dry-run`` the servers run stand-ins on
the CPU, which shows nothing about a GPU. It exits 1 if a request failed, an answer was wrong or a
log did not pass, but not if a target is missed.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import triton_environment
from benchmarks.serving.comparison import Comparison
from benchmarks.serving.generators import GENERATORS
from benchmarks.serving.pipelines import PIPELINES
from benchmarks.serving.rows import ROWS

PEERS = ("triton", "nothing", "app", "bare")


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse():
    """Return the options, and the rows that they choose."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, ", ".join(row.name for row in ROWS)
    threads = max(len(os.sched_getaffinity(0)) // 2, 2)
    peers = "Triton, its model that does nothing, InferenceApp, and a bare ASGI app; all by default"
    add("--rows", nargs="+", default=["*"], metavar="GLOB", help=f"of {names}")
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help=peers)
    add("--serve", action="append", metavar="FLAGS", help="more flags; each use starts a server")
    add("--triton", default="", metavar="FLAGS", help="more flags for tritonserver")
    add("--backend", default="tensorrt", choices=("tensorrt", "dry-run"))
    add("--runs", type=positive, default=3, help="for each figure, which is their median")
    add("--seconds", type=positive, default=2, help="of each run")
    add("--warmup", type=int, default=3, help="seconds of load, for the first audits")
    add("--threads", type=positive, default=threads, help="of a load generator")
    add("--startup", type=float, default=150, help="seconds for the servers to get ready")
    add("--json", type=Path, help="a file for the figures, which is written after each row")
    add("--keep", type=Path, metavar="FOLDER", help="a new one, for the servers' output and logs")
    options = parser.parse_args()

    for glob in options.rows:
        if not any(fnmatch(row.name, glob) for row in ROWS):
            parser.error(f"no row matches {glob}: they are {names}")
    rows = [row for row in ROWS if any(fnmatch(row.name, glob) for glob in options.rows)]
    programs = {GENERATORS[row.protocol].PROGRAM for row in rows}
    if {"triton", "nothing"} & {*options.peers}:
        programs.add("tritonserver")
        if any(row.model in PIPELINES for row in rows) and not triton_environment.numpy_folder():
            parser.error(f"Triton needs NumPy 1 for the rows *-py_*. {triton_environment.ADVICE}")
    if missing := sorted(program for program in programs if not shutil.which(program)):
        parser.error(f"not on PATH: {', '.join(missing)}. --rows and --peers can do without them.")
    return options, rows


def main():
    options, rows = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # This lets it stop the servers.
    with tempfile.TemporaryDirectory() as temporary:
        if options.keep:
            options.keep.mkdir(parents=True)
        comparison = Comparison(options, rows, Path(options.keep or temporary).resolve())
        comparison.run()
    sys.exit(f"Failures: {len(comparison.faults)}." if comparison.faults else 0)


if __name__ == "__main__":
    main()
