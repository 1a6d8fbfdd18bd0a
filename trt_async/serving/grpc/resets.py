"""Resets a call whose client has stopped reading its answer.

``grpc.aio`` has no way to cancel a call from the server's side. A status waits its turn behind the
unread answer, and keepalive is no help, since such a client still answers pings. But gRPC does
cancel a call that nothing refers to any more. Two tasks refer to each: the handler's, and the one
that created that and now waits for the client to leave. So to reset a call, cancel both.

gRPC also keeps its very first call, and its latest until the next arrives. Those resets come late.

asyncio does not say which task created another, so a task factory notes it.
"""

import asyncio
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# A new task starts with a copy of its creator's context. The reference is weak because it is in the
# creator's own context too.
_creator: ContextVar[weakref.ref[asyncio.Task[Any]]] = ContextVar("creator")


@contextmanager
def noting_creators() -> Iterator[None]:
    loop = asyncio.get_running_loop()
    earlier = loop.get_task_factory()

    def create(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Any:
        if creator := asyncio.current_task(loop):
            _creator.set(weakref.ref(creator))
        if earlier:
            return earlier(loop, coro, **options)
        return asyncio.Task(coro, loop=loop, **options)

    loop.set_task_factory(create)
    try:
        yield
    finally:
        loop.set_task_factory(earlier)


def tasks_of_this_call() -> tuple[asyncio.Task[Any], asyncio.Task[Any]]:
    """The handler's task and its creator. A handler calls this before it creates any of its own."""
    handler, creator = asyncio.current_task(), _creator.get()()
    assert handler is not None
    assert creator is not None
    return handler, creator
