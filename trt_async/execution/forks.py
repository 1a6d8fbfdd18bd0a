"""Gives a forked child its own copy of each pinned array, while the parent goes on using the block.

The pages are shared, so the child copies them itself, as the first thing that it does. Until it
has, ``os.fork`` does not return in the parent, and no pool gives a block a new owner. The parent
could not make the copies beforehand: its other threads run between a fork's handlers and the fork.
"""

import os
import threading
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.pages import make_private

pools: WeakSet[Any] = WeakSet()  # With none, a fork has nothing to wait for.
arrays: dict[object, NDArray[np.uint8]] = {}  # The pages of callers' arrays, by their blocks.
#: For each thread that is forking, the pipe through which its child says that it is done.
under_way: dict[int, list[int]] = {}


def _before() -> None:
    if pools:
        under_way[threading.get_ident()] = list(os.pipe())


def _in_parent() -> None:
    if pipe := under_way.get(thread := threading.get_ident()):
        try:
            os.close(pipe.pop())
            os.read(pipe[0], 1)  # This also returns if the child has died, or was never made.
        finally:
            del under_way[thread]
            os.close(pipe[0])


def _in_child() -> None:
    try:
        while arrays:
            make_private(arrays.popitem()[1])
    finally:
        pools.clear()
        if pipe := under_way.get(threading.get_ident()):
            os.write(pipe[1], b".")
        while under_way:  # Other threads' too, or their parents could wait for this child.
            for end in under_way.popitem()[1]:
                os.close(end)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
