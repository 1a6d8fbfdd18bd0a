"""Starts a front end: a fresh interpreter, since CUDA does not survive a fork."""

import contextlib
import math
import os
import platform
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from trt_async.serving.frontends.settings import Endpoints, Launch, Settings

_MOST_BY_DEFAULT = 16  # More would only wait for the engine's process.
_SOCKET_BUFFER = 4 << 20  # The kernel may allow less.


class Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: socket.socket
    arena: socket.socket  # The files of its shared memory come through this.


def can_spawn() -> bool:
    """Whether processes can inherit a listener here."""
    return platform.system() != "Windows"


def default_workers() -> int:
    """Half of the cores. The rest are for the engine's loop, and for its threads that copy."""
    return min(max(usable_cores() // 2, 1), _MOST_BY_DEFAULT) if can_spawn() else 0


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container often sees all of its host's cores, but has a quota of only a few."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # With no quota, it is "max" or -1.
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def spawn(index: int, endpoints: Endpoints, settings: Settings, counters: int) -> Spawned:
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
        ours, channel = socket.socketpair()
        undo.enter_context(ours)
        theirs.enter_context(channel)
        for end in (ours, channel):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        arena, files = socket.socketpair()
        undo.enter_context(arena)
        theirs.enter_context(files)
        metrics = endpoints.metrics.fileno() if endpoints.metrics else None
        inherited = (channel.fileno(), counters, files.fileno(), endpoints.http.fileno(), metrics)
        launch = msgspec.json.encode(Launch(index, settings, endpoints.grpc, *inherited))
        orders, writer = os.pipe()  # Anybody could read the key in a command line.
        theirs.callback(os.close, orders)
        with open(writer, "wb") as pipe:
            pipe.write(launch)

        # A terminal or systemd signals every process, but only the engine's is to act on it.
        # The child inherits this mask, so it is safe from its first instruction.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "trt_async.serving.frontends"],
            stdin=orders,
            stdout=subprocess.DEVNULL,
            pass_fds=[descriptor for descriptor in inherited if descriptor is not None],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core.
            },
        )
        undo.pop_all()
    return Spawned(process, ours, arena)
