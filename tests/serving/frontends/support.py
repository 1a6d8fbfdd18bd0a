"""The two ends of a front end's channel, in one process."""

import contextlib
import socket
from types import SimpleNamespace

import numpy as np

from tests.support import until
from trt_async.serving.budget import Budget
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.link import Link
from trt_async.serving.frontends.proxy import Proxy
from trt_async.serving.frontends.segments import PINNED_AFTER
from trt_async.serving.interface import Inference


@contextlib.asynccontextmanager
async def linked(models, budget=1 << 30, intake=None):
    ours, theirs = socket.socketpair()
    ends = SimpleNamespace(budget=Budget(budget), link=Link(models, ours, None, budget, intake))
    ends.proxy = Proxy(theirs, ends.budget, [0], 0, lambda at_once: None)
    for end, channel in zip((ends.proxy, ends.link), socket.socketpair(), strict=True):
        await end.loop.create_unix_connection(lambda end=end: end, sock=channel)
    push = lambda: ends.link.send(messages.Table(models.table()))  # noqa: E731
    models.on_change.append(push)
    push()
    await ends.link.ping().wait()
    try:
        yield ends
    finally:
        ends.proxy.close()
        await ends.link.closed.wait()


async def ask(ends, x, model="m", **fields):
    inputs = x if isinstance(x, dict) else {"x": x}
    return (await ends.proxy.infer(Inference(model, 0, dict(inputs), **fields))).outputs


async def pinned(ends, x, model="m"):
    """Send requests like this one until their segment is pinned."""
    for _ in range(PINNED_AFTER):
        await ask(ends, x, model)
    segments = ends.link._segments.values()
    await until(lambda: all(all(segment._leases.values()) for segment in segments))


def taken(ends):
    """The number of blocks that the front end may not reuse."""
    kinds = ends.proxy.arena._segments.values()
    return sum(segment.blocks - len(segment.free) for kind in kinds for segment in kind)


def filled(value, rows=1, width=4):
    return np.arange(rows * width, dtype="f").reshape(rows, width) + 1000 * value
