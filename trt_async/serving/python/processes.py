"""Starts an instance's process, and sees that neither it nor its children outlive the server."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from trt_async.errors import Unavailable

_BACKEND = Path(__file__).with_name("backend")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Process:
    """``on_exit`` is called on another thread. Call ``reap`` after that."""

    def __init__(
        self, environment: Path | None, verbose: bool, on_exit: Callable[[], None]
    ) -> None:
        if sys.platform != "linux":
            raise Unavailable("Python models run only on Linux")
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.work, self.their_work = _pair(ours, ours)
            self.control, control = _pair(ours, theirs)
            self._crash = os.memfd_create("trt-async-crash")
            ours.callback(os.close, self._crash)
            lifeline, holder = os.pipe()
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, holder)
            files = [self.their_work.fileno(), control.fileno(), self._crash]
            python = environment / "bin" / "python" if environment else sys.executable
            self._process = subprocess.Popen(
                [python, "-u", _BACKEND, *map(str, [*files, int(verbose)])],
                stdin=subprocess.DEVNULL,
                stdout=2,  # The server's own output says where it listens, and programs read it.
                pass_fds=[*files, lifeline],
                env=_variables(environment),
                start_new_session=True,
            )
            ours.callback(self._process.wait)
            ours.callback(self.kill)
            _kill_with_writer(lifeline, self._process.pid)
            threading.Thread(target=self._wait, args=(on_exit,), daemon=True).start()
            self._close = ours.pop_all().close

    def kill(self) -> None:
        """Its group's number cannot pass to another until it has been reaped."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self, folder: Path) -> str:
        """Say how it ended and, if that is known, at which line of the model in ``folder``."""
        self.kill()
        status = self._process.wait()
        text = f"exited with status {status}"
        if status < 0:
            text = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        frames = _FRAME.findall(os.pread(self._crash, 1 << 16, 0).decode(errors="replace"))
        self._close()
        for file, line in frames:
            if Path(file).is_relative_to(folder):
                return f"{text} at {Path(file).relative_to(folder.parent)}, line {line}"
        return text

    def _wait(self, on_exit: Callable[[], None]) -> None:
        with contextlib.suppress(ChildProcessError):  # The server was started ignoring SIGCHLD.
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        on_exit()


def _pair(*stacks: contextlib.ExitStack) -> list[socket.socket]:
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ends[0].setblocking(False)
    return [stack.enter_context(end) for stack, end in zip(stacks, ends, strict=True)]


def _kill_with_writer(pipe: int, group: int) -> None:
    """Have the kernel kill the group when the pipe's other end closes, as it does if we are killed.

    That needs nothing of the instance, which may be stuck in a library that holds its GIL.
    """
    import fcntl

    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _variables(environment: Path | None) -> dict[str, str]:
    variables = dict(os.environ)
    if environment:
        variables.pop("PYTHONHOME", None)
        for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
            folders = [str(environment / folder), variables.get(name)]
            variables[name] = os.pathsep.join(filter(None, folders))
    return variables
