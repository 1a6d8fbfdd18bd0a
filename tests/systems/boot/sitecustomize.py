"""Takes away from a process on Linux what the system named by PRETEND_SYSTEM lacks."""

# These libraries choose by the real platform, so they have to be imported whole first.
import asyncio
import concurrent.futures.thread  # noqa: F401
import contextlib
import errno
import mmap
import os
import platform
import signal
import sys

import filelock  # noqa: F401
import platformdirs  # noqa: F401

SYSTEM = os.environ["PRETEND_SYSTEM"]
hidden = ["/proc"]


def system():
    """Other libraries have to be told the truth, since theirs are the builds for Linux."""
    return SYSTEM if sys._getframe(1).f_globals["__name__"].startswith("trt_async") else "Linux"


def take(module, names):
    for name in names.split():
        with contextlib.suppress(AttributeError):
            delattr(module, name)


def refuse_hidden(event, arguments):
    looks = event in ("open", "os.listdir", "os.scandir")
    if looks and str(arguments[0]).startswith(tuple(hidden)):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory")


def only_if_closed(function):
    def guarded(path, *arguments, **options):
        for descriptor in range(3, 256):
            try:
                is_open = os.path.samestat(os.fstat(descriptor), os.stat(path))
            except OSError:
                continue
            if is_open:
                error = PermissionError(errno.EACCES, "The file is being used by another process")
                error.winerror = 32
                raise error
        return function(path, *arguments, **options)

    return guarded


platform.system = system
take(os, "memfd_create posix_fallocate posix_fadvise eventfd sched_getaffinity O_TMPFILE O_PATH")
take(mmap, "MADV_DONTFORK MADV_HUGEPAGE MAP_POPULATE")
sys.modules["cuda"] = sys.modules["pynvml"] = None

if SYSTEM == "Windows":
    hidden.append("/dev/fd")
    take(os, "pread preadv pwrite pwritev readv writev fork register_at_fork getuid geteuid")
    take(signal, "SIGHUP SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 SIGALRM setitimer")
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "uvloop"]))
    asyncio.SelectorEventLoop.add_signal_handler = asyncio.AbstractEventLoop.add_signal_handler
    os.rename, os.replace = map(only_if_closed, (os.rename, os.replace))

sys.addaudithook(refuse_hidden)
