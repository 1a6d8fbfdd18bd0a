"""Python runs this as it starts, when ``trt-async watch`` has put this folder on the path.

The program is then Python's own ``__main__``, with the arguments, tracebacks, signals and exit
status that it would have had. Every trace of the arrangement is removed before it begins.
"""

import atexit
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import NoReturn

from trt_async.backends.nvidia.library import Library
from trt_async.errors import Error, InvalidLog
from trt_async.watching import Watcher
from trt_async.watching.session import Session


class _WholeProgram(Watcher):
    def _imported(self, trt: ModuleType) -> None:
        try:
            super()._imported(trt)
        except Error as error:
            self._give_up(error)

    def _current(self, library: Library | None = None) -> Session:
        try:
            return super()._current(library)
        except InvalidLog as error:  # The program might catch that, and run on unrecorded.
            self._give_up(error)

    def _give_up(self, error: Error) -> NoReturn:
        print(f"trt-async watch: {error}", file=sys.stderr)
        atexit.unregister(self.finish)
        raise SystemExit(2) from None

    def finish(self, pid: int) -> None:
        self.__exit__()
        if not self.used and pid == os.getpid():
            print("trt-async watch: this process never used TensorRT", file=sys.stderr)


def _begin() -> None:
    here, _, theirs = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if theirs:
        os.environ["PYTHONPATH"] = theirs
    sys.path.remove(here)
    try:
        watcher = _WholeProgram(os.environ.pop("TRT_ASYNC_WATCH"), logger=False).__enter__()
    except InvalidLog as error:  # Python would report it, and then run the program unwatched.
        print(f"trt-async watch: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    atexit.register(watcher.finish, os.getpid())  # The first to register is the last to run.

    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # The installation's own, which this one hid.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _begin()
