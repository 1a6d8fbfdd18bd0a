"""A real server's processes, seen from outside through /proc."""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.serving.support import fetch, running


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    grpc_port: int | None
    metrics_port: int | None

    def front_ends(self):
        found = []
        for file in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, parent = file.read_text().rpartition(")")[2].split()[:2]
                if int(parent) == self.process.pid and state != "Z":
                    found.append(int(file.parent.name))
        return found

    def owners(self, connections):
        """For each client's socket, the front end that has accepted it, or None."""
        holder = {name: pid for pid in self.front_ends() for name in descriptors(pid)}
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        by_port = {
            int(row[2][-4:], 16): holder.get(f"socket:[{row[9]}]")
            for row in rows
            if int(row[1][-4:], 16) == self.port
        }
        return [by_port.get(connection.getsockname()[1]) for connection in connections]

    def held(self, workers):
        """The bytes of the budget that are in use."""
        file = descriptors(self.process.pid)["/memfd:trt-async-counters (deleted)"]
        return int(np.frombuffer(file.read_bytes(), np.int64, workers).sum())

    def shared_bytes(self):
        """The memory in the front ends' arenas."""
        lines = [
            x
            for pid in self.front_ends()
            for x in Path(f"/proc/{pid}/maps").read_text().splitlines()
        ]
        ranges = [line.split()[0].split("-") for line in lines if "trt-async-segment" in line]
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    def resident_bytes(self):
        """Of the front ends together."""
        pages = (Path(f"/proc/{pid}/statm").read_text().split()[1] for pid in self.front_ends())
        return sum(map(int, pages)) * os.sysconf("SC_PAGE_SIZE")

    def proportional_bytes(self):
        """The resident memory of all its processes, with each shared page counted once.

        It leaves out the pages of libraries, whose share changes as other processes come and go.
        """
        pids = (self.process.pid, *self.front_ends())
        texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
        return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", "".join(texts)))) << 10

    def metric(self, series):
        page = fetch(self.metrics_port or self.port, "/metrics").body.decode()
        found = re.search(rf"^{re.escape(series)} (\S+)$", page, re.MULTILINE)
        return float(found[1]) if found else None


def descriptors(pid):
    found = {}
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found[os.readlink(file)] = file
    return found


@contextlib.contextmanager
def started(*arguments, program=("-m", "trt_async"), stderr=subprocess.PIPE):
    """``trt-async serve``, in a process group of its own."""
    backend = [] if "--backend" in arguments else ["--backend=dry-run"]
    command = (*program, "serve", *backend, "--http-port=0", *arguments)
    with running(*command, stdout=subprocess.PIPE, stderr=stderr, process_group=0) as process:
        line = process.stdout.readline()
        assert line.startswith("Serving"), process.communicate()
        ports = (re.search(rf"{of}127.0.0.1:(\d+)", line) for of in ("//", "gRPC at ", "ics at "))
        yield Server(process, *(port and int(port[1]) for port in ports))
