"""Starts and stops the servers that ``benchmarks.serving`` compares."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.serving_models import configuration

ROOT = Path(__file__).resolve().parent.parent
HOST = "127.0.0.1"
INSTANCES = 3
NOTHING = "-nothing"  # The suffix of a model that has another's inputs and outputs, and no work.


class Server:
    """It has a session of its own, so that all its processes can be measured and stopped."""

    def __init__(self, name, folder):
        self.name, self.folder, self.process = name, folder, None
        self.repository, self.output = folder / "repository", folder / "output.txt"
        with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
            self.ports = {"http": first.getsockname()[1], "grpc": second.getsockname()[1]}

    def add(self, name, config):
        """Return the folder of the model's one version."""
        (version := self.repository / name / "1").mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(config)
        return version

    def start(self, *command):
        with self.output.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(
                [str(word) for word in command], cwd=ROOT, start_new_session=True, **streams
            )

    def wait_until_ready(self, models, deadline):
        while not all(map(self._is_ready, models)):
            if self.process.poll() is not None:
                raise ChildProcessError(f"it exited with {self.process.returncode}")
            if time.monotonic() > deadline:
                raise TimeoutError("it did not get ready in time")
            time.sleep(0.2)

    def cpu_seconds(self):
        """By process."""
        seconds = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, IndexError):  # It has exited.
                fields = stat.read_text().rpartition(")")[2].split()
                if int(fields[3]) == self.process.pid:
                    ticks = int(fields[11]) + int(fields[12])
                    seconds[stat.parent.name] = ticks / os.sysconf("SC_CLK_TCK")
        return seconds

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


class Ours(Server):
    def launch(self, files, flags):
        self.log = self.folder / "run.jsonl"
        for name, file in files.items():
            shutil.copy(file, self.add(name, configuration(name)) / f"model{file.suffix}")
        self.start(
            *(sys.executable, "-m", "trt_async", "serve", "--model-repository", self.repository),
            *("--port", self.ports["http"], "--grpc-port", self.ports["grpc"]),
            *("--log", self.log, *flags),
        )

    def check_log(self, timeout):
        command = [sys.executable, "-m", "trt_async", "check", self.log]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)


class Triton(Server):
    def launch(self, files, flags):
        for name, file in files.items():
            self._add_python(name, name, file)
            self._add_python(name + NOTHING, name, "none")
        backends = os.environ.get("TRITON_BACKENDS", "/opt/tritonserver/backends")
        self.start(
            *("tritonserver", "--model-repository", self.repository),
            *("--backend-directory", backends, "--disable-auto-complete-config"),
            *("--http-address", HOST, "--http-port", self.ports["http"]),
            *("--grpc-address", HOST, "--grpc-port", self.ports["grpc"]),
            *("--allow-metrics", "false", "--exit-timeout-secs", "5", *flags),
        )

    def _add_python(self, name, model, file):
        config = f"""{configuration(model)}
            backend: "python"
            instance_group {{ kind: KIND_CPU count: {INSTANCES} }}
            parameters {{ key: "model" value {{ string_value: "{model}" }} }}
            parameters {{ key: "file" value {{ string_value: {json.dumps(str(file))} }} }}
        """
        # The backend's interpreter does not read PYTHONPATH.
        (self.add(name, config) / "model.py").write_text(
            f"import sys\nsys.path[:0] = {[str(ROOT), *filter(None, sys.path)]!r}\n"
            "from benchmarks.triton_model import TritonPythonModel\n"
        )
