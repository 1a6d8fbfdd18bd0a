"""Notices a blocking call that has interrupted the harness's own work on the same thread.

A signal handler or a finalizer can run between any two lines, even under one of our locks. A call
that it makes could then wait for the very work that it has interrupted.
"""

import threading

from trt_async.errors import InvalidInput


class _Thread(threading.local):
    busy = False  # It is in a blocking call, and is not waiting there.


thread = _Thread()


def refusal() -> InvalidInput:
    return InvalidInput(
        "this call was made by a signal handler or a finalizer, in the middle of another. "
        "Only close() can be called there."
    )


def may_wait_for_close() -> bool:
    """A close also waits for each of our own threads, where a finalizer may run too."""
    return not (thread.busy or threading.current_thread().name.startswith("trt-async "))
