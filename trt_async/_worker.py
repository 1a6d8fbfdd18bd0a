"""A thread that runs jobs in the order they were given."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

#: An item for each job that some worker has been given and has not finished.
unfinished: list[None] = []


class Worker:
    """One daemon thread and its queue. Jobs must not raise.

    ``concurrent.futures`` would not do: it refuses work once the interpreter starts to exit,
    which is when a harness that was never closed is torn down, and its ``submit`` takes a lock,
    so a finalizer could not call it. ``SimpleQueue.put`` is re-entrant.
    """

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=f"trt-async {name}", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # An idle worker must not keep its last job's tensors alive.
            unfinished.pop()

    def submit(self, job: Callable[[], object]) -> None:
        if not self._stopped:  # Otherwise it would never run, and be counted for ever.
            unfinished.append(None)
            self._jobs.put(job)

    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def flush(self) -> None:
        """Block until the jobs given so far have run. The worker must not have been stopped."""
        reached = threading.Event()
        self.submit(reached.set)
        reached.wait()

    def stop(self) -> None:
        """Let the thread end after the jobs given so far."""
        self._jobs.put(None)
        self._stopped = True  # Only now, so that no job is dropped which would have run.

    def join(self) -> None:
        """Stop, and block until the thread has ended."""
        self.stop()
        self._thread.join()


#: By process id, since a forked child has none of its parent's threads.
_janitors: dict[int, Worker] = {}


def janitor() -> Worker:
    """The process's one worker for what finalizers must not do themselves."""
    pid = os.getpid()
    if pid not in _janitors and _janitors.setdefault(pid, new := Worker("janitor")) is not new:
        new.stop()  # Another thread got there first.
    return _janitors[pid]
