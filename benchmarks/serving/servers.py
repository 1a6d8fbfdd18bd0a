"""Starts and stops the servers that are compared."""

import http.client
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from benchmarks import triton_environment
from benchmarks.serving import pipelines
from benchmarks.serving.clients import HOST, Endpoint
from benchmarks.serving.models import MODELS, configuration

ROOT = Path(__file__).resolve().parents[2]
INSTANCES = 3
NOTHING = "-nothing"  # The suffix of a model that has another's inputs and outputs, and no work.


_PORTS = iter(random.sample(range(20_000, 30_000), 10_000))


def _free_port():
    """Linux gives higher ones to clients, which could take one while its server is loading."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise OSError("no port is free")


class Server:
    """It has a session of its own, so that its processes can be stopped together."""

    def __init__(self, name, folder, files, flags=(), pipelines=()):
        self.name, self.folder, self.files, self.flags = name, folder, files, flags
        self.pipelines, self.process = pipelines, None
        folder.mkdir(parents=True)
        self.repository, self.output = folder / "repository", folder / "output.txt"
        self.ports = {"http": _free_port(), "grpc": _free_port()}

    @property
    def served(self):
        return [*self.files, *self.pipelines]

    def endpoint(self, protocol, model, suffix=""):
        port = self.ports["grpc" if protocol == "grpc" else "http"]
        return Endpoint(protocol, port, model + suffix, model)

    def add(self, name, config):
        """Return the folder of the model's one version."""
        (version := self.repository / name / "1").mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(config)
        return version

    def start(self, *command, env=None):
        for name in self.pipelines:
            pipelines.install(name, self.add)
        with self.output.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=ROOT,
                env=env,
                start_new_session=True,
                **streams,
            )

    def wait_until_ready(self, deadline):
        while not all(map(self._is_ready, self.served)):
            if self.process.poll() is not None:
                raise ChildProcessError(f"it exited with {self.process.returncode}")
            if time.monotonic() > deadline:
                raise TimeoutError("it did not get ready in time")
            time.sleep(0.2)

    def cpu_seconds(self):
        """For its process, and for each that descends from it."""
        children, ticks = defaultdict(list), {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, IndexError):  # It has exited.
                fields = stat.read_text().rpartition(")")[2].split()
                ticks[int(stat.parent.name)] = int(fields[11]) + int(fields[12])
                children[int(fields[1])].append(int(stat.parent.name))
        family = [self.process.pid]
        for pid in family:
            family += children[pid]
        return {pid: ticks[pid] / os.sysconf("SC_CLK_TCK") for pid in family if pid in ticks}

    def stop(self, timeout):
        """Return its exit code, or None if it had to be killed."""
        if self.process is None:
            return None
        self.process.terminate()
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def last_words(self, lines=15):
        text = self.output.read_text(errors="replace") if self.output.exists() else ""
        return "\n".join(f"    {line[:200]}" for line in text.splitlines()[-lines:])

    def _is_ready(self, model):
        try:
            with closing(http.client.HTTPConnection(HOST, self.ports["http"], timeout=2)) as client:
                client.request("GET", f"/v2/models/{model}/ready")
                return client.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


class Logged(Server):
    """A server of ours, which keeps a log."""

    CLEAN_EXITS = (0,)

    @property
    def log(self):
        return self.folder / "run.jsonl"

    def check_log(self, timeout):
        """It checks every file of a log that has rotated."""
        command = [sys.executable, "-m", "trt_async", "check", self.log]
        command += self.folder.glob(f"{self.log.name}.*")
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)


class Ours(Logged):
    def launch(self, backend):
        for name, file in self.files.items():
            shutil.copy(file, self.add(name, configuration(MODELS[name])) / f"model{file.suffix}")
        self.start(
            *(sys.executable, "-m", "trt_async", "serve", "--model-repository", self.repository),
            *("--host", HOST, "--port", self.ports["http"], "--grpc-port", self.ports["grpc"]),
            *("--backend", backend, "--log", self.log, "--log-total-bytes", 0),
            *("--allow-python-models", *self.flags),
        )


class App(Logged):
    CLEAN_EXITS = (0, -signal.SIGTERM)  # Once it has shut down, uvicorn raises the signal again.

    def launch(self, backend):
        self.start(
            *(sys.executable, "-m", "benchmarks.serving.app", self.ports["http"], backend),
            *(self.log, *(f"{name}={file}" for name, file in self.files.items())),
        )


class BareApp(Server):
    def launch(self, backend):
        program = (sys.executable, "-m", "benchmarks.serving.bare_app")
        self.start(*program, self.ports["http"], *self.files)


class Triton(Server):
    @property
    def served(self):
        return [*super().served, *(name + NOTHING for name in self.files)]

    def launch(self, backend):
        for name, file in self.files.items():
            self._add_python(name, name, file)
            self._add_python(name + NOTHING, name, "none")
        backends = os.environ.get("TRITON_BACKENDS", "/opt/tritonserver/backends")
        self.start(
            *("tritonserver", "--model-repository", self.repository),
            *("--backend-directory", backends, "--disable-auto-complete-config"),
            *("--http-address", HOST, "--http-port", self.ports["http"]),
            *("--grpc-address", HOST, "--grpc-port", self.ports["grpc"]),
            *("--allow-metrics", "false", "--exit-timeout-secs", "5"),
            *("--model-load-thread-count", len(self.served), *self.flags),
            env=triton_environment.variables(self.folder / "python") if self.pipelines else None,
        )

    def _add_python(self, name, model, file):
        config = f"""{configuration(MODELS[model])}
            backend: "python"
            instance_group {{ kind: KIND_CPU count: {INSTANCES} }}
            parameters {{ key: "model" value {{ string_value: "{model}" }} }}
            parameters {{ key: "file" value {{ string_value: {json.dumps(str(file))} }} }}
        """
        # The backend's interpreter does not read PYTHONPATH. An engine gets our own NumPy.
        (self.add(name, config) / "model.py").write_text(
            f"import sys\nsys.path[:0] = {[str(ROOT), *filter(None, sys.path)]!r}\n"
            "from benchmarks.triton_model import TritonPythonModel\n"
        )
