"""Starts Triton, or us, on the twins and the pipelines, and runs the script against either."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress

from benchmarks import triton_environment
from tests.triton import pipelines
from tests.triton.clients import Client, outcome
from tests.triton.script import CALLS
from tests.triton.twins import AT_START, Twins

CONTROL = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in AT_START)]


class Server:
    http: str  # Each is a host and a port.
    grpc: str

    def __init__(self, process, log, twins):
        self.process, self.log, self.twins = process, log, twins

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not (found := condition()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return found

    def run_script(self):
        with closing(Client(self, "http")) as http, closing(Client(self, "grpc")) as grpc:
            seen = {
                name: outcome(call, http if name.startswith("http") else grpc)
                for name, call in CALLS.items()
            }
        return json.loads(json.dumps(seen))


@contextmanager
def _running(folder, command, for_triton):
    twins, log = Twins(folder / "models", for_triton), folder / "output.txt"
    command = [*command, f"--model-repository={twins.path}", *CONTROL]
    pipelines.add_to(twins.path)
    variables = triton_environment.variables(folder / "environment") if for_triton else None
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=variables)
    try:
        yield Server(process, log, twins)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        process.wait()


@contextmanager
def ours(folder):
    command = [sys.executable, "-m", "trt_async", "serve", "--backend=dry-run"]
    command += ["--allow-python-models", "--port=0", "--grpc-port=0"]
    with _running(folder, command, for_triton=False) as server:
        announced = r"at http://(\S+), gRPC at ([\d.:]+)\s"
        found = server.wait_until(lambda: re.search(announced, server.log.read_text()))
        server.http, server.grpc = found.groups()
        yield server
    assert server.process.returncode == 0, server.log.read_text()


@contextmanager
def triton(folder):
    """It cannot choose its own ports. ``TRITON_BACKENDS`` may name its backends' folder."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        http, grpc = (each.getsockname()[1] for each in sockets)
    command = ["tritonserver", "--allow-metrics=false", "--exit-timeout-secs=5"]
    command += ["--http-address=127.0.0.1", f"--http-port={http}"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc}"]
    if backends := os.environ.get("TRITON_BACKENDS"):
        command.append(f"--backend-directory={backends}")
    with _running(folder, command, for_triton=True) as server:
        server.http, server.grpc = f"127.0.0.1:{http}", f"127.0.0.1:{grpc}"
        server.wait_until(lambda: "Started HTTPService" in server.log.read_text())
        server.wait_until(lambda: _accepts(http))  # It says so a moment too soon.
        yield server


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
