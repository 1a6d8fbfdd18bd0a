"""Settings that affect the whole process, and so are made only in the server's own processes."""

import asyncio
import contextlib
import gc

from trt_async.serving.heap import keep_heap_warm


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def collect_less_often() -> None:
    """The objects of the requests in flight would otherwise set off the collector all the time."""
    gc.set_threshold(20_000, *gc.get_threshold()[1:])


def allow_many_connections() -> None:
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def tune_process(*, handles_bodies: bool) -> None:
    if handles_bodies:
        keep_heap_warm()
    collect_less_often()
    allow_many_connections()
