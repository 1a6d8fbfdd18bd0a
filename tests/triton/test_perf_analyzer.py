"""Triton's load generator works as it is. It reads a model's metadata, configuration and
statistics, and makes its own inputs and sequences from them."""

import csv
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.skipif(
    not shutil.which("perf_analyzer"), reason="needs perf_analyzer on PATH"
)

RUNS = {
    "http": ("http", "-m scale -b 2"),
    "http sequences": ("http", "-m sum"),
    "grpc": ("grpc", "-m scale -b 2"),
    "grpc sequences in a stream": ("grpc", "-m sum --streaming"),
}
#: It counts requests, not seconds, and finds any speed steady enough.
BRIEFLY = "--measurement-mode count_windows --measurement-request-count 20 -s 999"


@pytest.mark.parametrize("run", RUNS)
def test_it_measures_the_server(server, tmp_path, run):
    transport, flags = RUNS[run]
    command = ["perf_analyzer", "-i", transport, "-u", getattr(server, transport), *flags.split()]
    command += [*BRIEFLY.split(), "--concurrency-range", "2", "-f", tmp_path / "figures.csv"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    (figures,) = csv.DictReader((tmp_path / "figures.csv").read_text().splitlines())
    assert float(figures["Inferences/Second"]) > 0
    assert int(figures["Server Compute Infer"]) > 0
